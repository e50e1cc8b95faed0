//! `oxccl hp2p` on this host.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Lines, Read};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::{Value, json};

use crate::common::{OXCCL, expect_status, oxccl};

/// A directory to run in.
struct WorkDir(tempfile::TempDir);

impl WorkDir {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = oxccl(&format!("hp2p {flags}"));
        command.current_dir(&self.0);
        command
    }

    #[track_caller]
    fn run(&self, flags: &str, status: i32) -> (String, String) {
        expect_status(&mut self.command(flags), status)
    }

    fn files(&self) -> Vec<String> {
        let names = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn report(&self) -> Value {
        serde_json::from_slice(&fs::read(self.path("resu.json")).unwrap()).unwrap()
    }
}

#[test]
fn the_line_in_the_readme_of_hp2p_works() {
    let directory = WorkDir::new();
    let flags = "--np 2 -n 1000 -s 1024 -m 10 -b 1 -o first_test -o output.html";
    let (out, err) = directory.run(flags, 0);
    assert!(out.contains("1000 rounds of 10 exchanges of 1024 bytes"), "{out}");
    assert!(out.contains("pairing: shift") && out.contains("Verdict: "), "{out}");
    assert_eq!((directory.files(), &*err), (vec!["output.html".into()], ""));
}

#[test]
fn an_odd_number_of_ranks_covers_its_pairs_and_bisection_leaves_gaps() {
    let directory = WorkDir::new();
    directory.run("--np 5 -n 5 -c all -s 70001 -a 4K -m 2 -f json", 0);
    let report = directory.report();
    assert_eq!((&report["format"], &report["version"]), (&json!("oxccl-hp2p"), &json!(1)));
    assert_eq!(report["pairs"]["rounds"], json!([[], [1], [1, 1], [1, 1, 1], [1, 1, 1, 1]]));
    assert_eq!(report["kinds"][0]["name"], "shm within hosts");
    assert_eq!(report["verdict"]["wrong_messages"], 0);
    let figure = |name: &str| report["pairs"][name][4][2].as_f64().unwrap();
    assert!(0.0 < figure("latency") && figure("latency") <= figure("latency_tail"));

    let mut over_tcp = directory.command("--np 3 -n 2 -c 2 -s 1 -f json");
    over_tcp.envs([("OXCCL_SHM_DISABLE", "1"), ("OXCCL_P2P_DISABLE", "1")]);
    let (out, _) = expect_status(&mut over_tcp, 0);
    assert!(out.contains("2 pairs never ran") && out.contains("socket within hosts"), "{out}");
    assert_eq!(directory.report()["pairs"]["bandwidth"][2], json!([null, null]));
}

#[test]
fn a_flag_beats_the_file() {
    let directory = WorkDir::new();
    let text = "nb_shuffle = 7\nmsg_size = 512\nseed = -1\noutput_format = json\ncolour = red\n";
    fs::write(directory.path("run.conf"), text).unwrap();
    let (_, err) = directory.run("--np 2 -n 3 -i run.conf", 0);
    let settings = &directory.report()["settings"];
    assert_eq!((&settings["rounds"], &settings["message_bytes"]), (&json!(3), &json!(512)));
    assert!(settings["seed"].is_u64());
    assert_eq!(err.matches("line 5: the unknown key \"colour\"").count(), 1, "{err}");
}

#[test]
fn bad_input_is_named_before_the_run() {
    let directory = WorkDir::new();
    for (flags, status, expected) in [
        ("--np 2 -i absent.conf", 2, "cannot read \"absent.conf\": No such file"),
        ("--np 2 -p absent.js", 2, "cannot read \"absent.js\""),
        ("--np 2 -o absent/report", 1, "cannot write \"absent/report.html\""),
        ("--np 2 -c 4", 2, "invalid value '4' for '--build"),
        ("--np 2 -n 0", 2, "expected a whole number, 1 or more"),
        ("--np 2 -f pdf", 2, "expected html, json, png or bin"),
        ("--np 2 -s 900000G", 2, "-s and -a ask for"),
        ("", 2, "needs at least 2 ranks"),
        ("render absent.bin", 2, "cannot read \"absent.bin\""),
        ("render absent.bin -o a.gif", 2, "must end in .png"),
    ] {
        let (out, err) = directory.run(flags, status);
        assert!(out.is_empty() && err.contains(expected), "{flags}: {err}");
    }
    let mut launched = oxccl(&format!("run --np 2 {} hp2p -o absent/report", OXCCL));
    let (out, err) = expect_status(launched.current_dir(&directory.0), 1);
    assert!(out.is_empty() && err.contains("rank 0: cannot write"), "{err}");
    assert_eq!(directory.files(), [""; 0]);
}

