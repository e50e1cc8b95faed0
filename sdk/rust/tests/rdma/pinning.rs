//! How often ordinary memory is pinned, and memory that cannot be.

use oxccl::{Communicator, Registered, Sum};

use crate::{
    common::is_rank,
    guest::{self, PACKET, assert_sums, config, job, networks, packets_during},
    support::{pattern, summed},
};

/// The kernel numbers an adapter's regions in turn, so a new region's number shows how many have
/// been made.
fn regions_made(world: &Communicator) -> usize {
    const LEN: usize = 40_001;
    let mut marker = Registered::new(vec![0_u32; LEN]);
    world.broadcast_in_place(&mut marker, 1).unwrap();
    let number = if world.rank() == 0 { guest::regions(4 * LEN)[0] } else { 0 };
    world.barrier().unwrap();
    number
}

#[test]
fn ordinary_memory_is_pinned_for_a_call_and_not_for_each_frame() {
    const LEN: usize = 2 << 20;
    job(&[0, 1].map(|rank| config(rank, 1).set("CHUNK_BYTES", "1048576")), |world| {
        let pins_during = |call: &dyn Fn()| {
            // The first call pins the blocks and the scratch, which then stay pinned.
            call();
            let before = regions_made(&world);
            call();
            regions_made(&world).saturating_sub(before + 1)
        };
        let transfer = pins_during(&|| match world.rank() {
            0 => world.recv(&mut vec![0_u32; LEN], 1, 0).unwrap(),
            _ => world.send(&pattern(0, LEN), 0, 0).unwrap(),
        });
        let gather = pins_during(&|| world.all_gather_in_place(&mut vec![0_u32; LEN]).unwrap());
        if world.rank() == 0 {
            // A buffer is pinned for sending, and again once it is to be written.
            assert!(transfer == 1 && (1..=2).contains(&gather), "{transfer} {gather}");
        }
    });
}

/// Asserts that the only warning of each rank is that it copies buffers, because of `cause`.
fn assert_warned_of_copying(prefix: &[&str], cause: &str) {
    for warnings in guest::warnings_of(prefix) {
        assert_eq!(warnings.len(), 1, "{warnings:#?}");
        assert!(warnings[0].contains("are copied") && warnings[0].contains(cause), "{warnings:#?}");
    }
}

#[test]
fn buffers_beyond_the_limit_on_locked_memory_are_copied_over_rdma() {
    if !is_rank() {
        let confined = ["prlimit", "--memlock=4194304", "setpriv", "--bounding-set=-ipc_lock"];
        return assert_warned_of_copying(&confined, "only 4096 KiB");
    }
    let world = guest::own_config(1).init().unwrap();
    // The first buffer would fit, but would leave no room for the duplicate's connections.
    let mut kept = Registered::new(pattern(world.rank(), 800_000));
    world.all_reduce_in_place(&mut kept, Sum).unwrap();
    assert!(kept[..] == summed(0..2, 800_000));
    let other = world.duplicate_with_private_links().unwrap();
    let [packets, _] = packets_during(|| assert_sums(&other, 1_200_000));
    assert!(packets * PACKET > 4 * 1_200_000, "{packets}");
    assert_eq!([networks(&world), networks(&other)], [["ib"], ["ib"]]);
}
