//! A rank's record of its recent calls, stalled waits and failures. Other threads can read the
//! record without the engine, so a rank can report its status whatever it is doing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use oxccl_link::LinkEvent;
use oxccl_os::lock;
use oxccl_select::CallDescription;
use serde::{Deserialize, Serialize};

use crate::{CommError, Counters, PeerCounter, counters::CallCounts, history::History};

/// The number of the communicator of all ranks.
pub const WORLD: u64 = 0;

/// The most ranks that a wait is reported to be for.
const MAX_RANKS_SHOWN: usize = 256;

/// A call that has made no progress for a while.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Waiting {
    /// The call.
    pub call: String,
    /// How long the call has stalled.
    pub seconds: f64,
    /// The ranks that the call waits for.
    pub ranks: Vec<usize>,
    /// Which of the links to those ranks is not delivering, and why, if that is known.
    pub stalled_link: Option<String>,
}

/// What a rank is doing in one communicator. Peers are given by their ranks in the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Activity {
    /// The communicator's number, the same on all its ranks. That of the whole job is `0x0`.
    pub communicator: String,
    /// How many ranks the communicator has.
    pub size: usize,
    /// The collective that is under way.
    pub current: Option<String>,
    /// The last few calls that began, oldest first.
    pub recent: Vec<String>,
    /// The calls that have stalled for half a second.
    pub waits: Vec<Waiting>,
    /// Why the communicator has failed, if it has.
    pub failure: Option<String>,
}

/// A rank's answer to a status request, which asks about one call number.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankStatus {
    /// Whether the rank has made the communicator.
    pub(crate) is_made: bool,
    /// The call number in the request. `call` describes this rank's call of that number.
    pub(crate) asked: u64,
    pub(crate) call: Option<CallDescription>,
    pub(crate) latest: u64,
    pub(crate) latest_call: Option<CallDescription>,
    pub(crate) is_over: bool,
    pub(crate) wait: Option<Waiting>,
    /// A wait in another communicator, for ranks of the job.
    pub(crate) elsewhere: Option<Waiting>,
}

/// Identifies a wait: the index of a link whose transfers wait, or none for a collective.
pub(crate) type WaitKey = Option<usize>;

#[derive(Debug, Default)]
struct RecorderState {
    /// The stalled waits, each with the number of its call if that is a collective.
    waits: BTreeMap<WaitKey, (Option<u64>, Waiting)>,
    failure: Option<CommError>,
    /// Whether the failure was announced, and so is every rank's.
    is_announced: bool,
    decision: Option<CommError>,
}

/// The record of one communicator.
#[derive(Debug, Default)]
pub(crate) struct FlightRecorder {
    pub(crate) history: History,
    pub(crate) calls: Arc<CallCounts>,
    state: Mutex<RecorderState>,
    /// Whether this rank's program has been told of the failure, or caused it.
    pub(crate) is_failure_known: AtomicBool,
    communicator: u64,
    /// Each rank's rank in the job.
    ranks: Arc<[u32]>,
    registry: Weak<CommRegistry>,
}

impl Drop for FlightRecorder {
    fn drop(&mut self) {
        if let Some(registry) = self.registry.upgrade() {
            let entries = &mut *lock(&registry.0);
            entries.all.remove(&self.communicator);
            entries.past_calls.add_all(&self.calls);
            entries.waiting.remove(&self.communicator);
        }
    }
}

impl FlightRecorder {
    /// Counts a wait for these ranks of the communicator.
    pub(crate) fn add_wait(&self, peers: impl Iterator<Item = usize>, wait: Duration) {
        let registry = self.registry.upgrade();
        let mut entries = registry.as_ref().map(|registry| lock(&registry.0));
        // The iterator must run to its end, also with no registry.
        for peer in peers {
            if let Some(entries) = &mut entries {
                entries.peers[self.ranks[peer] as usize].add_wait(wait);
            }
        }
    }

