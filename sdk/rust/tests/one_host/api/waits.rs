//! Callbacks, progress functions and a communicator's own timeout.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    time::Duration,
};

use oxccl::{ErrorKind, Group, Sum, op};

use crate::{
    common::{config, threads},
    support::{
        LARGE, Latch, assert_fails, assert_usable, on_each_transport, pattern, summed, with_latch,
    },
};

const LONG: Duration = Duration::from_secs(60);

#[test]
fn callbacks_get_the_buffers_in_order_and_may_make_calls_and_panic() {
    on_each_transport(1, |world| {
        let world = Arc::new(world);
        let (sender, results) = mpsc::channel();
        for number in 0..4 {
            let sender = sender.clone();
            let ranks = world.clone();
            let mut request = world.start(op::all_reduce_in_place([number], Sum)).unwrap();
            // The last is over before it is given its callback.
            assert!(number < 3 || request.completes_within(LONG));
            request.on_complete(move |result| {
                assert!(number != 1, "this callback panics");
                assert_usable(&ranks);
                sender.send(result.unwrap()).unwrap();
            });
            if number >= 2 {
                let expected = if number == 2 { &[[0], [2]][..] } else { &[[3]] };
                expected.iter().for_each(|&data| assert_eq!(results.recv_timeout(LONG), Ok(data)));
            }
        }
    });
}

#[test]
fn a_callback_runs_while_another_thread_waits_on_its_communicator() {
    on_each_transport(2, |world| {
        let world = Arc::new(world);
        let mut data = vec![0; LARGE];
        if world.rank() == 0 {
            // What this thread waits for comes only after the callback has answered.
            let ranks = world.clone();
            let request = world.start(op::recv(data.clone(), 1, 0)).unwrap();
            request.on_complete(move |got| {
                ranks.start(op::send(got.unwrap(), 1, 1)).unwrap().on_complete(drop);
            });
            world.recv(&mut data, 1, 2).unwrap();
        } else {
            world.send(&pattern(1, LARGE), 0, 0).unwrap();
            world.recv(&mut data, 0, 1).unwrap();
            world.send(&data, 0, 2).unwrap();
        }
        assert!(data == pattern(1, LARGE));
    });
}

#[test]
fn a_callback_gets_the_error_of_an_abort_and_of_a_timeout() {
    for aborts in [true, false] {
        let ranks = config().threads(2).unwrap();
        let (sender, results) = mpsc::channel();
        ranks[0].set_timeout(Some(if aborts { LONG } else { Duration::from_millis(300) }));
        let request = ranks[0].start(op::recv(vec![3], 1, 0)).unwrap();
        request.on_complete(move |result| sender.send(result).unwrap());
        if aborts {
            ranks[1].abort();
        }
        let failed = results.recv_timeout(LONG).unwrap().unwrap_err();
        assert_eq!(failed.buffers, [3]);
        let kind = if aborts { ErrorKind::Aborted } else { ErrorKind::Timeout };
        assert_fails(Err::<(), _>(failed), kind, &["rank 1"]);
    }
}

#[test]
fn each_kind_of_wait_runs_the_progress_function_that_its_peer_waits_for() {
    with_latch(2, |world, latch| {
        for kind in 0..3 {
            let mut data = pattern(world.rank(), 5);
            if world.rank() == 1 {
                latch.wait(kind + 1);
                world.all_reduce_in_place(&mut data, Sum).unwrap();
                continue;
            }
            let mut calls = 0;
            let progress = || {
                calls += 1;
                if calls == 20 {
                    latch.signal();
                }
                true
            };
            match kind {
                0 => world.run_with_progress(op::all_reduce_in_place(&mut data, Sum), progress),
                1 => {
                    let mut group = Group::new();
                    group.add(&world, op::all_reduce_in_place(&mut data, Sum));
                    group.run_with_progress(progress)
                }
                _ => {
                    let request = world.start(op::all_reduce_in_place(data.clone(), Sum)).unwrap();
                    request.wait_with_progress(progress).map(|sum| data = sum).map_err(Into::into)
                }
            }
            .unwrap();
            assert_eq!(data, summed(0..2, 5));
        }
    });
}

#[test]
fn a_communicator_has_its_own_timeout_which_its_children_start_with() {
    let latch = Latch::default();
    threads(&config(), 2, |world| {
        let hasty = world.duplicate().unwrap();
        let short = Duration::from_millis(300);
        hasty.set_timeout(Some(short));
        let child = hasty.subset(&[0, 1]).unwrap();
        assert_eq!([world.timeout(), child.timeout()], [Some(LONG), Some(short)]);
        child.set_timeout(Some(Duration::ZERO));
        assert_eq!([hasty.timeout(), child.timeout()], [Some(short), None]);
        if world.rank() == 0 {
            assert_fails(hasty.barrier(), ErrorKind::Timeout, &["for 300ms", "rank 1"]);
            latch.signal();
        }
        latch.wait(1);
        assert_usable(&child);
        assert_usable(&world);
    });
}

#[test]
fn a_panic_in_a_progress_function_spares_a_communicator_whose_call_was_over() {
    let ranks = config().threads(2).unwrap();
    let alone = ranks[0].subset(&[0]).unwrap();
    let mut group = Group::new();
    group.add(&alone, op::barrier());
    group.add(&ranks[0], op::barrier());
    let run = AssertUnwindSafe(|| group.run_with_progress(|| panic!("no progress")));
    assert!(catch_unwind(run).is_err());
    assert_fails(ranks[0].barrier(), ErrorKind::Aborted, &["panicked"]);

    // Only the progress thread can run this call.
    let (sender, results) = mpsc::channel();
    alone.start(op::barrier()).unwrap().on_complete(move |result| sender.send(result).unwrap());
    assert!(results.recv_timeout(LONG).unwrap().is_ok());
}
