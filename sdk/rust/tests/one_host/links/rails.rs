//! Links over several adapters, some of which fail, and settings that choose among them.

use std::{env, fs, thread};

use oxccl::{Communicator, ErrorKind, Reach, Sum};

use super::net_log::NetLog;
use crate::{
    common::{self, assert_all_passed, is_rank, threads},
    support::{assert_fails, assert_usable},
};

/// Sums and broadcasts of sizes around each count of stripes. A part that was lost, repeated or
/// reduced twice would show.
fn calls(world: &Communicator) {
    let rank = world.rank() as u32;
    let size = world.size() as u32;
    for len in [1, 2000, 32_767, 32_768, 49_153, 65_536, 65_537, 400_001, 1_000_000] {
        let sum = |index| size * index + size * (size - 1) / 2;
        let mut data: Vec<u32> = (0..len).map(|index| index + rank).collect();
        world.all_reduce_in_place(&mut data, Sum).unwrap();
        assert!(data.iter().copied().eq((0..len).map(sum)), "{len}");
        data.iter_mut().for_each(|value| *value += rank);
        world.broadcast_in_place(&mut data, 1).unwrap();
        assert!(data.iter().copied().eq((0..len).map(|index| sum(index) + 1)), "{len}");
    }
}

/// Makes the calls on 3 ranks, whose links must end on `plugin`, and returns the bytes that each of
/// the strict network's devices was given.
fn bytes_by_device(devices: usize, fault: &str, plugin: &str) -> Vec<usize> {
    let (log, config) = NetLog::with_config(devices, fault);
    threads(&config.set("CHUNK_BYTES", "700000"), 3, |world| {
        calls(&world);
        assert!(world.links().iter().all(|link| link.plugin == plugin), "{:?}", world.links());
    });
    (0..devices).map(|device| log.sent(device)).collect()
}

#[test]
fn every_rail_carries_stripes() {
    for devices in [2, 3, 5] {
        let bytes = bytes_by_device(devices, "", "strict");
        assert!(bytes.iter().all(|&sent| sent > 1_000_000), "{bytes:?}");
    }
}

#[test]
fn stripes_survive_resets() {
    let bytes = bytes_by_device(3, "reset=300000", "strict");
    assert!(bytes.iter().all(|&sent| sent > 1_000_000), "{bytes:?}");
}

#[test]
fn a_rail_that_is_dead_from_the_start_falls_back_to_the_others() {
    for dead in 0..3 {
        let mut bytes = bytes_by_device(3, &format!("dead={dead}"), "strict");
        assert_eq!(bytes.remove(dead), 0);
        assert!(bytes.iter().all(|&sent| sent > 10_000_000), "{bytes:?}");
    }
}

/// Runs `job` with each fault in a process of its own, and returns the warnings of each.
fn warnings(faults: &[&str], job: impl Fn(&str)) -> Vec<Vec<String>> {
    if is_rank() {
        job(&env::var("FAULT").unwrap());
        return Vec::new();
    }
    let mut jobs = common::ranks(faults.len(), |_| Vec::new());
    jobs.iter_mut().zip(faults).for_each(|(job, fault)| _ = job.env("FAULT", fault));
    let outputs = common::outputs(jobs);
    assert_all_passed(&outputs);
    let lines = |text: &str| {
        text.lines()
            .filter_map(|line| line.strip_prefix("oxccl: warning: "))
            .map(Into::into)
            .collect()
    };
    outputs.iter().map(|output| lines(&String::from_utf8_lossy(&output.stderr))).collect()
}

/// Asserts that each of 3 ranks warned once, in these words.
#[track_caller]
fn assert_each_warned(warnings: &mut [String], words: &[&str]) {
    warnings.sort();
    assert_eq!(warnings.len(), 3, "{warnings:#?}");
    for (rank, warning) in warnings.iter().enumerate() {
        assert!(warning.starts_with(&format!("rank {rank} on ")), "{warnings:#?}");
        assert!(words.iter().all(|word| warning.contains(word)), "{warning}");
    }
}

#[test]
fn when_a_rail_is_cut_the_others_take_its_traffic_whoever_sees_an_error() {
    let faults = ["loud=0", "loud=2", "sender=1", "receiver=0", "silent=0", "silent=2"];
    let job = |fault: &str| {
        let mut bytes = bytes_by_device(3, fault, "strict");
        let cut = bytes.remove(fault.split_once('=').unwrap().1.parse().unwrap());
        assert!(cut > 1_000_000 && bytes.iter().all(|&sent| sent > 2 * cut), "{cut} {bytes:?}");
    };
    for (mut warnings, fault) in warnings(&faults, job).into_iter().zip(faults) {
        let (sign, device) = fault.split_once('=').unwrap();
        let failed = format!("since network strict on strict{device} to strict{device} failed");
        let reason = if sign == "silent" { "did not arrive" } else { "the cable was cut" };
        assert_each_warned(&mut warnings, &[&failed]);
        assert!(warnings.iter().any(|warning| warning.contains(reason)), "{warnings:#?}");
    }
}

