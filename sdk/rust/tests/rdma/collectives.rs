//! Jobs on healthy rails.

use std::{ptr, slice};

use oxccl::{Registered, SharedBuffer};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::{
    guest::{PACKET, assert_sums, config, counter, job, networks, packets_during, regions},
    suite::{self, CaseSelection},
    support::pattern,
};

#[test]
fn every_collective_at_2_to_4_ranks_is_carried_by_rdma() {
    for size in 2..=4 {
        let configs = Vec::from_iter((0..size).map(|rank| config(rank, 1)));
        let mut sent = 0;
        let [packets, _] = packets_during(|| {
            let bytes = job(&configs, |world| {
                suite::run_as::<i64>(
                    &world,
                    CaseSelection { part: 0, of: 1, every_size: false, seed: size },
                );
                assert_eq!(networks(&world), vec!["ib"; size - 1]);
                world.links().iter().map(|link| link.sent.network).sum::<u64>()
            });
            sent = bytes.iter().sum();
        });
        assert!(sent > 1 << 20 && packets * PACKET >= sent, "{packets} packets, {sent} bytes");
    }
    assert_eq!(counter(0, "rcvd_rnr_err"), 0, "a receiver was overrun");
}

#[test]
fn duplicates_share_a_link_over_rdma_and_a_busy_one_gets_its_own() {
    job(&[0, 1].map(|rank| config(rank, 1)), |world| {
        let copies = [(); 3].map(|()| world.duplicate().unwrap());
        for len in [1, 1000, 50_000] {
            copies.iter().for_each(|copy| assert_sums(copy, len));
        }
        (0..2).for_each(|_| assert_sums(&copies[0], 1 << 19));
        assert!(copies.iter().all(|copy| networks(copy) == ["ib"]));
    });
}

#[test]
fn two_rails_share_large_messages() {
    let configs = [0, 1].map(|rank| config(rank, 2).set("IB_QPS_PER_CONNECTION", ["2", "4"][rank]));
    let packets = packets_during(|| drop(job(&configs, |world| assert_sums(&world, 1 << 19))));
    // Each rank sends 2 MiB.
    assert!(packets.iter().all(|count| count * PACKET > 3 << 19), "{packets:?}");
}

#[test]
fn ranks_with_and_without_rdma_share_a_communicator() {
    let configs = [config(0, 1), config(1, 1), config(2, 1).set("IB_DISABLE", "1")];
    let networks = job(&configs, |world| {
        let input = pattern(0, 30_000);
        let mut output = vec![0; 30_000];
        world.all_to_all(&input, &mut output).unwrap();
        let own = &input[world.rank() * 10_000..][..10_000];
        assert!(output.chunks(10_000).all(|block| block == own));
        assert_sums(&world, 100_000);
        networks(&world)
    });
    assert_eq!(networks, [["ib", "socket"], ["ib", "socket"], ["socket", "socket"]]);
}

#[test]
fn a_kept_buffer_is_pinned_once_for_all_peers_and_calls_until_it_is_dropped() {
    const LEN: usize = 150_001;
    job(&[config(0, 1), config(1, 1), config(3, 1)], |world| {
        for is_shared in [false, true] {
            if world.rank() > 0 {
                (0..2).for_each(|round| world.send(&pattern(round, LEN), 0, 0).unwrap());
                world.barrier().unwrap();
                continue;
            }
            let mut buffer: Box<dyn AsMut<[u32]>> = match is_shared {
                true => Box::new(SharedBuffer::from_slice(&vec![0; LEN]).unwrap()),
                false => Box::new(Registered::new(vec![0; LEN])),
            };
            let pinned = [(0, 1), (0, 2), (1, 1), (1, 2)].map(|(round, peer)| {
                world.recv((*buffer).as_mut(), peer, 0).unwrap();
                assert!(*(*buffer).as_mut() == pattern(round, LEN));
                regions(4 * LEN)
            });
            assert!(pinned.iter().all(|now| now.len() == 1 && *now == pinned[0]), "{pinned:?}");
            drop(buffer);
            assert_eq!(regions(4 * LEN), [0; 0]);
            world.barrier().unwrap();
        }
    });
}

/// Each round has new pages at the same address, and the sender's are read-only.
#[test]
fn a_buffer_may_take_the_address_of_one_that_was_freed() {
    const LEN: usize = 1 << 17;
    job(&[config(0, 1), config(1, 1)], |world| {
        let mut start = ptr::null_mut();
        let mut flags = MapFlags::PRIVATE;
        for round in 0..3 {
            // SAFETY: the pages are this thread's, and replace only those of the last round.
            let data = unsafe {
                start =
                    mm::mmap_anonymous(start, 4 * LEN, ProtFlags::READ | ProtFlags::WRITE, flags)
                        .unwrap();
                slice::from_raw_parts_mut(start.cast::<u32>(), LEN)
            };
            flags |= MapFlags::FIXED;
            if world.rank() == 0 {
                data.copy_from_slice(&pattern(round, LEN));
                // SAFETY: they are not written again.
                unsafe { mm::mprotect(start, 4 * LEN, MprotectFlags::READ) }.unwrap();
                world.send(data, 1, 0).unwrap();
            } else {
                world.recv(data, 0, 0).unwrap();
                assert!(*data == pattern(round, LEN), "round {round}");
            }
        }
        assert_eq!(networks(&world), ["ib"]);
    });
}

#[test]
fn rdma_is_encrypted_only_on_demand() {
    for setting in ["", "1"] {
        let configs = [0, 1].map(|rank| config(rank, 2).set("ENCRYPT", setting));
        job(&configs, |world| {
            [1, 1100, 16_380, 300_000].into_iter().for_each(|len| assert_sums(&world, len));
            assert_eq!(networks(&world), ["ib"]);
            assert_eq!(world.links()[0].is_encrypted, setting == "1");
        });
    }
}
