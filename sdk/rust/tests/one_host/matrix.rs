//! The collective suite, over rank counts, transports, plugin files and algorithms.
//!
//! By default every case meets every rank count and every transport, and each of those meets the
//! others. `OXCCL_TEST_FULL=1` runs the whole product, at every size.

use oxccl::{Communicator, Sum};

use crate::common::{self, ALGORITHMS, TestTransport, threads};
use crate::suite::{self, CaseSelection};

const RANK_COUNTS: [usize; 10] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 16];

fn is_full() -> bool {
    std::env::var_os("OXCCL_TEST_FULL").is_some()
}

/// A fifth of the cases, a different one for each `turn`.
fn share(turn: usize, seed: usize) -> CaseSelection {
    let of = if is_full() { 1 } else { 5 };
    CaseSelection { part: turn % of, of, every_size: is_full(), seed }
}

/// Asserts which plugins were used, and that data went no way that was turned off.
fn assert_uses(world: &Communicator, transport: TestTransport, loaded: bool) {
    for plugin in world.plugins() {
        assert_eq!(plugin.file.is_some(), loaded || plugin.name == "strict", "{plugin:?}");
    }
    // Whichever algorithms ran, this sends something large and something small to every peer.
    for count in [1, 10_000] {
        let data = oxccl::SharedBuffer::<u32>::zeroed(count * world.size()).unwrap();
        let counts = vec![count; world.size()];
        world.all_to_all_v(&data, &mut data.to_vec(), &counts, &counts).unwrap();
    }
    let links = world.links();
    assert_eq!(links.len(), world.size() - 1);
    for link in links {
        assert_eq!(link.plugin, transport.plugin());
        let lends = matches!(transport, TestTransport::Both | TestTransport::P2p);
        let is_net = matches!(transport, TestTransport::Socket | TestTransport::Strict);
        assert_eq!((link.sent.network > 0, link.sent.staged > 0), (is_net, !is_net), "{link:?}");
        assert_eq!(link.sent.mapped + link.sent.read > 0, lends, "{link:?}");
    }
}

fn every_rank_count(transport: TestTransport) {
    for (position, size) in RANK_COUNTS.into_iter().enumerate() {
        let turn = position + transport as usize;
        for loaded in [false, true].into_iter().filter(|&l| is_full() || l == (turn % 2 == 1)) {
            threads(&transport.config(loaded), size, |world| {
                suite::run(&world, share(turn, turn + size));
                assert_uses(&world, transport, loaded);
            });
        }
    }
}

#[test]
fn shared_memory_with_peer_access() {
    every_rank_count(TestTransport::Both);
}

#[test]
fn shared_memory_alone() {
    every_rank_count(TestTransport::Shm);
}

#[test]
fn peer_access_alone() {
    every_rank_count(TestTransport::P2p);
}

#[test]
fn sockets() {
    every_rank_count(TestTransport::Socket);
}

#[test]
fn a_one_way_network_that_demands_registration() {
    every_rank_count(TestTransport::Strict);
}

#[test]
fn each_transport_between_processes() {
    common::processes(3, || {
        for transport in TestTransport::ALL {
            let loaded = (transport as usize).is_multiple_of(2);
            let world = transport.config(loaded).init().unwrap();
            suite::run(&world, share(transport as usize, 2));
            assert_uses(&world, transport, loaded);
        }
    });
}

#[test]
fn each_algorithm_in_many_small_rounds() {
    for (turn, algorithm) in ALGORITHMS.into_iter().enumerate() {
        for (size, transport, chunk) in [
            (5, TestTransport::Both, "8192"),
            (6, TestTransport::Socket, "65536"),
            (2, TestTransport::Shm, "2048"),
        ] {
            let config = transport.config(false).set("ALGO", algorithm).set("CHUNK_BYTES", chunk);
            let used = threads(&config, size, |world| suite::run(&world, share(turn + size, turn)));
            assert!(used[0].contains(algorithm), "{algorithm} never ran: {:?}", used[0]);
        }
    }
}

#[test]
fn each_protocol_carries_every_size() {
    for (turn, protocol) in ["LL", "LL128", "Simple"].into_iter().enumerate() {
        for transport in [TestTransport::Both, TestTransport::Socket] {
            threads(&transport.config(false).set("PROTO", protocol), 3, |world| {
                suite::run(&world, share(turn, 5))
            });
        }
    }
}

#[test]
fn connections_that_keep_being_reset_lose_and_repeat_nothing() {
    for size in [2, 3] {
        let config = TestTransport::Strict.config(false).set("STRICT_FAULT", "reset=300000");
        threads(&config, size, |world| {
            suite::run(&world, share(size, 3));
            let links = world.links();
            assert!(
                links.iter().all(|link| link.plugin == "strict" && link.sent.network > 3_000_000),
                "{links:?}"
            );
        });
    }
}

#[test]
fn a_network_that_cannot_connect_falls_back_to_the_next() {
    threads(&TestTransport::Strict.config(false).set("STRICT_FAULT", "refuse"), 3, |world| {
        suite::run(&world, share(1, 4));
        assert!(world.plugins().iter().any(|plugin| plugin.name == "strict"));
        assert_eq!(
            world.links().iter().map(|link| &link.plugin).collect::<Vec<_>>(),
            ["socket"; 2]
        );
    });
}

/// The sum depends on the order here, so ranks that each added in their own would disagree.
#[test]
fn every_rank_gets_the_same_bits_from_a_sum_that_cancels() {
    let reducing = ["", "oneshot", "twoshot", "binomial", "doubling", "ring", "halving", "tree"];
    for (size, algorithm) in (3..=10).flat_map(|size| reducing.map(|algorithm| (size, algorithm))) {
        let transport = [TestTransport::Both, TestTransport::Socket][size % 2];
        let bits = threads(&transport.config(false).set("ALGO", algorithm), size, |world| {
            let mut bits = Vec::new();
            for (high, low) in
                (0..size * size).map(|i| (i / size, i % size)).filter(|(a, b)| a != b)
            {
                let own = [(high, 1e6), (low, -1e6)].into_iter().find(|&(r, _)| r == world.rank());
                let mut data = vec![own.map_or(0.01_f32, |own| own.1); 2 * size + 1];
                for _again in 0..2 {
                    let mut sums = data.clone();
                    world.all_reduce_in_place(&mut sums, Sum).unwrap();
                    assert!(
                        sums.iter().all(|sum| (sum - 0.01 * (size - 2) as f32).abs() < 0.1),
                        "{sums:?}"
                    );
                    bits.push(sums.iter().map(|sum| sum.to_bits()).collect::<Vec<_>>());
                }
                assert_eq!(bits[bits.len() - 1], bits[bits.len() - 2]);
                world.all_reduce_in_place(&mut data[..1], Sum).unwrap();
                bits.push(vec![data[0].to_bits()]);
            }
            bits
        });
        assert!(
            bits.iter().all(|rank| *rank == bits[0]),
            "{size} ranks differ under {algorithm:?}"
        );
    }
}
