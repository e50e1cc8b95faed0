//! Ranks that are killed or stopped.

use std::{
    env,
    io::{self, BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use oxccl::{Custom, ErrorKind, SharedBuffer, Sum, op};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::{
    common::{assert_passed, is_rank, outputs, ranks},
    support::{LARGE, TRANSPORTS, assert_fails},
};

/// The ranks of a job over `TRANSPORTS[transport]`.
fn job(size: usize, transport: usize) -> Vec<Command> {
    let mut ranks = ranks(size, |_| Vec::new());
    ranks.iter_mut().for_each(|rank| _ = rank.env("TRANSPORT", transport.to_string()));
    ranks
}

fn config() -> oxccl::Config {
    TRANSPORTS[env::var("TRANSPORT").unwrap().parse::<usize>().unwrap()].config(false)
}

#[test]
fn a_rank_that_is_killed_in_a_call_is_named_by_all_the_others() {
    if is_rank() {
        let world = config().init().unwrap();
        let (mut data, doomed) = (vec![0_u32; LARGE], AtomicBool::new(false));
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
        let mut outputs = outputs(job(5, transport));
        assert_eq!(outputs.remove(2).status.signal(), Some(Signal::KILL.as_raw()));
        outputs.iter().for_each(assert_passed);
    }
}

/// A child that does not outlive a failed test, even if it is stopped.
struct Stopped(Option<Child>);

impl Drop for Stopped {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Rank 0 offers `data`, gives up on rank 1, and uses the buffer for something else.
fn offer_and_give_up(world: oxccl::Communicator, mut data: impl AsMut<[u32]> + Send + 'static) {
    data.as_mut().fill(1);
    let mut failed = world.start(op::broadcast_in_place(data, 0)).unwrap().wait().err().unwrap();
    assert_eq!((failed.error.kind(), failed.error.rank()), (ErrorKind::Timeout, Some(1)));
    failed.buffers.as_mut().fill(2);
    println!("gave up");
    // The buffer stays readable until the reader has ended.
    io::read_to_string(io::stdin()).unwrap();
}

#[test]
fn a_stopped_reader_that_wakes_after_its_peer_gave_up_fails() {
    if is_rank() {
        let is_root = env::var("RANK").unwrap() == "0";
        let world = config().set("TIMEOUT", if is_root { "2" } else { "60" }).init().unwrap();
        let mut data = vec![0_u32; LARGE];
        world.broadcast_in_place(&mut data, 0).unwrap();
        if !is_root {
            // A signal to the whole process would let this thread run on for a moment.
            // SAFETY: this signal runs no handler.
            assert_eq!(unsafe { libc::raise(libc::SIGSTOP) }, 0);
            let outcome = world.broadcast_in_place(&mut data, 0);
            assert_fails(outcome, ErrorKind::Timeout, &["waiting for rank 1"]);
        } else if env::var("BUFFER").unwrap() == "shared" {
            offer_and_give_up(world, SharedBuffer::zeroed(LARGE).unwrap());
        } else {
            offer_and_give_up(world, data);
        }
        return;
    }
    for buffer in ["private", "shared"] {
        let mut ranks = job(2, 0);
        let mut root = ranks[0].env("BUFFER", buffer).stdin(Stdio::piped()).spawn().unwrap();
        let mut reader = Stopped(Some(ranks[1].spawn().unwrap()));
        let pid = Pid::from_child(reader.0.as_ref().unwrap());
        assert!(waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
        let mut lines = BufReader::new(root.stdout.as_mut().unwrap()).lines();
        let gave_up = lines.any(|line| line.unwrap().ends_with("gave up"));
        kill_process(pid, Signal::CONT).unwrap();
        let reader = reader.0.take().unwrap().wait_with_output().unwrap();
        assert_passed(&root.wait_with_output().unwrap());
        assert!(gave_up);
        assert_passed(&reader);
    }
}
