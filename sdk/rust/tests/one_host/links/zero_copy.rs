//! A zero-copy reader finds out when the sender has revoked its buffer.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use oxccl::{Custom, ErrorKind, SharedBuffer, Sum};

use crate::{
    common::{TestTransport, threads},
    support::{Latch, assert_fails},
};

/// Rank 1 stands still in its operator, where no control message reaches it, with the last of rank
/// 0's buffer in view. Rank 0 gives up meanwhile, so only `ValidFlag` can fail the call.
fn assert_late_reader_fails<B: AsRef<[u32]>>(make: impl Fn(usize) -> B + Sync) {
    const LEN: usize = 8000;
    let latch = Latch::default();
    let is_first = AtomicBool::new(true);
    let stalling = |a: u32, b: u32| {
        if is_first.swap(false, Relaxed) {
            latch.signal();
            latch.wait(2);
        }
        a + b
    };
    let config = TestTransport::P2p.config(false).set("ALGO", "direct").set("CHUNK_BYTES", "65536");
    threads(&config, 2, |world| {
        let input = make(LEN);
        let mut output = vec![0; LEN];
        std::thread::scope(|scope| {
            if world.rank() == 0 {
                scope.spawn(|| {
                    latch.wait(1);
                    world.abort();
                    latch.signal();
                });
            }
            let outcome = world.reduce(input.as_ref(), &mut output, Custom::ordered(stalling), 1);
            assert_fails(outcome, ErrorKind::Aborted, &["rank 0"]);
        });
    });
}

#[test]
fn a_zero_copy_read_after_revocation_fails() {
    assert_late_reader_fails(|len| vec![1; len]);
    assert_late_reader_fails(|len| SharedBuffer::zeroed(len).unwrap());
}

/// In a chain, rank 1 reads rank 0's buffer and passes each sum straight on to the root. Both stand
/// still in their operators while rank 0 gives up, so no control message can keep the root from the
/// last sums.
#[test]
fn what_was_read_after_revocation_is_not_forwarded() {
    const SLICE: usize = (32 << 10) / size_of::<u32>();
    let latch = Latch::default();
    let config = TestTransport::Both.config(false).set("ALGO", "ring").set("CHUNK_BYTES", "65536");
    threads(&config, 3, |world| {
        let input = SharedBuffer::zeroed(2 * SLICE).unwrap();
        let mut output = vec![0; 2 * SLICE];
        world.reduce(&input[..], &mut output, Sum, 2).unwrap();
        world.barrier().unwrap();
        let rank = world.rank();
        let sums = AtomicUsize::new(0);
        let stalling = |a: u32, b: u32| {
            if matches!((rank, sums.fetch_add(1, Relaxed)), (1, SLICE) | (2, 0)) {
                latch.signal();
                latch.wait(2 + rank);
            }
            a + b
        };
        std::thread::scope(|scope| {
            if rank == 0 {
                scope.spawn(|| {
                    latch.wait(2);
                    world.abort();
                    latch.signal();
                });
            }
            let outcome = world.reduce(&input[..], &mut output, Custom::commutative(stalling), 2);
            if rank == 1 {
                latch.signal();
            }
            assert_fails(outcome, ErrorKind::Aborted, &["rank 0"]);
        });
    });
}
