//! One job lives through random kills and stops, some of them in the middle of its recovery from
//! the last. With `OXCCL_TEST_FULL` there are 200 on each transport.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    io::{self, BufRead, BufReader, Read, Write},
    process::{self, Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use oxccl::{Communicator, Config, ErrorKind, JobId, Reach, Sum};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::common::{self, TestTransport, is_rank};

const RANKS: usize = 5;
const TIMEOUT: &str = "4";

/// What a rank tells the test.
#[derive(Debug, Serialize, Deserialize)]
enum RankEvent {
    /// These processes have just made some calls together, with the right results.
    Working(Vec<u32>),
    Blames(u32, String),
    /// Start a process for each rank from this one up.
    Wants(Vec<u8>, usize),
}

fn report(report: &RankEvent) {
    println!("\nreport {}", serde_json::to_string(report).unwrap());
}

/// Reduces until a call fails. It learns the ranks' `processes` first.
fn work(world: &Communicator, processes: &mut Vec<u32>) -> oxccl::Result<()> {
    let mut all = vec![process::id(); world.size()];
    world.all_gather_in_place(&mut all)?;
    *processes = all;
    let sum = processes.iter().map(|&process| u64::from(process)).sum::<u64>();
    for round in 1_u64.. {
        for count in [1, 900, 150_000] {
            let input = vec![u64::from(process::id()) * round; count];
            let mut output = vec![0; count];
            let outcome = world.all_reduce(&input, &mut output, Sum);
            assert!(input.iter().all(|&own| own == u64::from(process::id()) * round));
            outcome?;
            assert!(output.iter().all(|&total| total == sum * round), "a wrong result");
        }
        if world.rank() == 0 {
            report(&RankEvent::Working(processes.clone()));
        }
        if world.size() < RANKS {
            break;
        }
    }
    Ok(())
}

/// Works, and replaces the lost, until it is left out or cannot get in.
fn run_rank(config: &Config) -> oxccl::Result<()> {
    let mut world = match env::var("OXCCL_TEST_SEAT") {
        Err(_) => config.init()?,
        Ok(rank) => {
            let mut id = [0; 128];
            io::stdin().read_exact(&mut id).unwrap();
            config.join(&JobId::from_bytes(&id)?, rank.parse().unwrap(), RANKS)?
        }
    };
    loop {
        let mut processes = Vec::new();
        if let Err(error) = work(&world, &mut processes) {
            let rank = error.rank().unwrap_or_else(|| panic!("nobody is named: {error}"));
            match error.kind() {
                ErrorKind::LeftOut => return Err(error),
                ErrorKind::PeerGone | ErrorKind::Timeout => {}
                _ => panic!("{error:?}"),
            }
            processes
                .get(rank)
                .inspect(|&&blamed| report(&RankEvent::Blames(blamed, error.to_string())));
            world = world.shrink(&[rank])?;
            continue;
        }
        let id = (world.rank() == 0).then(|| config.create_job(Reach::ThisHost)).transpose()?;
        id.iter().for_each(|id| report(&RankEvent::Wants(id.to_bytes().into(), world.size())));
        world = config.grow(&world, id.as_ref(), RANKS).unwrap_or(world);
    }
}

/// The job's processes, none of which outlives it.
struct ChaosController {
    children: BTreeMap<u32, Child>,
    started: usize,
    reports: (mpsc::Sender<RankEvent>, mpsc::Receiver<RankEvent>),
    /// The ranks, when they were last all there.
    working: Vec<u32>,
    disturbed: BTreeSet<u32>,
    /// Those that the job has continued without.
    lost: BTreeSet<u32>,
}

impl ChaosController {
    fn start(&mut self, mut command: Command, input: &[u8]) {
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::inherit()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap());
        let reports = self.reports.0.clone();
        let parse = |line: String| serde_json::from_str(line.strip_prefix("report ")?).ok();
        thread::spawn(move || {
            lines.lines().map_while(Result::ok).filter_map(parse).try_for_each(|r| reports.send(r))
        });
        self.children.insert(child.id(), child);
        self.started += 1;
    }

    fn signal(&mut self, process: u32, signal: Signal) {
        self.disturbed.insert(process);
        if let Some(child) = self.children.get(&process) {
            kill_process(Pid::from_child(child), signal).unwrap();
        }
    }

    /// Deals with the next report, and says whether it was that all ranks are working.
    fn listen(&mut self) -> bool {
        let report = self.reports.1.recv_timeout(Duration::from_secs(60));
        self.children.retain(|process, child| {
            let Some(status) = child.try_wait().unwrap() else { return true };
            assert!(status.code().is_none_or(|code| code == 0), "process {process}: {status}");
            assert!(status.success() || self.disturbed.contains(process), "{process}: {status}");
            false
        });
        match report.expect("the job hangs") {
            // A rank 0 that was stopped at the end of a round reports that round when it wakes.
            RankEvent::Working(processes)
                if processes.len() == RANKS && self.lost.contains(&processes[0]) => {}
            RankEvent::Working(processes) => {
                let has_split = processes.iter().any(|p| self.lost.contains(p));
                assert!(!has_split, "the job has split: {processes:?} and {:?}", self.working);
                if processes.len() == RANKS {
                    self.working = processes;
                    return true;
                }
            }
            RankEvent::Blames(process, text) => {
                assert!(self.disturbed.contains(&process), "{text}")
            }
            RankEvent::Wants(id, first) => {
                for rank in first..RANKS {
                    let mut command = common::ranks(1, |_| Vec::new()).remove(0);
                    command.env("OXCCL_TEST_SEAT", rank.to_string());
                    self.start(command, &id);
                }
            }
        }
        false
    }

    /// Waits until the job has had all its ranks for a few rounds, none of them `victims`.
    fn await_health(&mut self, victims: &[u32]) {
        let mut rounds = 0;
        while rounds < 3 {
            let is_full = self.listen();
            rounds += usize::from(is_full && !victims.iter().any(|v| self.working.contains(v)));
        }
        self.lost.extend(victims);
    }
}

