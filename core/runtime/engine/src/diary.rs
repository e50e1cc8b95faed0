//! What a rank can say about its calls without its engine, and so whatever it is doing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use oxccl_os::lock;
use oxccl_select::Description;
use serde::{Deserialize, Serialize};

use crate::{Failure, history::History};

/// The number of the communicator of all ranks.
pub const WORLD: u64 = 0;

/// The most ranks that a wait is said to be for.
const RANKS_SHOWN: usize = 256;

/// A call that has made no progress for a while.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Waiting {
    /// The call.
    pub call: String,
    /// For how long.
    pub seconds: f64,
    /// The ranks that it waits for.
    pub ranks: Vec<usize>,
}

/// What a rank does in one communicator. Peers have their ranks in the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Activity {
    /// The communicator's number, the same on all its ranks. That of the whole job is `0x0`.
    pub communicator: String,
    /// How many ranks it has.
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

/// A rank's answer to "what was your call number so-and-so?".
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Account {
    /// Whether the rank has made the communicator.
    pub(crate) is_made: bool,
    pub(crate) asked: u64,
    pub(crate) call: Option<Description>,
    pub(crate) latest: u64,
    pub(crate) latest_call: Option<Description>,
    pub(crate) is_over: bool,
    pub(crate) wait: Option<Waiting>,
    /// A wait in another communicator, for ranks of the job.
    pub(crate) elsewhere: Option<Waiting>,
}

/// What waits: the transfers on a link or, with none, a collective.
pub(crate) type Waiter = Option<usize>;

#[derive(Debug, Default)]
struct Notes {
    /// Each behind the number of its call, if that is a collective.
    waits: BTreeMap<Waiter, (Option<u64>, Waiting)>,
    failure: Option<Failure>,
    /// Whether the failure was announced, and so is every rank's.
    is_announced: bool,
    ruling: Option<Failure>,
}

#[derive(Debug, Default)]
pub(crate) struct Diary {
    pub(crate) history: History,
    notes: Mutex<Notes>,
    /// Whether this rank's program has been told of the failure, or caused it.
    pub(crate) is_failure_known: AtomicBool,
    communicator: u64,
    shelf: Weak<Diaries>,
}

impl Drop for Diary {
    fn drop(&mut self) {
        if let Some(shelf) = self.shelf.upgrade() {
            let volumes = &mut *lock(&shelf.0);
            volumes.all.remove(&self.communicator);
            volumes.waiting.remove(&self.communicator);
        }
    }
}

impl Diary {
    pub(crate) fn note_wait(&self, waiter: Waiter, sequence: Option<u64>, mut wait: Waiting) {
        wait.ranks.truncate(RANKS_SHOWN);
        lock(&self.notes).waits.insert(waiter, (sequence, wait));
        self.shelf.upgrade().map(|shelf| lock(&shelf.0).waiting.insert(self.communicator));
    }

    pub(crate) fn end_wait(&self, waiter: Waiter) {
        let waits = &mut lock(&self.notes).waits;
        waits.remove(&waiter);
        if let Some(shelf) = self.shelf.upgrade().filter(|_| waits.is_empty()) {
            lock(&shelf.0).waiting.remove(&self.communicator);
        }
    }

    pub(crate) fn note_announced(&self) {
        lock(&self.notes).is_announced = true;
    }

    /// The failure, if it is every rank's.
    pub(crate) fn announced_failure(&self) -> Option<Failure> {
        let notes = lock(&self.notes);
        notes.failure.clone().filter(|_| notes.is_announced)
    }

    /// The failure, if this rank's program knows of it.
    pub(crate) fn known_failure(&self) -> Option<Failure> {
        self.is_failure_known.load(SeqCst).then(|| lock(&self.notes).failure.clone())?
    }

    pub(crate) fn note_failure(&self, failure: &Failure) {
        let mut notes = lock(&self.notes);
        notes.waits.clear();
        notes.failure = Some(failure.clone());
    }

    /// The failure that every rank which brings one here is to report: the first.
    pub(crate) fn rule(&self, accusation: Failure) -> Failure {
        let Notes { failure, ruling, .. } = &mut *lock(&self.notes);
        let known = failure.clone().filter(|failure| failure.kind == accusation.kind);
        ruling.get_or_insert(known.unwrap_or(accusation)).clone()
    }

