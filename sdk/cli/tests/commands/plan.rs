//! `oxccl plan` shows a call with no job running.

use std::collections::BTreeSet;

use oxccl_perf::{Collective, DataType, Operator};
use serde_json::{Value, json};

use crate::common::{expect_status, oxccl};

fn plan(words: &str) -> String {
    expect_status(&mut oxccl(&format!("plan {words}")), 0).0
}

fn report(words: &str) -> Value {
    serde_json::from_str(&plan(&format!("{words} --format json"))).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

#[test]
fn a_ring_broadcast_runs_from_its_root_round_the_hosts() {
    let report = report("broadcast --ranks 5 --hosts 2 --algo ring --root 3 --bytes 1.5K");
    assert_eq!((&report["algorithm"], &report["bytes"]), (&json!("ring"), &json!(1536)));
    assert!(report["fallback"].is_null() && report["unsimulated"].is_null());
    let each = |field| Value::from_iter(items(&report["plans"]).iter().map(|it| it[field].clone()));
    assert_eq!(each("host"), json!([0, 0, 0, 1, 1]));
    assert_eq!(each("sends_to"), json!([[1], [2], [], [4], [0]]));
    let [receive, send] = items(&report["plans"][0]["steps"]) else { panic!("{report}") };
    assert_eq!((&receive["kind"], &receive["senders"]), (&json!("receive"), &json!([[4, 1]])));
    assert_eq!((&send["kind"], &send["after"]), (&json!("send"), &json!([0])));
    assert_eq!(report["plans"][2]["steps"][0]["seconds"][1], report["predicted_seconds"]);
}

#[test]
fn every_name_that_perf_takes_for_a_collective_is_simulated() {
    let collectives = Collective::NAMES.iter().filter(|&&name| name != "sendrecv");
    let calls = (collectives.chain(&["barrier"]).map(|name| name.to_string()))
        .chain(DataType::NAMES.iter().map(|name| format!("all_reduce --type {name}")))
        .chain(Operator::NAMES.iter().map(|name| format!("reduce --type int8 --op {name}")));
    for call in calls {
        let report = report(&format!("{call} --ranks 7 --hosts 3"));
        assert!(
            report["unsimulated"].is_null() && report["predicted_seconds"].as_f64() > Some(0.0)
        );
    }
}

#[test]
fn text_has_the_choice_the_peers_and_the_steps() {
    let text = plan("all_gather --ranks 4 --algo ring --bytes 4K --rank 2");
    for part in [
        "all_gather, 4 KiB of f32: 4 ranks on 1 host\nalgorithm ring, protocol ",
        "by simulation",
        "showing 1 of the 4 ranks",
        "rank 2 on host 0: sends to 3; receives from 1",
        "rank 1 -> output[256..]",
    ] {
        assert!(text.contains(part), "{part}\n{text}");
    }
}

#[test]
fn a_graph_has_each_message_once_and_declares_its_nodes() {
    for (shown, wanted) in [("", 12), ("--rank 1", 6)] {
        let graph =
            plan(&format!("all_gather --ranks 4 --algo ring --bytes 64 --format dot {shown}"));
        let nodes = graph.lines().filter_map(|line| Some(line.trim().split_once(" [label=")?.0));
        let nodes: BTreeSet<_> = nodes.collect();
        let messages = graph.split_once("style=dashed").unwrap().1.lines();
        let edges = messages.filter_map(|line| line.trim().strip_suffix(';')?.split_once(" -> "));
        let edges: Vec<_> = edges.collect();
        assert_eq!(edges.len(), wanted, "{graph}");
        assert!(edges.iter().all(|(a, b)| nodes.contains(a) && nodes.contains(b)), "{graph}");
    }
}

#[test]
fn a_picture_has_a_lane_for_each_rank_and_an_arrow_for_each_message() {
    let picture = plan("all_gather --ranks 4 --algo ring --bytes 64 --format svg");
    assert!(picture.starts_with("<svg ") && picture.ends_with("</svg>\n"));
    assert!((0..4).all(|rank| picture.contains(&format!(">rank {rank}</text>"))));
    // The legend has one too.
    assert_eq!(picture.matches("marker-end").count(), 12 + 1);
    assert!(!plan("barrier --ranks 1 --format svg").contains("NaN"));
}

#[test]
fn a_forced_algorithm_that_does_not_support_the_call_says_so() {
    let words = "alltoall --ranks 4 --algo doubling";
    let report = report(words);
    assert_ne!(report["algorithm"], "doubling");
    assert!(plan(words).contains(report["fallback"].as_str().unwrap()));
}

#[test]
fn a_large_job_shows_its_root_and_its_first_ranks() {
    let report = report("broadcast --ranks 4096 --hosts 512 --root 4000 --bytes 8 --algo binomial");
    let shown = items(&report["plans"]).iter().map(|plan| plan["rank"].as_u64().unwrap());
    assert!(shown.eq((0..31).chain([4000])) && report["unsimulated"].is_null());
}

#[test]
fn a_job_past_the_budget_is_priced_by_formula_and_its_output_is_bounded() {
    let words = "all_gather --ranks 8192 --algo ring";
    let report = report(words);
    assert_eq!(report["predicted_seconds"], report["formula_seconds"]);
    let [rank] = items(&report["plans"]) else { panic!("more than one rank") };
    assert_eq!(items(&rank["steps"]).len(), 2048);
    assert!(rank["steps_left_out"].as_u64() > Some(8192));
    for format in ["text", "dot", "svg"] {
        let output = plan(&format!("{words} --format {format}"));
        assert!(output.contains("by its formula alone") && output.len() < 1 << 20);
    }
}

#[test]
fn bad_input_is_named() {
    for (words, cause) in [
        ("sendrecv --ranks 2", "all_reduce"),
        ("reduce --ranks 0", "1 or more"),
        ("reduce --ranks 262145", "from 1 to 262144"),
        ("reduce --ranks 2 --hosts 3", "3 hosts"),
        ("reduce --ranks 2 --root 2", "root 2"),
        ("reduce --ranks 2 --rank 2", "no rank 2"),
        ("reduce --ranks 2 --bytes 8T", "number of bytes"),
        ("reduce --ranks 2 --bytes 1e18", "the limit"),
        ("reduce --ranks 2 --op xor", "xor"),
    ] {
        let (out, err) = expect_status(&mut oxccl(&format!("plan {words}")), 2);
        assert!(out.is_empty() && err.contains(cause), "{words}: {err}");
    }
    let (_, err) = expect_status(&mut oxccl("plan reduce --ranks 2 --algo rung"), 1);
    assert!(err.contains("rung") && err.to_lowercase().contains("ring"), "{err}");
}