impl Drop for ChaosController {
    fn drop(&mut self) {
        self.children.values_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
    }
}

fn survive(transport: TestTransport) {
    if is_rank() {
        let error = run_rank(&transport.config(false).set("TIMEOUT", TIMEOUT)).unwrap_err();
        let is_newcomer = env::var_os("OXCCL_TEST_SEAT").is_some();
        return assert!(error.kind() == ErrorKind::LeftOut || is_newcomer, "{error:?}");
    }
    let (children, started, working, disturbed, lost) = Default::default();
    let mut director =
        ChaosController { children, started, reports: mpsc::channel(), working, disturbed, lost };
    common::ranks(RANKS, |_| Vec::new()).into_iter().for_each(|rank| director.start(rank, &[]));
    director.await_health(&[]);

    let mut seed = blake3::Hasher::new().update(transport.plugin().as_bytes()).finalize_xof();
    let mut below = |limit: usize| {
        let mut bytes = [0; 8];
        seed.fill(&mut bytes);
        usize::from_le_bytes(bytes) % limit
    };
    for turn in 0..if env::var_os("OXCCL_TEST_FULL").is_some() { 200 } else { 5 } {
        let first = below(RANKS);
        let [victim, other] =
            [first, first + 1 + below(RANKS - 1)].map(|r| director.working[r % RANKS]);
        let pause = Duration::from_micros(below(40_000) as u64);
        thread::sleep(Duration::from_micros(below(5_000) as u64));
        director.signal(victim, if turn % 5 < 3 { Signal::KILL } else { Signal::STOP });
        match turn % 5 {
            0 => director.await_health(&[victim]),
            1 | 2 => {
                // The second death comes while the others shrink, or grow.
                let started = director.started;
                while turn % 5 == 2 && director.started == started {
                    director.listen();
                }
                thread::sleep(pause);
                director.signal(other, Signal::KILL);
                director.await_health(&[victim, other]);
            }
            3 => {
                thread::sleep(pause * 20);
                director.signal(victim, Signal::CONT);
                director.await_health(&[]);
            }
            _ => {
                director.await_health(&[victim]);
                director.signal(victim, Signal::CONT);
                while director.children.contains_key(&victim) {
                    director.await_health(&[]);
                }
            }
        }
    }
}

#[test]
fn in_shared_memory() {
    survive(TestTransport::Both);
}

#[test]
fn over_tcp() {
    survive(TestTransport::Socket);
}
