//! Communicators made from others.

use std::thread;

use oxccl::{Communicator, ErrorKind, Sum, op};

use crate::support::{assert_fails, assert_usable, everywhere, pattern, summed};

/// The rank in `world` of each rank of `part`.
fn members(world: &Communicator, part: &Communicator) -> Vec<usize> {
    let mut members = vec![world.rank(); part.size()];
    part.all_gather_in_place(&mut members).unwrap();
    assert_eq!(members[part.rank()], world.rank());
    members
}

#[test]
fn colors_choose_the_ranks_and_keys_order_them() {
    everywhere(7, |world| {
        let (zero, max) = (Some(0), Some(u32::MAX));
        let color = [zero, max, None, zero, max, zero, Some(5)][world.rank()];
        let key = [i64::MAX, 4, 0, -1, 4, i64::MIN, 0][world.rank()];
        let part = world.split(color, key).unwrap();
        let expected = color.map(|color| match color {
            0 => vec![5, 3, 0],
            5 => vec![6],
            _ => vec![1, 4],
        });
        assert_eq!(part.map(|part| members(&world, &part)), expected);
        assert!(world.split(None, 0).unwrap().is_none());
        assert_usable(&world);
    });
}

#[test]
fn splits_nest() {
    everywhere(8, |world| {
        let (me, mut part) = (world.rank(), world.duplicate().unwrap());
        for size in [4, 2, 1] {
            part = part.split(Some((part.rank() / size) as u32), 0).unwrap().unwrap();
            let first = me / size * size;
            assert_eq!(members(&world, &part), Vec::from_iter(first..first + size));
        }
    });
}

#[test]
fn threads_use_communicators_at_the_same_time() {
    everywhere(4, |world| {
        let me = world.rank();
        let part = |color: usize| world.split(Some(color as u32), 0).unwrap().unwrap();
        let (row, column) = (part(me / 2), part(me % 2));
        thread::scope(|scope| {
            for communicator in [&row, &column, &world] {
                scope.spawn(|| {
                    let members = members(&world, communicator);
                    for len in [1, 50_000, 300].repeat(10) {
                        let mut data = pattern(me, len);
                        communicator.all_reduce_in_place(&mut data, Sum).unwrap();
                        assert!(data == summed(members.iter().copied(), len));
                    }
                });
            }
        });
    });
}

#[test]
fn threads_share_one_communicator_for_messages() {
    everywhere(2, |world| {
        let (world, me, peer) = (&world, world.rank(), 1 - world.rank());
        thread::scope(|scope| {
            for tag in 0..3 {
                scope.spawn(move || {
                    for len in [1, 50_000, 300].repeat(10) {
                        let (input, mut output) = (pattern(tag + me, len), vec![0; len]);
                        world.send_recv(&input, peer, &mut output, peer, tag as u32).unwrap();
                        assert!(output == pattern(tag + peer, len));
                    }
                });
            }
            (0..30).for_each(|_| assert_usable(world));
        });
    });
}

#[test]
fn a_duplicate_has_its_own_messages_and_failures() {
    everywhere(2, |world| {
        let (other, peer) = (world.duplicate().unwrap(), 1 - world.rank());
        assert_eq!((other.rank(), other.size()), (world.rank(), 2));
        let sending = other.start(op::send([1], peer, 0)).unwrap();
        let (mut here, mut there) = ([0], [0]);
        world.send_recv(&[2], peer, &mut here, peer, 0).unwrap();
        other.recv(&mut there, peer, 0).unwrap();
        sending.wait().unwrap();
        assert_eq!((here, there), ([2], [1]));
        world.barrier().unwrap();
        if world.rank() == 0 {
            other.abort();
        }
        assert_fails(other.barrier(), ErrorKind::Aborted, &["rank 0"]);
        assert_usable(&world);
    });
}
