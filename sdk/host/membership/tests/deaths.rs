//! Ranks that are killed or stopped. The victim is this program, run again as a child.

mod common;

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;
use std::time::Duration;

use common::*;
use oxccl_membership::{Error, Event, Gone, Job, Seat};
use rustix::process::{Pid, Signal, kill_process};

const SIZE: u32 = 12;
const ROLE: &str = "MEMBERSHIP_TEST_VICTIM";

fn impatient(rank: u32, peer_timeout: Duration) -> Seat {
    Seat { peer_timeout: Some(peer_timeout), ..seat(rank, SIZE) }
}

/// In the child, joins and reports events on standard error until killed.
fn serve_if_victim(peer_timeout: Duration) {
    let Ok(role) = std::env::var(ROLE) else { return };
    let (port, rank) = role.split_once(' ').unwrap();
    let seat = impatient(rank.parse().unwrap(), peer_timeout);
    let line = Line::open(&join_at("127.0.0.1", port.parse().unwrap(), seat).unwrap(), 0);
    eprintln!("joined");
    loop {
        eprintln!("{:?}", line.next());
    }
}

struct Victim {
    child: Child,
    reports: Lines<BufReader<ChildStderr>>,
}

impl Victim {
    fn start(test: &str, port: &Port, rank: u32) -> Victim {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args([test, "--exact", "--nocapture"])
            .env(ROLE, format!("{} {rank}", port.address.port()))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Victim { reports: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// Starts a job in which every rank but `rank` lives in this process.
    fn in_job(test: &str, rank: u32, peer_timeout: Duration) -> (Victim, Vec<Job>) {
        let port = Port::new();
        let mut victim = Victim::start(test, &port, rank);
        let others = (0..SIZE).filter(|other| *other != rank);
        let jobs = each(others, |rank| port.join(impatient(rank, peer_timeout)).unwrap());
        assert_eq!(victim.report(), "joined");
        (victim, jobs)
    }

    fn report(&mut self) -> String {
        self.reports.next().unwrap().unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

#[track_caller]
fn assert_death(event: Event, victim: u32, words: &str) {
    let Event::Gone { rank, why: Gone::Died(how) } = &event else { panic!("{event:?}") };
    assert!(*rank == victim && how.contains(words), "{event:?}");
}

#[test]
fn a_killed_rank_is_named_everywhere() {
    serve_if_victim(LONG);
    for rank in [0, 7] {
        let (victim, jobs) = Victim::in_job("a_killed_rank_is_named_everywhere", rank, LONG);
        let lines = Line::on_all(&jobs, 1);
        drop(victim);
        lines.iter().for_each(|line| assert_death(line.next(), rank, "refused a new one"));
        for id in [0, 2] {
            for late in Line::on_all(&jobs, id) {
                assert_death(late.events.try_recv().unwrap(), rank, "refused a new one");
            }
        }
        lines.iter().for_each(Line::assert_quiet);
    }
}

#[test]
fn a_silent_rank_is_named_and_blames_nobody_on_waking() {
    let timeout = Duration::from_millis(1500);
    serve_if_victim(timeout);
    let test = "a_silent_rank_is_named_and_blames_nobody_on_waking";
    let (mut victim, jobs) = Victim::in_job(test, 3, timeout);
    let lines = Line::on_all(&jobs, 1);
    thread::sleep(timeout * 3 / 2);
    lines.iter().for_each(Line::assert_quiet);
    victim.signal(Signal::STOP);
    lines.iter().for_each(|line| assert_death(line.next(), 3, "heard nothing"));
    victim.signal(Signal::CONT);
    let report = victim.report();
    assert!(report.starts_with("Gone { rank: 3, why: Died("), "{report}");
    lines.iter().for_each(Line::assert_quiet);
}

#[test]
fn the_roster_passes_a_rank_that_died_after_checking_in() {
    serve_if_victim(LONG);
    let port = Port::new();
    let join = |rank| port.join(seat(rank, SIZE)).unwrap();
    let jobs = thread::scope(|scope| {
        let host = scope.spawn(|| join(0));
        drop(port.connect());
        let victim =
            Victim::start("the_roster_passes_a_rank_that_died_after_checking_in", &port, 1);
        thread::sleep(Duration::from_secs(2));
        drop(victim);
        let mut jobs = each(2..SIZE, join);
        jobs.push(host.join().unwrap());
        jobs
    });
    Line::on_all(&jobs, 0).iter().for_each(|line| assert_death(line.next(), 1, "checked in"));
}

#[test]
fn ranks_stop_waiting_when_the_meeting_point_dies() {
    serve_if_victim(LONG);
    let port = Port::new();
    let victim = Victim::start("ranks_stop_waiting_when_the_meeting_point_dies", &port, 0);
    drop(port.connect());
    thread::scope(|scope| {
        let guest = scope.spawn(|| port.join(seat(1, SIZE)).unwrap_err());
        thread::sleep(Duration::from_secs(2));
        drop(victim);
        assert_eq!(guest.join().unwrap(), Error::Closed(port.address));
    });
}
