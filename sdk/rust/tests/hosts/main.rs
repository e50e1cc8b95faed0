//! Jobs across hosts.

mod addresses;
mod cloud_links;
mod containers;
mod data_links;
mod failed_starts;
mod partitions;

use std::{env, fs, process::Command};

use cluster::{Cluster, bytes_on, ipv4};
use common::{TestTransport, assert_all_passed, is_rank};
use oxccl::{Communicator, Config, Min, Reach};
use oxccl_harness::{cluster, common, exact, processes, suite};
use suite::CaseSelection;

/// Runs the suite, and asserts that memory was shared within hosts and the wire used between them.
fn suite_across_hosts(world: &Communicator, part: usize, of: usize) {
    let before = bytes_on("eth0");
    suite::run(world, CaseSelection { part, of, every_size: false, seed: of });
    let placement = env::var("OXCCL_TEST_PLACEMENT").unwrap().into_bytes();
    let links = world.links();
    assert_eq!(links.len(), world.size() - 1);
    for link in &links {
        let is_near = placement[link.peer] == placement[world.rank()];
        assert_eq!(link.plugin, if is_near { "shm" } else { "socket" }, "{link:?}");
    }
    let sent: u64 = links.iter().map(|link| link.sent.network).sum();
    assert!(
        sent > 100_000 && bytes_on("eth0") - before >= sent,
        "{sent} bytes were not on the wire"
    );
}

#[test]
fn hosts_with_several_ranks_each() {
    if !is_rank() {
        return Cluster::new(&["ash", "birch", "cedar"], ipv4)
            .launch(&[0, 0, 1, 2, 1, 0, 2], "192.0.2.1");
    }
    for loaded in [false, true] {
        let world = TestTransport::Both.config(loaded).init().unwrap();
        assert_eq!(
            [world.host_name(1), world.host_name(3), world.host_name(4)],
            ["ash", "cedar", "birch"]
        );
        assert!(world.plugins().iter().all(|plugin| plugin.file.is_some() == loaded));
        suite_across_hosts(&world, 0, 1);
    }
}

/// A socket that receives every packet of this host, and the bytes of those that it has so far.
fn capture_packets() -> impl FnOnce() -> Vec<u8> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, eth, socket_with};
    let family = AddressFamily::PACKET;
    let flags = SocketFlags::NONBLOCK;
    let socket = socket_with(family, SocketType::RAW, flags, Some(eth::ALL)).unwrap();
    move || {
        let mut packet = vec![0; 1 << 16];
        let mut all = Vec::new();
        while let Ok(length) = rustix::io::read(&socket, &mut packet) {
            all.extend(&packet[..length]);
        }
        all
    }
}

#[test]
fn growing_sends_no_secret_in_the_clear() {
    if !is_rank() {
        return Cluster::new(&["ash", "birch"], ipv4).launch(&[0, 1], "192.0.2.1");
    }
    const PLAIN: [u8; 16] = *b"sent as it is...";
    let config = common::config().set("ENCRYPT", "0");
    let world = config.init().unwrap();
    world.barrier().unwrap();
    let captured = capture_packets();
    let id = (world.rank() == 0).then(|| config.create_job(Reach::Network).unwrap());
    let grown = config.grow(&world, id.as_ref(), 2).unwrap();
    world.all_gather_in_place(&mut [PLAIN; 2]).unwrap();
    if let Some(id) = id {
        let packets = captured();
        let was_sent = |bytes: &[u8]| packets.windows(bytes.len()).any(|sent| sent == bytes);
        assert!(was_sent(&PLAIN), "the capture is incomplete");
        // The id's header and address come first, and take fewer than 24 bytes.
        assert!(!was_sent(&id.to_bytes()[24..48]), "the secret was sent");
    }
    grown.barrier().unwrap();
}

