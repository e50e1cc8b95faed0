//! Children that a rank forks, and that run no other program.

use std::panic::{AssertUnwindSafe, catch_unwind};

use oxccl::{ErrorKind, SharedBuffer, Sum, op};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::deaths::assert_names_the_dead;
use super::processes::{config, start_ranks};
use crate::{
    common::is_rank,
    processes::{pause, report_checkpoint},
    support::{LARGE, TRANSPORTS, assert_fails, assert_usable, pattern, summed},
};

/// Runs `child` in a fork, with its copy of `inherited`, and gives the parent its own back.
fn fork<T>(inherited: T, child: impl FnOnce(T)) -> (Pid, T) {
    // SAFETY: the child ends without returning, and the C library's allocator survives a fork.
    match Pid::from_raw(unsafe { libc::fork() }) {
        Some(pid) => (pid, inherited),
        None => {
            let failed = catch_unwind(AssertUnwindSafe(|| child(inherited))).is_err();
            // SAFETY: it runs none of the parent's handlers.
            unsafe { libc::_exit(failed.into()) }
        }
    }
}

#[test]
fn a_child_cannot_use_or_harm_its_parents_communicator_and_can_make_its_own() {
    if !is_rank() {
        return (0..TRANSPORTS.len())
            .for_each(|transport| _ = start_ranks(2, transport, &[]).finish_all());
    }
    let world = config().init().unwrap();
    let me = world.rank();
    let peer = 1 - world.rank();
    let mut data = SharedBuffer::from_slice(&pattern(me, LARGE)).unwrap();
    world.all_reduce(&data, &mut vec![0; LARGE], Sum).unwrap();
    let request = world.start(op::recv(vec![0], peer, 0)).unwrap();

    let (child, inherited) = fork((world, request, data), |(world, request, data)| {
        let words = ["was forked", "its parent's communicator"];
        assert_fails(world.barrier(), ErrorKind::Aborted, &words);
        assert_fails(request.wait(), ErrorKind::Aborted, &words);
        assert_fails(world.shrink(&[]), ErrorKind::Aborted, &words);
        world.abort();
        drop((world, data));
        // Rank 1 waits outside the library, so only a progress thread of the child's can finish its
        // call.
        let [first, second] = config().threads(2).unwrap().try_into().unwrap();
        let request = second.start(op::all_reduce_in_place(vec![1], Sum)).unwrap();
        first.all_reduce_in_place(&mut [1], Sum).unwrap();
        assert_eq!(request.wait().unwrap(), [2]);
    });
    assert_eq!(
        waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(),
        Some(0)
    );

    let (world, request);
    (world, request, data) = inherited;
    world.send(&[7], peer, 0).unwrap();
    assert_eq!(request.wait().unwrap(), [7]);
    world.all_reduce_in_place(&mut data, Sum).unwrap();
    assert!(*data == summed(0..2, LARGE));
}

#[test]
fn a_child_does_not_hide_its_parents_death() {
    if is_rank() {
        let world = config().init().unwrap();
        assert_usable(&world);
        if world.rank() == 1 {
            fork((), |()| {
                report_checkpoint("the fork");
                pause();
            });
            loop {
                std::thread::park();
            }
        }
        report_checkpoint("the fork");
        let outcome = world.barrier();
        report_checkpoint("failure");
        return assert_names_the_dead(outcome);
    }
    for transport in [0, 2] {
        let mut ranks_under_test = start_ranks(3, transport, &[("VICTIM", 1)]);
        ranks_under_test.await_checkpoint(0..3, "the fork");
        let (killed, _keeps_the_child_alive) = ranks_under_test.kill(1);
        let known = ranks_under_test.await_checkpoint([0, 2], "failure");
        println!("rank 1 killed after a fork: all knew after {:?}", known.saturating_sub(killed));
        ranks_under_test.finish_all();
    }
}
