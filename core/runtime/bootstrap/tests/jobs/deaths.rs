//! Ranks that are killed or stopped. The victim is this program, run again as a child.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;
use std::time::Duration;

use oxccl_bootstrap::{Error, Event, Gone, Job, JoinArgs};
use rustix::process::{Pid, Signal, kill_process};

use crate::common::*;

const SIZE: u32 = 12;
const PEER_TIMEOUT: Duration = Duration::from_secs(3);
const ROLE: &str = "BOOTSTRAP_TEST_VICTIM";

fn args_with_timeout(rank: u32, peer_timeout: Duration) -> JoinArgs {
    JoinArgs { peer_timeout: Some(peer_timeout), ..join_args(rank, SIZE) }
}

/// In the child, joins and reports events on standard error until killed.
fn run_if_victim(peer_timeout: Duration) {
    let Ok(role) = std::env::var(ROLE) else { return };
    let (port, rank) = role.split_once(' ').unwrap();
    let args = args_with_timeout(rank.parse().unwrap(), peer_timeout);
    eprintln!("joining");
    let channel = TestChannel::open(&join_at("127.0.0.1", port.parse().unwrap(), args).unwrap(), 0);
    eprintln!("joined");
    loop {
        eprintln!("{:?}", channel.next());
    }
}

struct Victim {
    child: Child,
    reports: Lines<BufReader<ChildStderr>>,
}

impl Victim {
    fn start(port: &ReservedPort, rank: u32) -> Victim {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(ROLE, format!("{} {rank}", port.address.port()))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Victim { reports: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// Starts a job in which every rank but `rank` lives in this process.
    fn in_job(rank: u32, peer_timeout: Duration) -> (Victim, Vec<Job>) {
        let port = ReservedPort::new();
        let mut victim = Victim::start(&port, rank);
        let others = (0..SIZE).filter(|other| *other != rank);
        let jobs = each(others, |rank| port.join(args_with_timeout(rank, peer_timeout)).unwrap());
        victim.await_joining();
        (victim, jobs)
    }

    fn await_joining(&mut self) {
        assert_eq!([self.report(), self.report()], ["joining", "joined"]);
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
    run_if_victim(LONG);
    for rank in [0, 7] {
        let (victim, jobs) = Victim::in_job(rank, LONG);
        let channels = TestChannel::on_all(&jobs, 1);
        drop(victim);
        channels.iter().for_each(|channel| assert_death(channel.next(), rank, "refused a new one"));
        for id in [0, 2] {
            for late in TestChannel::on_all(&jobs, id) {
                assert_death(late.events.try_recv().unwrap(), rank, "refused a new one");
            }
        }
        channels.iter().for_each(TestChannel::assert_quiet);
    }
}

#[test]
fn a_silent_rank_is_named_and_blames_nobody_on_waking() {
    let timeout = Duration::from_millis(1500);
    run_if_victim(timeout);
    let (mut victim, jobs) = Victim::in_job(3, timeout);
    let channels = TestChannel::on_all(&jobs, 1);
    thread::sleep(timeout * 3 / 2);
    channels.iter().for_each(TestChannel::assert_quiet);
    victim.signal(Signal::STOP);
    channels.iter().for_each(|channel| assert_death(channel.next(), 3, "heard nothing"));
    victim.signal(Signal::CONT);
    let report = victim.report();
    assert!(report.starts_with("Gone { rank: 3, why: Died("), "{report}");
    channels.iter().for_each(TestChannel::assert_quiet);
}

/// Starts rank 0 here and a victim as rank 1, and gives the victim time to register.
fn with_victim_registered<T>(
    port: &ReservedPort,
    then: impl FnOnce(Victim) -> T,
) -> (Result<Job, Error>, T) {
    thread::scope(|scope| {
        let host = scope.spawn(|| port.join(args_with_timeout(0, PEER_TIMEOUT)));
        drop(port.connect());
        let mut victim = Victim::start(port, 1);
        assert_eq!(victim.report(), "joining");
        thread::sleep(Duration::from_secs(1));
        let result = then(victim);
        (host.join().unwrap(), result)
    })
}

#[test]
fn a_rank_that_dies_after_registering_is_named_before_the_rest_register() {
    run_if_victim(LONG);
    let error = with_victim_registered(&ReservedPort::new(), drop).0.unwrap_err();
    assert!(error.to_string().starts_with("rank 1 on host1 died during start-up"), "{error}");
}

#[test]
fn the_rank_table_bypasses_a_rank_that_stopped_after_registering() {
    run_if_victim(LONG);
    let port = ReservedPort::new();
    let (host, (mut jobs, _victim)) = with_victim_registered(&port, |victim| {
        victim.signal(Signal::STOP);
        (each(2..SIZE, |rank| port.join(args_with_timeout(rank, PEER_TIMEOUT)).unwrap()), victim)
    });
    jobs.push(host.unwrap());
    for channel in TestChannel::on_all(&jobs, 0) {
        assert_death(channel.next(), 1, "could not reach it");
        channel.assert_quiet();
    }
}

#[test]
fn ranks_stop_waiting_when_the_server_dies() {
    run_if_victim(LONG);
    let port = ReservedPort::new();
    let victim = Victim::start(&port, 0);
    drop(port.connect());
    thread::scope(|scope| {
        let joiner = scope.spawn(|| port.join(join_args(1, SIZE)).unwrap_err());
        thread::sleep(Duration::from_secs(2));
        drop(victim);
        let error = joiner.join().unwrap();
        assert!(error.to_string().starts_with("rank 0 on host0 died during start-up"), "{error}");
    });
}

#[test]
fn a_rank_whose_neighbours_have_all_died_is_still_watched() {
    run_if_victim(PEER_TIMEOUT);
    let port = ReservedPort::new();
    // Rank 5 is no neighbour of rank 0.
    let mut victims = Vec::from_iter((1..SIZE).map(|rank| Victim::start(&port, rank)));
    let channel = TestChannel::open(&port.join(args_with_timeout(0, PEER_TIMEOUT)).unwrap(), 0);
    victims.iter_mut().for_each(Victim::await_joining);
    let last = victims.remove(4);
    for victim in victims {
        drop(victim);
        assert!(matches!(channel.next(), Event::Gone { rank, .. } if rank != 5));
    }
    last.signal(Signal::STOP);
    let is_last = |event: &Event| matches!(event, Event::Gone { rank: 5, .. });
    assert_death(std::iter::repeat_with(|| channel.next()).find(is_last).unwrap(), 5, "rank 0");
}
