//! Which memory a network keeps registered, and for how long.

use std::{ops::Range, sync::Mutex};

use oxccl::{Communicator, Config, Custom, Registered, SharedBuffer, Sum, op};

use super::net_log::NetLog;
use crate::{
    common::threads,
    support::{Latch, pattern, summed},
};

const LEN: usize = 300_000;

fn addresses(data: &[u32]) -> Range<usize> {
    data.as_ptr_range().start.addr()..data.as_ptr_range().end.addr()
}

/// How many registrations of memory in `range` have begun, and how many have ended.
fn counts(log: &NetLog, range: &Range<usize>) -> [usize; 2] {
    ["register", "deregister"]
        .map(|verb| log.lines(verb).iter().filter(|line| range.contains(&line[0])).count())
}

fn sum(world: &Communicator, data: &mut [u32]) {
    data.copy_from_slice(&pattern(world.rank(), data.len()));
    world.all_reduce_in_place(&mut *data, Sum).unwrap();
    assert!(*data == summed(0..world.size(), data.len()));
}

/// Runs two ranks, each with two buffers of `len` elements whose addresses nothing else has had.
fn with_buffers(
    config: &Config,
    len: usize,
    rank: impl Fn(&Communicator, &mut [u32], &mut [u32]) + Sync,
) {
    let buffers = [(); 2].map(|()| Mutex::new([vec![0; len], vec![0; len]]));
    threads(config, 2, |world| {
        let [first, second] = &mut *buffers[world.rank()].lock().unwrap();
        rank(&world, first, second);
    });
}

/// The strict network is one-way, so each rail has one connection out and one in.
#[test]
fn ordinary_memory_is_registered_once_for_a_call_on_each_connection() {
    const LEN: usize = 4 << 20;
    for rails in [1, 4] {
        let (log, config) = NetLog::with_config(rails, "");
        with_buffers(&config.set("CHUNK_BYTES", "1048576"), LEN, |world, first, second| {
            let peer = 1 - world.rank();
            sum(world, first);
            assert_eq!(counts(&log, &addresses(first)), [2 * rails; 2]);
            sum(world, first);
            assert_eq!(counts(&log, &addresses(first)), [4 * rails; 2]);

            // The input of an all-gather in place is a part of its output.
            world.all_gather_in_place(&mut *second).unwrap();
            assert_eq!(counts(&log, &addresses(second)), [2 * rails; 2]);

            world.send_recv(&*first, peer, &mut *second, peer, 0).unwrap();
            assert!(first == second);
            assert_eq!(counts(&log, &addresses(first)), [5 * rails; 2]);
            assert_eq!(counts(&log, &addresses(second)), [3 * rails; 2]);
        });
    }
}

#[test]
fn the_buffers_of_a_small_call_are_copied_and_not_registered() {
    let (log, config) = NetLog::with_config(1, "");
    with_buffers(&config, 32 << 10, |world, first, second| {
        let peer = 1 - world.rank();
        for len in [2 << 10, 32 << 10] {
            sum(world, &mut first[..len]);
            world.send_recv(&first[..len], peer, &mut second[..len], peer, 0).unwrap();
            assert!(first == second);
        }
        assert_eq!([first, second].map(|it| counts(&log, &addresses(it))), [[0; 2]; 2]);
    });
}

#[test]
fn a_failed_call_leaves_nothing_registered() {
    let (log, config) = NetLog::with_config(1, "");
    with_buffers(&config, 4 << 20, |world, first, _| {
        let other = world.duplicate_with_private_links().unwrap();
        let failing = Custom::commutative(|_: u32, _: u32| panic!("it was told to"));
        other.all_reduce_in_place(&mut *first, failing).unwrap_err();
        // A range that outlived its call would be shared with this call, and so would not end.
        sum(world, first);
        let [begun, ended] = counts(&log, &addresses(first));
        assert!(begun >= 2 && begun == ended, "{begun} {ended}");
    });
}

#[test]
fn sends_of_overlapping_parts_of_a_buffer_may_end_in_any_order() {
    const LEN: usize = 1 << 20;
    let (log, config) = NetLog::with_config(1, "");
    threads(&config, 3, |world| {
        let data = &pattern(0, LEN);
        for lens in [[LEN, LEN], [LEN / 2, LEN], [LEN, LEN / 8]] {
            if let Some(len) = world.rank().checked_sub(1).map(|index| lens[index]) {
                let mut received = vec![0; len];
                world.recv(&mut received, 0, 0).unwrap();
                assert!(received == data[..len]);
                continue;
            }
            let world = &world;
            std::thread::scope(|scope| {
                for (peer, len) in (1..).zip(lens) {
                    scope.spawn(move || world.send(&data[..len], peer, 0).unwrap());
                }
            });
        }
    });
    // Each of rank 0's two links has two connections each way, and none was made again.
    assert_eq!(log.lines("connect").len(), 8);
}