#[test]
fn a_capture_shows_nothing_of_the_control_connections_even_if_data_is_not_encrypted() {
    const HOSTS: [&str; 2] = ["the-first-host", "the-second-host"];
    if !is_rank() {
        return Cluster::new(&HOSTS, ipv4).launch(&[0, 1], "192.0.2.1");
    }
    let config = common::config().set("ENCRYPT", "0");
    // Both hosts are capturing when this job has started.
    let captured = capture_packets();
    drop(config.init().unwrap());
    let world = config.init().unwrap();
    world.barrier().unwrap();
    assert_eq!(oxccl_context::JobStatus::of_processes(None).unwrap().len(), 1);
    world.barrier().unwrap();
    let packets = captured();
    let count =
        |text: &str| packets.windows(text.len()).filter(|sent| *sent == text.as_bytes()).count();
    assert!(count("oxccl\0") >= 6, "the capture is incomplete");
    // The join request, the rank table, a link's addresses and a status would show these.
    let key = env::var("OXCCL_JOB_KEY").unwrap();
    for text in [HOSTS[0], HOSTS[1], "OXCCL_CHECKSUM", "192.0.2.1:", "socket", "barrier", &key] {
        assert_eq!(count(text), 0, "{text}");
    }
}

#[test]
fn hosts_with_only_ipv6() {
    if !is_rank() {
        let cluster =
            Cluster::new(&["ash", "birch"], |host| format!("2001:db8::{}/64 nodad", host + 1));
        return cluster.launch(&[0, 0, 1, 1], "2001:db8::1");
    }
    suite_across_hosts(&common::config().init().unwrap(), 1, 5);
}

#[test]
fn hosts_that_share_a_name_and_no_memory() {
    if !is_rank() {
        return Cluster::new(&["twin", "twin"], ipv4).launch(&[0, 1, 0, 1], "192.0.2.1");
    }
    suite_across_hosts(&common::config().init().unwrap(), 2, 5);
}

#[test]
fn each_test_host_has_its_own_dev_shm() {
    let cluster = Cluster::new(&["ash", "birch"], ipv4);
    let [first, second] = [0, 1].map(|host| {
        let enter = cluster.enter(host);
        let mut stat = Command::new(&enter[0]);
        stat.args(&enter[1..]).args(["stat", "--format=%d", "/dev/shm"]).output().unwrap().stdout
    });
    assert_ne!(first, second);
}

/// Two hosts that rendezvous on `eth0`, and also have `rail0`, `rail1` and `cut0`, over which they
/// cannot reach each other.
fn launch_with_rails(placement: &[usize]) {
    let cluster = Cluster::new(&["ash", "birch"], ipv4);
    cluster.add_network("rail0", |host| format!("198.51.100.{}/24", host + 1));
    cluster.add_network("rail1", |host| format!("203.0.113.{}/24", host + 1));
    cluster.add_network("cut0", |host| format!("10.0.{host}.1/24"));
    (0..2).for_each(|host| addresses::await_interfaces(&cluster, host, 4));
    cluster.launch(placement, "192.0.2.1");
}

/// Has each rank swap `len` bytes, `times` over, with its like on the other host. It returns the
/// shares, in tenths of all that, which this host sent on `eth0`, `rail0` and `rail1`.
fn tenths_sent(config: &Config, len: usize, times: usize) -> [usize; 3] {
    let count = || ["eth0", "rail0", "rail1"].map(|interface| bytes_on(interface) as usize);
    let world = config.init().unwrap();
    let half = world.size() / 2;
    let pair = world.split(Some((world.rank() % half) as _), 0).unwrap().unwrap();
    let input: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
    let mut output = vec![0; 2 * len];
    // New connections start their turns on the rails anew. So the pair first moves to a private
    // link, and goes on until both ends have widened it.
    let has_widened = (0..200).any(|_| {
        pair.all_gather_in_place(&mut vec![0_u8; 4 << 20]).unwrap();
        let mut connections = [pair.links()[0].connections as u32];
        pair.all_reduce_in_place(&mut connections, Min).unwrap();
        connections == [8]
    });
    assert!(has_widened, "{:?}", pair.links());
    world.barrier().unwrap();
    let before = count();
    world.barrier().unwrap();
    for _ in 0..times {
        pair.all_gather(&input, &mut output).unwrap();
    }
    assert!(output.chunks(len).all(|block| block == input));
    world.barrier().unwrap();
    let after = count();
    [0, 1, 2].map(|index| (after[index] - before[index]) * 10 / (len * times * half))
}

