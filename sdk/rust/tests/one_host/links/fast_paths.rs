//! The fast paths through shared memory are taken, and change no result.

use std::{thread, time::Duration};

use oxccl::{Communicator, Custom, SharedBuffer, Sum};

use crate::{
    common::{TestTransport, processes, threads},
    support::{LARGE, pattern, summed},
};

/// Enough elements for an output to be written past the cache, in blocks that are no whole number
/// of vectors among 2 or 3 ranks.
const HUGE: usize = 6 * 350_003;

/// What `call` writes in `len` elements that start between two vectors. It must write no others.
fn written(len: usize, call: impl FnOnce(&mut [u32]) -> oxccl::Result<()>) -> Vec<u32> {
    let mut room = vec![u32::MAX; len + 2];
    call(&mut room[1..=len]).unwrap();
    assert_eq!([room[0], room[len + 1]], [u32::MAX; 2]);
    room[1..=len].to_vec()
}

fn assert_huge_calls_are_right(world: &Communicator) {
    let rank = world.rank();
    let size = world.size();
    let inputs: Vec<_> = (0..size).map(|rank| pattern(rank, HUGE)).collect();
    let input = &inputs[rank][..];
    let sum = summed(0..size, HUGE);
    let block = HUGE / size;
    let own = rank * block..(rank + 1) * block;
    let blocks = |range: std::ops::Range<usize>| {
        inputs.iter().map(|input| &input[range.clone()]).collect::<Vec<_>>().concat()
    };
    assert!(written(HUGE, |output| world.all_reduce(input, output, Sum)) == sum);
    assert!(written(HUGE, |output| world.reduce(input, output, Sum, 1)) == sum || rank != 1);
    assert!(written(HUGE, |output| world.broadcast(input, output, 1)) == inputs[1]);
    assert!(written(block, |output| world.reduce_scatter(input, output, Sum)) == sum[own.clone()]);
    assert!(written(HUGE, |output| world.all_gather(&input[..block], output)) == blocks(0..block));
    assert!(written(HUGE, |output| world.all_to_all(input, output)) == blocks(own));
}

#[test]
fn outputs_too_large_for_the_cache_are_right() {
    for (size, transport) in
        [(2, TestTransport::Both), (3, TestTransport::Both), (2, TestTransport::P2p)]
    {
        threads(&transport.config(false), size, |world| assert_huge_calls_are_right(&world));
    }
}

/// A repeated call whose messages are one frame each runs in one pass. It must become an ordinary
/// call where a rank is late, has no buffer to send in, or sends from a shared buffer.
#[test]
fn repeated_calls_of_one_frame_a_message_are_right() {
    for (size, algorithms) in
        [(2, "direct,twoshot"), (2, "ring"), (3, "direct,twoshot"), (4, "halving,direct")]
    {
        threads(&TestTransport::Both.config(false).set("ALGO", algorithms), size, |world| {
            let rank = world.rank();
            for (block, call) in [3, 1024, 1025, 5001, 8192, 8193]
                .into_iter()
                .flat_map(|it| (0..24).map(move |call| (it, call)))
            {
                let all = |rank| pattern(rank + call, size * block);
                let (private, own) = (all(rank), rank * block..(rank + 1) * block);
                let shared = SharedBuffer::from_slice(&private).unwrap();
                let input: &[u32] = if (call + rank) % 5 == 0 { &shared } else { &private };
                if call % 11 == rank {
                    thread::sleep(Duration::from_millis(1));
                }
                let blocks =
                    Vec::from_iter((0..size).flat_map(|from| all(from)[own.clone()].to_vec()));
                assert!(written(size * block, |output| world.all_to_all(input, output)) == blocks);
                let sums = summed(call..call + size, size * block);
                assert!(
                    written(block, |output| world.reduce_scatter(input, output, Sum)) == sums[own]
                );
                assert!(
                    written(size * block, |output| world.all_reduce(input, output, Sum)) == sums
                );
                // The root keeps giving buffers away, until it has to send from its pool.
                for _ in 0..4 {
                    assert!(
                        written(block, |output| world.broadcast(&input[..block], output, 0))
                            == all(0)[..block]
                    );
                }
            }
        });
    }
}

