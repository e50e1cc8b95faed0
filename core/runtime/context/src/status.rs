//! What the ranks of a running job are doing, as seen from outside it.
//!
//! Ranks answer on their bootstrap threads, so a job that hangs answers too.

use std::{cmp::Reverse, collections::BTreeMap, fs, process, sync::Arc, time::Duration};

use oxccl_bootstrap::{Answer, ControlChannel, Directory, Event, EventHandler, Job};
use oxccl_engine::{Activity, CommRegistry, Counters, PeerCounter, ends_of_waits};
use oxccl_launchers::parent_process;
use serde::{Deserialize, Serialize};

use crate::{Error, RankConfig, Result};

/// The control channel on which ranks are asked.
const CHANNEL: u64 = u64::MAX - 1;

/// How long a rank is given to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// What a rank's answer must fit in.
const MAX_REPORT_BYTES: usize = 60 << 10;

/// The most peers whose counters a rank reports. They take about half of that room.
const MAX_PEERS_REPORTED: usize = 2048;

/// A running job.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct JobStatus {
    /// A name for the job, which is the same from every host and reveals nothing of its secret.
    pub id: String,
    /// The job's ranks, in order.
    pub ranks: Vec<RankEntry>,
    /// The ranks at the ends of the chains of waits.
    pub holdups: Vec<Holdup>,
    /// The ranks whose waits lead only into a cycle.
    pub deadlocked: Vec<usize>,
    /// Each link that a rank waits for and that is not delivering, with the reason.
    pub stalled_links: Vec<String>,
}

/// A straggler: a rank that is waited for, and waits for nobody itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Holdup {
    /// The rank.
    pub rank: usize,
    /// The ranks that wait for it, directly or not.
    pub waiting: Vec<usize>,
}

/// One rank of a running job.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RankEntry {
    /// Its number in the job.
    pub rank: usize,
    /// Its host's name.
    pub host: String,
    /// Whether it answered.
    pub state: RankState,
    /// What it said.
    #[serde(flatten)]
    pub report: RankReport,
}

/// Whether a rank answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RankState {
    /// The rank answered.
    Running,
    /// The rank did not answer: it is stopped, or its host is unreachable.
    Silent,
    /// The rank has died or left the job.
    Gone,
}

/// What a rank reports about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankReport {
    /// Its process, on its host.
    pub process: Option<u32>,
    /// What it does in each communicator, with those that wait first.
    pub communicators: Vec<Activity>,
    /// How many more communicators it has than its answer had room for.
    pub omitted: usize,
    /// Its totals. A rank with thousands of peers reports those that matter most.
    pub counters: Counters,
}

impl JobStatus {
    /// The jobs that have a rank in `process` or its descendants or, with none, in any process on
    /// this host. It finds only those of this user, whose secrets the system lets it read.
    pub fn of_processes(process: Option<u32>) -> Result<Vec<Self>> {
        let mut jobs: Vec<Directory> = Vec::new();
        for found in process_tree(process)? {
            let directories = match Directory::of_process(found) {
                Err(error) if process == Some(found) => {
                    return Err(Error::startup(format!(
                        "cannot look into process {found}: {error}"
                    )));
                }
                directories => directories.unwrap_or_default(),
            };
            for directory in directories {
                if !jobs.iter().any(|job| job.is_same_job(&directory)) {
                    jobs.push(directory);
                }
            }
        }
        jobs.iter().map(Self::ask).collect()
    }

    /// The job of the rank that listens at `host` and `port`. It must have been started with a job
    /// key, which `config` has as `JOB_KEY`.
    pub fn at(host: &str, port: u16, config: &RankConfig) -> Result<Self> {
        config.settings()?;
        let key = config.values.text("JOB_KEY");
        let key = key.ok_or_else(|| Error::invalid("set OXCCL_JOB_KEY to the job's key"))?;
        Self::ask(
            &Directory::fetch(host, port, &key, ANSWER_TIMEOUT).map_err(Error::from_bootstrap)?,
        )
    }

    fn ask(job: &Directory) -> Result<Self> {
        let answers = job.ask_all(CHANNEL, ANSWER_TIMEOUT).map_err(Error::from_bootstrap)?;
        let hosts = job.ranks().iter().map(|rank_info| rank_info.host_name.clone());
        Ok(Self { id: job.public_id(), ..Self::of_answers(hosts.zip(answers)) })
    }