#[test]
fn large_messages_are_striped_over_the_chosen_interfaces() {
    if !is_rank() {
        return launch_with_rails(&[0, 1]);
    }
    let choosing = |pattern: &str| common::config().set("SOCKET_IFNAME", pattern);
    assert_eq!(tenths_sent(&common::config(), 4 << 20, 4), [10, 0, 0]);
    assert_eq!(tenths_sent(&choosing("rail"), 4 << 20, 4), [0, 5, 5]);
    let whole_frames = choosing("rail").set("CHUNK_BYTES", "262144");
    assert_eq!(tenths_sent(&whole_frames, 4 << 20, 4), [0, 5, 5]);
    assert_eq!(tenths_sent(&choosing("rail"), 32 << 10, 64), [0, 5, 5]);
    assert_eq!(tenths_sent(&choosing("rail"), 12 << 10, 64), [0, 10, 0]);
    assert_eq!(tenths_sent(&choosing("^=eth0,cut0,rail0"), 4 << 20, 4), [0, 0, 10]);
    // The first of these leads nowhere, so the link ends up on the second alone.
    assert_eq!(tenths_sent(&choosing("cut,rail1"), 4 << 20, 4), [0, 0, 10]);

    let error = choosing("wlan").create_job(Reach::Network).unwrap_err().to_string();
    assert!(error.contains("\"wlan\"") && error.contains("rail1 (203.0.113."), "{error}");
    let id = choosing("rail1").create_job(Reach::Network).unwrap();
    assert!(format!("{id:?}").contains("203.0.113."), "{id:?}");
}

#[test]
fn the_ranks_of_a_host_spread_over_its_rails() {
    if !is_rank() {
        return launch_with_rails(&[0, 0, 1, 1]);
    }
    let config = common::config().set("SOCKET_IFNAME", "rail");
    assert_eq!(tenths_sent(&config, 32 << 10, 64), [0, 5, 5]);
    suite::run(
        &config.init().unwrap(),
        CaseSelection { part: 3, of: 5, every_size: false, seed: 5 },
    );
}

#[test]
fn a_topology_file_gives_a_rank_its_nearest_interface() {
    if !is_rank() {
        return launch_with_rails(&[0, 1]);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let xml = r#"<system version="1">
        <cpu numaid="0" affinity="0"><nic><net name="rail0"/></nic></cpu>
        <cpu numaid="1" affinity="ALL"><nic><net name="rail1"/></nic></cpu></system>"#;
    fs::write(&file, xml.replace("ALL", &"f".repeat(256))).unwrap();
    let config = common::config().set("SOCKET_IFNAME", "rail").set("TOPO_FILE", file.path());
    assert_eq!(tenths_sent(&config, 4 << 20, 4), [0, 0, 10]);
}

#[test]
fn the_hierarchical_algorithm_on_hosts_with_uneven_ranks() {
    if !is_rank() {
        return Cluster::new(&["ash", "birch", "cedar"], ipv4)
            .launch(&[0, 0, 1, 2, 1, 0], "192.0.2.1");
    }
    let world =
        common::config().set("ALGO", "hierarchical").set("CHUNK_BYTES", "16384").init().unwrap();
    assert!(
        suite::run(&world, CaseSelection { part: 0, of: 2, every_size: false, seed: 6 })
            .contains("hierarchical")
    );
    assert_eq!([3, 5000].map(|n| exact::assert_rounded_once(&world, n)), ["hierarchical"; 2]);
}

#[test]
fn reproducible_sums_do_not_depend_on_placement() {
    if !is_rank() {
        let cluster = Cluster::new(&["ash", "birch", "cedar"], ipv4);
        return [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 0]]
            .iter()
            .for_each(|hosts| cluster.launch(hosts, "192.0.2.1"));
    }
    for algorithm in ["", "hierarchical", "halving", "binomial"] {
        let world =
            common::config().set("REPRODUCIBLE", "1").set("ALGO", algorithm).init().unwrap();
        exact::assert_pairwise(&world, &[4, 1000, 100_000, 5 << 20]);
    }
}

