//! `oxccl run`, with shell scripts as ranks.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use socket2::{Domain, Socket, Type};

use crate::common::{OXCCL, expect_status, oxccl};

fn job(flags: &str, script: &str) -> Command {
    let mut command = oxccl(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

fn sorted_lines(command: &mut Command) -> Vec<String> {
    let mut lines: Vec<_> = expect_status(command, 0).0.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

fn start(command: &mut Command) -> (Child, BufReader<ChildStdout>) {
    let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let out = BufReader::new(launcher.stdout.take().unwrap());
    (launcher, out)
}

fn read_numbers(from: &mut impl BufRead) -> Vec<i32> {
    let line = from.lines().next().unwrap().unwrap();
    line.split_whitespace().map(|word| word.parse().unwrap()).collect()
}

fn is_running(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn assert_all_end(pids: &[i32]) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while let Some(pid) = pids.iter().find(|&&pid| is_running(pid)) {
        assert!(Instant::now() < deadline, "process {pid} outlived its job");
        sleep(Duration::from_millis(10));
    }
}

/// Prints the ids of its supervisor, of itself and of a child in another session; then waits.
const FAMILY: &str = "setsid sleep 100 & echo $PPID $$ $!; wait";

fn start_families(command: &mut Command) -> (Child, Vec<i32>) {
    let (launcher, mut out) = start(command);
    (launcher, [read_numbers(&mut out), read_numbers(&mut out)].concat())
}

fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

#[test]
fn each_rank_learns_its_place() {
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR";
    let expected = ["0 3 0 3 127.0.0.1", "1 3 1 3 127.0.0.1", "2 3 2 3 127.0.0.1"];
    assert_eq!(sorted_lines(job("--np 3", script).env("RANK", "7")), expected);
}

#[test]
fn the_ranks_of_a_job_share_a_fresh_key() {
    let keys = || sorted_lines(job("--np 2", "echo $OXCCL_JOB_KEY").env("OXCCL_JOB_KEY", "old"));
    let first = keys();
    let second = keys();
    assert_eq!(first[0], first[1]);
    assert_eq!(first[0].len(), 64);
    assert_ne!(first[0], second[0]);
}

#[test]
fn arguments_reach_the_program_untouched() {
    let args = ["$HOME; `x` *", "--np", "", "--"];
    let (out, _) = expect_status(oxccl("run --np 1 printf [%s]").args(args), 0);
    assert_eq!(out, "[$HOME; `x` *][--np][][--]");
}

#[test]
fn the_port_is_held_for_rank_0() {
    let (mut launcher, mut out) =
        start(job("--np 1", "echo $MASTER_PORT; cat").stdin(Stdio::piped()));
    let address = SocketAddr::from(([127, 0, 0, 1], read_numbers(&mut out)[0] as u16));
    let other = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    assert!(other.bind(&address.into()).is_err());
    assert!(TcpStream::connect(address).is_err());
    assert!(TcpListener::bind(address).is_ok());
    assert!(launcher.wait().unwrap().success());
}

#[test]
fn ranks_share_out_the_cores_only_when_there_are_enough() {
    let cpus_of_ranks = |flags: &str| -> Vec<Vec<usize>> {
        let lines = sorted_lines(&mut job(flags, "grep Cpus_allowed_list /proc/self/status"));
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            first.parse().unwrap()..=last.parse().unwrap()
        };
        let list = |line: &String| line.split(['\t', ',']).skip(1).flat_map(range).collect();
        lines.iter().map(list).collect()
    };
    let all = cpus_of_ranks("--np 1 --no-pin").remove(0);
    let mut shares = cpus_of_ranks(&format!("--np {}", all.len()));
    shares.sort();
    assert_eq!(shares, all.iter().map(|&cpu| vec![cpu]).collect::<Vec<_>>());
    assert_eq!(cpus_of_ranks("--np 2 --no-pin"), vec![all.clone(); 2]);
    assert_eq!(cpus_of_ranks(&format!("--np {}", all.len() + 1)), vec![all.clone(); all.len() + 1]);
}

#[test]
fn a_failed_rank_is_named_and_the_others_get_to_speak() {
    let script = "[ $RANK = 1 ] && exit 7; sleep 0.1; echo last words >&2; exec sleep 100";
    let (_, err) = expect_status(&mut job("--np 2", script), 7);
    assert!(err.contains("rank 1 (pid") && err.contains("exited with status 7"), "{err}");
    assert!(err.contains("last words"), "{err}");
}

#[test]
fn a_killed_rank_gives_the_status_of_its_signal() {
    let (_, err) = expect_status(&mut job("--np 2", "[ $RANK = 0 ] || kill -KILL $$"), 137);
    assert!(err.contains("rank 1") && err.contains("SIGKILL"), "{err}");
}

#[test]
fn a_job_may_keep_going_after_a_kill_but_not_after_a_failure() {
    let script = "if [ $RANK = 1 ]; then kill -9 $$; fi; sleep 2; echo $RANK";
    let (out, err) = expect_status(&mut job("--np 2 --keep-going", script), 0);
    assert!(out == "0\n" && err.contains("rank 1") && err.ends_with("the others go on\n"), "{err}");
    expect_status(&mut job("--np 2 --keep-going", "kill -9 $$"), 137);
    expect_status(&mut job("--np 2 --keep-going", "[ $RANK = 1 ] && exit 3; sleep 100"), 3);
}

#[test]
fn ranks_are_asked_to_end_before_they_are_killed() {
    let script = "trap 'echo asked' TERM; echo $$; while :; do sleep 0.1; done";
    let (mut launcher, mut out) = start(&mut job("--np 1", script));
    let rank = read_numbers(&mut out)[0];
    signal(launcher.id() as i32, Signal::TERM);
    assert_eq!(launcher.wait().unwrap().code(), Some(143));
    assert!(!is_running(rank));
    assert_eq!(out.lines().next().unwrap().unwrap(), "asked");
}

#[test]
fn a_signal_ends_the_ranks_and_their_children() {
    for stop in [Signal::INT, Signal::TERM] {
        let (mut launcher, pids) = start_families(&mut job("--np 2", FAMILY));
        signal(launcher.id() as i32, stop);
        assert_eq!(launcher.wait().unwrap().code(), Some(128 + stop.as_raw()));
        assert!(!pids.into_iter().any(is_running));
    }
}

#[test]
fn sigusr1_is_passed_on_to_the_ranks() {
    let script = "trap 'echo $RANK; exit 0' USR1; echo $$; sleep 100 & wait";
    let (mut launcher, mut out) = start(&mut job("--np 2", script));
    (0..2).for_each(|_| drop(read_numbers(&mut out)));
    signal(launcher.id() as i32, Signal::USR1);
    assert_eq!(read_numbers(&mut out)[0] + read_numbers(&mut out)[0], 1);
    assert_eq!(launcher.wait().unwrap().code(), Some(0));
}

#[test]
fn a_hang_up_ends_the_job_unless_it_is_ignored() {
    for (disposition, status) in [("--default-signal=HUP", 129), ("--ignore-signal=HUP", 143)] {
        let mut command = Command::new("env");
        command.args([disposition, OXCCL, "run", "--np", "2", "sh", "-c", FAMILY]);
        let (mut launcher, pids) = start_families(&mut command);
        signal(launcher.id() as i32, Signal::HUP);
        signal(launcher.id() as i32, Signal::TERM);
        assert_eq!(launcher.wait().unwrap().code(), Some(status));
        assert!(!pids.into_iter().any(is_running));
    }
}

#[test]
fn nothing_outlives_either_half_of_a_killed_launcher() {
    for kill_supervisor in [false, true] {
        let (mut launcher, pids) = start_families(&mut job("--np 2", FAMILY));
        signal(if kill_supervisor { pids[0] } else { launcher.id() as i32 }, Signal::KILL);
        assert!(!launcher.wait().unwrap().success());
        assert_all_end(&pids);
    }
}

#[test]
fn ranks_do_not_outlive_both_halves_killed_at_once() {
    let (mut launcher, pids) = start_families(&mut job("--np 2", "echo $PPID $$; exec sleep 100"));
    signal(launcher.id() as i32, Signal::STOP);
    signal(pids[0], Signal::KILL);
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    assert_all_end(&pids);
}

#[test]
fn children_left_by_a_successful_job_are_ended() {
    let (out, _) = expect_status(&mut job("--np 1", "sleep 100 & echo $!"), 0);
    assert!(!is_running(out.trim().parse().unwrap()));
}

#[test]
fn only_rank_0_reads_standard_input() {
    let input = tempfile::NamedTempFile::new().unwrap();
    fs::write(&input, "text").unwrap();
    let mut command = job("--np 2", "[ $RANK = 0 ] && sleep 0.2; echo $RANK:$(cat)");
    assert_eq!(sorted_lines(command.stdin(input.reopen().unwrap())), ["0:text", "1:"]);
}

#[test]
fn a_terminal_can_be_read_and_interrupts_the_job() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let script = "[ $RANK = 0 ] && read typed && echo $typed $$; exec sleep 100";
    let mut launcher = Command::new("setsid")
        .args(["--ctty", OXCCL, "run", "--np", "2", "sh", "-c", script])
        .stdin(ioctl_tiocgptpeer(&keyboard, flags).unwrap())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    keyboard.write_all(b"42\n").unwrap();
    let echoed = read_numbers(&mut BufReader::new(launcher.stdout.take().unwrap()));
    assert_eq!(echoed[0], 42);

    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(launcher.wait().unwrap().code(), Some(130));
    assert!(!is_running(echoed[1]));
    let mut err = String::new();
    launcher.stderr.unwrap().read_to_string(&mut err).unwrap();
    assert!(err.contains("received signal 2 (SIGINT)"), "{err}");
}

#[test]
fn a_bad_command_line_is_explained() {
    for (words, status, explanation) in [
        ("run --np 2 -- ./no-such-program", 127, "cannot run \"./no-such-program\" as rank 0"),
        ("run --np 2 -- /", 126, "Permission denied"),
        ("run --np 0 -- true", 2, "1 or more"),
        ("run --np -1 -- true", 2, "1 or more"),
        ("run --np 2", 2, "<PROGRAM>"),
        ("run -- true", 2, "--np <N>"),
    ] {
        let (_, err) = expect_status(&mut oxccl(words), status);
        assert!(err.contains(explanation), "{words}: {err}");
    }
}
