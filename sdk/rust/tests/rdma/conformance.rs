//! The rules that every network must keep.

use std::time::Duration;

use oxccl_conformance::{Check, Options};

use crate::guest::plugin_file;

fn check(rules: &[&str], largest: usize) -> Check {
    let mut options = Options::default();
    options.patience = Duration::from_secs(60);
    options.largest = largest;
    options.connections = 8;
    options.rules = rules.iter().map(|&rule| rule.into()).collect();
    Check::file(plugin_file()).options(options)
}

#[test]
fn every_rule() {
    check(&[], 100_000).assert();
}

#[test]
fn several_queue_pairs() {
    check(&["net.order", "net.duplex"], 100_000).set("IB_QPS_PER_CONNECTION", "3").assert();
}

/// Soft-RoCE carries 8 MiB at most.
#[test]
fn a_message_larger_than_the_port_carries() {
    check(&["net.huge"], (8 << 20) + 5000).assert();
}