/// Sums elements of `N` words, in place.
fn assert_sums_arrays<const N: usize>(world: &Communicator) {
    let mut data = pattern(world.rank(), 100_000 / N * N);
    let add = |a: [u32; N], b: [u32; N]| std::array::from_fn(|i| a[i] + b[i]);
    world.all_reduce_in_place(data.as_chunks_mut().0, Custom::commutative(add)).unwrap();
    assert!(data == summed(0..world.size(), data.len()), "elements of {N} words");
}

#[test]
fn a_relayed_reduction_takes_elements_of_any_size() {
    for (size, algorithm) in [(2, "twoshot"), (3, "twoshot"), (3, "ring"), (4, "halving")] {
        threads(&TestTransport::Both.config(false).set("ALGO", algorithm), size, |world| {
            assert_sums_arrays::<3>(&world);
            assert_sums_arrays::<600>(&world);
            assert_sums_arrays::<1024>(&world);
            assert_eq!(world.latest_algorithm().unwrap(), algorithm);
        });
    }
}

/// A result this large would be sent zero-copy from a shared buffer, were it not already in a
/// frame. The first call has no links yet on which to grant its output.
#[test]
fn a_result_is_reduced_straight_into_its_frames() {
    threads(&TestTransport::Both.config(false).set("ALGO", "twoshot"), 2, |world| {
        let mut data = SharedBuffer::from_slice(&pattern(world.rank(), HUGE)).unwrap();
        let mut sum = SharedBuffer::zeroed(HUGE).unwrap();
        world.all_reduce(&data, &mut sum, Sum).unwrap();
        assert!(world.links()[0].sent.staged > 0, "{:?}", world.links());
        world.all_reduce_in_place(&mut data, Sum).unwrap();
        assert!(*sum == summed(0..2, HUGE) && *data == *sum);
    });
}

#[test]
fn a_root_copies_its_blocks_for_two_peers_and_three_fetch_their_own() {
    for (size, is_fetched) in [(3, false), (4, true)] {
        threads(&TestTransport::Both.config(false).set("ALGO", "direct"), size, |world| {
            let blocks = pattern(0, size * LARGE);
            let own = written(LARGE, |output| world.scatter(&blocks, output, 0));
            assert!(own == blocks[world.rank() * LARGE..][..LARGE]);
            for link in world.links().iter().filter(|_| world.rank() == 0) {
                let sent = (link.sent.read as usize, link.sent.staged as usize);
                let expected = if is_fetched { (4 * LARGE, 0) } else { (0, 4 * LARGE) };
                assert_eq!(sent, expected);
            }
        });
    }
}

#[test]
fn bytes_for_several_peers_are_copied_once() {
    let multicast = |world: &Communicator| {
        Vec::from_iter(world.links().iter().map(|link| link.sent.multicast as usize))
    };
    threads(&TestTransport::Both.config(false).set("ALGO", "direct,twoshot"), 4, |world| {
        // Each part is a whole number of slices, so no tail is short enough to be sent separately.
        const COUNT: usize = 1 << 18;
        let mut data = pattern(world.rank(), COUNT);
        world.all_reduce_in_place(&mut data, Sum).unwrap();
        assert!(data == summed(0..4, COUNT));
        assert_eq!(multicast(&world), [4 * COUNT / 4; 3]);
        let mut data = pattern(world.rank(), COUNT);
        world.broadcast_in_place(&mut data, 2).unwrap();
        assert!(data == pattern(2, COUNT));
        assert_eq!(multicast(&world), [COUNT + if world.rank() == 2 { 4 * COUNT } else { 0 }; 3]);
    });
}

