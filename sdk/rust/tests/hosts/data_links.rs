//! Data links on hosts that are oddly set up, or whose networks misbehave.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    process::Command,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use oxccl::{Communicator, Custom, Sum};

use crate::{
    cluster::{Cluster, bytes_on, ipv4, run},
    common::{TestTransport, config, is_rank, threads},
};

pub(crate) const LEN: usize = 1 << 20;

fn assert_sums_with(world: &Communicator, add: impl Fn(u32, u32) -> u32 + Send + Sync) {
    let rank = world.rank() as u32;
    let size = world.size() as u32;
    let mut data: Vec<u32> = (rank..).take(LEN).collect();
    world.all_reduce_in_place(&mut data, Custom::commutative(add)).unwrap();
    assert!(data.iter().zip(0..).all(|(&sum, index)| sum == size * index + size * (size - 1) / 2));
}

pub(crate) fn assert_sums(world: &Communicator) {
    assert_sums_with(world, |a, b| a + b);
}

/// Runs a command on this host.
pub(crate) fn here(line: &str) -> String {
    let output = Command::new("sh").args(["-c", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The kernel marks an interface as running a moment after it is brought up.
pub(crate) fn await_running(interface: &str) {
    let is_running = |_| here(&format!("ip link show {interface}")).contains("state UP");
    assert!((0..2000).any(is_running), "{interface} did not come up");
}

#[test]
fn a_tiny_dev_shm_is_no_limit() {
    if !is_rank() {
        let cluster = Cluster::new(&["ash"], ipv4);
        run(&cluster.enter(0), "mount -t tmpfs -o size=1m tiny /dev/shm");
        return cluster.launch(&[0; 4], "192.0.2.1");
    }
    let world = TestTransport::Shm.config(false).init().unwrap();
    assert_sums(&world);
    let links = world.links();
    assert!(links.iter().all(|link| link.plugin == "shm"), "{links:?}");
    assert!(links.iter().map(|link| link.sent.staged).sum::<u64>() > 4 << 20, "{links:?}");
    assert_eq!(here("df --output=size,used /dev/shm | tail -1 | xargs"), "1024 0\n");
}

#[test]
fn an_unconnected_bridge_at_one_address_on_every_host_carries_nothing() {
    if !is_rank() {
        let cluster = Cluster::new(&["ash", "birch"], ipv4);
        for host in 0..2 {
            for line in [
                "ip link add docker0 up type veth peer name box",
                "ip link set box up",
                "ip address add 172.17.0.1/16 dev docker0",
            ] {
                run(&cluster.enter(host), line);
            }
        }
        return cluster.launch(&[0, 1], "192.0.2.1");
    }
    await_running("docker0");
    for pattern in ["", "docker,eth"] {
        let world = config().set("SOCKET_IFNAME", pattern).init().unwrap();
        let before = bytes_on("eth0");
        assert_sums(&world);
        assert!(bytes_on("eth0") - before >= 4 * LEN as u64, "{pattern}");
    }
}

#[test]
fn an_interface_with_both_families_links_to_one_with_only_the_other() {
    let ipv6 = |host: usize| format!("2001:db8::{}/64 nodad", host + 1);
    if !is_rank() {
        // The job's rendezvous is over IPv6, so that is what host 0 would rather use.
        let cluster = Cluster::new(&["ash", "birch"], ipv6);
        cluster.add_network("rail0", ipv4);
        run(&cluster.enter(0), "ip address add 2001:db8:1::1/64 nodad dev rail0");
        return cluster.launch(&[0, 1, 0], "2001:db8::1");
    }
    await_running("rail0");
    let world = config().set("SOCKET_IFNAME", "rail0").init().unwrap();
    let before = bytes_on("rail0");
    let mut all = vec![world.rank(); 3 * LEN];
    world.all_to_all_in_place(&mut all).unwrap();
    assert!(all.chunks(LEN).zip(0..).all(|(block, rank)| block.iter().all(|&from| from == rank)));
    assert!(bytes_on("rail0") - before >= 8 * LEN as u64);
}

/// Sums, and on rank 0 does `harm` once in the middle.
fn assert_sums_despite(world: &Communicator, harm: impl Fn() + Sync) {
    let is_due = AtomicBool::new(world.rank() == 0);
    assert_sums_with(world, |a, b| {
        if is_due.load(Relaxed) && is_due.swap(false, Relaxed) {
            harm();
        }
        a + b
    });
    assert!(!is_due.into_inner());
}

/// Launches a rank on each of two hosts that the networks `rail0` and `rail1` join.
pub(crate) fn launch_on_two_rails() {
    let cluster = Cluster::new(&["ash", "birch"], ipv4);
    cluster.add_network("rail0", |host| format!("198.51.100.{}/24", host + 1));
    cluster.add_network("rail1", |host| format!("203.0.113.{}/24", host + 1));
    cluster.launch(&[0, 1], "192.0.2.1");
}

/// Joins the job of `launch_on_two_rails`, once both networks are running.
pub(crate) fn init_on_two_rails() -> Communicator {
    ["rail0", "rail1"].into_iter().for_each(await_running);
    config().set("SOCKET_IFNAME", "rail").init().unwrap()
}

#[test]
fn an_interface_that_goes_down_in_a_call_leaves_the_traffic_to_the_other() {
    if !is_rank() {
        return launch_on_two_rails();
    }
    let world = init_on_two_rails();
    assert_sums(&world);
    assert!(bytes_on("rail0") > LEN as u64 && bytes_on("rail1") > LEN as u64);
    assert_sums_despite(&world, || _ = here("ip link set rail0 down"));
    let before = bytes_on("rail1");
    assert_sums(&world);
    assert!(bytes_on("rail1") - before >= 4 * LEN as u64);
}

/// The descriptors of this process that are connections, each with its port and its peer's.
pub(crate) fn connections() -> Vec<(i32, [u16; 2])> {
    let connection = |descriptor| {
        // SAFETY: it is never closed through this, and one that is no socket only gives errors.
        let stream = std::mem::ManuallyDrop::new(unsafe {
            <TcpStream as std::os::fd::FromRawFd>::from_raw_fd(descriptor)
        });
        let ports = [stream.local_addr().ok()?.port(), stream.peer_addr().ok()?.port()];
        Some((stream.as_raw_fd(), ports))
    };
    (3..1024).filter_map(connection).collect()
}

#[test]
fn connections_that_are_reset_in_a_call_resume_unseen() {
    if !is_rank() {
        return Cluster::new(&["ash", "birch"], ipv4).launch(&[0, 1], "192.0.2.1");
    }
    let world = config().init().unwrap();
    let control = connections();
    let resets = AtomicUsize::new(0);
    for _ in 0..12 {
        assert_sums_despite(&world, || {
            for (descriptor, _) in connections().into_iter().filter(|c| !control.contains(c)) {
                let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; _] };
                // SAFETY: the address is as long as is said. Connecting to it resets a connection.
                let failed =
                    unsafe { libc::connect(descriptor, &nowhere, size_of_val(&nowhere) as _) };
                resets.fetch_add(usize::from(failed == 0), Relaxed);
            }
        });
    }
    assert!(world.rank() != 0 || resets.into_inner() >= 24);
}

#[test]
fn unauthenticated_peers_at_the_port_of_data_links_get_nothing() {
    const PORTS: std::ops::Range<u16> = 23_000..23_008;
    if !is_rank() {
        return Cluster::new(&["ash"], ipv4).launch(&[0], "192.0.2.1");
    }
    // The host is this test's alone, so whatever listens in the range is the job's.
    let range = format!("{}-{}", PORTS.start, PORTS.end - 1);
    let visits = AtomicUsize::new(0);
    let is_over = AtomicBool::new(false);
    let pester = || {
        let is_free = |&port: &u16| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
        let ports = Vec::from_iter(PORTS.filter(is_free));
        let mut idlers = Vec::new();
        for (turn, &port) in ports.iter().cycle().enumerate() {
            if is_over.load(Relaxed) {
                break;
            }
            thread::sleep(Duration::from_micros(50));
            let Ok(mut stranger) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else {
                continue;
            };
            let _ = stranger.write(&[0xff; 100][..[0, 1, 16, 100][turn / ports.len() % 4]]);
            idlers.extend((!visits.fetch_add(1, Relaxed).is_multiple_of(3)).then_some(stranger));
        }
        idlers
    };
    threads(&TestTransport::Socket.config(false).set("PORT_RANGE", range), 3, |world| {
        thread::scope(|scope| {
            let stranger = (world.rank() == 0).then(|| scope.spawn(pester));
            let mut seen = [0];
            while seen[0] < 300 {
                seen = [visits.load(Relaxed)];
                let relinked = world.duplicate_with_private_links().unwrap();
                relinked.all_reduce_in_place(&mut seen, Sum).unwrap();
            }
            is_over.store(true, Relaxed);
            assert_sums(&world);
            for mut idler in stranger.into_iter().flat_map(|stranger| stranger.join().unwrap()) {
                idler.set_nonblocking(true).unwrap();
                assert_eq!(idler.read(&mut [0]).unwrap_or(0), 0);
            }
        });
    });
}