#[test]
fn snapshots_warnings_and_the_time_limit() {
    let directory = WorkDir::new();
    let (out, err) = directory.run("--np 2 -n 6 -k 2 -s 8 -M 1e-12 -f json", 0);
    assert_eq!(out.matches("Wrote").count(), 3, "{out}");
    assert!(out.contains("after round 2.") && out.contains("after round 4."), "{out}");
    assert_eq!(err.matches("an exchange, more than").count(), 6, "{err}");
    assert!(directory.report()["rounds"][2]["seconds"][2].as_f64().unwrap() > 0.0);

    let (out, _) = directory.run("--np 2 -n 3 -s 8 -A 1e-9 -f json", 0);
    assert_eq!(out.matches("Wrote").count(), 3, "{out}");

    directory.run("--np 3 -n 1000000000000 -t 0.2 -s 8 -f json", 0);
    assert_eq!(directory.report()["ending"]["state"], "out_of_time");
}

#[test]
fn every_format_renders_and_a_given_plotly_is_used() {
    let directory = WorkDir::new();
    fs::write(directory.path("own.js"), "const own = '</script>';").unwrap();
    directory.run("--np 2 -n 1 -s 8 -f html,json,bin,png -p own.js", 0);
    let page = fs::read_to_string(directory.path("resu.html")).unwrap();
    assert!(page.contains(r"const own = '<\/script>';") && !page.contains("plotly.js v"));
    for input in ["html", "json", "bin"] {
        directory.run(&format!("render resu.{input} -o {input}.png"), 0);
        assert!(fs::read(directory.path(&format!("{input}.png"))).unwrap().starts_with(b"\x89PNG"));
    }
    assert!(directory.run("render resu.png", 2).1.contains("it is not a whole report"));
}