/// Sums `count` elements that start `shift` into shared buffers, and returns the bytes that this
/// rank copied for its peers meanwhile.
fn staged_by_shared_sums(world: &Communicator, shift: usize, count: usize) -> usize {
    let staged = || world.links().iter().map(|link| link.sent.staged as usize).sum::<usize>();
    let padded =
        |elements: Vec<u32>| [vec![u32::MAX; shift], elements, vec![u32::MAX; 2000]].concat();
    let mut data = SharedBuffer::from_slice(&padded(pattern(world.rank(), count))).unwrap();
    let mut sums = SharedBuffer::from_slice(&padded(vec![0; count])).unwrap();
    let before = staged();
    world.all_reduce(&data[shift..][..count], &mut sums[shift..][..count], Sum).unwrap();
    world.all_reduce_in_place(&mut data[shift..][..count], Sum).unwrap();
    assert!(*sums == padded(summed(0..world.size(), count)) && *data == *sums, "{shift} {count}");
    staged() - before
}

/// It has a process of its own, since a rank grants nothing once another test has started a network
/// that registers memory.
#[test]
fn peers_write_their_sums_into_the_whole_pages_of_a_shared_output() {
    processes(1, || {
        for size in [2, 3, 5] {
            threads(&TestTransport::Both.config(false).set("ALGO", "twoshot"), size, |world| {
                // A call grants memory only on links that exist when it starts.
                staged_by_shared_sums(&world, 0, 30_000);
                assert_eq!(staged_by_shared_sums(&world, 0, size << 14), 0);
                for (shift, count) in [(1, 6001), (1023, 100_003), (5, HUGE)] {
                    staged_by_shared_sums(&world, shift, count);
                }
                assert_ranks_may_differ_in_their_buffers(&world);
            });
        }
    });
}

fn assert_ranks_may_differ_in_their_buffers(world: &Communicator) {
    let mut shared = SharedBuffer::zeroed(LARGE).unwrap();
    let mut private = vec![0; LARGE];
    for is_shared in 0..8 {
        let data: &mut [u32] =
            if is_shared >> (world.rank() % 3) & 1 == 1 { &mut shared } else { &mut private };
        data.copy_from_slice(&pattern(world.rank(), LARGE));
        world.all_reduce_in_place(data, Sum).unwrap();
        assert!(*data == summed(0..world.size(), LARGE), "{is_shared:b}");
    }
}

/// The count from one rank to another in a call: none, or enough for a slot, a frame or many
/// rounds.
fn changing_count(call: usize, from: usize, to: usize) -> usize {
    const COUNTS: [usize; 7] = [0, 1, 24, 25, 1024, 1025, 90_001];
    COUNTS[(call * (2 * from + 1) + call / 7 * (to + 1) + to)
        % if call.is_multiple_of(3) { 7 } else { 5 }]
}

#[test]
fn one_schedule_serves_uneven_calls_whatever_their_counts() {
    for (size, transport) in [
        (1, TestTransport::Both),
        (2, TestTransport::Both),
        (3, TestTransport::Both),
        (3, TestTransport::P2p),
    ] {
        threads(&transport.config(false), size, |world| {
            let rank = world.rank();
            for call in 0..100 {
                let block = |from, to| pattern(from * size + to, changing_count(call, from, to));
                let sent = Vec::from_iter((0..size).map(|to| block(rank, to)));
                let received = Vec::from_iter((0..size).map(|from| block(from, rank)));
                let [sends, receives] =
                    [&sent, &received].map(|blocks| Vec::from_iter(blocks.iter().map(Vec::len)));
                let (input, expected) = (sent.concat(), received.concat());
                let root = call % size;
                let all = written(expected.len(), |output| {
                    world.all_to_all_v(&input, output, &sends, &receives)
                });
                assert!(all == expected, "call {call}");
                let gathered = written(expected.len(), |output| {
                    world.gather_v(&sent[root], output, &receives, root)
                });
                assert!(gathered == expected || rank != root, "call {call}");
                let own =
                    written(receives[root], |output| world.scatter_v(&input, output, &sends, root));
                assert!(own == received[root], "call {call}");
            }
        });
    }
}
