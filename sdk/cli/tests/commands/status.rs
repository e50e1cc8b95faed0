//! `oxccl status`, pointed at jobs that these tests start.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::common::{OXCCL, expect_status, oxccl};

const KEY: &str = "a key that the test knows";

/// Four ranks that all-reduce without end, and where one of them listens.
struct StatusJob(Child, String);

impl StatusJob {
    fn start() -> StatusJob {
        let mut command = oxccl("run --np 4 --no-pin -- env");
        command.args([&format!("OXCCL_JOB_KEY={KEY}"), OXCCL]);
        command.args("perf all_reduce -b 64 -e 64 -n 1000000000".split(' '));
        command.envs([("NCCL_DEBUG", "INFO"), ("NCCL_ALGO", "ring"), ("OXCCL_PEER_TIMEOUT", "0")]);
        let mut job = StatusJob(command.stdout(Stdio::piped()).spawn().unwrap(), String::new());
        let lines = BufReader::new(job.0.stdout.as_mut().unwrap()).lines();
        let address =
            |line: String| Some(line.split_once("--at ")?.1.split_once('`')?.0.to_owned());
        job.1 = lines.map(Result::unwrap).filter_map(address).nth(3).unwrap();
        job
    }

    fn text(&self, flags: &str) -> String {
        expect_status(&mut oxccl(&format!("status {} {flags}", self.0.id())), 0).0
    }

    fn once(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let jobs: Vec<Value> = serde_json::from_str(&self.text("--json")).unwrap();
            let [status] = &jobs[..] else { panic!("{jobs:#?}") };
            if holds(status) {
                return status.clone();
            }
            assert!(Instant::now() < deadline, "{status:#}");
            sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for StatusJob {
    fn drop(&mut self) {
        // The launcher's other half then kills the ranks, stopped or not.
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn it_shows_each_ranks_calls_and_that_a_stopped_rank_holds_up_the_rest() {
    let job = StatusJob::start();
    let recent = |status: &Value| status["ranks"][2]["communicators"][0]["recent"].clone();
    let is_all_reduce = |call: &Value| call.to_string().contains("all_reduce(f32, count 16, sum)");
    let running = job.once(|status| (0..8).all(|index| is_all_reduce(&recent(status)[index])));
    let process = running["ranks"][2]["process"].as_i64().unwrap() as i32;
    kill_process(Pid::from_raw(process).unwrap(), Signal::STOP).unwrap();

    let hung = job.once(|status| status["holdups"] == json!([{"rank": 2, "waiting": [0, 1, 3]}]));
    assert_eq!(hung["ranks"][2]["state"], "silent");
    assert!(is_all_reduce(&hung["ranks"][0]["communicators"][0]["current"]), "{hung:#}");
    // The stopped rank's own process leads to the job as well.
    for text in [job.text(""), expect_status(&mut oxccl(&format!("status {process}")), 0).0] {
        for words in ["holds up ranks 0-1, 3: not answering", "s for rank 2", "Last calls of"] {
            assert!(text.contains(words), "{words:?} is not in:\n{text}");
        }
    }

    let at = || oxccl(&format!("status --json --at {}", job.1));
    kill_process(Pid::from_raw(process).unwrap(), Signal::CONT).unwrap();
    job.once(|status| status["holdups"] == json!([]));
    let (out, _) = expect_status(at().env("OXCCL_JOB_KEY", KEY), 0);
    assert_eq!(serde_json::from_str::<Value>(&out).unwrap()[0]["ranks"][2]["process"], process);
    assert!(!out.contains(KEY));
    let (out, err) = expect_status(at().env("OXCCL_JOB_KEY", "a guess that is long enough"), 1);
    assert!(out.is_empty() && err.contains("its key differs"), "{out}{err}");
    assert!(expect_status(&mut at(), 1).1.contains("set OXCCL_JOB_KEY"));
}

#[test]
fn counters_rise_and_are_the_same_metrics_in_json_and_for_prometheus() {
    let job = StatusJob::start();
    let all_reduces = |status: &Value| {
        let calls = status["ranks"][1]["counters"]["calls"].as_array()?;
        calls.iter().find(|counter| counter["call"] == "all_reduce")?["count"].as_u64()
    };
    let first = job.once(|status| {
        all_reduces(status) > Some(100) && status["ranks"][1]["counters"]["peers"][0].is_object()
    });
    job.once(|status| all_reduces(status) > all_reduces(&first));

    let text = job.text("--prometheus");
    let [id, host] = [&first["id"], &first["ranks"][1]["host"]];
    let value = |name: &str, extra: &str| {
        let start = format!(r#"{name}{{job_id={id},rank="1",host={host}{extra}}} "#);
        let found = text.lines().find_map(|line| line.strip_prefix(&start));
        found.unwrap_or_else(|| panic!("{start} is not in:\n{text}")).parse::<f64>().unwrap()
    };
    let peer = format!(r#",peer="{}""#, first["ranks"][1]["counters"]["peers"][0]["peer"]);
    assert_eq!(value("oxccl_up", ""), 1.0);
    assert!(
        value("oxccl_calls_total", r#",call="all_reduce""#) > all_reduces(&first).unwrap() as f64
    );
    assert!(value("oxccl_call_bytes_total", r#",call="all_reduce""#) > 64.0);
    assert!(value("oxccl_wait_seconds_total", &peer) > 0.0);
    assert_eq!(value("oxccl_link_resumptions_total", &peer), 0.0);
    assert_eq!(value("oxccl_link_failovers_total", &peer), 0.0);
    assert_eq!(text.matches("# TYPE oxccl_calls_total counter\n").count(), 1);
}

#[test]
fn a_process_with_no_job_is_explained() {
    let mut idle = std::process::Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let status = || oxccl(&format!("status {}", idle.id()));
    let mut before = status();
    let mut after = status();
    assert!(expect_status(&mut before, 1).1.contains("no job of yours runs under process"));
    let (metrics, _) = expect_status(status().arg("--prometheus"), 0);
    assert!(metrics.lines().all(|line| line.starts_with('#')), "{metrics}");
    idle.wait().unwrap();
    assert!(expect_status(&mut after, 1).1.contains("cannot look into process"));
    assert!(expect_status(&mut oxccl("status --at nowhere"), 2).1.contains("a colon and a port"));
}