#[test]
fn rendering_in_little_memory_ends_in_a_picture_or_an_error() {
    let directory = WorkDir::new();
    directory.run("--np 3 -n 3 -s 8 -f json", 0);
    let render = |report: String, status| {
        fs::write(directory.path("given.json"), report).unwrap();
        let script = r#"ulimit -d 65536; exec "$0" hp2p render given.json"#;
        let mut command = Command::new("sh");
        command.args(["-c", script, OXCCL]).env("RUST_BACKTRACE", "0");
        expect_status(command.current_dir(&directory.0), status).1
    };
    let mut report = directory.report();
    render(report.to_string(), 0);

    report["pairs"]["bandwidth"] = json!("@");
    let empty_rows = format!("[{}[]]", "[],".repeat(8 << 20));
    let refusal = render(report.to_string().replace(r#""@""#, &empty_rows), 2);
    assert!(refusal.contains("its pairs do not match its ranks"), "{refusal}");

    // A real report of this many ranks needs more than the limit.
    const RANKS: usize = 1200;
    report["ranks"] = json!(vec![&report["ranks"][0]; RANKS]);
    report["pairs"].as_object_mut().unwrap().values_mut().for_each(|it| *it = json!("@"));
    let rows = (1..RANKS).map(|row| format!(",[{}0]", "0,".repeat(row - 1)));
    let triangle = format!("[[]{}]", String::from_iter(rows));
    let refusal = render(report.to_string().replace(r#""@""#, &triangle), 2);
    assert!(refusal.contains("(ulimit -d) is 65536 KiB"), "{refusal}");
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let directory = WorkDir::new();
    let mut screen = File::from(openpt(flags).unwrap());
    unlockpt(&screen).unwrap();
    let mut command = directory.command("--np 2 -n 3 -s 8 -f json");
    command.env("TERM", "xterm").stderr(ioctl_tiocgptpeer(&screen, flags).unwrap());
    expect_status(&mut command, 0);
    drop(command);
    let mut shown = Vec::new();
    // A terminal with no writer left ends in an error.
    let _ = screen.read_to_end(&mut shown);
    assert!(String::from_utf8_lossy(&shown).contains("/3 rounds"));
}

/// Three ranks that have begun a run with no end.
struct RunningHp2p {
    directory: WorkDir,
    launcher: Child,
    lines: Lines<BufReader<ChildStdout>>,
    ranks: [Pid; 3],
}

impl RunningHp2p {
    fn start(flags: &str) -> Self {
        Self::start_with(flags, &[])
    }

    fn start_with(flags: &str, variables: &[(&str, &str)]) -> Self {
        let directory = WorkDir::new();
        let rank = format!("echo $RANK $$; exec \"$0\" hp2p -n 1000000000000 -f json {flags}");
        let mut command = oxccl("run --np 3 sh -c");
        command.args([&rank, OXCCL]).current_dir(&directory.0).envs(variables.to_vec());
        let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
        let mut greetings = [(); 3].map(|()| lines.next().unwrap().unwrap());
        greetings.sort();
        let ranks = greetings.map(|line| Pid::from_raw(line[2..].parse().unwrap()).unwrap());
        assert!(lines.next().unwrap().unwrap().starts_with("3 ranks"));
        Self { directory, launcher, lines, ranks }
    }

    /// Has a rank ask for a report, and returns how many rounds that covers.
    fn snapshot(&mut self, rank: usize) -> u64 {
        kill_process(self.ranks[rank], Signal::USR1).unwrap();
        assert!(self.lines.next().unwrap().unwrap().starts_with("Wrote"));
        let report = self.directory.report();
        assert_eq!(report["ending"]["state"], "running");
        report["rounds_done"].as_u64().unwrap()
    }

    /// Signals a rank, and returns the last report and all that was said.
    fn end(self, rank: usize, signal: Signal) -> (Value, String) {
        kill_process(self.ranks[rank], signal).unwrap();
        let said: String = self.lines.map(|line| line.unwrap() + "\n").collect();
        let output = self.launcher.wait_with_output().unwrap();
        let said = said + &String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(128 + signal.as_raw()), "{said}");
        assert_eq!(self.directory.files(), ["resu.json"], "{said}");
        (self.directory.report(), said)
    }
}

#[test]
fn any_rank_can_ask_for_a_report_or_end_the_run() {
    let mut run = RunningHp2p::start("-s 8");
    let first = run.snapshot(2);
    let second = run.snapshot(0);
    let (report, _) = run.end(1, Signal::TERM);
    assert!(first < second && second <= report["rounds_done"].as_u64().unwrap());
    assert_eq!(report["ending"], json!({"state": "stopped", "cause": "rank 1 was told to stop"}));
}

/// One slow first round can hold the mean above any set number of later ones, so none is set.
#[test]
fn a_pair_that_is_slower_than_the_mean_draws_a_warning() {
    let mut run = RunningHp2p::start("-s 8 -X 1 -M -1 -t 120");
    let mut warnings = BufReader::new(run.launcher.stderr.take().unwrap()).lines();
    let first = warnings.next().expect("no warning came").unwrap();
    thread::spawn(|| warnings.count());
    let (_, said) = run.end(1, Signal::TERM);
    assert!(first.ends_with("times the mean so far"), "{first}");
    assert_eq!(said.matches("Wrote").count(), 1, "{said}");
}

#[test]
fn an_interrupt_does_not_wait_for_the_round() {
    let (report, said) = RunningHp2p::start("-m 1000000000000").end(2, Signal::INT);
    assert_eq!((&report["rounds_done"], &report["statistics"]), (&json!(0), &Value::Null));
    assert!(said.contains("Nothing was measured"), "{said}");
}

#[test]
fn the_death_of_any_rank_leaves_a_report_and_reveals_no_hidden_name() {
    let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    for victim in 0..3 {
        let mut run = RunningHp2p::start("-s 8 -y");
        let measured = run.snapshot(0);
        // The second report shows that rank 1 has heard all of the first.
        run.snapshot(1);
        let (report, said) = run.end(victim, Signal::KILL);
        let cause = format!("rank {victim} died, or left");
        assert_eq!(report["ending"], json!({"state": "failed", "cause": cause}), "{said}");
        assert!(report["rounds_done"].as_u64().unwrap() >= measured);
        assert_eq!(report["ranks"][2], json!({"label": "rank_2", "host": "host_0"}));
        assert!(said.contains("Verdict") && !said.contains(&format!("on {host}")), "{said}");
    }
}

#[test]
fn the_warnings_of_the_library_betray_no_hidden_name() {
    let mut run = RunningHp2p::start_with("-s 8 -y", &[("OXCCL_TIMEOUT", "6")]);
    kill_process(run.ranks[2], Signal::STOP).unwrap();
    let first = BufReader::new(run.launcher.stderr.as_mut().unwrap()).lines().next();
    run.end(2, Signal::KILL);
    assert!(first.unwrap().unwrap().ends_with("may name hosts; without -y, it is shown"));
}

#[test]
fn neither_the_log_nor_a_trace_reveals_a_hidden_name() {
    let directory = WorkDir::new();
    fs::write(directory.path("conf"), "NCCL_DEBUG=INFO\nOXCCL_TRACE_FILE=trace.json").unwrap();
    for log_file in ["", "log.%h"] {
        let mut command = directory.command("--np 2 -n 1 -s 8 -f json -y");
        command.envs([("OXCCL_CONF_FILE", "conf"), ("NCCL_DEBUG_FILE", log_file)]);
        let (out, err) = expect_status(&mut command, 0);
        assert!(!out.contains("NCCL") && !err.contains("NCCL"), "{out}{err}");
        assert_eq!(directory.files(), ["conf", "resu.json"]);
    }
}

#[test]
fn a_request_for_a_report_during_start_up_does_no_harm() {
    let directory = WorkDir::new();
    let rank = "while [ $RANK = 1 -a ! -e go ]; do sleep 0.01; done; exec \"$0\" hp2p -n 1 -f json";
    let mut command = oxccl("run --np 2 sh -c");
    command.args([rank, OXCCL]).current_dir(&directory.0).env("NCCL_DEBUG", "INFO");
    let mut launcher = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.ends_with("Init START")).unwrap();
    let waiting = Pid::from_raw(line.split(':').nth(1).unwrap().parse().unwrap()).unwrap();
    for signal in [Signal::USR1, Signal::ALARM] {
        kill_process(waiting, signal).unwrap();
    }
    fs::write(directory.path("go"), "").unwrap();
    let said = Vec::from_iter(lines);
    assert!(launcher.wait().unwrap().success(), "{said:?}");
    assert_eq!(directory.report()["ending"]["state"], "finished");
}
