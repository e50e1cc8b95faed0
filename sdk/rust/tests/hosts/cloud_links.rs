//! Links between hosts as clouds have them: watched, tampered with, capped and broken for a while.

use std::{process, thread, time::Duration};

use oxccl::{Communicator, ErrorKind, Max, Reach, Sum};
use oxccl_context::JobStatus;
use oxccl_engine::PeerCounter;

use crate::{
    capture_packets,
    cluster::{Cluster, bytes_on, ipv4},
    common::{self, assert_passed, config, is_rank},
    data_links::{LEN, assert_sums, connections, here, init_on_two_rails, launch_on_two_rails},
};

fn on_two_hosts() {
    Cluster::new(&["ash", "birch"], ipv4).launch(&[0, 1], "192.0.2.1");
}

/// What this rank has counted of its peer, as `oxccl status` would show it.
fn peer_counter(world: &Communicator) -> PeerCounter {
    let job = JobStatus::of_processes(Some(process::id())).unwrap().remove(0);
    job.ranks[world.rank()].report.counters.peers.first().cloned().unwrap_or_default()
}

/// Adds an nftables `rule` for the packets that arrive at this host.
fn filter_input(rule: &str) {
    here(&format!(
        "nft 'add table inet t; add chain inet t c {{ type filter hook input priority 0; }}; \
         add rule inet t c {rule}'"
    ));
}

#[test]
fn a_capture_shows_no_payload_and_no_secret_unless_encryption_is_off() {
    const TEXT: [u8; 16] = *b"a secret weight.";
    if !is_rank() {
        return on_two_hosts();
    }
    let launcher = config().init().unwrap();
    for (setting, is_encrypted) in [("", true), ("1", true), ("0", false)] {
        let config = config().set("ENCRYPT", setting);
        let mut id = config.create_job(Reach::Network).unwrap().to_bytes();
        launcher.broadcast_in_place(&mut id, 0).unwrap();
        let captured = capture_packets();
        let world =
            config.join(&oxccl::JobId::from_bytes(&id).unwrap(), launcher.rank(), 2).unwrap();
        // A frame of each kind, on private links and on shared ones.
        for communicator in [&world, &world.duplicate().unwrap()] {
            for len in [1, 500] {
                communicator.all_gather_in_place(&mut vec![TEXT; 2 * len]).unwrap();
            }
            match world.rank() {
                0 => communicator.send(&[TEXT], 1, 7).unwrap(),
                _ => communicator.recv(&mut [[0_u8; 16]], 0, 7).unwrap(),
            }
            assert_eq!(communicator.links()[0].is_encrypted, is_encrypted);
        }
        let packets = captured();
        let was_sent = |bytes: &[u8]| packets.windows(bytes.len()).any(|sent| sent == bytes);
        assert!(packets.len() > 32_000, "the capture is incomplete");
        assert_eq!(was_sent(&TEXT), !is_encrypted);
        // Most of an id is its secret, its addresses and zeros.
        let is_secret = |part: &&[u8]| part.iter().filter(|&&byte| byte == 0).count() < 3;
        assert!(!id[8..].windows(16).filter(is_secret).any(was_sent));
    }
}

#[test]
fn machines_that_look_like_one_host_encrypt_too() {
    if !is_rank() {
        // Hosts of one name share this machine's boot id, as those from one snapshot would.
        return Cluster::new(&["twin", "twin"], ipv4).launch(&[0, 1], "192.0.2.1");
    }
    let world = config().init().unwrap();
    assert_sums(&world);
    assert!(world.links().iter().all(|link| link.plugin == "socket" && link.is_encrypted));
}

#[test]
fn a_forged_message_on_a_connection_only_makes_the_link_resume() {
    if !is_rank() {
        return on_two_hosts();
    }
    let world = config().set("NSOCKS_PERTHREAD", "1").init().unwrap();
    let control = connections();
    for round in 1..=3 {
        assert_sums(&world);
        // It has a valid length prefix, so only its authentication can fail.
        let forged = [&72_u64.to_le_bytes()[..], &[0x5a; 72]].concat();
        for (descriptor, _) in connections().into_iter().filter(|it| !control.contains(it)) {
            if world.rank() == 0 {
                // SAFETY: the bytes are as long as is said.
                unsafe {
                    libc::send(descriptor, forged.as_ptr().cast(), forged.len(), libc::MSG_NOSIGNAL)
                };
            }
        }
        assert_sums(&world);
        assert!(peer_counter(&world).resumptions >= round);
    }
    world.barrier().unwrap();
}

