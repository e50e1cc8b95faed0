//! Jobs across hosts, each with network, PID, mount and UTS namespaces of its own. The hosts are
//! bridged to each other and to nothing else.

mod common;
mod suite;

use std::{
    env, fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use common::{Transport, assert_passed, is_rank};
use oxccl::Communicator;
use suite::Share;

/// Holds namespaces open until its standard input closes.
struct Holder(Child);

impl Holder {
    /// Runs `unshare` with `flags`, behind the words of `prefix`.
    fn new(prefix: &[String], flags: &[&str]) -> Self {
        let words =
            prefix.iter().map(String::as_str).chain(["unshare"]).chain(flags.iter().copied());
        let words: Vec<&str> = words.chain(["sh", "-c", "echo ready; exec cat"]).collect();
        let mut command = Command::new(words[0]);
        let mut child =
            command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let ready = BufReader::new(child.stdout.take().unwrap()).lines().next();
        assert!(ready.is_some(), "cannot make namespaces: this needs root or user namespaces");
        Self(child)
    }

    /// The words that run a command in the given namespaces of this holder.
    fn enter(&self, namespaces: &[(&str, &str)]) -> Vec<String> {
        let flag =
            |(flag, file): &(&str, &str)| format!("--{flag}=/proc/{}/ns/{file}", self.0.id());
        let fixed = ["nsenter", "--preserve-credentials"].map(String::from);
        fixed.into_iter().chain(namespaces.iter().map(flag)).collect()
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

fn run(prefix: &[String], line: &str) {
    let status =
        Command::new(&prefix[0]).args(&prefix[1..]).args(line.split(' ')).status().unwrap();
    assert!(status.success(), "{line}");
}

struct Cluster {
    hosts: Vec<Holder>,
    _switch: Holder,
}

impl Cluster {
    /// A host for each name, at the address and prefix that `address` gives for its number.
    fn new(names: &[&str], address: impl Fn(usize) -> String) -> Self {
        let switch = Holder::new(&[], &["--user", "--map-root-user", "--net"]);
        let on_switch = switch.enter(&[("user", "user"), ("net", "net")]);
        run(&on_switch, "ip link add switch up type bridge");
        let mut cluster = Self { hosts: Vec::new(), _switch: switch };
        for (number, name) in names.iter().enumerate() {
            let host =
                Holder::new(&on_switch, &["--net", "--uts", "--pid", "--fork", "--mount-proc"]);
            let pid = host.0.id();
            cluster.hosts.push(host);
            run(
                &on_switch,
                &format!(
                    "ip link add port{number} up master switch type veth peer name eth0 netns {pid}"
                ),
            );
            for line in [
                &format!("hostname {name}"),
                "ip link set lo up",
                &format!("ip address add {} dev eth0", address(number)),
                "ip link set eth0 up",
            ] {
                run(&cluster.enter(number), line);
            }
        }
        cluster
    }

    fn enter(&self, host: usize) -> Vec<String> {
        let all = [
            ("user", "user"),
            ("net", "net"),
            ("uts", "uts"),
            ("mount", "mnt"),
            ("pid", "pid_for_children"),
        ];
        self.hosts[host].enter(&all)
    }

    /// Runs the calling test with rank `r` on host `placement[r]`.
    fn launch(&self, placement: &[usize], master: &str) {
        let mut ranks = common::ranks(placement.len(), |rank| self.enter(placement[rank]));
        let placement: String = placement.iter().map(usize::to_string).collect();
        for rank in &mut ranks {
            rank.env("MASTER_ADDR", master).env("OXCCL_TEST_PLACEMENT", &placement);
        }
        common::outputs(ranks).iter().for_each(assert_passed);
    }
}

fn ipv4(host: usize) -> String {
    format!("192.0.2.{}/24", host + 1)
}

/// Bytes that this host has sent on its interface.
fn bytes_on_the_wire() -> u64 {
    let table = fs::read_to_string("/proc/net/dev").unwrap();
    let line = table.lines().find_map(|line| line.trim().strip_prefix("eth0:")).unwrap();
    line.split_whitespace().nth(8).unwrap().parse().unwrap()
}

/// Runs the suite, and asserts that memory was shared within hosts and the wire used between them.
fn suite_across_hosts(world: &Communicator, part: usize, of: usize) {
    let before = bytes_on_the_wire();
    suite::run(world, Share { part, of, every_size: false, seed: of });
    let placement = env::var("OXCCL_TEST_PLACEMENT").unwrap().into_bytes();
    let links = world.links();
    assert_eq!(links.len(), world.size() - 1);
    for link in &links {
        let is_near = placement[link.peer] == placement[world.rank()];
        assert_eq!(link.plugin, if is_near { "shm" } else { "socket" }, "{link:?}");
    }
    let sent: u64 = links.iter().map(|link| link.sent.network).sum();
    assert!(
        sent > 100_000 && bytes_on_the_wire() - before >= sent,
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
        let world = Transport::Both.config(loaded).init().unwrap();
        assert_eq!(
            [world.host_name(1), world.host_name(3), world.host_name(4)],
            ["ash", "cedar", "birch"]
        );
        assert!(world.plugins().iter().all(|plugin| plugin.file.is_some() == loaded));
        suite_across_hosts(&world, 0, 1);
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