    pub(crate) fn note_wait(&self, waiter: WaitKey, sequence: Option<u64>, mut wait: Waiting) {
        wait.ranks.truncate(MAX_RANKS_SHOWN);
        lock(&self.state).waits.insert(waiter, (sequence, wait));
        self.registry.upgrade().map(|registry| lock(&registry.0).waiting.insert(self.communicator));
    }

    pub(crate) fn end_wait(&self, waiter: WaitKey) {
        let waits = &mut lock(&self.state).waits;
        waits.remove(&waiter);
        if let Some(registry) = self.registry.upgrade().filter(|_| waits.is_empty()) {
            lock(&registry.0).waiting.remove(&self.communicator);
        }
    }

    pub(crate) fn note_announced(&self) {
        lock(&self.state).is_announced = true;
    }

    /// The failure, if it is every rank's.
    pub(crate) fn announced_failure(&self) -> Option<CommError> {
        let state = lock(&self.state);
        state.failure.clone().filter(|_| state.is_announced)
    }

    /// The failure, if this rank's program knows of it.
    pub(crate) fn known_failure(&self) -> Option<CommError> {
        self.is_failure_known.load(SeqCst).then(|| lock(&self.state).failure.clone())?
    }

    pub(crate) fn note_failure(&self, failure: &CommError) {
        let mut state = lock(&self.state);
        state.waits.clear();
        state.failure = Some(failure.clone());
    }

    /// Decides which mismatch every rank is to report: the first that was reported here.
    pub(crate) fn decide_mismatch(&self, report: CommError) -> CommError {
        let RecorderState { failure, decision, .. } = &mut *lock(&self.state);
        let known = failure.clone().filter(|failure| failure.kind == report.kind);
        decision.get_or_insert(known.unwrap_or(report)).clone()
    }

    fn waits(&self) -> Vec<Waiting> {
        let state = lock(&self.state);
        let finished = self.history.finished();
        let open = state.waits.values().filter(|wait| wait.0.is_none_or(|call| call > finished));
        open.map(|wait| wait.1.clone()).collect()
    }

    pub(crate) fn status(&self, asked: u64) -> RankStatus {
        let latest = self.history.latest();
        let wait = self.waits().into_iter().next();
        let registry = self.registry.upgrade().filter(|_| wait.is_none());
        RankStatus {
            is_made: true,
            asked,
            call: self.history.get(asked),
            latest,
            latest_call: self.history.get(latest),
            is_over: self.history.finished() >= latest,
            elsewhere: registry.and_then(|registry| registry.any_wait()),
            wait,
        }
    }
}

#[derive(Clone, Debug)]
struct CommEntry {
    id: u64,
    /// How many communicators the rank made before this one.
    position: u64,
    ranks: Arc<[u32]>,
    recorder: Weak<FlightRecorder>,
    /// The counts stay here until they are moved to `past_calls`, so that the totals never dip.
    calls: Arc<CallCounts>,
}

impl CommEntry {
    fn waits(&self) -> Vec<Waiting> {
        let mut waits = self.recorder.upgrade().map_or(Vec::new(), |recorder| recorder.waits());
        let ranks = waits.iter_mut().flat_map(|wait| &mut wait.ranks);
        ranks.for_each(|rank| *rank = self.ranks[*rank] as usize);
        waits
    }

    fn activity(&self) -> Option<Activity> {
        let FlightRecorder { history, state, .. } = &*self.recorder.upgrade()?;
        let failure = lock(state).failure.as_ref().map(|failure| failure.text.clone());
        let latest = history.latest();
        let current = history.get(latest).filter(|_| history.finished() < latest);
        Some(Activity {
            communicator: format!("{:#x}", self.id),
            size: self.ranks.len(),
            current: current.filter(|_| failure.is_none()).map(|call| call.numbered(latest)),
            recent: history.recent(|rank| self.ranks[rank] as usize),
            waits: self.waits(),
            failure,
        })
    }
}