#[test]
fn a_busy_link_gets_more_connections_or_as_many_as_the_settings_say() {
    if !is_rank() {
        return on_two_hosts();
    }
    let connections = |world: &Communicator| world.links()[0].connections;
    let world = config().init().unwrap();
    world.barrier().unwrap();
    assert_eq!(connections(&world), 1);
    let is_wide = |_| {
        assert_sums(&world);
        let mut narrow = [u8::from(connections(&world) != 8)];
        world.all_reduce_in_place(&mut narrow, Max).unwrap();
        narrow == [0]
    };
    assert!((0..100).any(is_wide));
    assert_eq!(peer_counter(&world).resumptions, 0);
    world.barrier().unwrap();

    for (per_thread, threads, expected) in
        [("3", "2", 6), ("", "4", 4), ("1", "", 1), ("64", "16", 64)]
    {
        let config = config().set("NSOCKS_PERTHREAD", per_thread).set("SOCKET_NTHREADS", threads);
        let world = config.init().unwrap();
        (0..4).for_each(|_| assert_sums(&world));
        assert_eq!(connections(&world), expected);
    }
}

#[test]
fn a_rank_that_exits_while_its_link_widens_has_still_sent_everything() {
    if !is_rank() {
        let cluster = Cluster::new(&["ash", "birch"], ipv4);
        let outputs = common::outputs(cluster.ranks(&[0, 1], "192.0.2.1"));
        // Rank 0 exits before its test can print a result.
        assert!(outputs[0].status.success(), "{:?}", outputs[0]);
        return assert_passed(&outputs[1]);
    }
    // The link asks to widen after 64 such calls, and the receiver is some calls behind by then.
    let world = config().init().unwrap();
    world.barrier().unwrap();
    for call in 1..=70 {
        let mut data = vec![if world.rank() == 0 { call } else { 0_u8 }; 64 << 10];
        thread::sleep(Duration::from_millis([2, 10][world.rank()]));
        world.broadcast_in_place(&mut data, 0).unwrap();
        assert!(data.iter().all(|&byte| byte == call));
    }
    if world.rank() == 0 {
        process::exit(0);
    }
}

#[test]
fn a_link_that_drops_large_packets_is_blamed_and_no_rank() {
    if !is_rank() {
        return Cluster::new(&["ash", "birch"], ipv4).launch(&[0, 1, 0], "192.0.2.1");
    }
    let world = config().set("TIMEOUT", "8").init().unwrap();
    assert_sums(&world);
    if world.rank() == 1 {
        filter_input("iifname eth0 meta length gt 1200 drop");
    }
    world.barrier().unwrap();
    let error = world.all_reduce_in_place(&mut vec![1_u32; 1 << 16], Sum).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Transport, "{error}");
    let words = ["the link between", "on birch", "network socket on eth0 to eth0", "MTU"];
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
fn a_short_outage_does_not_move_a_link_to_a_slower_network() {
    if !is_rank() {
        let cluster = Cluster::new(&["ash", "birch"], ipv4);
        cluster.add_network("ib0", |host| format!("198.51.100.{}/24", host + 1));
        (0..2).for_each(|host| crate::addresses::await_interfaces(&cluster, host, 2));
        return cluster.launch(&[0, 1], "192.0.2.1");
    }
    let world = config().set("NSOCKS_PERTHREAD", "1").init().unwrap();
    assert_sums(&world);
    world.barrier().unwrap();
    thread::scope(|scope| {
        if world.rank() == 0 {
            // Resets make the link reconnect at once, and fail each attempt.
            filter_input("iifname ib0 meta l4proto tcp reject with tcp reset");
            scope.spawn(|| {
                thread::sleep(Duration::from_secs(3));
                here("nft delete table inet t");
            });
        }
        assert_sums(&world);
    });
    let before = bytes_on("ib0");
    assert_sums(&world);
    assert!(bytes_on("ib0") - before > 3 * LEN as u64 && peer_counter(&world).resumptions > 0);
    world.barrier().unwrap();
}

#[test]
fn a_link_returns_to_an_interface_that_is_back() {
    if !is_rank() {
        return launch_on_two_rails();
    }
    let world = init_on_two_rails();
    assert_sums(&world);
    let set_rail = |state| (world.rank() == 0).then(|| here(&format!("ip link set rail0 {state}")));
    set_rail("down");
    assert_sums(&world);
    assert_eq!(peer_counter(&world).failovers, 1);

    set_rail("up");
    let uses_rail = |_| {
        let before = bytes_on("rail0");
        assert_sums(&world);
        let mut is_used = [u8::from(bytes_on("rail0") - before > LEN as u64)];
        world.all_reduce_in_place(&mut is_used, Max).unwrap();
        thread::sleep(Duration::from_millis(100));
        is_used == [1]
    };
    assert!((0..1200).any(uses_rail));
    assert_eq!(peer_counter(&world).returns, 1);
    world.barrier().unwrap();
}