#[test]
fn memory_that_cannot_be_registered_is_copied_over_the_same_connections() {
    for rails in [1, 2] {
        let (log, config) = NetLog::with_config(rails, "unpinnable=1000000");
        with_buffers(&config, 1 << 20, |world, first, second| {
            let peer = 1 - world.rank();
            sum(world, first);
            world.send_recv(&*first, peer, &mut *second, peer, 0).unwrap();
            assert!(first == second);
            assert_eq!(world.links()[0].plugin, "strict");
            assert_eq!(counts(&log, &addresses(first)), [0; 2]);
            assert!(log.lines("refuse").iter().any(|line| line[0] == addresses(first).start));
        });
        // Two links, each way, with a connection on each rail and one for acknowledgements.
        assert_eq!(log.lines("connect").len(), 4 * (rails + 1));
        assert_eq!(log.lines("register").len(), log.lines("deregister").len());
    }
}

/// A forked child may lack every page that holds registered memory.
#[test]
fn the_librarys_own_memory_is_registered_in_whole_pages() {
    let page = rustix::param::page_size();
    for algorithm in ["ring", "doubling", "halving"] {
        let (log, config) = NetLog::with_config(1, "");
        let buffers = [(); 3].map(|()| Mutex::new(vec![0; LEN]));
        threads(&config.set("ALGO", algorithm), 3, |world| {
            let mut buffer = buffers[world.rank()].lock().unwrap();
            for ranks in [&world, &world.duplicate().unwrap()] {
                [10, 5001, LEN].into_iter().for_each(|len| sum(ranks, &mut buffer[..len]));
            }
        });
        let buffers = buffers.each_ref().map(|buffer| addresses(&buffer.lock().unwrap()));
        let mut own = log.lines("register");
        own.retain(|line| !buffers.iter().any(|buffer| buffer.contains(&line[0])));
        assert!(own.len() > 6, "{own:?}");
        own.retain(|line| !line.iter().all(|it| it.is_multiple_of(page)));
        assert!(own.is_empty(), "{own:x?}");
    }
}

/// Asserts that a buffer is registered once for each connection that uses it, until it is dropped.
fn assert_stays_registered<B: AsMut<[u32]> + Send>(make: impl Fn() -> B) {
    for devices in [1, 2] {
        let (log, config) = NetLog::with_config(devices, "");
        let latch = Latch::default();
        let buffers = Mutex::new(vec![make(), make()]);
        threads(&config, 2, |world| {
            let mut buffer = buffers.lock().unwrap().pop().unwrap();
            let range = addresses(buffer.as_mut());
            for len in [LEN, LEN, LEN - 1000, LEN] {
                sum(&world, &mut buffer.as_mut()[LEN - len..]);
            }
            assert_eq!(counts(&log, &range), [2 * devices, 0]);
            // Nothing else may be registered at the address until it has been counted.
            latch.signal();
            latch.wait(2);
            drop(buffer);
            assert_eq!(counts(&log, &range), [2 * devices; 2]);
            latch.signal();
            latch.wait(4);
            sum(&world, &mut vec![0; LEN]);
        });
    }
}

#[test]
fn a_shared_buffer_stays_registered_until_it_is_dropped() {
    assert_stays_registered(|| SharedBuffer::zeroed(LEN).unwrap());
}

#[test]
fn a_registered_buffer_stays_registered_until_it_is_dropped() {
    assert_stays_registered(|| Registered::new(vec![0; LEN]));
}

#[test]
fn a_registered_buffer_goes_through_a_request_and_comes_back() {
    threads(&NetLog::with_config(1, "").1, 2, |world| {
        let buffer = Registered::new(pattern(world.rank(), LEN));
        let buffer = world.start(op::all_reduce_in_place(buffer, Sum)).unwrap().wait().unwrap();
        assert!(buffer.into_inner() == summed(0..2, LEN));
    });
}

#[test]
fn only_so_many_registrations_are_kept() {
    // The network ends the process if a connection has too many.
    let (log, config) = NetLog::with_config(1, "");
    threads(&config, 2, |world| {
        let mut buffers: Vec<_> = (0..150).map(|_| Registered::new(vec![0_u32; 2000])).collect();
        for (number, buffer) in (0..).zip(&mut buffers) {
            buffer.fill(number * world.rank() as u32);
            world.broadcast_in_place(&mut *buffer, 1).unwrap();
            assert!(buffer.iter().all(|&value| value == number));
        }
        world.barrier().unwrap();
    });
    assert_eq!(log.lines("register").len(), log.lines("deregister").len());
}

#[test]
fn several_receives_are_posted_at_once() {
    for reduces in [false, true] {
        let (log, config) = NetLog::with_config(1, "");
        threads(&config.set("CHUNK_BYTES", "1048576"), 2, |world| {
            let input = pattern(world.rank(), 1 << 19);
            let mut output = vec![0; 1 << 19];
            match reduces {
                true => world.reduce(&input, &mut output, Sum, 0).unwrap(),
                false => world.broadcast_in_place(&mut output, 1).unwrap(),
            }
        });
        assert!(log.lines("ahead").iter().any(|line| line[0] >= 4), "{reduces}");
    }
}