    fn of_answers(answers: impl Iterator<Item = (String, Answer)>) -> Self {
        let describe = |(rank, (host, answer))| {
            let (state, bytes) = match answer {
                Answer::Replied(bytes) => (RankState::Running, bytes.unwrap_or_default()),
                Answer::TimedOut => (RankState::Silent, Vec::new()),
                Answer::Refused => (RankState::Gone, Vec::new()),
            };
            RankEntry {
                rank,
                host,
                state,
                report: postcard::from_bytes(&bytes).unwrap_or_default(),
            }
        };
        let ranks = Vec::from_iter(answers.enumerate().map(describe));
        let awaited_by = |rank: &RankEntry| {
            let waits = rank.report.communicators.iter().flat_map(|activity| &activity.waits);
            waits.flat_map(|wait| &wait.ranks).copied().filter(|&r| r < ranks.len()).collect()
        };
        let stalled_links_of = |rank: &RankEntry| {
            let waits = rank.report.communicators.iter().flat_map(|activity| &activity.waits);
            Vec::from_iter(waits.filter_map(|wait| wait.stalled_link.clone()))
        };
        let stalled: Vec<Vec<String>> = ranks.iter().map(stalled_links_of).collect();

        // A chain of waits also ends at a rank that waits for a stalled link. That is neither a
        // deadlock nor the fault of a rank.
        let mut awaited: Vec<Vec<usize>> = ranks.iter().map(awaited_by).collect();
        awaited
            .iter_mut()
            .zip(&stalled)
            .for_each(|(peers, links)| peers.retain(|_| links.is_empty()));
        let mut blocked = BTreeMap::<usize, Vec<usize>>::new();
        let mut deadlocked = Vec::new();
        for (rank, peers) in awaited.iter().enumerate().filter(|(_, peers)| !peers.is_empty()) {
            let ends = ends_of_waits(peers, |peer| &awaited[peer]);
            deadlocked.extend(ends.is_empty().then_some(rank));
            let at_fault = ends.into_iter().filter(|&end| stalled[end].is_empty());
            at_fault.for_each(|end| blocked.entry(end).or_default().push(rank));
        }
        let holdups = blocked.into_iter().map(|(rank, waiting)| Holdup { rank, waiting }).collect();
        let stalled_links = stalled.concat();
        Self { id: String::new(), ranks, holdups, deadlocked, stalled_links }
    }
}

/// `root` and its descendants or, with none, every process.
fn process_tree(root: Option<u32>) -> Result<Vec<u32>> {
    let entries =
        fs::read_dir("/proc").map_err(|e| Error::startup(format!("cannot list /proc: {e}")))?;
    let all = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let Some(root) = root else { return Ok(all.collect()) };

    let mut others = Vec::from_iter(all.map(|process| (process, parent_process(process))));
    let mut process_tree = vec![root];
    let mut next = 0;
    while let Some(&parent) = process_tree.get(next) {
        process_tree
            .extend(others.extract_if(.., |other| other.1 == Some(parent)).map(|child| child.0));
        next += 1;
    }
    Ok(process_tree)
}

/// Answers for a rank, until the channel is dropped.
pub(crate) fn serve(job: &Job, recorders: Arc<CommRegistry>) -> ControlChannel {
    if let Some(address) = job.listen_address() {
        oxccl_log::info!(
            INIT | RAS,
            job.rank() as usize,
            "`oxccl status --at {address}` shows the job"
        );
    }
    job.open(CHANNEL, Arc::new(StatusHandler(recorders)))
}

struct StatusHandler(Arc<CommRegistry>);

