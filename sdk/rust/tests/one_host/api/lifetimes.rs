//! Communicators come and go.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use oxccl::{SharedBuffer, Sum, op};

use crate::{
    common::{config, processes},
    support::{LARGE, assert_usable, on_each_transport, pattern, summed},
};

#[test]
fn ranks_drop_communicators_in_different_orders() {
    on_each_transport(3, |world| {
        let me = world.rank();
        let first = world.duplicate();
        let second = world.duplicate();
        let survivor = world.duplicate();
        let mut all = vec![first.unwrap(), second.unwrap(), world];
        all.iter().for_each(assert_usable);
        all.rotate_left(me);
        drop(all);
        assert_usable(&survivor.unwrap());
    });
}

#[test]
fn what_a_rank_sent_before_it_left_reaches_a_late_peer() {
    for (len, linked) in [(1, false), (1, true), (1000, true), (LARGE, false)] {
        on_each_transport(2, |world| {
            if linked {
                assert_usable(&world);
            }
            let mut data = pattern(world.rank(), len);
            if world.rank() == 0 {
                world.broadcast_in_place(&mut data, 0).unwrap();
                return world.send(&pattern(7, len), 1, 0).unwrap();
            }
            thread::sleep(Duration::from_millis(250));
            world.broadcast_in_place(&mut data, 0).unwrap();
            assert!(data == pattern(0, len));
            world.recv(&mut data, 0, 0).unwrap();
            assert!(data == pattern(7, len));
        });
    }
}

#[test]
fn what_a_process_sent_before_it_ended_reaches_a_late_peer() {
    processes(3, || {
        let world = config().init().unwrap();
        let mut data = pattern(world.rank(), 500);
        if world.rank() != 0 {
            thread::sleep(Duration::from_millis(700));
        }
        world.broadcast_in_place(&mut data, 0).unwrap();
        assert_eq!(data, pattern(0, 500));
    });
}

#[test]
fn messages_that_nobody_receives_do_not_hold_up_a_drop() {
    on_each_transport(2, |world| {
        let peer = 1 - world.rank();
        world.send_recv(&[1], peer, &mut [0], peer, 0).unwrap();
        world.send(&[2], peer, 1).unwrap();
        // A send to a rank that has already left may rightly fail.
        world.barrier().unwrap();
        let start = Instant::now();
        drop(world);
        assert!(start.elapsed() < Duration::from_secs(30), "the drop waited for its deadline");
    });
}

#[test]
fn jobs_leave_no_descriptors_mappings_or_threads() {
    let job = || {
        on_each_transport(3, |world| {
            let other = world.duplicate().unwrap();
            let data = SharedBuffer::from_slice(&pattern(world.rank(), 100_000)).unwrap();
            let request = other.start(op::all_reduce_in_place(data, Sum)).unwrap();
            assert!(*request.wait().unwrap() == summed(0..3, 100_000));
        })
    };
    let held = || {
        let entries = |directory| fs::read_dir(directory).unwrap().count();
        let mappings = fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
        [entries("/proc/self/fd"), entries("/proc/self/task"), mappings]
    };
    processes(1, || {
        // The first job starts what the process keeps for all.
        job();
        let before = held();
        (0..10).for_each(|_| job());
        // Control connections close in the background.
        let deadline = Instant::now() + Duration::from_secs(20);
        while held().iter().zip(before).any(|(&now, before)| now > before) {
            assert!(Instant::now() < deadline, "{before:?} grew to {:?}", held());
            thread::sleep(Duration::from_millis(10));
        }
    });
}
