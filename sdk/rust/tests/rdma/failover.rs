//! Rails that are cut in the middle of an all-reduce.

use std::{
    array,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use oxccl::{Custom, Max};

use crate::{
    common::is_rank,
    guest::{
        self, Cut, PACKET, RestoreRails, SHORT_TIMEOUT, assert_sums, networks, packets_during,
    },
    support::{pattern, summed},
};

/// Numbers in the sum: more than a link has on its way at once.
const LEN: usize = 1 << 20;

const BLOCK: usize = 64;
type Block = [u32; BLOCK];

/// Makes the `cuts` early in an all-reduce. Afterwards the link must be on
/// `network`, with each rail `in_use` or not, and each rank must have been warned, of each
/// rail once at most.
fn assert_survives(cuts: &[Cut], network: &str, in_use: [bool; 2]) {
    if !is_rank() {
        let _repair = RestoreRails;
        for warnings in guest::warnings_of(&[]) {
            assert!((1..=cuts.len()).contains(&warnings.len()), "{warnings:#?}");
            let last = &warnings[warnings.len() - 1];
            assert!(last.contains(&format!("continue over network {network} ")), "{last}");
        }
        return;
    }
    let world = guest::own_config(2).set("IB_TIMEOUT", SHORT_TIMEOUT).init().unwrap();
    assert_sums(&world, 1000);
    assert_eq!(networks(&world), ["ib"]);

    // The operator makes the cuts, so they fall inside the call however fast the rails are.
    let rank = world.rank();
    let added = AtomicUsize::new(0);
    let add = |a: Block, b: Block| {
        if added.fetch_add(1, Relaxed) == LEN / BLOCK / 16 && rank == 0 {
            cuts.iter().for_each(|cut| cut.make());
        }
        array::from_fn(|index| a[index] + b[index])
    };
    let mut data = pattern(rank, LEN);
    world.all_reduce_in_place(data.as_chunks_mut().0, Custom::commutative(add)).unwrap();
    assert!(data == summed(0..2, LEN), "the sum is wrong");
    assert_eq!(networks(&world), [network]);

    let packets = packets_during(|| assert_sums(&world, 1 << 18));
    assert_eq!(packets.map(|count| count * PACKET > 1 << 19), in_use, "{packets:?}");
    world.barrier().unwrap();
}

#[test]
fn the_second_rail_is_unplugged() {
    assert_survives(&[Cut::Unplugged(1)], "ib", [true, false]);
}

#[test]
fn the_first_rail_falls_silent() {
    assert_survives(&[Cut::Silent(0)], "ib", [false, true]);
}

#[test]
fn with_all_rails_cut_it_ends_on_tcp() {
    assert_survives(&[Cut::Unplugged(0), Cut::Unplugged(1)], "socket", [false, false]);
}

#[test]
fn an_outage_of_30_seconds_is_ridden_out_and_a_link_that_left_for_tcp_returns() {
    const OUTAGE: Duration = Duration::from_secs(30);
    if !is_rank() {
        let _repair = RestoreRails;
        guest::warnings_of(&[]);
        return;
    }
    let may_leave = guest::own_config(1).init().unwrap();
    let must_stay = guest::own_config(1).set("NET", "ib").init().unwrap();
    for world in [&may_leave, &must_stay] {
        assert_sums(world, 1000);
        assert_eq!(networks(world), ["ib"]);
    }
    must_stay.barrier().unwrap();
    may_leave.barrier().unwrap();
    let repair = (may_leave.rank() == 0).then(|| {
        Cut::Unplugged(0).make();
        thread::spawn(|| {
            thread::sleep(OUTAGE);
            drop(RestoreRails);
        })
    });
    assert_sums(&may_leave, 1 << 16);
    assert_eq!(networks(&may_leave), ["socket"]);

    // This call can end only once the rail is back.
    assert_sums(&must_stay, 1 << 16);
    repair.into_iter().for_each(|repair| repair.join().unwrap());
    guest::until(|| {
        let mut is_away = [u8::from(networks(&may_leave) != ["ib"])];
        may_leave.all_reduce_in_place(&mut is_away, Max).unwrap();
        (is_away == [0]).then_some(())
    });
    let packets = packets_during(|| assert_sums(&may_leave, 1 << 18));
    assert!(packets[0] * PACKET > 1 << 19, "{packets:?}");
    may_leave.barrier().unwrap();
}
