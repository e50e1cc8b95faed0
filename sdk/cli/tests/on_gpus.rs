//! `oxccl perf`, `hp2p` and `info`, with the GPU plugins in `OXCCL_TEST_PLUGINS` on the mock
//! drivers.

mod common;

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use oxccl_perf::Collective;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use common::expect_status;

fn oxccl(words: &str) -> Command {
    let mut command = common::oxccl(words);
    command.env("OXCCL_PLUGIN_PATH", std::env::var_os("OXCCL_TEST_PLUGINS").unwrap());
    command.env("OXCCL_NET", "socket").env("OXCCL_TIMEOUT", "60");
    command
}

#[test]
fn perf_checks_every_collective_eagerly_and_in_a_graph() {
    for (turn, collective) in Collective::NAMES.iter().enumerate() {
        for launches in [0, 2] {
            let vendor = ["cuda", "rocm"][(turn + launches / 2) % 2];
            let sizes = "-b 96 -e 96K -f 1024 -n 2 -c 2";
            let words = format!("perf {collective} --np 2 --device {vendor} -G {launches} {sizes}");
            let (table, _) = expect_status(&mut oxccl(&words), 0);
            let rows = table.lines().filter(|line| !line.starts_with('#'));
            let wrong = |row: &str| [8, 12].map(|at| row.split_whitespace().nth(at) == Some("0"));
            assert_eq!(rows.map(wrong).collect::<Vec<_>>(), [[true; 2]; 2], "{table}");
            assert!(table.contains(&format!(" graph: {launches}\n")), "{table}");
            assert!(table.contains(" device  1 [") && !table.contains("CPU"), "{table}");
        }
    }
}

#[test]
fn perf_says_why_it_cannot_use_a_device() {
    for (flags, variable, status, words) in [
        ("-G 1", ("OXCCL_TEST_GPUS", "1"), 2, "give --device"),
        ("--device cuda --shared", ("OXCCL_TEST_GPUS", "1"), 2, "--shared"),
        ("--device acme", ("OXCCL_TEST_GPUS", "1"), 1, "no device plugin \"acme\""),
        ("--device cuda", ("OXCCL_TEST_GPUS", "0"), 1, "cuda is unavailable"),
        ("--device rocm", ("OXCCL_TEST_GPU_MEMORY", "1000000"), 1, "out of memory"),
    ] {
        let mut command = oxccl(&format!("perf all_reduce --np 2 -b 1M -e 1M {flags}"));
        let (_, complaint) = expect_status(command.envs([variable]), status);
        assert!(complaint.contains(words), "{complaint}");
    }
}

#[test]
fn info_shows_each_gpu_or_why_there_is_none() {
    for count in [0, 3] {
        let mut command = oxccl("info --json");
        let (text, _) = expect_status(command.env("OXCCL_TEST_GPUS", count.to_string()), 0);
        let info: Value = serde_json::from_str(&text).unwrap();
        let among = |list: &str, kind: &str| -> Vec<&Value> {
            info[list].as_array().unwrap().iter().filter(|item| item["kind"] == kind).collect()
        };
        let plugins = among("plugins", "device");
        let gpus = among("devices", "gpu");
        assert_eq!((plugins.len(), gpus.len()), (2, 2 * count), "{text}");
        assert!(plugins.iter().all(|plugin| plugin["unused"].is_null() == (count > 0)), "{text}");
        assert!(gpus.iter().all(|gpu| gpu["bus_id"].is_string()), "{text}");
    }
}

#[test]
fn hp2p_checks_its_messages_on_each_route() {
    let directory = tempfile::tempdir().unwrap();
    for (vendor, disabled, kind) in [
        ("cuda", &[][..], "mapped device memory within hosts"),
        ("rocm", &["OXCCL_P2P_DISABLE"], "pinned memory within hosts"),
        ("cuda", &["OXCCL_P2P_DISABLE", "OXCCL_SHM_DISABLE"], "socket within hosts"),
    ] {
        let flags = format!("--np 3 --device {vendor} -c all -n 3 -m 2 -s 70001 -f json");
        let mut command = oxccl(&format!("hp2p {flags}"));
        command.envs(disabled.iter().map(|name| (name, "1"))).env("OXCCL_TEST_GPUS", "3");
        let (said, _) = expect_status(command.current_dir(&directory), 0);
        let report = fs::read(directory.path().join("resu.json")).unwrap();
        let report: Value = serde_json::from_slice(&report).unwrap();
        assert_eq!(report["kinds"][0]["name"], kind, "{said}");
        assert_eq!(report["kinds"][0]["pairs"], 3, "{said}");
        assert_eq!(report["settings"]["device"], vendor);
    }
    let (_, complaint) =
        expect_status(oxccl("hp2p --np 2 --device acme").current_dir(&directory), 1);
    assert!(complaint.contains("no device plugin \"acme\""), "{complaint}");
}

#[test]
fn hp2p_stops_in_the_middle_of_a_round_on_devices() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = oxccl("hp2p --np 2 --device rocm -s 1K -m 1000000000000 -f json");
    let mut launcher = command.current_dir(&directory).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().contains("on rocm devices"));
    kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    assert!(lines.next().unwrap().starts_with("Stopped after 0 of"));
    assert_eq!(lines.last().unwrap(), "Wrote \"resu.json\".");
    assert_eq!(launcher.wait().unwrap().code(), Some(143));
}
