//! `oxccl hp2p` on hosts made of namespaces, and its report in a browser.

mod outliers;
mod page;

use std::fs;
use std::process::Command;

use oxccl_harness::{cluster, common};
use serde_json::Value;
use tempfile::TempDir;

use cluster::Cluster;

const OXCCL: &str = env!("CARGO_BIN_EXE_oxccl");

/// A run that is over.
struct FinishedRun {
    directory: TempDir,
    /// The output of all ranks.
    said: String,
    report: Value,
}

/// Runs with rank `r` on host `placement[r]`, and asserts the `status` of each.
fn hp2p(cluster: &Cluster, placement: &[usize], flags: &str, status: i32) -> FinishedRun {
    let directory = tempfile::tempdir().unwrap();
    let command = |(rank, &host): (usize, &usize)| {
        let words = cluster.enter(host);
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .args([OXCCL, "hp2p", "-f", "html,json,bin"])
            .args(flags.split(' '));
        command.arg("-o").arg(directory.path().join("report"));
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", placement.len().to_string());
        command.envs([
            ("MASTER_ADDR", "192.0.2.1"),
            ("MASTER_PORT", "29500"),
            ("OXCCL_JOB_KEY", "a key that the test knows"),
        ]);
        command
    };
    let outputs = common::outputs(placement.iter().enumerate().map(command).collect());
    let streams = outputs.iter().flat_map(|output| [&output.stdout, &output.stderr]);
    let said: String = streams.map(|bytes| String::from_utf8_lossy(bytes)).collect();
    println!("{said}");
    outputs.iter().for_each(|output| assert_eq!(output.status.code(), Some(status)));
    let report = serde_json::from_slice(&fs::read(directory.path().join("report.json")).unwrap());
    FinishedRun { directory, said, report: report.unwrap() }
}
