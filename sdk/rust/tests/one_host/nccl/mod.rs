//! NCCL's own plugins, and the dummy network through both interfaces.

mod choosing;
mod memory;
mod profilers;
mod tuners;

use std::{ops::RangeInclusive, path::PathBuf, sync::Barrier, thread, time::Duration};

use oxccl::{Communicator, Config};
use oxccl_harness::nccl::CPlugin;

use crate::{
    common::{self, TestTransport, plugin_directory, threads},
    suite::{self, CaseSelection},
    support::assert_usable,
};

const VERSIONS: RangeInclusive<u8> = 6..=12;

fn dummy() -> PathBuf {
    plugin_directory().join("external/liboxccl_dummy_net.so")
}

/// Settings under which ranks share no memory.
fn networked() -> Config {
    TestTransport::Socket.config(false)
}

/// Asserts that collectives work, and that `network` carries them to every peer.
#[track_caller]
fn assert_uses(world: &Communicator, network: &str) {
    let own = vec![world.rank(); world.size()];
    let counts = vec![1; world.size()];
    let (own, mut all): (Vec<_>, _) = (own.iter().map(|&r| r as u32).collect(), vec![0; own.len()]);
    world.all_to_all_v(&own, &mut all, &counts, &counts).unwrap();
    assert_eq!(all, Vec::from_iter(0..world.size() as u32));
    let plugins: Vec<_> = world.links().into_iter().map(|link| link.plugin).collect();
    assert_eq!(plugins, vec![network; world.size() - 1]);
}

/// Runs one of every `of` cases of the suite.
fn run_suite(world: &Communicator, network: &str, turn: u8, of: usize) {
    let seed = usize::from(turn);
    suite::run(world, CaseSelection { part: seed % of, of, every_size: false, seed });
    assert_uses(world, network);
}

#[test]
fn the_dummy_carries_the_suite_through_our_interface() {
    let config = networked().set("PLUGIN_PATH", dummy().parent().unwrap()).set("NET", "Dummy");
    threads(&config, 4, |world| run_suite(&world, "dummy", 0, 1));
}

#[test]
fn the_dummy_carries_the_suite_through_nccls_interface() {
    let config = TestTransport::Socket.config(true).set("NET_PLUGIN", dummy()).set("NET", "Dummy");
    threads(&config, 4, |world| {
        run_suite(&world, "nccl-net/dummy", 0, 1);
        assert!(world.plugins().iter().any(|p| p.name == "nccl-net" && p.file.is_some()));
    });
}

#[test]
fn the_dummy_exports_every_version() {
    let file = format!("FILE_NAME={:?}", dummy());
    for version in VERSIONS {
        let shim = CPlugin::new("one_version.c", "libshim.so", version, &[&file]);
        let config = networked().set("NET_PLUGIN", &shim.file);
        threads(&config, 2, |world| run_suite(&world, "nccl-net/dummy", version, 7));
    }
}

#[test]
fn the_dummy_joins_processes_through_nccls_interface() {
    common::processes(3, || {
        let world = networked().set("NET_PLUGIN", dummy()).init().unwrap();
        run_suite(&world, "nccl-net/dummy", 1, 7);
    });
}

/// Runs part of the suite over `mock_net.c`, and asserts that all that was opened is then closed.
fn run_suite_over(plugin: &CPlugin, size: usize, turn: u8) {
    let config = networked().set("NET_PLUGIN", &plugin.file);
    threads(&config, size, |world| run_suite(&world, "nccl-net/Mock", turn, 7));
    plugin.assert_settles("mock_open", 0);
}

#[test]
fn each_rank_has_one_endpoint_whatever_its_communicators() {
    let plugin = CPlugin::mock(6, &[]);
    threads(&networked().set("NET_PLUGIN", &plugin.file), 4, |world| {
        for _again in 0..3 {
            assert_uses(&world.duplicate_with_private_links().unwrap(), "nccl-net/Mock");
            assert_usable(&world.duplicate().unwrap());
        }
    });
    plugin.assert_settles("mock_open", 0);
    assert_eq!(plugin.count("mock_endpoints"), 4);
}

#[test]
fn connections_that_failed_do_not_pile_up() {
    let plugin = CPlugin::mock(8, &["FAILS=40"]);
    threads(&networked().set("NET_PLUGIN", &plugin.file), 2, |world| {
        (0..1500).for_each(|_| assert_usable(&world));
        let [connects, open] = ["mock_connects", "mock_open"].map(|name| plugin.count(name));
        assert!(connects > 250 && open < 100, "{open} are open after {connects} connects");
    });
}

