//! Links over several adapters, and settings that choose among them.

mod common;

use std::fs;

use common::{Transport, threads};
use oxccl::{ErrorKind, Sum};

/// Runs sums of sizes around each count of stripes on the strict network, and returns the bytes
/// that each of its devices sent.
fn bytes_by_device(devices: usize, fault: &str) -> Vec<usize> {
    let tally = tempfile::NamedTempFile::new().unwrap();
    let config = Transport::Strict.config(false).set("STRICT_DEVICES", devices.to_string());
    let config = config.set("CHUNK_BYTES", "400000");
    threads(&config.set("STRICT_FAULT", fault).set("STRICT_TALLY", tally.path()), 3, |world| {
        for len in [1, 2000, 32_767, 32_768, 49_153, 65_536, 65_537, 400_001, 1_500_000] {
            let mut data: Vec<u32> = (0..len).map(|index| index + world.rank() as u32).collect();
            world.all_reduce_in_place(&mut data, Sum).unwrap();
            assert!(data.iter().zip(0..).all(|(&sum, index)| sum == 3 * index + 3), "{len}");
            data.iter_mut().for_each(|value| *value += world.rank() as u32);
            world.broadcast_in_place(&mut data, 1).unwrap();
            assert!(data.iter().zip(0..).all(|(&value, index)| value == 3 * index + 4), "{len}");
        }
        assert!(world.links().iter().all(|link| link.plugin == "strict"));
    });
    let mut bytes = vec![0; devices];
    for line in fs::read_to_string(&tally).unwrap().lines() {
        let (device, sent) = line.split_once(' ').unwrap();
        bytes[device.parse::<usize>().unwrap()] += sent.parse::<usize>().unwrap();
    }
    bytes
}

#[test]
fn every_rail_carries_stripes() {
    for devices in [2, 3, 5] {
        let bytes = bytes_by_device(devices, "");
        assert!(bytes.iter().all(|&sent| sent > 1_000_000), "{bytes:?}");
    }
}

#[test]
fn stripes_outlast_resets() {
    let bytes = bytes_by_device(3, "reset=300000");
    assert!(bytes.iter().all(|&sent| sent > 1_000_000), "{bytes:?}");
}

#[test]
fn a_dead_rail_gives_way_to_a_live_one() {
    for dead in 0..2 {
        let bytes = bytes_by_device(2, &format!("dead={dead}"));
        assert!(bytes[dead] == 0 && bytes[1 - dead] > 1_000_000, "{bytes:?}");
    }
}

#[test]
fn a_pattern_that_matches_nothing_fails_start_up() {
    let error = common::config().set("SOCKET_IFNAME", "=absent0").threads(1).unwrap_err();
    let text = error.to_string();
    assert!(text.contains("\"=absent0\"") && text.contains("lo (127.0.0.1)"), "{text}");
}

#[test]
fn a_bad_topology_file_fails_start_up() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "<system>\n<pci/>").unwrap();
    let error = common::config().set("TOPO_FILE", file.path()).threads(1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Startup);
    let text = error.to_string();
    assert!(text.contains(file.path().to_str().unwrap()) && text.contains("line 2"), "{text}");
}
