//! The guest's two rails, and jobs on them. Rail `n` is a cable from the adapter `left<n>` to
//! `right<n>`; even ranks are on the left.

use std::{env, fs, path::PathBuf, process::Command, thread, time::Duration};

use oxccl::{Communicator, Config, Reach, Sum};

use crate::{
    common::{self, TestTransport, plugin_directory},
    support::{pattern, summed},
};

/// The most that a packet carries.
pub(crate) const PACKET: u64 = 4096;

/// `IB_TIMEOUT` where a rail is to fail: a quarter of a second for each try.
pub(crate) const SHORT_TIMEOUT: &str = "16";

pub(crate) fn plugin_file() -> PathBuf {
    plugin_directory().join("liboxccl_ib.so")
}

/// Runs a program, and returns what it prints.
pub(crate) fn run(line: &str) -> String {
    assert!(env::var_os("OXCCL_TEST_GUEST").is_some(), "run this by `cargo xtask test rdma`");
    let words: Vec<_> = line.split(' ').collect();
    let output = Command::new(words[0]).args(&words[1..]).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn port_file(adapter: &str, file: &str) -> String {
    fs::read_to_string(format!("/sys/class/infiniband/{adapter}/ports/1/{file}")).unwrap()
}

/// One of the counters of a rail's two ports, summed.
pub(crate) fn counter(rail: usize, name: &str) -> u64 {
    let read = |side| port_file(&format!("{side}{rail}"), &format!("hw_counters/{name}"));
    ["left", "right"].into_iter().map(|side| read(side).trim().parse::<u64>().unwrap()).sum()
}

/// The kernel's number for each region of `bytes` that is pinned on `left0`.
pub(crate) fn regions(bytes: usize) -> Vec<usize> {
    let all = run("rdma resource show mr dev left0");
    let sized = all.lines().filter(|line| line.contains(&format!(" mrlen {bytes} ")));
    let number = |line: &str| line.split(" mrn ").nth(1)?.split(' ').next()?.parse().ok();
    sized.map(|line| number(line).unwrap()).collect()
}

/// The packets that have arrived on each rail.
pub(crate) fn packets() -> [u64; 2] {
    [0, 1].map(|rail| counter(rail, "rcvd_pkts"))
}

pub(crate) fn packets_during(work: impl FnOnce()) -> [u64; 2] {
    let before = packets();
    work();
    let after = packets();
    [0, 1].map(|rail| after[rail] - before[rail])
}

#[track_caller]
pub(crate) fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let rest = || thread::sleep(Duration::from_millis(2));
    (0..30_000).find_map(|_| attempt().ok_or_else(rest).ok()).expect("it never happened")
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Cut {
    /// Both ports go down.
    Unplugged(usize),
    /// Both ports stay up, and every packet is lost.
    Silent(usize),
}

impl Cut {
    pub(crate) fn make(self) {
        match self {
            Self::Unplugged(rail) => drop(run(&format!("ip link set left{rail} down"))),
            Self::Silent(rail) => ["left", "right"].iter().for_each(|side| {
                run(&format!("tc qdisc add dev {side}{rail} root netem loss 100%"));
            }),
        }
    }
}

/// Mends every cut when it is dropped.
pub(crate) struct RestoreRails;

impl Drop for RestoreRails {
    fn drop(&mut self) {
        let queues = run("tc qdisc");
        let adapters = ["left0", "right0", "left1", "right1"];
        for adapter in adapters {
            if queues.lines().any(|line| line.contains("netem") && line.contains(adapter)) {
                run(&format!("tc qdisc delete dev {adapter} root"));
            }
            run(&format!("ip link set {adapter} up"));
        }
        run("ip neighbour flush all");
        until(|| {
            adapters.iter().all(|name| port_file(name, "state").contains("ACTIVE")).then_some(())
        });
    }
}

/// The settings of a rank that shares no memory, and has the first `rails` of its side.
pub(crate) fn config(rank: usize, rails: usize) -> Config {
    let side = ["left", "right"][rank % 2];
    let adapters: Vec<_> = (0..rails).map(|rail| format!("{side}{rail}:1")).collect();
    let config = TestTransport::Socket.config(false).set("PLUGIN_PATH", plugin_directory());
    config.set("IB_HCA", format!("={}", adapters.join(","))).set("TIMEOUT", "120")
}

/// The settings of this process, which is a rank that [`warnings_of`] started.
pub(crate) fn own_config(rails: usize) -> Config {
    config(env::var("RANK").unwrap().parse().unwrap(), rails)
}

/// Runs `rank` on a thread for each of `configs`.
pub(crate) fn job<R: Send>(configs: &[Config], rank: impl Fn(Communicator) -> R + Sync) -> Vec<R> {
    let id = &configs[0].create_job(Reach::ThisHost).unwrap();
    let rank = &rank;
    thread::scope(|scope| {
        let start = |number: usize| {
            scope.spawn(move || rank(configs[number].join(id, number, configs.len()).unwrap()))
        };
        let running: Vec<_> = (0..configs.len()).map(start).collect();
        running.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Runs the calling test again as two ranks, behind the words of `prefix`, and returns the
/// warnings of each.
pub(crate) fn warnings_of(prefix: &[&str]) -> Vec<Vec<String>> {
    let outputs =
        common::outputs(common::ranks(2, |_| prefix.iter().map(|&word| word.into()).collect()));
    common::assert_all_passed(&outputs);
    let lines = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().map(Into::into).collect();
    outputs.iter().map(|output| lines(&output.stderr)).collect()
}

/// Sums `len` numbers, and asserts the result.
pub(crate) fn assert_sums(world: &Communicator, len: usize) {
    let mut data = pattern(world.rank(), len);
    world.all_reduce_in_place(&mut data, Sum).unwrap();
    assert!(data == summed(0..world.size(), len), "the sum is wrong");
}

/// The network of each link, in order of peer.
pub(crate) fn networks(world: &Communicator) -> Vec<String> {
    world.links().into_iter().map(|link| link.plugin).collect()
}
