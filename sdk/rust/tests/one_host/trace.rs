//! `OXCCL_TRACE_FILE` records all ranks of a job in one file.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use oxccl::{ErrorKind, Sum};
use serde_json::{Value, json};

use crate::common::{assert_all_passed, config, is_rank, outputs, ranks, threads};

fn read(path: &Path) -> Option<Vec<Value>> {
    let trace: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    trace["traceEvents"].as_array().cloned()
}

/// Each event that begins something, with an `end` if it has one. Nothing overlaps in a lane.
fn slices(events: &[Value]) -> Vec<Value> {
    let mut slices = Vec::<Value>::new();
    let mut open = BTreeMap::new();
    for event in events {
        let lane = event["tid"].as_u64();
        if event["ph"] == "B" {
            assert_eq!(open.insert(lane, slices.len()), None, "{event}");
            slices.push(event.clone());
        } else if event["ph"] == "E" {
            slices[open.remove(&lane).unwrap()]["end"] = event["ts"].clone();
        }
    }
    slices
}

fn of<'a>(slices: &'a [Value], rank: usize, category: &str) -> Vec<&'a Value> {
    slices.iter().filter(|slice| slice["pid"] == rank && slice["cat"] == category).collect()
}

/// The calling test as `size` processes, of which only rank 0 is asked for a trace.
fn traced(size: usize, path: &Path) -> Vec<Command> {
    let mut commands = ranks(size, |_| Vec::new());
    commands[0].env("OXCCL_TRACE_FILE", path);
    commands
}

#[test]
fn processes_share_one_timeline_that_names_the_algorithm() {
    if is_rank() {
        let world = config().init().unwrap();
        world.broadcast_in_place(&mut vec![1.0_f32; 100_000], 2).unwrap();
        // The ranks enter the barrier far apart, and none may be shown to leave it early.
        thread::sleep(Duration::from_millis(20) * world.rank() as u32);
        return world.barrier().unwrap();
    }
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a \"trace\".json");
    let mut commands = traced(4, &path);
    for command in &mut commands {
        command.env("NCCL_ALGO", "Tree").env("OXCCL_CHUNK_BYTES", "65536");
    }
    assert_all_passed(&outputs(commands));

    let events = read(&path).unwrap();
    let slices = slices(&events);
    assert_eq!(events.iter().filter(|event| event["name"] == "process_name").count(), 4);
    assert!(slices.iter().all(|slice| slice["end"].as_f64() >= slice["ts"].as_f64()));
    let mut sent = BTreeSet::new();
    let mut received = BTreeSet::new();
    let mut barriers = Vec::new();
    for rank in 0..4 {
        let [broadcast, barrier] = of(&slices, rank, "call")[..] else { panic!("{slices:?}") };
        let args = json!({
            "number": 1, "algorithm": "tree", "bytes": 400_000, "type": "f32", "op": null,
            "root": 2,
        });
        assert_eq!((&broadcast["name"], &broadcast["args"]), (&json!("broadcast"), &args));
        barriers.push(["ts", "end"].map(|time| barrier[time].as_f64().unwrap()));
        let rounds = |kind| {
            let numbers = |args: &Value| {
                [&args["peers"][0], &args["round"], &args["count"]].map(|n| n.as_u64().unwrap())
            };
            let all = of(&slices, rank, kind).into_iter().map(move |slice| numbers(&slice["args"]));
            all.filter(|&[.., count]| count > 0)
        };
        sent.extend(rounds("send").map(|[to, round, count]| [rank as u64, to, round, count]));
        received.extend(rounds("receive").map(|[from, round, n]| [from, rank as u64, round, n]));
    }
    assert_eq!(sent, received);
    assert_eq!(received.iter().map(|[.., count]| count).sum::<u64>(), 3 * 100_000);
    let all_entered = barriers.iter().map(|times| times[0]).fold(0.0, f64::max);
    assert!(barriers.iter().all(|times| times[1] + 1000.0 >= all_entered), "{barriers:?}");
}

#[test]
fn a_job_that_hangs_and_is_killed_leaves_the_calls_that_it_hung_in() {
    if is_rank() {
        let world = config().init().unwrap();
        world.barrier().unwrap();
        if world.rank() != 2 {
            // It fails once rank 2 is killed.
            let _ = world.all_reduce_in_place(&mut [1], Sum);
        }
        return thread::sleep(Duration::from_secs(60));
    }
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace.json");
    let mut running: Vec<_> = traced(3, &path).iter_mut().map(|it| it.spawn().unwrap()).collect();
    let comes_to_hold = |wanted: &dyn Fn(&[Value]) -> bool| {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !read(&path).is_some_and(|events| wanted(&events)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(20));
        }
    };
    let calls = |events: &[Value]| events.iter().filter(|event| event["cat"] == "call").count();
    let ended = |events: &[Value]| {
        slices(events).iter().filter(|it| it["cat"] == "call" && it["end"].is_number()).count()
    };
    let died = |events: &[Value]| events.iter().any(|it| it["name"] == "died" && it["pid"] == 2);
    comes_to_hold(&|events| calls(events) == 5 && ended(events) == 3);
    running[2].kill().unwrap();
    comes_to_hold(&died);
    for rank in &mut running {
        rank.kill().unwrap();
        rank.wait().unwrap();
    }

    let events = read(&path).unwrap();
    assert!(died(&events));
    let slices = slices(&events);
    let hung = slices.iter().filter(|it| it["cat"] == "call" && it["end"].is_null());
    let hung: BTreeSet<_> = hung.map(|it| (it["pid"].as_u64(), it["name"].as_str())).collect();
    assert_eq!(hung, [0, 1].map(|rank| (Some(rank), Some("all_reduce"))).into());
}

#[test]
fn a_split_communicator_has_lanes_of_its_own_and_the_ranks_of_the_job() {
    let file = tempfile::NamedTempFile::new().unwrap();
    threads(&config().set("TRACE_FILE", file.path()), 4, |world| {
        let half = world.split(Some(world.rank() as u32 % 2), 0).unwrap().unwrap();
        half.broadcast_in_place(&mut [0_u8; 10], 1).unwrap();
    });
    let slices = slices(&read(file.path()).unwrap());
    let calls = of(&slices, 1, "call");
    let first = calls[0];
    let last = calls[calls.len() - 1];
    assert_eq!((&first["name"], &first["args"]["bytes"]), (&json!("all_gather"), &json!(64)));
    assert_eq!((&last["name"], &last["args"]["root"]), (&json!("broadcast"), &json!(3)));
    assert_ne!(first["tid"], last["tid"]);
    assert_eq!(of(&slices, 1, "receive").last().unwrap()["name"], "receive from 3");
}

#[test]
fn a_path_that_rank_0_cannot_write_stops_every_rank_from_starting() {
    if is_rank() {
        let error = config().init().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Startup);
        let parts = ["OXCCL_TRACE_FILE", "missing/trace.json", "No such file"];
        return assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
    }
    let directory = tempfile::tempdir().unwrap();
    assert_all_passed(&outputs(traced(3, &directory.path().join("missing/trace.json"))));
}
