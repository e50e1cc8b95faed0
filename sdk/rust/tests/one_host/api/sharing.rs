//! Communicators that share a rank's links, and the busy ones that get links of their own.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use oxccl::{Communicator, Custom, ErrorKind, SharedBuffer, Sum, op};

use crate::{
    common::{TestTransport, threads},
    support::{
        LARGE, Latch, assert_fails, assert_usable, on_each_transport, pattern, summed, with_latch,
    },
};

fn duplicates(world: &Communicator, count: usize) -> Vec<Communicator> {
    (0..count).map(|_| world.duplicate().unwrap()).collect()
}

fn assert_sums(ranks: &Communicator, len: usize) {
    let mut data = pattern(ranks.rank(), len);
    ranks.all_reduce_in_place(&mut data, Sum).unwrap();
    assert!(data == summed(0..ranks.size(), len), "{len} elements");
}

#[test]
fn more_busy_communicators_than_get_private_links_are_right_on_every_transport() {
    for (transport, checksum) in TestTransport::ALL.into_iter().zip(["0", "1", "0", "1", "0"]) {
        threads(&transport.config(false).set("CHECKSUM", checksum), 3, |world| {
            let me = world.rank();
            let next = (world.rank() + 1) % 3;
            let previous = (world.rank() + 2) % 3;
            let copies = duplicates(&world, 20);
            for len in [0, 1, 1025, 400_000, 33_000] {
                for copy in &copies {
                    assert_sums(copy, len);
                    for (to, from) in [(next, previous), (me, me)] {
                        let mut output = vec![0; len];
                        copy.send_recv(&pattern(me, len), to, &mut output, from, 0).unwrap();
                        assert!(output == pattern(from, len));
                    }
                }
            }
            let links = copies[19].links();
            assert!(
                links.iter().any(|link| link.peer == next && link.plugin == transport.plugin())
            );
        });
    }
}

#[test]
fn unread_messages_hold_up_no_other_communicator() {
    with_latch(2, |world, latch| {
        let flooded = duplicates(&world, 8);
        let other = world.duplicate().unwrap();
        // Far more than the link holds, and more than any of the streams has credit for.
        let lens = [[1; 200].as_slice(), &[20_000; 4]].concat();
        if world.rank() == 0 {
            let start = |ranks: &Communicator, len| {
                ranks.start(op::broadcast_in_place(pattern(0, len), 0)).unwrap()
            };
            let calls = flooded.iter().flat_map(|ranks| lens.iter().map(|&len| start(ranks, len)));
            let requests = Vec::from_iter(calls);
            // Rank 1 is outside the library, and this must not wait for its receive.
            other.send(&[7], 1, 0).unwrap();
            latch.signal();
            assert_sums(&other, 100_000);
            requests.into_iter().for_each(|request| _ = request.wait().unwrap());
        } else {
            latch.wait(1);
            assert_sums(&other, 100_000);
            let mut got = [0];
            other.recv(&mut got, 0, 0).unwrap();
            assert_eq!(got, [7]);
            for (ranks, &len) in flooded.iter().flat_map(|it| lens.iter().map(move |len| (it, len)))
            {
                let mut data = vec![0; len];
                ranks.broadcast_in_place(&mut data, 0).unwrap();
                assert!(data == pattern(0, len));
            }
        }
    });
}

#[test]
fn aborts_and_mismatches_in_mid_transfer_leave_other_communicators_right() {
    on_each_transport(3, |world| {
        let doomed = duplicates(&world, 20);
        let sound = duplicates(&world, 60);
        thread::scope(|scope| {
            // Each is used too little to leave the shared links.
            scope.spawn(|| sound.iter().for_each(|ranks| assert_sums(ranks, 50_000)));
            for (number, ranks) in doomed.iter().enumerate() {
                let is_culprit = world.rank() == number % 3;
                let is_mismatch = number % 2 == 0;
                let len = 200_000 + usize::from(is_culprit && is_mismatch);
                let request = ranks.start(op::all_reduce_in_place(pattern(0, len), Sum)).unwrap();
                if is_culprit && !is_mismatch {
                    thread::yield_now();
                    ranks.abort();
                }
                let outcome = request.wait().map_err(Into::into).and_then(|_| ranks.barrier());
                let kind = if is_mismatch { ErrorKind::Mismatch } else { ErrorKind::Aborted };
                assert_fails(outcome, kind, &[]);
            }
        });
        assert_sums(&world.duplicate().unwrap(), LARGE);
    });
}