    fn waits(&self) -> Vec<Waiting> {
        let (notes, finished) = (lock(&self.notes), self.history.finished());
        let open = notes.waits.values().filter(|wait| wait.0.is_none_or(|call| call > finished));
        open.map(|wait| wait.1.clone()).collect()
    }

    pub(crate) fn account(&self, asked: u64) -> Account {
        let (latest, wait) = (self.history.latest(), self.waits().into_iter().next());
        let shelf = self.shelf.upgrade().filter(|_| wait.is_none());
        Account {
            is_made: true,
            asked,
            call: self.history.get(asked),
            latest,
            latest_call: self.history.get(latest),
            is_over: self.history.finished() >= latest,
            elsewhere: shelf.and_then(|shelf| shelf.any_wait()),
            wait,
        }
    }
}

#[derive(Clone, Debug)]
struct Volume {
    id: u64,
    /// How many communicators the rank made before it.
    position: u64,
    ranks: Arc<[u32]>,
    diary: Weak<Diary>,
}

impl Volume {
    fn waits(&self) -> Vec<Waiting> {
        let mut waits = self.diary.upgrade().map_or(Vec::new(), |diary| diary.waits());
        let ranks = waits.iter_mut().flat_map(|wait| &mut wait.ranks);
        ranks.for_each(|rank| *rank = self.ranks[*rank] as usize);
        waits
    }

    fn activity(&self) -> Option<Activity> {
        let Diary { history, notes, .. } = &*self.diary.upgrade()?;
        let failure = lock(notes).failure.as_ref().map(|failure| failure.text.clone());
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
struct Volumes {
    all: BTreeMap<u64, Volume>,
    /// The communicators that may have a stalled call, so that a question need not search them all.
    waiting: BTreeSet<u64>,
    made: u64,
}

/// What one rank of a job does in all its communicators.
#[derive(Debug, Default)]
pub struct Diaries(Mutex<Volumes>);

impl Diaries {
    /// Starts the diary of communicator `id`, which has these `ranks` of the job.
    pub(crate) fn add(self: &Arc<Self>, id: u64, ranks: Arc<[u32]>) -> Arc<Diary> {
        let mut diary = Diary::default();
        diary.communicator = id;
        diary.shelf = Arc::downgrade(self);
        let (diary, mut volumes) = (Arc::new(diary), lock(&self.0));
        let volume = Volume { id, position: volumes.made, ranks, diary: Arc::downgrade(&diary) };
        volumes.all.insert(id, volume);
        volumes.made += 1;
        diary
    }

    /// Each communicator's, in the order that they were made.
    pub fn activities(&self) -> Vec<Activity> {
        let mut volumes = Vec::from_iter(lock(&self.0).all.values().cloned());
        volumes.sort_by_key(|volume| volume.position);
        volumes.iter().filter_map(Volume::activity).collect()
    }

    pub(crate) fn find(&self, communicator: u64) -> Option<Arc<Diary>> {
        lock(&self.0).all.get(&communicator)?.diary.upgrade()
    }

    /// A stalled call in any communicator.
    pub(crate) fn any_wait(&self) -> Option<Waiting> {
        let volumes = lock(&self.0);
        let waiting = volumes.waiting.iter().filter_map(|id| volumes.all.get(id).cloned());
        let waiting = Vec::from_iter(waiting);
        drop(volumes);
        waiting.iter().flat_map(Volume::waits).next()
    }
}

/// Follows the waits from the ranks `awaited` to the ranks that wait for nobody, in order.
/// There are none if the waits go round in a circle.
pub fn ends_of_waits<'a>(
    awaited: &[usize],
    awaited_by: impl Fn(usize) -> &'a [usize],
) -> Vec<usize> {
    let (mut seen, mut next) = (BTreeSet::new(), awaited.to_vec());
    while let Some(rank) = next.pop() {
        if seen.insert(rank) {
            next.extend(awaited_by(rank));
        }
    }
    seen.into_iter().filter(|&rank| awaited_by(rank).is_empty()).collect()
}
