//! Communicators made from others.

use std::{thread, time::Duration};

use oxccl::{Communicator, ErrorKind, Sum, op};

use crate::{
    common::{config, threads},
    support::{Latch, assert_fails, assert_usable, on_each_transport, pattern, summed, with_latch},
};

/// The rank in `world` of each rank of `part`.
fn members(world: &Communicator, part: &Communicator) -> Vec<usize> {
    let mut members = vec![world.rank(); part.size()];
    part.all_gather_in_place(&mut members).unwrap();
    assert_eq!(members[part.rank()], world.rank());
    members
}

#[test]
fn colors_choose_the_ranks_and_keys_order_them() {
    on_each_transport(7, |world| {
        let zero = Some(0);
        let max = Some(u32::MAX);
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
    on_each_transport(8, |world| {
        let me = world.rank();
        let mut part = world.duplicate().unwrap();
        for size in [4, 2, 1] {
            part = part.split(Some((part.rank() / size) as u32), 0).unwrap().unwrap();
            let first = me / size * size;
            assert_eq!(members(&world, &part), Vec::from_iter(first..first + size));
        }
    });
}

#[test]
fn threads_use_communicators_at_the_same_time() {
    on_each_transport(4, |world| {
        let me = world.rank();
        let part = |color: usize| world.split(Some(color as u32), 0).unwrap().unwrap();
        let row = part(me / 2);
        let column = part(me % 2);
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
    on_each_transport(2, |world| {
        let (world, me, peer) = (&world, world.rank(), 1 - world.rank());
        thread::scope(|scope| {
            for tag in 0..3 {
                scope.spawn(move || {
                    for len in [1, 50_000, 300].repeat(10) {
                        let input = pattern(tag + me, len);
                        let mut output = vec![0; len];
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
    on_each_transport(2, |world| {
        let other = world.duplicate().unwrap();
        let peer = 1 - world.rank();
        assert_eq!((other.rank(), other.size()), (world.rank(), 2));
        let sending = other.start(op::send([1], peer, 0)).unwrap();
        let mut here = [0];
        let mut there = [0];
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

#[test]
fn duplicates_are_made_without_the_peers_and_pair_up_in_order() {
    with_latch(2, |world, latch| {
        // Rank 1 begins only once rank 0 has made them all, and has sent in each.
        if world.rank() == 1 {
            latch.wait(1);
        }
        let copies = Vec::from_iter((0..300).map(|_| world.duplicate().unwrap()));
        for (number, copy) in copies.iter().enumerate().rev() {
            let mut data = [if world.rank() == 0 { number } else { usize::MAX }];
            copy.broadcast_in_place(&mut data, 0).unwrap();
            assert_eq!(data, [number]);
        }
        latch.signal();
        assert_eq!(world.links(), []);
    });
}

#[test]
fn a_subset_is_made_by_its_members_alone_in_the_order_given() {
    on_each_transport(5, |world| {
        let lists: [&[usize]; 5] = [&[4, 0, 2], &[0, 2, 4], &[4, 0, 2], &[1], &[2, 1]];
        let own = lists.into_iter().filter(|list| list.contains(&world.rank()));
        let parts = Vec::from_iter(own.map(|list| (list, world.subset(list).unwrap())));
        for (list, part) in &parts {
            assert_eq!(members(&world, part), *list);
        }
        // The same list again gives another communicator.
        if let [(_, first), _, (_, again), ..] = &parts[..] {
            first.abort();
            assert_usable(again);
        }
    });
}

#[test]
fn a_wrong_list_of_ranks_is_refused() {
    let ranks = config().threads(3).unwrap();
    for (list, words) in [
        (&[0, 3][..], "there is no rank 3 among 3"),
        (&[1, 0, 1], "rank 1 is listed twice"),
        (&[1, 2], "rank 0 is not listed"),
        (&[], "rank 0 is not listed"),
    ] {
        assert_fails(ranks[0].subset(list), ErrorKind::InvalidArgument, &["subset", words]);
    }
}

#[test]
fn a_duplicate_outlives_an_abort_of_its_parent_that_came_before_a_slow_rank_made_it() {
    with_latch(2, |world, latch| {
        if world.rank() == 1 {
            latch.wait(1);
            // The abort has time to arrive, though the result must not depend on that.
            thread::sleep(Duration::from_millis(50));
        }
        let copy = world.duplicate().unwrap();
        if world.rank() == 0 {
            world.abort();
            latch.signal();
        }
        assert_usable(&copy);
        assert_fails(world.barrier(), ErrorKind::Aborted, &["rank 0"]);
        assert_fails(world.duplicate(), ErrorKind::Aborted, &["rank 0"]);
    });
}

#[test]
fn a_rank_that_will_never_make_a_communicator_is_named_before_the_timeout() {
    for (aborts, kind, why) in
        [(true, ErrorKind::Aborted, "has failed"), (false, ErrorKind::PeerGone, "has dropped")]
    {
        let latch = Latch::default();
        threads(&config(), 2, |world| {
            let parent = world.duplicate().unwrap();
            if world.rank() == 1 {
                // Rank 0 first hears that it has not made the child yet.
                thread::sleep(Duration::from_millis(700));
                let _kept = aborts.then_some(parent).inspect(Communicator::abort);
                return latch.wait(1);
            }
            let words = ["rank 1 on", "will never make this communicator", why];
            let error = assert_fails(parent.duplicate().unwrap().barrier(), kind, &words);
            assert_eq!(error.rank(), Some(1));
            latch.signal();
        });
    }
}

#[test]
fn a_timeout_says_which_rank_has_not_made_the_communicator() {
    let ranks = config().set("TIMEOUT", "1").threads(12).unwrap();
    let made = ranks.iter().filter(|world| world.rank() != 5);
    let copies = Vec::from_iter(made.map(|world| world.duplicate().unwrap()));
    let words = ["rank 5 on", "(not arrived: has not made this communicator)"];
    assert_fails(copies[0].barrier(), ErrorKind::Timeout, &words);
}