#[test]
fn a_thread_that_is_stuck_in_one_communicators_operator_holds_up_no_other() {
    with_latch(2, |world, latch| {
        let stuck = world.duplicate().unwrap();
        let free = world.duplicate().unwrap();
        let entered = Latch::default();
        let released = Latch::default();
        let has_entered = AtomicBool::new(false);
        let slow_sum = |a: u32, b: u32| {
            if !has_entered.swap(true, Relaxed) {
                entered.signal();
                released.wait(1);
            }
            a + b
        };
        // With its link made, the call stays on its own thread.
        assert_usable(&stuck);
        thread::scope(|scope| {
            scope.spawn(|| {
                stuck.all_reduce_in_place(&mut [1], Custom::commutative(slow_sum)).unwrap()
            });
            entered.wait(1);
            assert_sums(&free, 50_000);
            // Nobody waits for this call until it is over, so the progress thread must be free to
            // run it.
            let request = free.start(op::all_reduce_in_place(pattern(world.rank(), LARGE), Sum));
            let (sender, results) = std::sync::mpsc::channel();
            request.unwrap().on_complete(move |result| sender.send(result).unwrap());
            assert!(results.recv().unwrap().unwrap() == summed(0..2, LARGE));
            latch.signal();
            latch.wait(2);
            released.signal();
        });
    });
}

/// Broadcasts from a shared buffer, and returns whether the transfer was zero-copy. Only a private
/// link does zero-copy.
fn is_zero_copy(ranks: &Communicator, data: &mut [u8]) -> bool {
    let mapped = || ranks.links().iter().map(|link| link.sent.mapped).sum::<u64>();
    let before = mapped();
    ranks.broadcast_in_place(data, 0).unwrap();
    let mut answer = [u8::from(mapped() > before)];
    ranks.all_reduce_in_place(&mut answer, Sum).unwrap();
    answer[0] > 0
}

#[test]
fn a_busy_communicator_takes_the_private_links_of_an_idle_one_which_can_have_them_back() {
    threads(&TestTransport::Both.config(false), 2, |world| {
        let mut data = SharedBuffer::<u8>::zeroed(512 << 10).unwrap();
        let copies = duplicates(&world, 18);
        let mut calls_until_private = |ranks: &Communicator| {
            let calls = (1..5000).find(|_| is_zero_copy(ranks, &mut data));
            assert_sums(ranks, 100_000);
            calls.expect("it stayed on the shared link")
        };
        let calls = Vec::from_iter(copies.iter().map(&mut calls_until_private));
        assert!(calls[..16].iter().all(|calls| (2..=4).contains(calls)), "{calls:?}");
        // Each eviction takes 64 MiB on the shared link. If the first is slow to take effect, the
        // second comes while the same communicator is still waiting.
        assert!(calls[16] > 50 && calls[16] + calls[17] > 100, "{calls:?}");
        assert!(calls_until_private(&copies[0]) > 1, "the first has kept its links");
    });
}

#[test]
fn a_probe_finds_a_message_on_a_shared_link() {
    on_each_transport(3, |world| {
        let reversed = world.subset(&[2, 1, 0]).unwrap();
        if reversed.rank() == 0 {
            reversed.send(&[9], 1, 4).unwrap();
        } else if reversed.rank() == 1 {
            let found =
                std::iter::repeat_with(|| reversed.probe(4).unwrap()).find(|it| !it.is_empty());
            assert_eq!(found, Some(vec![0]));
            reversed.recv(&mut [0], 0, 4).unwrap();
        }
        world.barrier().unwrap();
    });
}

#[test]
fn thousands_of_aborts_at_once_all_arrive_even_at_a_rank_that_makes_the_communicators_later() {
    threads(&TestTransport::Both.config(false), 4, |world| {
        let early = (world.rank() != 0).then(|| duplicates(&world, 2000));
        world.barrier().unwrap();
        if world.rank() == 3 {
            early.iter().flatten().for_each(Communicator::abort);
        }
        world.barrier().unwrap();
        let copies = early.unwrap_or_else(|| duplicates(&world, 2000));
        // Rank 0 has missed most announcements, and learns by asking after half a second.
        for copy in copies.iter().step_by(if world.rank() == 0 { 999 } else { 1 }) {
            assert_fails(copy.barrier(), ErrorKind::Aborted, &["rank 3"]);
        }
        assert_usable(&world.duplicate().unwrap());
    });
}