#[derive(Debug, Default)]
struct CommEntries {
    all: BTreeMap<u64, CommEntry>,
    /// The communicators that may have a stalled call, so that a request need not search them all.
    waiting: BTreeSet<u64>,
    made: u64,
    /// The calls of the communicators that have ended.
    past_calls: CallCounts,
    /// By rank in the job.
    peers: Vec<PeerCounter>,
}

impl CommEntries {
    /// Makes room for the counters of ranks up to `last`, so that counting never allocates.
    fn extend_peers(&mut self, last: usize) {
        self.peers.extend((self.peers.len()..=last).map(PeerCounter::new));
    }
}

/// The flight recorders of all the communicators of one rank.
#[derive(Debug, Default)]
pub struct CommRegistry(Mutex<CommEntries>);

impl CommRegistry {
    /// Starts the flight recorder of communicator `id`, which has these `ranks` of the job.
    pub(crate) fn add(self: &Arc<Self>, id: u64, ranks: Arc<[u32]>) -> Arc<FlightRecorder> {
        let mut recorder = FlightRecorder::default();
        recorder.communicator = id;
        recorder.ranks = ranks.clone();
        recorder.registry = Arc::downgrade(self);
        let recorder = Arc::new(recorder);
        let mut entries = lock(&self.0);
        entries.extend_peers(ranks.iter().max().map_or(0, |&last| last as usize));
        let calls = recorder.calls.clone();
        let entry = CommEntry {
            id,
            position: entries.made,
            ranks,
            recorder: Arc::downgrade(&recorder),
            calls,
        };
        entries.all.insert(id, entry);
        entries.made += 1;
        recorder
    }

    /// The activity of each communicator, in the order that they were made.
    pub fn activities(&self) -> Vec<Activity> {
        let mut entries = Vec::from_iter(lock(&self.0).all.values().cloned());
        entries.sort_by_key(|entry| entry.position);
        entries.iter().filter_map(CommEntry::activity).collect()
    }

    /// Counts what has happened to a link to this rank of the job.
    pub fn count(&self, peer: usize, event: LinkEvent) {
        let mut entries = lock(&self.0);
        entries.extend_peers(peer);
        entries.peers[peer].count(event);
    }

    /// The rank's totals.
    pub fn counters(&self) -> Counters {
        let entries = lock(&self.0);
        let calls = CallCounts::default();
        calls.add_all(&entries.past_calls);
        entries.all.values().for_each(|entry| calls.add_all(&entry.calls));
        let peers = entries.peers.iter().filter(|it| **it != PeerCounter::new(it.peer));
        Counters { calls: calls.report(), peers: peers.cloned().collect() }
    }

    pub(crate) fn find(&self, communicator: u64) -> Option<Arc<FlightRecorder>> {
        lock(&self.0).all.get(&communicator)?.recorder.upgrade()
    }

    /// A stalled call in any communicator.
    pub(crate) fn any_wait(&self) -> Option<Waiting> {
        let entries = lock(&self.0);
        let waiting = entries.waiting.iter().filter_map(|id| entries.all.get(id).cloned());
        let waiting = Vec::from_iter(waiting);
        drop(entries);
        waiting.iter().flat_map(CommEntry::waits).next()
    }
}

/// Follows the chains of waits from the ranks `awaited`, and returns in order the ranks that wait
/// for nobody. There are none if the waits form a cycle.
pub fn ends_of_waits<'a>(
    awaited: &[usize],
    awaited_by: impl Fn(usize) -> &'a [usize],
) -> Vec<usize> {
    let mut seen = BTreeSet::new();
    let mut next = awaited.to_vec();
    while let Some(rank) = next.pop() {
        if seen.insert(rank) {
            next.extend(awaited_by(rank));
        }
    }
    seen.into_iter().filter(|&rank| awaited_by(rank).is_empty()).collect()
}
