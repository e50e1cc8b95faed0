//! Decides which of a rank's communicators may have private links, and which may keep their caches.
//!
//! The budget never touches an engine. It leaves a request in the engine's mailbox, and the engine
//! gives up its links or caches when it is next polled.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
};

use oxccl_link::Multiplexer;
use oxccl_os::{check_descriptors, check_memory, lock};
use rustix::process::{Resource, getrlimit};

use crate::{Mailbox, mail::Prompt};

/// The most communicators that have private links in place of shared ones.
const PRIVATE_COMMUNICATORS: usize = 16;

/// Private links to a peer on a network take four descriptors. With one such peer for this many of
/// the process's descriptors, they take a quarter of them at most.
const DESCRIPTORS_PER_PEER: u64 = 16;

/// What must be free for new private links. They are optional, so they must not be what fails a
/// call: this is room for both ranks' pools, and for connecting.
const SPARE_MEMORY: usize = 32 << 20;
const SPARE_DESCRIPTORS: usize = 16;

/// A communicator loses its private links only if it made no call while shared links sent frames
/// of this cost, and at most one does in that time. That is several times the cost of making links.
const IDLE_FOR: u64 = 64 << 20;

/// The most that caches and scratch take, beyond those of busy communicators. Each communicator
/// counts as at least the second figure, so at most 128 keep theirs.
const CACHED_BYTES: usize = 16 << 20;
const LEAST_CHARGE: usize = 128 << 10;

/// A communicator that holds part of the budget.
struct Holder {
    communicator: u64,
    mailbox: Arc<Mailbox>,
    /// Its peers on a network that it has private links to, or the bytes of its caches.
    amount: usize,
    /// How many calls it had made when last looked at, and the links' total cost when that changed.
    calls: u64,
    idle_since: u64,
}

impl Holder {
    fn new(communicator: u64, mailbox: &Arc<Mailbox>, amount: usize, now: u64) -> Self {
        let calls = mailbox.diary.history.calls();
        Self { communicator, mailbox: mailbox.clone(), amount, calls, idle_since: now }
    }

    /// Whether it has made a call since it was last looked at.
    fn look(&mut self) -> bool {
        let calls = self.mailbox.diary.history.calls();
        std::mem::replace(&mut self.calls, calls) != calls
    }
}

/// A rank's shared links, and its budget for the communicators that use them.
pub struct Budget {
    pub(crate) links: Arc<dyn Multiplexer>,
    holders: Mutex<Holders>,
}

impl Budget {
    /// None of it is spent.
    pub fn new(links: Arc<dyn Multiplexer>) -> Self {
        Self { links, holders: Mutex::default() }
    }

    pub(crate) fn holders(&self) -> MutexGuard<'_, Holders> {
        lock(&self.holders)
    }
}

#[derive(Default)]
pub(crate) struct Holders {
    private: Vec<Holder>,
    last_eviction: u64,
    /// Least recently seen busy first.
    cached: VecDeque<Holder>,
}

impl Holders {
    /// Whether a communicator can have private links to one more peer. If others stand in its way,
    /// an idle one is asked to give its links up. `now` is the shared links' total cost.
    pub(crate) fn admits(&mut self, communicator: u64, is_on_network: bool, now: u64) -> bool {
        let is_holder = self.private.iter().any(|holder| holder.communicator == communicator);
        let network_peers: usize = self.private.iter().map(|holder| holder.amount).sum();
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if (is_holder || self.private.len() < PRIVATE_COMMUNICATORS)
            && (!is_on_network || (network_peers as u64) < descriptors / DESCRIPTORS_PER_PEER)
        {
            return check_memory(SPARE_MEMORY).and(check_descriptors(SPARE_DESCRIPTORS)).is_ok();
        }
        for holder in &mut self.private {
            if holder.look() {
                holder.idle_since = now;
            }
        }
        if let Some(idlest) = self.private.iter_mut().min_by_key(|holder| holder.idle_since)
            && now >= idlest.idle_since.max(self.last_eviction) + IDLE_FOR
        {
            // If it cannot give them up, another's turn comes next.
            idlest.idle_since = now;
            self.last_eviction = now;
            idlest.mailbox.prompt(Prompt::ReleaseLinks);
        }
        false
    }

    /// Records how many peers on a network a communicator has private links to, or with none that it
    /// has no private links at all.
    pub(crate) fn set_private(
        &mut self,
        (communicator, mailbox): (u64, &Arc<Mailbox>),
        network_peers: Option<usize>,
        now: u64,
    ) {
        self.private.retain(|holder| holder.communicator != communicator);
        let holder = network_peers.map(|peers| Holder::new(communicator, mailbox, peers, now));
        self.private.extend(holder);
    }

    /// Records that a communicator's caches take so many `bytes`, and has idle communicators trim
    /// theirs to make room.
    pub(crate) fn set_cached(
        &mut self,
        (communicator, mailbox): (u64, &Arc<Mailbox>),
        bytes: usize,
    ) {
        self.cached.retain(|holder| holder.communicator != communicator);
        let newest = Holder::new(communicator, mailbox, bytes.max(LEAST_CHARGE), 0);
        let mut total = newest.amount + self.cached.iter().map(|it| it.amount).sum::<usize>();
        // A holder that has made calls since the last look goes to the back, once.
        for _ in 0..self.cached.len() {
            let Some(mut oldest) = self.cached.pop_front_if(|_| total > CACHED_BYTES) else {
                break;
            };
            if oldest.look() {
                self.cached.push_back(oldest);
            } else {
                total -= oldest.amount;
                oldest.mailbox.prompt(Prompt::Trim);
            }
        }
        self.cached.push_back(newest);
    }

    pub(crate) fn remove(&mut self, communicator: u64) {
        self.private.retain(|holder| holder.communicator != communicator);
        self.cached.retain(|holder| holder.communicator != communicator);
    }
}