impl EventHandler for StatusHandler {
    fn deliver(&self, event: Event) -> Option<Vec<u8>> {
        let Event::Message { .. } = event else { return None };
        let mut communicators = self.0.activities();
        communicators
            .sort_by_key(|activity| (activity.waits.is_empty(), activity.current.is_none()));
        let all = communicators.len();
        let mut counters = self.0.counters();
        let concern =
            |it: &PeerCounter| (it.resumptions + it.failovers, it.waited_seconds.to_bits());
        counters.peers.sort_by_key(|peer| Reverse(concern(peer)));
        counters.peers.truncate(MAX_PEERS_REPORTED);
        counters.peers.sort_by_key(|counter| counter.peer);
        let mut room = MAX_REPORT_BYTES.saturating_sub(postcard::to_stdvec(&counters).ok()?.len());
        communicators.retain(|activity| {
            let size = postcard::to_stdvec(activity).map_or(usize::MAX, |bytes| bytes.len());
            room.checked_sub(size).inspect(|&left| room = left).is_some()
        });
        let omitted = all - communicators.len();
        postcard::to_stdvec(&RankReport {
            process: Some(process::id()),
            communicators,
            omitted,
            counters,
        })
        .ok()
    }
}

/// Takes `bytes` as the answer of each rank of a small job.
#[cfg(any(test, fuzzing))]
pub fn fuzz_report(bytes: &[u8]) {
    let answer = (String::new(), Answer::Replied(Some(bytes.to_vec())));
    let status = JobStatus::of_answers(std::iter::repeat_n(answer, 3));
    assert!(status.holdups.iter().all(|holdup| holdup.rank < 3));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The answer of a rank that waits for `ranks`.
    fn waiting_for(ranks: &[usize]) -> Vec<u8> {
        waiting_on_link(ranks, None)
    }

    fn waiting_on_link(ranks: &[usize], stalled_link: Option<&str>) -> Vec<u8> {
        let text = String::new;
        let waits = vec![(text(), 0.0, ranks, stalled_link)];
        let activity = (text(), 3_usize, Some(text()), vec![text()], waits, Some(text()));
        postcard::to_stdvec(&(Some(1_u32), vec![activity], 0_usize, Counters::default())).unwrap()
    }

    #[test]
    fn a_stalled_link_is_no_deadlock_and_hides_none() {
        let waits = [
            waiting_on_link(&[1], Some("eth0")),
            waiting_for(&[0]),
            waiting_for(&[3]),
            waiting_for(&[2]),
        ];
        let status = JobStatus::of_answers(
            waits.into_iter().map(|it| (String::new(), Answer::Replied(Some(it)))),
        );
        assert_eq!((status.stalled_links, status.deadlocked), (vec!["eth0".into()], vec![2, 3]));
        assert_eq!(status.holdups, []);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_holdups_are_the_idle_ranks_that_a_chain_of_waits_reaches(
            // Ranks 5 and 6 are not in the job.
            awaited in prop::collection::vec(prop::collection::vec(0..7_usize, 0..3), 5),
        ) {
            let answer = |ranks: &Vec<usize>| (String::new(), Answer::Replied(Some(waiting_for(ranks))));
            let status = JobStatus::of_answers(awaited.iter().map(answer));

            // The transitive closure, by Warshall's algorithm.
            let mut reaches: [[bool; 5]; 5] =
                std::array::from_fn(|from| std::array::from_fn(|to| awaited[from].contains(&to)));
            for (via, from, to) in (0..125).map(|at| (at / 25, at / 5 % 5, at % 5)) {
                reaches[from][to] |= reaches[from][via] && reaches[via][to];
            }
            let is_idle = |rank: usize| !reaches[rank].contains(&true);
            let holdup = |rank| Holdup { rank, waiting: (0..5).filter(|&it| reaches[it][rank]).collect() };
            let holdups = (0..5).filter(|&rank| is_idle(rank)).map(holdup);
            let holdups = Vec::from_iter(holdups.filter(|holdup| !holdup.waiting.is_empty()));
            let ends_well = |rank: usize| is_idle(rank) || (0..5).any(|to| reaches[rank][to] && is_idle(to));
            prop_assert_eq!(status.holdups, holdups);
            prop_assert_eq!(status.deadlocked, Vec::from_iter((0..5).filter(|&rank| !ends_well(rank))));
        }

        #[test]
        fn any_report_is_survived(ranks: Vec<u8>, damage: Option<(prop::sample::Index, u8)>) {
            let mut bytes = waiting_for(&Vec::from_iter(ranks.iter().map(|&r| r as usize % 5)));
            if let Some((place, byte)) = damage {
                *place.get_mut(&mut bytes) = byte;
            }
            super::fuzz_report(&bytes);
        }
    }
}
