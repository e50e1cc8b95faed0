//! Ranks that are late, abort, panic or leave.

use std::{panic, thread, time::Duration};

use oxccl::{Custom, ErrorKind, Reach, Sum};

use crate::{
    common::{config, threads},
    support::{
        LARGE, Latch, TRANSPORTS, assert_fails, assert_usable, on_each_transport, with_latch,
    },
};

#[test]
fn a_timeout_names_the_late_rank_and_not_those_that_wait_for_it() {
    for (transport, algorithm) in TRANSPORTS.into_iter().zip(["", "ring", "doubling"]) {
        let config = transport.config(false).set("TIMEOUT", "2").set("ALGO", algorithm);
        let latch = Latch::default();
        threads(&config, 4, |world| {
            assert_usable(&world);
            if world.rank() == 2 {
                latch.wait(3);
            }
            let outcome = world.all_reduce_in_place(&mut [0; 64], Sum);
            latch.signal();
            if world.rank() != 2 {
                let words = ["waiting for rank 2", "OXCCL_TIMEOUT", "all_reduce"];
                assert_eq!(assert_fails(outcome, ErrorKind::Timeout, &words).rank(), Some(2));
            }
        });
    }
}

#[test]
fn a_receive_that_nobody_answers_times_out() {
    let latch = Latch::default();
    threads(&config().set("TIMEOUT", "2"), 2, |world| {
        if world.rank() == 1 {
            return latch.wait(1);
        }
        let words = ["a receive with tag 9", "waiting for rank 1"];
        assert_fails(world.recv(&mut [0], 1, 9), ErrorKind::Timeout, &words);
        latch.signal();
    });
}

#[test]
fn a_rank_that_never_joins_is_named() {
    let config = config().set("TIMEOUT", "1");
    let id = config.create_job(Reach::ThisHost).unwrap();
    assert_fails(config.join(&id, 0, 2), ErrorKind::Timeout, &["rank 1 of 2 never joined"]);
}

#[test]
fn an_abort_from_another_thread_ends_every_wait() {
    with_latch(3, |world, latch| {
        let outcome = thread::scope(|scope| {
            if world.rank() == 1 {
                scope.spawn(|| {
                    latch.wait(3);
                    thread::sleep(Duration::from_millis(50));
                    world.abort();
                });
            }
            latch.signal();
            match world.rank() {
                0 => world.barrier(),
                1 => world.recv(&mut [0], 0, 0),
                _ => world.send(&vec![0; LARGE], 0, 0),
            }
        });
        let error = assert_fails(outcome, ErrorKind::Aborted, &["rank 1", "aborted"]);
        assert_eq!(error.rank(), Some(1));
        assert_eq!(world.barrier(), Err(error.clone()));
        assert_eq!(world.failure(), Some(error));
    });
}

#[test]
fn a_panic_in_an_operator_aborts_the_communicator() {
    on_each_transport(3, |world| {
        let me = world.rank();
        let combine = |a: u32, b| if me == 1 { panic!("no such sum") } else { a + b };
        let outcome = world.all_reduce_in_place(&mut vec![1; LARGE], Custom::commutative(combine));
        let words = ["rank 1", "panicked in its operator"];
        assert_fails(outcome.and_then(|()| world.barrier()), ErrorKind::Aborted, &words);
    });
}

#[test]
fn a_rank_that_panics_is_named() {
    on_each_transport(3, |world| {
        if world.rank() == 2 {
            let unwinding = panic::AssertUnwindSafe(move || panic!("{world:?} cannot go on"));
            return assert!(panic::catch_unwind(unwinding).is_err());
        }
        assert_fails(world.barrier(), ErrorKind::Aborted, &["rank 2", "panicked"]);
    });
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    for (len, linked) in [(1, false), (1, true), (LARGE, true)] {
        on_each_transport(4, |world| {
            let mut data = vec![0_u32; len];
            if linked {
                world.all_reduce_in_place(&mut data, Sum).unwrap();
            }
            if world.rank() != 3 {
                let outcome = world.all_reduce_in_place(&mut data, Sum);
                let error = assert_fails(outcome, ErrorKind::PeerGone, &["rank 3", "has left"]);
                assert_eq!(error.rank(), Some(3));
            }
        });
    }
}

#[test]
fn a_rank_that_leaves_before_a_parts_first_call_fails_only_that_part() {
    on_each_transport(4, |world| {
        let part = world.split(Some(world.rank() as u32 / 2), 0).unwrap().unwrap();
        match world.rank() {
            0 | 1 => assert_usable(&part),
            2 => _ = assert_fails(part.barrier(), ErrorKind::PeerGone, &["rank 3 of the job"]),
            _ => {}
        }
    });
}