#[test]
fn the_last_message_arrives_although_the_plugin_loses_what_is_just_before_the_end() {
    let plugin = CPlugin::mock(6, &["READS_AHEAD"]);
    let sent = Barrier::new(2);
    threads(&networked().set("NET_PLUGIN", &plugin.file), 2, |world| {
        assert_usable(&world);
        if world.rank() == 0 {
            world.send(&[7_u8], 1, 0).unwrap();
            sent.wait();
        } else {
            sent.wait();
            thread::sleep(Duration::from_millis(100));
            let mut message = [0_u8];
            world.recv(&mut message, 0, 0).unwrap();
            assert_eq!(message, [7]);
        }
    });
}

#[test]
fn a_slow_connect_is_waited_for_and_no_rail_is_given_up() {
    let [quick, slow] = [&["DEVICES=2"][..], &["DEVICES=2", "SLOW=3"]].map(|definitions| {
        let plugin = CPlugin::mock(8, definitions);
        let config = networked().set("NET_PLUGIN", &plugin.file);
        threads(&config, 2, |world| assert_uses(&world, "nccl-net/Mock"));
        plugin.count("mock_connects")
    });
    assert_eq!(slow, quick);
}

#[test]
fn a_plugin_that_sets_nccl_proto_as_it_starts_does_not_make_ranks_disagree() {
    common::processes(2, || {
        let plugin = CPlugin::mock(6, &["SETS_PROTO"]);
        let config = networked().set("NET_PLUGIN", &plugin.file);
        // Only in this process has the plugin set the variable before the job starts.
        if std::env::var("RANK").unwrap() == "1" {
            threads(&config, 2, |world| assert_uses(&world, "nccl-net/Mock"));
            assert_eq!(std::env::var("NCCL_PROTO").unwrap(), "simple");
        }
        let world = config.init().unwrap();
        assert_uses(&world, "nccl-net/Mock");
        assert_usable(&world);
    });
}

#[test]
fn a_mock_plugin_is_used_at_every_version() {
    for version in VERSIONS {
        let devices = format!("DEVICES={}", 1 + version % 2);
        run_suite_over(&CPlugin::mock(version, &[&devices]), 3, version);
    }
}

#[test]
fn a_plugin_whose_connect_and_accept_block_is_used() {
    for version in [6, 12] {
        run_suite_over(&CPlugin::mock(version, &["BLOCKS"]), 4, version);
    }
}

#[test]
fn a_plugin_that_gives_no_sizes_or_those_of_the_buffers_is_used() {
    for (version, sizes) in [(6, "SIZELESS"), (8, "GIVES_ROOM"), (12, "SIZELESS")] {
        run_suite_over(&CPlugin::mock(version, &[sizes]), 3, version);
    }
}

#[test]
fn the_same_plugin_is_used_after_every_communicator_is_destroyed() {
    for (version, inits, contexts) in [(10, 1, 1), (11, 6, 0)] {
        let plugin = CPlugin::mock(version, &[]);
        for _again in 0..3 {
            let config = networked().set("NET_PLUGIN", &plugin.file);
            threads(&config, 2, |world| assert_uses(&world, "nccl-net/Mock"));
            plugin.assert_settles("mock_contexts", contexts);
        }
        assert_eq!(plugin.count("mock_inits"), inits);
    }
}

#[test]
fn a_plugin_is_given_the_traffic_class() {
    for version in 10..=12 {
        let plugin = CPlugin::mock(version, &["CLASS=106"]);
        let config = networked().set("NET_PLUGIN", &plugin.file).set("NET_TRAFFIC_CLASS", "0x6a");
        threads(&config, 2, |world| assert_uses(&world, "nccl-net/Mock"));
    }
}

#[test]
fn a_plugin_is_given_one_id_for_each_job() {
    let plugin = CPlugin::mock(11, &[]);
    for jobs in 1..=2 {
        let config = networked().set("NET_PLUGIN", &plugin.file);
        threads(&config, 3, |world| assert_uses(&world, "nccl-net/Mock"));
        assert_eq!((plugin.count("mock_inits"), plugin.count("mock_ids")), (3 * jobs, jobs));
    }
}
