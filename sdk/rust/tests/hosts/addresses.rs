//! Hosts with several addresses, of which only some join them.

use std::{
    env, fs,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use oxccl::{Communicator, Config, JobId, Reach, Sum};
use oxccl_context::{JobStatus, RankState};
use oxccl_harness::{
    cluster::{Cluster, bytes_on, ipv4, run},
    common::{self, assert_all_passed, is_rank},
};

const NAMES: [&str; 3] = ["ash", "birch", "cedar"];
const BLOCK: usize = 1 << 20;

/// Waits until `count` interfaces of `host` are running, which is a moment after they are brought up.
pub(crate) fn await_interfaces(cluster: &Cluster, host: usize, count: usize) {
    let words = [cluster.enter(host), ["ip", "link"].map(String::from).into()].concat();
    let is_running = || {
        let links = Command::new(&words[0]).args(&words[1..]).output().unwrap().stdout;
        String::from_utf8(links).unwrap().matches("state UP").count() == count
    };
    assert!((0..2000).any(|_| is_running()), "the interfaces did not come up");
}

/// Makes `host` send what it has no route for into `interface`, where nothing answers.
pub(crate) fn add_silent_default_route(cluster: &Cluster, host: usize, interface: &str) {
    for line in [
        format!("ip neighbour add 198.18.0.1 lladdr 02:00:00:00:00:01 dev {interface}"),
        format!("ip route add default via 198.18.0.1 dev {interface} onlink"),
    ] {
        run(&cluster.enter(host), &line);
    }
}

/// Runs the calling test with one rank on each of the first `size` hosts, and a file for an id.
pub(crate) fn launch_with_id_file(cluster: &Cluster, size: usize, variables: &[(&str, &str)]) {
    let directory = tempfile::tempdir().unwrap();
    let mut ranks = common::ranks(size, |rank| cluster.enter(rank));
    for rank in &mut ranks {
        rank.env("ID_FILE", directory.path().join("id")).envs(variables.iter().copied());
    }
    assert_all_passed(&common::outputs(ranks));
}

pub(crate) fn variable(name: &str) -> usize {
    env::var(name).unwrap().parse().unwrap()
}

/// The id that rank 0 creates, and passes on in the file.
pub(crate) fn shared_id(config: &Config) -> JobId {
    let file = env::var("ID_FILE").unwrap();
    if variable("RANK") == 0 {
        let draft = Path::new(&file).with_extension("draft");
        fs::write(&draft, config.create_job(Reach::Network).unwrap().to_bytes()).unwrap();
        fs::rename(draft, &file).unwrap();
    }
    let start = Instant::now();
    while !Path::new(&file).exists() && start.elapsed() < Duration::from_secs(60) {
        thread::sleep(Duration::from_millis(10));
    }
    JobId::from_bytes(&fs::read(file).unwrap().try_into().unwrap()).unwrap()
}

fn join_by_id(config: &Config) -> Communicator {
    config.join(&shared_id(config), variable("RANK"), variable("WORLD_SIZE")).unwrap()
}

/// Sends a block to each peer, and returns how many blocks left this host on each of `interfaces`.
fn blocks_sent<const N: usize>(world: &Communicator, interfaces: [&str; N]) -> [usize; N] {
    let before = interfaces.map(bytes_on);
    let mut blocks = vec![world.rank() as u8; BLOCK * world.size()];
    world.all_to_all_in_place(&mut blocks).unwrap();
    assert!(
        blocks.chunks(BLOCK).zip(0..).all(|(block, from)| block.iter().all(|&byte| byte == from))
    );
    world.all_reduce_in_place(&mut [1], Sum).unwrap();
    std::array::from_fn(|index| (bytes_on(interfaces[index]) - before[index]) as usize / BLOCK)
}

#[test]
fn the_one_network_that_joins_two_hosts_is_found_behind_those_that_do_not() {
    if is_rank() {
        let world = join_by_id(&common::config());
        assert_eq!(blocks_sent(&world, ["eth0", "docker0", "twin0", "zz9"]), [0, 0, 0, 1]);
        return;
    }
    for is_ipv6 in [false, true] {
        // The first address is silent for the other host, and both hosts have the next two.
        let cluster = Cluster::new(&NAMES[..2], |host| format!("10.{host}.0.1/24"));
        cluster.add_network("docker0", |_| "172.17.0.1/16".into());
        cluster.add_network("twin0", |_| "192.168.7.1/24".into());
        cluster.add_network("zz9", |host| match is_ipv6 {
            true => format!("2001:db8::{}/64 nodad", host + 1),
            false => ipv4(host),
        });
        for host in 0..2 {
            await_interfaces(&cluster, host, 4);
            add_silent_default_route(&cluster, host, "eth0");
        }
        launch_with_id_file(&cluster, 2, &[]);
    }
}

#[test]
fn three_hosts_use_another_cable_for_each_pair() {
    let cables = ["without0", "without1", "without2"];
    if is_rank() {
        let world = join_by_id(&common::config());
        assert_eq!(
            blocks_sent(&world, cables),
            [0, 1, 2].map(|it| usize::from(it != world.rank()))
        );
        let [job] = JobStatus::of_processes(None).unwrap().try_into().unwrap();
        assert!(job.ranks.iter().all(|rank| rank.state == RankState::Running), "{job:?}");
        return world.barrier().unwrap();
    }
    let cluster = Cluster::new(&NAMES, |host| format!("10.{host}.0.1/24"));
    for (absent, cable) in cables.into_iter().enumerate() {
        cluster.add_network(cable, |host| format!("10.9.{absent}.{}/24", host + 1));
        run(&cluster.enter(absent), &format!("ip link set {cable} down"));
    }
    (0..3).for_each(|host| await_interfaces(&cluster, host, 3));
    launch_with_id_file(&cluster, 3, &[]);
}

#[test]
fn chosen_interfaces_are_matched_by_network_and_no_other_is_used() {
    if is_rank() {
        let world = join_by_id(&common::config().set("SOCKET_IFNAME", "fast"));
        let joining = ["fast0", "fast1"][world.rank()];
        assert_eq!(blocks_sent(&world, ["eth0", joining]), [0, 1]);
        return;
    }
    // One network is `fast0` on the first host and `fast1` on the second. The other name is a dead end.
    let cluster = Cluster::new(&NAMES[..2], ipv4);
    cluster.add_network("joined", |host| format!("198.51.100.{}/24", host + 1));
    cluster.add_network("cut", |host| format!("10.{host}.0.1/24"));
    for host in 0..2 {
        for (old, number) in [("joined", host), ("cut", 1 - host)] {
            run(&cluster.enter(host), &format!("ip link set {old} down"));
            run(&cluster.enter(host), &format!("ip link set {old} name fast{number} up"));
        }
    }
    (0..2).for_each(|host| await_interfaces(&cluster, host, 3));
    launch_with_id_file(&cluster, 2, &[]);
}

#[test]
fn data_takes_infiniband_where_that_joins_the_hosts_and_the_settings_allow_it() {
    if is_rank() {
        let sent = |config: Config| blocks_sent(&config.init().unwrap(), ["eth0", "ib0"]);
        let is_joined = variable("IS_JOINED");
        assert_eq!(sent(common::config()), [1 - is_joined, is_joined]);
        assert_eq!(sent(common::config().set("SOCKET_IFNAME", "^ib")), [1, 0]);
        return;
    }
    for is_joined in [1, 0] {
        let cluster = Cluster::new(&NAMES[..2], ipv4);
        cluster
            .add_network("ib0", |host| format!("10.{}.0.{}/24", host * (1 - is_joined), host + 1));
        for host in 0..2 {
            await_interfaces(&cluster, host, 2);
            add_silent_default_route(&cluster, host, "ib0");
        }
        let is_joined = is_joined.to_string();
        launch_with_id_file(
            &cluster,
            2,
            &[("MASTER_ADDR", "192.0.2.1"), ("IS_JOINED", &is_joined)],
        );
    }
}

#[test]
fn an_id_holds_as_many_addresses_as_fit_and_the_family_setting_is_kept_to() {
    if is_rank() {
        let world = join_by_id(&common::config().set("SOCKET_FAMILY", "AF_INET6"));
        assert_eq!(blocks_sent(&world, ["eth0", "eth1"]), [0, 1]);
        let id = common::config().create_job(Reach::Network).unwrap();
        let text = format!("{:?}", JobId::from_bytes(&id.to_bytes()).unwrap());
        assert!(text.contains("[2001:db8::") && text.matches("10.7.").count() == 10, "{text}");
        return;
    }
    let cluster = Cluster::new(&NAMES[..2], ipv4);
    cluster.add_network("eth1", |host| format!("2001:db8::{}/64 nodad", host + 1));
    for host in 0..2 {
        await_interfaces(&cluster, host, 2);
        for alias in 1..=20 {
            run(&cluster.enter(host), &format!("ip address add 10.7.{host}.{alias}/32 dev eth0"));
        }
    }
    launch_with_id_file(&cluster, 2, &[]);
}
