//! Faults that are made on purpose are named exactly, and nothing else is.

use std::fs;

use serde_json::json;

use crate::cluster::{Cluster, ipv4, run};
use crate::{FinishedRun, hp2p};

const NAMES: [&str; 8] = ["ash", "birch", "cedar", "elm", "fir", "larch", "oak", "yew"];
const ONE_EACH: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// Low enough that the limit sets the pace, even on a busy machine.
const LIMIT: &str = "rate 8mbit burst 16k";
const LIMIT_IN_MEBIBYTES: f64 = 8e6 / 8.0 / (1 << 20) as f64;
const FLAGS: &str = "-c all -s 256K -m 2 --fail-on-outlier";

/// The rate of a healthy host. With no limit the cores would set the pace, and pairs that share one
/// really are slower.
const HEALTHY: &str = "rate 100mbit burst 16k";

fn even_network(names: &[&str]) -> Cluster {
    let cluster = Cluster::new(names, ipv4);
    for host in (0..names.len()).map(|host| cluster.enter(host)) {
        // A packet larger than the limiter's burst costs it a great deal of processor time.
        run(&host, "ip link set eth0 gso_max_size 8192");
        run(&host, &format!("tc qdisc add dev eth0 root tbf {HEALTHY} limit 1m"));
    }
    cluster
}

fn assert_only_outlier(FinishedRun { report, .. }: &FinishedRun, subject: &str, names: &[&str]) {
    let outliers = report["verdict"]["outliers"].as_array().unwrap();
    let found: Vec<_> = outliers.iter().map(|it| json!([it["subject"], it["names"]])).collect();
    assert_eq!(found, [json!([subject, names])]);
    let share = outliers[0]["bandwidth"].as_f64().unwrap() / LIMIT_IN_MEBIBYTES;
    assert!((0.9..1.1).contains(&share), "{share} of the limit was measured");
}

#[test]
fn a_limited_host_is_named_as_one_host() {
    let cluster = even_network(&NAMES);
    run(&cluster.enter(3), &format!("tc qdisc replace dev eth0 root tbf {LIMIT} limit 1m"));
    let run = hp2p(&cluster, &ONE_EACH, &format!("-n 14 {FLAGS}"), 3);
    assert_only_outlier(&run, "host", &["elm"]);
    assert!(run.said.contains("Verdict: 1 outlier.\n  Host elm is "));
}

#[test]
fn a_limited_pair_is_named_as_one_link() {
    let cluster = even_network(&NAMES);
    let lines = [
        "tc qdisc replace dev eth0 root handle 1: htb default 2",
        &format!(
            "tc class add dev eth0 parent 1: classid 1:2 htb {HEALTHY} cburst 16k quantum 8192"
        ),
        &format!("tc class add dev eth0 parent 1: classid 1:1 htb {LIMIT} cburst 16k quantum 8192"),
        "tc filter add dev eth0 parent 1: protocol ip u32 match ip dst 192.0.2.6 flowid 1:1",
    ];
    lines.iter().for_each(|line| run(&cluster.enter(2), line));
    let run = hp2p(&cluster, &ONE_EACH, &format!("-n 105 {FLAGS}"), 3);
    assert_only_outlier(&run, "link", &["cedar", "larch"]);
}

#[test]
fn an_even_network_raises_no_alarm() {
    let run = hp2p(&even_network(&NAMES), &ONE_EACH, &format!("-n 105 {FLAGS}"), 0);
    assert!(run.said.contains("Verdict: No outliers."));
    assert_eq!(run.report["verdict"]["unmeasured_pairs"], 0);
}

#[test]
fn shared_memory_is_not_compared_with_the_network_and_names_can_be_hidden() {
    let names = ["secret-a", "secret-b", "secret-c"];
    let cluster = even_network(&names);
    let FinishedRun { directory, said, report } =
        hp2p(&cluster, &[0, 0, 1, 1, 2, 2], "-n 25 -y 1 -M 1e-9 -c all -s 256K -m 2", 0);
    // The pairs in shared memory run at the pace of the cores that they happen to get.
    let outliers = report["verdict"]["outliers"].as_array().unwrap();
    assert!(outliers.iter().all(|outlier| outlier["kind"] == "shm within hosts"), "{said}");
    let kinds = report["kinds"].as_array().unwrap().iter();
    let mut kinds: Vec<_> =
        kinds.map(|kind| format!("{} {}", kind["pairs"], kind["name"])).collect();
    kinds.sort();
    assert_eq!(kinds, ["12 \"socket between hosts\"", "3 \"shm within hosts\""]);

    assert!(said.contains("rank_0 and rank_5 took"));
    let files =
        fs::read_dir(&directory).unwrap().map(|file| fs::read(file.unwrap().path()).unwrap());
    for bytes in files.chain([said.into_bytes()]) {
        assert!(!String::from_utf8_lossy(&bytes).contains("secret-"));
    }
}
