//! The fast paths through shared memory are taken, and change no result.

use oxccl::{Communicator, Custom, SharedBuffer, Sum};

use crate::{
    common::{TestTransport, threads},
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
/// frame.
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
fn a_root_copies_for_two_peers_and_three_fetch_for_themselves() {
    for (size, is_fetched) in [(3, false), (4, true)] {
        threads(&TestTransport::Both.config(false).set("ALGO", "direct"), size, |world| {
            let mut data = pattern(world.rank(), LARGE);
            world.broadcast_in_place(&mut data, 0).unwrap();
            assert!(data == pattern(0, LARGE));
            for link in world.links().iter().filter(|_| world.rank() == 0) {
                let sent = (link.sent.read as usize, link.sent.staged as usize);
                let expected = if is_fetched { (4 * LARGE, 0) } else { (0, 4 * LARGE) };
                assert_eq!(sent, expected);
            }
        });
    }
}
