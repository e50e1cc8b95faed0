//! Decides which of a rank's communicators may have private links, and which may keep their caches.
//!
//! The budget never touches an engine. It posts a request to the engine's [`ControlEndpoint`], and
//! the engine gives up its links or caches when it is next polled.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
};

use oxccl_link::Multiplexer;
use oxccl_os::{check_descriptors, check_memory, lock};
use rustix::process::{Resource, getrlimit};

use crate::{ControlEndpoint, control::EngineEvent};

/// The most communicators that have private links in place of shared ones.
const MAX_PRIVATE_COMMUNICATORS: usize = 16;

/// Private links to a peer on a network take four descriptors. Allowing one such peer for this many
/// of the process's descriptors keeps them to a quarter at most.
const DESCRIPTORS_PER_PEER: u64 = 16;

/// What must be free for new private links. They are optional, so they must not be what fails a
/// call: this is room for both ranks' pools, and for connecting.
const SPARE_MEMORY: usize = 32 << 20;
const SPARE_DESCRIPTORS: usize = 16;

/// A communicator loses its private links only if it made no call while the shared links sent
/// frames of this total cost. At most one communicator loses them in that time, which is several
/// times the cost of making links.
const IDLE_FOR: u64 = 64 << 20;

/// The most memory that caches and scratch take, beyond those of busy communicators. Each
/// communicator counts as at least `MIN_CHARGE`, so at most 128 keep theirs.
const MAX_CACHED_BYTES: usize = 16 << 20;
const MIN_CHARGE: usize = 128 << 10;

/// A communicator that holds part of the budget.
struct BudgetEntry {
    communicator: u64,
    control: Arc<ControlEndpoint>,
    /// The number of peers on a network that it has private links to, or the bytes of its caches.
    amount: usize,
    /// How many calls it had made at the last check. `idle_since` is the links' total cost when
    /// that number changed.
    calls: u64,
    idle_since: u64,
}

impl BudgetEntry {
    fn new(communicator: u64, control: &Arc<ControlEndpoint>, amount: usize, now: u64) -> Self {
        let calls = control.recorder.history.calls();
        Self { communicator, control: control.clone(), amount, calls, idle_since: now }
    }

    /// Whether the communicator has made a call since the last check.
    fn has_new_calls(&mut self) -> bool {
        let calls = self.control.recorder.history.calls();
        std::mem::replace(&mut self.calls, calls) != calls
    }
}

/// A rank's shared links, and its budget for the communicators that use them.
pub struct Budget {
    pub(crate) links: Arc<dyn Multiplexer>,
    entries: Mutex<BudgetEntries>,
}

impl Budget {
    /// A budget of which nothing is spent.
    pub fn new(links: Arc<dyn Multiplexer>) -> Self {
        Self { links, entries: Mutex::default() }
    }

    pub(crate) fn entries(&self) -> MutexGuard<'_, BudgetEntries> {
        lock(&self.entries)
    }
}

#[derive(Default)]
pub(crate) struct BudgetEntries {
    private: Vec<BudgetEntry>,
    last_eviction: u64,
    /// Least recently seen busy first.
    cached: VecDeque<BudgetEntry>,
}

impl BudgetEntries {
    /// Whether a communicator may have private links to one more peer. If the budget is full, an
    /// idle communicator is asked to give its links up. `now` is the shared links' total cost.
    pub(crate) fn admits(&mut self, communicator: u64, is_on_network: bool, now: u64) -> bool {
        let has_entry = self.private.iter().any(|entry| entry.communicator == communicator);
        let network_peers: usize = self.private.iter().map(|entry| entry.amount).sum();
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if (has_entry || self.private.len() < MAX_PRIVATE_COMMUNICATORS)
            && (!is_on_network || (network_peers as u64) < descriptors / DESCRIPTORS_PER_PEER)
        {
            return check_memory(SPARE_MEMORY).and(check_descriptors(SPARE_DESCRIPTORS)).is_ok();
        }
        for entry in &mut self.private {
            if entry.has_new_calls() {
                entry.idle_since = now;
            }
        }
        if let Some(idlest) = self.private.iter_mut().min_by_key(|entry| entry.idle_since)
            && now >= idlest.idle_since.max(self.last_eviction) + IDLE_FOR
        {
            // If this communicator cannot give its links up, another is asked next time.
            idlest.idle_since = now;
            self.last_eviction = now;
            idlest.control.notify(EngineEvent::ReleaseLinks);
        }
        false
    }

    /// Records how many peers on a network a communicator has private links to. None means that it
    /// has no private links at all.
    pub(crate) fn set_private(
        &mut self,
        (communicator, control): (u64, &Arc<ControlEndpoint>),
        network_peers: Option<usize>,
        now: u64,
    ) {
        self.private.retain(|entry| entry.communicator != communicator);
        let entry = network_peers.map(|peers| BudgetEntry::new(communicator, control, peers, now));
        self.private.extend(entry);
    }

    /// Records that a communicator's caches take so many `bytes`, and asks idle communicators to
    /// trim theirs to make room.
    pub(crate) fn set_cached(
        &mut self,
        (communicator, control): (u64, &Arc<ControlEndpoint>),
        bytes: usize,
    ) {
        self.cached.retain(|entry| entry.communicator != communicator);
        let newest = BudgetEntry::new(communicator, control, bytes.max(MIN_CHARGE), 0);
        let mut total = newest.amount + self.cached.iter().map(|it| it.amount).sum::<usize>();
        // Second chance: an entry that has made calls since the last check goes to the back, once.
        for _ in 0..self.cached.len() {
            let Some(mut oldest) = self.cached.pop_front_if(|_| total > MAX_CACHED_BYTES) else {
                break;
            };
            if oldest.has_new_calls() {
                self.cached.push_back(oldest);
            } else {
                total -= oldest.amount;
                oldest.control.notify(EngineEvent::Trim);
            }
        }
        self.cached.push_back(newest);
    }

    pub(crate) fn remove(&mut self, communicator: u64) {
        self.private.retain(|entry| entry.communicator != communicator);
        self.cached.retain(|entry| entry.communicator != communicator);
    }
}
