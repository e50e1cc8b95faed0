//! `OXCCL_ENCRYPT=1` encrypts links on every network, also within a host.

use std::thread;

use oxccl::{Reach, Sum};

use super::net_log::NetLog;
use crate::{
    common::{TestTransport, config, threads},
    support::{LARGE, pattern, summed},
};

/// The most plaintext in a record, in elements of one byte.
const RECORD: usize = 65_519;

#[test]
fn every_network_is_encrypted_on_demand_and_none_within_a_host_by_default() {
    for transport in [TestTransport::Socket, TestTransport::Strict] {
        for setting in ["", "1"] {
            threads(&transport.config(false).set("ENCRYPT", setting), 2, |world| {
                let peer = 1 - world.rank();
                let around_records = (1..=2).flat_map(|n| n * RECORD - 1..=n * RECORD + 17);
                for len in [0, 1, 4096, 4097, 1 << 18, 1_000_003].into_iter().chain(around_records)
                {
                    let bytes = |rank| Vec::from_iter((0..len).map(|at| (at * 7 + rank) as u8));
                    let mut data = vec![0xff; len + 32];
                    world.send_recv(&bytes(world.rank()), peer, &mut data[..len], peer, 0).unwrap();
                    assert!(data[..len] == bytes(peer) && data[len..] == [0xff; 32], "{len}");
                }
                assert_eq!(world.links()[0].is_encrypted, setting == "1");
            });
        }
    }
}

#[test]
fn a_plugin_that_changes_a_byte_of_each_connection_changes_no_result() {
    let config = NetLog::with_config(1, "flip=700000").1.set("ENCRYPT", "1").set("NET", "strict");
    threads(&config, 2, |world| {
        let mut data = pattern(world.rank(), LARGE);
        world.all_reduce_in_place(&mut data, Sum).unwrap();
        assert!(data == summed(0..2, LARGE));
    });
}

#[test]
fn ranks_must_agree_on_encryption() {
    let id = config().create_job(Reach::ThisHost).unwrap();
    thread::scope(|scope| {
        for (rank, setting) in ["", "0"].into_iter().enumerate() {
            let id = &id;
            scope.spawn(move || {
                let error = config().set("ENCRYPT", setting).join(id, rank, 2).unwrap_err();
                assert!(error.to_string().contains("OXCCL_ENCRYPT"), "{error}");
            });
        }
    });
}
