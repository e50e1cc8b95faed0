//! Keeps the backings of freed MPI communicators for reuse.
//!
//! An oxccl communicator costs much more to create and to drop than an MPI communicator. So the
//! backing of a freed MPI communicator stays *idle*, and the next MPI communicator with the same
//! ranks takes it over, links and plans included.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use crate::{backing::Backing, call_log::Logs};

/// This many backings may be idle, or as many as were ever in use at once.
const MIN_IDLE_LIMIT: usize = 64;

/// The backings of all communicators but `MPI_COMM_WORLD`.
#[derive(Default)]
pub(crate) struct Pool {
    /// Every backing, in use or idle, by its address.
    all: HashMap<usize, Arc<Backing>>,
    /// The idle backings, by their ranks and then by their keys.
    idle: HashMap<Arc<[usize]>, BTreeMap<u64, Arc<Backing>>>,
    idle_count: usize,
    most_in_use: usize,
    last_key: u64,
    /// What the backings that have been dropped had logged.
    dropped: Logs,
}

pub(crate) fn address_of(backing: &Arc<Backing>) -> usize {
    Arc::as_ptr(backing).expose_provenance()
}

impl Pool {
    /// A key that this rank has not given out before.
    pub(crate) fn new_key(&mut self) -> u64 {
        self.last_key += 1;
        self.last_key
    }

    /// Adds a backing that is in use, and returns its address.
    pub(crate) fn add(&mut self, backing: Backing) -> usize {
        let backing = Arc::new(backing);
        let address = address_of(&backing);
        self.all.insert(address, backing);
        self.most_in_use = self.most_in_use.max(self.all.len() - self.idle_count);
        address
    }

    /// Makes the backing at `address` idle, if there is one.
    pub(crate) fn release(&mut self, address: usize) {
        if let Some(backing) = self.all.get(&address) {
            self.idle
                .entry(backing.ranks.clone())
                .or_default()
                .insert(backing.key, backing.clone());
            self.idle_count += 1;
        }
    }

    /// Takes the idle backing of these `ranks` that has the highest key. That choice does not
    /// depend on the order in which a rank freed its communicators.
    pub(crate) fn take_idle(&mut self, ranks: &[usize]) -> Option<Arc<Backing>> {
        let (_, backing) = self.idle.get_mut(ranks)?.pop_last()?;
        self.idle_count -= 1;
        Some(backing)
    }

    /// If too many backings are idle, removes and returns the half with the lowest keys.
    pub(crate) fn remove_surplus(&mut self) -> Vec<Arc<Backing>> {
        if self.idle_count <= self.most_in_use.max(MIN_IDLE_LIMIT) {
            return Vec::new();
        }
        let mut surplus =
            Vec::from_iter(self.idle.drain().flat_map(|(_, same)| same.into_values()));
        self.idle_count = 0;
        surplus.sort_unstable_by_key(|backing| backing.key);
        for kept in surplus.split_off(surplus.len() / 2) {
            self.release(address_of(&kept));
        }
        for backing in &surplus {
            self.all.remove(&address_of(backing));
            // SAFETY: the backing was idle, and is now out of the pool.
            let state = unsafe { backing.state() };
            self.dropped.dropped_digest ^= backing.entry(state).digest();
            self.dropped.has_failed |= state.has_failed();
        }
        surplus
    }

    /// The backings, and the logs of those that have been dropped.
    pub(crate) fn into_parts(self) -> (Vec<Arc<Backing>>, Logs) {
        (self.all.into_values().collect(), self.dropped)
    }
}
