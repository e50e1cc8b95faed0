//! Which memory a network keeps registered, and for how long.

use std::ops::Range;

use oxccl::{Communicator, Registered, SharedBuffer, Sum, op};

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

#[test]
fn ordinary_memory_is_registered_only_while_it_is_in_use() {
    let (log, config) = NetLog::with_config(1, "");
    let buffers = [(); 2].map(|()| std::sync::Mutex::new(vec![0; LEN]));
    threads(&config, 2, |world| {
        let mut data = buffers[world.rank()].lock().unwrap();
        sum(&world, &mut data);
        let [begun, ended] = counts(&log, &addresses(&data));
        assert!(begun > 0 && begun == ended, "{begun} {ended}");
    });
}

/// Asserts that a buffer is registered once for each connection that uses it, until it is dropped.
fn assert_stays_registered<B: AsMut<[u32]> + Send>(make: impl Fn() -> B) {
    for devices in [1, 2] {
        let (log, config) = NetLog::with_config(devices, "");
        let latch = Latch::default();
        let buffers = std::sync::Mutex::new(vec![make(), make()]);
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