#[test]
fn under_nccl_algo_tree_every_collective_runs_and_broadcast_uses_the_tree() {
    const RANKS: usize = 4;
    if is_rank() {
        let world = common::config().init().unwrap();
        let rank = world.rank();
        for root in 0..RANKS {
            let mut data = vec![rank; 100_000];
            world.broadcast_in_place(&mut data, root).unwrap();
            assert_eq!(data, vec![root; 100_000]);
        }
        for _again in 0..2 {
            let mut sums = [0; RANKS];
            let mut all = [0; RANKS];
            let mut own = [0];
            world.all_reduce(&[rank; RANKS], &mut sums, oxccl::Sum).unwrap();
            world.all_gather(&[rank], &mut all).unwrap();
            world.reduce_scatter(&all, &mut own, oxccl::Sum).unwrap();
            assert_eq!((sums, all, own), ([6; RANKS], [0, 1, 2, 3], [RANKS * rank]));
        }
        return;
    }
    let cluster = Cluster::new(&["ash", "birch"], ipv4);
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace.json");
    let mut ranks = common::ranks(RANKS, |rank| cluster.enter(rank / 2));
    for rank in &mut ranks {
        rank.envs([("MASTER_ADDR", "192.0.2.1"), ("NCCL_ALGO", "Tree")])
            .env("OXCCL_TRACE_FILE", &path);
    }
    let outputs = common::outputs(ranks);
    assert_all_passed(&outputs);
    let warnings: String =
        outputs.iter().map(|rank| String::from_utf8_lossy(&rank.stderr)).collect();
    for (collective, times) in
        [("all_gather", 1), ("reduce_scatter", 1), ("broadcast", 0), ("all_reduce", 0)]
    {
        let warning = format!("NCCL_ALGO=tree allows nothing that supports this {collective};");
        assert_eq!(warnings.matches(&warning).count(), times, "{warnings}");
    }
    let trace: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let broadcasts = events.filter(|event| event["ph"] == "B" && event["name"] == "broadcast");
    assert_eq!(
        broadcasts.map(|event| &event["args"]["algorithm"]).collect::<Vec<_>>(),
        ["tree"; RANKS * RANKS]
    );
}

#[test]
fn the_slowest_hosts_adapter_steers_every_ranks_choice() {
    if !is_rank() {
        let cluster = Cluster::new(&["ash", "birch", "cedar", "elm"], ipv4);
        return cluster.launch(&[0, 1, 2, 3], "192.0.2.1");
    }
    let chosen = |megabits: u32| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let speed = if env::var("RANK").unwrap() == "2" { megabits } else { 100_000 };
        let adapter = format!("<nic><net name='eth0' speed='{speed}'/></nic>");
        fs::write(&file, format!("<system><cpu numaid='0'>{adapter}</cpu></system>")).unwrap();
        let config = common::config().set("TOPO_FILE", file.path()).set("ALGO", "doubling,ring");
        let world = config.init().unwrap();
        world.all_reduce_in_place(&mut [0_f32; 4096], oxccl::Sum).unwrap();
        world.latest_algorithm().unwrap()
    };
    // The first takes fewer hops, and the second moves fewer bytes.
    assert_eq!([chosen(100_000), chosen(100)], ["doubling", "ring"]);
}
