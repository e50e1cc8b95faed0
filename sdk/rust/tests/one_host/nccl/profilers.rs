//! NCCL's own profilers. A process has one mask of events, so each test has a process of its own.

use std::fs;

use tempfile::NamedTempFile;

use super::CPlugin;
use crate::{
    common::{config, processes, threads},
    support::assert_usable,
};

/// The events of rank 0 as they stop, for two all-reduces and a send. Each is its type, its
/// parent's type, and its fields.
fn events(version: u8, mask: i32) -> Vec<String> {
    let log = NamedTempFile::new().unwrap();
    let definitions = [&format!("LOG={:?}", log.path()), &format!("MASK={mask}")[..]];
    let plugin = CPlugin::new("mock_profiler.c", "libnccl-profiler.so", version, &definitions);
    threads(&config().set("PROFILER_PLUGIN", &plugin.file).set("ALGO", "ring"), 2, |world| {
        (0..2).for_each(|_| assert_usable(&world));
        match world.rank() {
            0 => world.send(&[0_f64; 3], 1, 0).unwrap(),
            _ => world.recv(&mut [0_f64; 3], 0, 0).unwrap(),
        }
    });
    plugin.assert_settles("mock_contexts", 0);
    fs::read_to_string(log).unwrap().lines().map(Into::into).collect()
}

#[test]
fn a_profiler_of_any_version_gets_nccls_events_in_nccls_order() {
    processes(1, || {
        for version in 1..=6 {
            let sum = |sequence| match version {
                1 => format!("{sequence} 4 5 3 0 1"),
                _ => format!("{sequence} AllReduce 5 ncclUint32 0 RING"),
            };
            let send = if version == 1 { "6 3 8 1" } else { "Send 3 ncclFloat64 1" };
            let calls = [
                (2, 512, sum(0), "AllReduce 5 ncclUint32"),
                (2, 512, sum(1), "AllReduce 5 ncclUint32"),
                (4, 1024, send.into(), "Send 3 ncclFloat64"),
            ];
            let expected = calls.into_iter().flat_map(|(own, api, fields, api_fields)| {
                let parent = if version >= 5 { api } else { 1 };
                let with_first_versions = [
                    (format!("{api} in 256: {api_fields}"), 5),
                    (format!("{own} in {parent}: {fields}"), 1),
                    ("1 in 0".into(), 1),
                    ("256 in 0".into(), 5),
                    (format!("64 in {own}"), 3),
                ];
                with_first_versions.into_iter().filter(|it| it.1 <= version).map(|it| it.0)
            });
            assert_eq!(events(version, -1), Vec::from_iter(expected), "version {version}");
        }
    });
}

#[test]
fn the_mask_selects_types_and_their_ancestors() {
    processes(1, || {
        assert_eq!(events(4, 0), [""; 0]);
        let of_transfers = events(4, 4).into_iter().filter(|event| event != "1 in 0");
        assert_eq!(Vec::from_iter(of_transfers), ["4 in 1: Send 3 ncclFloat64 1"]);
    });
}
