//! Hosts with network, PID, mount and UTS namespaces of their own, bridged to each other and to
//! nothing else.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use crate::common::{self, assert_passed};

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

pub fn run(prefix: &[String], line: &str) {
    let status =
        Command::new(&prefix[0]).args(&prefix[1..]).args(line.split(' ')).status().unwrap();
    assert!(status.success(), "{line}");
}

pub struct Cluster {
    hosts: Vec<Holder>,
    switch: Holder,
}

impl Cluster {
    /// A host for each name, at the address and prefix that `address` gives for its number.
    pub fn new(names: &[&str], address: impl Fn(usize) -> String) -> Self {
        let switch = Holder::new(&[], &["--user", "--map-root-user", "--net"]);
        let on_switch = switch.enter(&[("user", "user"), ("net", "net")]);
        run(&on_switch, "ip link add switch up type bridge");
        let mut cluster = Self { hosts: Vec::new(), switch };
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
                // Process ids repeat between hosts, and OpenMP names a file here after its process.
                "mount -t tmpfs memory /dev/shm",
                "ip link set lo up",
                &format!("ip address add {} dev eth0", address(number)),
                "ip link set eth0 up",
            ] {
                run(&cluster.enter(number), line);
            }
        }
        cluster
    }

    /// Gives each host another interface, `name`, on a switch of its own.
    pub fn add_network(&self, name: &str, address: impl Fn(usize) -> String) {
        let on_switch = self.on_switch();
        run(&on_switch, &format!("ip link add {name}-switch up type bridge"));
        for (number, host) in self.hosts.iter().enumerate() {
            let peer = format!("peer name {name} netns {}", host.0.id());
            let port = format!("{name}-port{number} up master {name}-switch");
            run(&on_switch, &format!("ip link add {port} type veth {peer}"));
            run(&self.enter(number), &format!("ip address add {} dev {name}", address(number)));
            run(&self.enter(number), &format!("ip link set {name} up"));
        }
    }

    /// The words that run a command where the switches are. Host `n` hangs on `port{n}`.
    pub fn on_switch(&self) -> Vec<String> {
        self.switch.enter(&[("user", "user"), ("net", "net")])
    }

    /// The words that run a command on a host.
    pub fn enter(&self, host: usize) -> Vec<String> {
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
    pub fn launch(&self, placement: &[usize], master: &str) {
        let mut ranks = common::ranks(placement.len(), |rank| self.enter(placement[rank]));
        let placement: String = placement.iter().map(usize::to_string).collect();
        for rank in &mut ranks {
            rank.env("MASTER_ADDR", master).env("OXCCL_TEST_PLACEMENT", &placement);
        }
        common::outputs(ranks).iter().for_each(assert_passed);
    }
}

pub fn ipv4(host: usize) -> String {
    format!("192.0.2.{}/24", host + 1)
}

/// Bytes that this host has sent on an interface.
pub fn bytes_on(interface: &str) -> u64 {
    let table = fs::read_to_string("/proc/net/dev").unwrap();
    let start = format!("{interface}:");
    let line = table.lines().find_map(|line| line.trim().strip_prefix(&start)).unwrap();
    line.split_whitespace().nth(8).unwrap().parse().unwrap()
}