#[test]
fn when_all_rails_are_cut_the_next_network_takes_over() {
    let faults = ["loud=0,1", "sender=0,1", "receiver=0,1", "silent=0,1"];
    let job = |fault: &str| {
        let bytes = bytes_by_device(2, fault, "socket");
        assert!(bytes.iter().sum::<usize>() > 1_000_000, "{bytes:?}");
    };
    for mut warnings in warnings(&faults, job) {
        let words =
            ["continue over network socket", "on strict0, strict1 to strict0, strict1 failed"];
        assert_each_warned(&mut warnings, &words);
    }
}

#[test]
fn a_network_that_panics_is_not_asked_again() {
    let job = |fault: &str| {
        let (log, config) = NetLog::with_config(2, fault);
        threads(&config, 3, |world| {
            assert_usable(&world);
            world.barrier().unwrap();
            assert_usable(&world.duplicate().unwrap());
            assert!(world.links().iter().all(|link| link.plugin == "socket"));
        });
        assert!((1..=3).contains(&log.lines("connect").len()), "{:?}", log.lines("connect"));
    };
    for mut warnings in warnings(&["panic"], job) {
        assert_each_warned(&mut warnings, &["plugin strict panicked: it was told to"]);
    }
}

#[test]
fn with_no_other_network_the_rails_that_failed_are_named() {
    // The link would go on trying for longer than the timeout, as this may be a short outage.
    let config = NetLog::with_config(2, "loud=0,1").1.set("NET", "strict").set("TIMEOUT", "5");
    threads(&config, 2, |world| {
        let outcome = world.all_reduce_in_place(&mut vec![1_u32; 1 << 20], Sum);
        let words = ["rank 0", "rank 1", "network strict on strict0, strict1", "the cable was cut"];
        assert_fails(outcome, ErrorKind::Transport, &words);
    });
}

/// Makes the calls on two ranks with four adapters each, of which the `nearest` are near the rank.
/// Returns the link's network, and the bytes that each adapter was given.
fn with_nearest(nearest: [&[usize]; 2], cross_nic: &str) -> (String, Vec<usize>) {
    let (log, config) = NetLog::with_config(4, "");
    let config = config.set("STRICT_ROUTED", if cross_nic == "1" { "1" } else { "" });
    let id = &config.create_job(Reach::ThisHost).unwrap();
    let run = |rank: usize| {
        let adapters = |are_near| {
            let chosen = (0..4).filter(|adapter| nearest[rank].contains(adapter) == are_near);
            String::from_iter(chosen.map(|it| format!("<nic><net name='strict{it}'/></nic>")))
        };
        let cores = vec!["ffffffff"; 32].join(",");
        let near = format!("<cpu numaid='0' affinity='{cores}'>{}</cpu>", adapters(true));
        let far = format!("<cpu numaid='1' affinity='0'>{}</cpu>", adapters(false));
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, format!("<system>{near}{far}</system>")).unwrap();
        let config = config.clone().set("TOPO_FILE", file.path()).set("CROSS_NIC", cross_nic);
        let world = config.join(id, rank, 2).unwrap();
        calls(&world);
        world.links().remove(0).plugin
    };
    let plugin = thread::scope(|scope| {
        scope.spawn(|| run(1));
        run(0)
    });
    (plugin, (0..4).map(|device| log.sent(device)).collect())
}

#[test]
fn like_rails_meet_although_the_ranks_are_near_different_adapters() {
    for (nearest, cross_nic, used) in [
        ([&[3][..], &[0]], "", [false, false, false, true]),
        ([&[2, 3], &[0, 1]], "0", [false, false, true, true]),
        ([&[0, 1], &[1, 2]], "2", [false, true, false, false]),
    ] {
        let (plugin, bytes) = with_nearest(nearest, cross_nic);
        assert_eq!(plugin, "strict");
        assert!(bytes.iter().map(|&sent| sent > 0).eq(used), "{bytes:?}");
    }
}

#[test]
fn ranks_that_may_cross_rails_each_use_their_nearest_adapter() {
    let (plugin, bytes) = with_nearest([&[3], &[0]], "1");
    assert_eq!(plugin, "strict");
    assert!(bytes.iter().map(|&sent| sent > 0).eq([true, false, false, true]), "{bytes:?}");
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

#[test]
fn a_send_that_is_delivered_but_never_completes_is_redialled_and_the_network_is_named() {
    let job = |fault: &str| {
        let (_log, config) = NetLog::with_config(1, fault);
        threads(&config, 2, |world| {
            (0..40).for_each(|_| assert_usable(&world));
            calls(&world);
        });
    };
    for warnings in warnings(&["stuck=100"], job) {
        let cause =
            "network strict on strict0 to strict0 delivered a send, but did not complete it";
        assert!(matches!(warnings.len(), 1 | 2), "{warnings:#?}");
        assert!(warnings.iter().all(|warning| warning.contains(cause)), "{warnings:#?}");
    }
}
