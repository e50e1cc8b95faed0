//! Ranks that are killed or stopped.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use oxccl::{Custom, ErrorKind, SharedBuffer, Sum, op};
use rustix::process::{Signal, WaitOptions, getpid, kill_process, waitpid};

use super::processes::{config, given, start_ranks};
use crate::{
    common::is_rank,
    processes::{pause, report_checkpoint},
    support::{LARGE, TRANSPORTS, assert_fails},
};

#[test]
fn a_rank_that_is_killed_in_a_call_is_named_by_all_the_others() {
    if is_rank() {
        let world = config().init().unwrap();
        let mut data = vec![0_u32; LARGE];
        let doomed = AtomicBool::new(false);
        // The operator is the one place where a rank is sure to be in the middle of a call.
        let op = Custom::commutative(|a: u32, b| {
            if doomed.load(Relaxed) {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            a + b
        });
        world.all_reduce_in_place(&mut data, Sum).unwrap();
        world.barrier().unwrap();
        doomed.store(world.rank() == 2, Relaxed);
        let outcome = world.all_reduce_in_place(&mut data, op);
        let error = assert_fails(outcome, ErrorKind::PeerGone, &["rank 2", "died"]);
        return assert_eq!(error.rank(), Some(2));
    }
    for transport in 0..TRANSPORTS.len() {
        start_ranks(5, transport, &[]).finish([0, 1, 3, 4]);
    }
}

/// Rank 0 offers `data`, gives up on rank 1, and uses the buffer for something else.
fn offer_and_give_up(world: oxccl::Communicator, mut data: impl AsMut<[u32]> + Send + 'static) {
    data.as_mut().fill(1);
    let mut failed = world.start(op::broadcast_in_place(data, 0)).unwrap().wait().err().unwrap();
    assert_eq!((failed.error.kind(), failed.error.rank()), (ErrorKind::Timeout, Some(1)));
    failed.buffers.as_mut().fill(2);
    report_checkpoint("the timeout");
    // The buffer stays readable until the reader has ended.
    pause();
}

#[test]
fn a_stopped_reader_that_wakes_after_its_peer_gave_up_fails() {
    if is_rank() {
        let is_root = given::<usize>("RANK") == 0;
        let world = config().set("TIMEOUT", if is_root { "2" } else { "60" }).init().unwrap();
        let mut data = vec![0_u32; LARGE];
        world.broadcast_in_place(&mut data, 0).unwrap();
        if !is_root {
            // A signal to the whole process would let this thread run on for a moment.
            // SAFETY: this signal runs no handler.
            assert_eq!(unsafe { libc::raise(libc::SIGSTOP) }, 0);
            let outcome = world.broadcast_in_place(&mut data, 0);
            assert_fails(outcome, ErrorKind::Timeout, &["waiting for rank 1"]);
        } else if given::<usize>("SHARED") == 1 {
            offer_and_give_up(world, SharedBuffer::zeroed(LARGE).unwrap());
        } else {
            offer_and_give_up(world, data);
        }
        return;
    }
    for shared in [0, 1] {
        let mut ranks_under_test = start_ranks(2, 0, &[("SHARED", shared)]);
        assert!(
            waitpid(Some(ranks_under_test.pid(1)), WaitOptions::UNTRACED)
                .unwrap()
                .unwrap()
                .1
                .stopped()
        );
        ranks_under_test.await_checkpoint([0], "the timeout");
        ranks_under_test.resume(1);
        ranks_under_test.finish([1]);
        ranks_under_test.finish_all();
    }
}

#[test]
fn a_stopped_writer_that_wakes_after_its_peer_gave_up_changes_nothing() {
    if is_rank() {
        let is_owner = given::<usize>("RANK") == 0;
        let timeout = if is_owner { "2" } else { "60" };
        let world = config().set("TIMEOUT", timeout).set("ALGO", "twoshot").init().unwrap();
        let mut data = SharedBuffer::<u32>::zeroed(LARGE).unwrap();
        // The operator is the one place where a rank is sure to be in the middle of a write.
        let stops = AtomicBool::new(false);
        let sum = |a: u32, b| {
            if stops.swap(false, Relaxed) {
                // SAFETY: this signal runs no handler.
                assert_eq!(unsafe { libc::raise(libc::SIGSTOP) }, 0);
            }
            a + b
        };
        world.all_reduce_in_place(&mut data, Custom::commutative(sum)).unwrap();
        data.fill(1);
        stops.store(!is_owner, Relaxed);
        let outcome = world.all_reduce_in_place(&mut data, Custom::commutative(sum));
        assert!(outcome.is_err());
        if is_owner {
            data.fill(7);
            report_checkpoint("the timeout");
            pause();
            assert!(data.iter().all(|&element| element == 7));
        }
        return;
    }
    let mut ranks_under_test = start_ranks(2, 0, &[]);
    let stopped = waitpid(Some(ranks_under_test.pid(1)), WaitOptions::UNTRACED).unwrap().unwrap();
    assert!(stopped.1.stopped());
    ranks_under_test.await_checkpoint([0], "the timeout");
    ranks_under_test.resume(1);
    ranks_under_test.finish([1]);
    ranks_under_test.finish_all();
}
