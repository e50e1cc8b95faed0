//! A rank's registered buffers: its own allocations that its peers have mapped, and so can read in
//! place.
//!
//! A buffer stays registered while a [`BufferUse`] of it exists. The user's registration holds
//! one, and so does every call that is sent from the buffer, until it has run or its graph is gone.
//! Registering is only ever faster: a peer that refuses, or is slow to answer, gets copies.

use std::{
    collections::BTreeMap,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use oxccl_abi::ExportedBuffer;
use oxccl_os::lock;

use crate::{
    call_table::BufferUse,
    mailbox::{Doorbell, Request},
    shutdown::{LocalPeer, LocalPeers, ShutdownStage},
};

/// How long a caller waits for its peers to map or unmap a buffer. A driver may make a peer wait
/// for its device, and so for the caller's next call.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// Keeps a buffer of oxccl's own allocated, after its user has dropped it.
pub(crate) type BufferOwner = Arc<dyn Send + Sync>;

/// What a peer in another process has of a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mapping {
    Absent,
    /// The peer has yet to answer a request to map or to unmap.
    Asked,
    At(u64),
    Refused,
}

struct Entry {
    buffer: ExportedBuffer,
    in_use: BufferUse,
    /// By the ranks of the peers in other processes.
    mappings: BTreeMap<usize, Mapping>,
    owner: Option<BufferOwner>,
}

/// The registered buffers, by their ids.
#[derive(Default)]
pub(crate) struct Entries {
    by_id: BTreeMap<u64, Entry>,
    /// How many registrations the user has of each buffer, by its first address and its id.
    listed: BTreeMap<(u64, u64), usize>,
    /// The open request to each peer that has one, and when it was made.
    asked: BTreeMap<usize, (Request, Instant)>,
    /// Whether the communicator has ended, so that no buffer is in use.
    is_closed: bool,
}

pub(crate) struct Registry {
    /// The peers that can read this rank's device memory.
    peers: LocalPeers,
    /// This rank's doorbell, if some of those peers are in other processes.
    pub(crate) doorbell: Option<Doorbell>,
    entries: Mutex<Entries>,
    changed: Condvar,
}

impl Entries {
    /// Notes a registration by the user. Only such a buffer can be found by its address, since
    /// the user promises not to free it.
    pub(crate) fn list(&mut self, buffer: &ExportedBuffer) {
        *self.listed.entry((buffer.base, buffer.id)).or_default() += 1;
    }

    pub(crate) fn unlist(&mut self, buffer: &ExportedBuffer) {
        let key = (buffer.base, buffer.id);
        self.listed.entry(key).and_modify(|count| *count -= 1);
        if self.listed.get(&key) == Some(&0) {
            self.listed.remove(&key);
        }
    }

    /// The id of the buffer that the user has registered at `address`.
    pub(crate) fn listed_at(&self, address: u64) -> Option<u64> {
        let (&(base, id), _) = self.listed.range(..=(address, u64::MAX)).next_back()?;
        (address < base + self.by_id.get(&id)?.buffer.size).then_some(id)
    }

    /// The address at which `peer` reads `bytes` from `address`, in the buffer with this `id`. That
    /// buffer's use is then added to `uses`.
    pub(crate) fn address_for(
        &self,
        id: u64,
        peer: usize,
        address: u64,
        bytes: u64,
        uses: &mut Vec<BufferUse>,
    ) -> Option<u64> {
        let is_inside = |it: &&Entry| address + bytes <= it.buffer.base + it.buffer.size;
        let entry = self.by_id.get(&id).filter(is_inside)?;
        let base = match entry.mappings.get(&peer) {
            None => entry.buffer.base,
            Some(Mapping::At(base)) => *base,
            Some(_) => return None,
        };
        if !uses.contains(&entry.in_use) {
            uses.push(entry.in_use.clone());
        }
        Some(base + (address - entry.buffer.base))
    }

    /// Takes the peer's answer, if it has come, and makes the next request of it.
    fn exchange_with(&mut self, rank: usize, peer: &LocalPeer) {
        if let Some(&(Request { id, handle }, _)) = self.asked.get(&rank) {
            // A peer that has unmapped everything serves no more requests.
            let is_gone = peer.stage() == ShutdownStage::Unmapped;
            let Some(address) = peer.answer().or(is_gone.then_some(0)) else { return };
            self.asked.remove(&rank);
            let mapping = match (address, handle) {
                (0, None) => Mapping::Absent,
                (0, Some(_)) => Mapping::Refused,
                (address, _) => Mapping::At(address),
            };
            self.by_id.get_mut(&id).map(|entry| entry.mappings.insert(rank, mapping));
        }
        for (&id, entry) in &mut self.by_id {
            let is_wanted = !(self.is_closed || entry.in_use.is_last());
            let handle = match entry.mappings[&rank] {
                Mapping::Absent if is_wanted => Some(entry.buffer.handle),
                Mapping::At(_) if !is_wanted => None,
                _ => continue,
            };
            if peer.stage() == ShutdownStage::Unmapped {
                entry.mappings.insert(rank, Mapping::Refused);
                continue;
            }
            entry.mappings.insert(rank, Mapping::Asked);
            self.asked.insert(rank, (Request { id, handle }, Instant::now()));
            return peer.ask(Request { id, handle });
        }
    }
}

impl Entry {
    fn is_mapped(&self) -> bool {
        self.mappings.values().any(|mapping| matches!(mapping, Mapping::Asked | Mapping::At(_)))
    }
}

impl Registry {
    pub(crate) fn new(peers: LocalPeers, doorbell: Option<Doorbell>) -> Self {
        let doorbell = doorbell.filter(|_| peers.values().any(|peer| !peer.is_in_process));
        Self { peers, doorbell, entries: Mutex::default(), changed: Condvar::new() }
    }

    pub(crate) fn has_peers(&self) -> bool {
        !self.peers.is_empty()
    }

    /// The peers that are in other processes.
    pub(crate) fn remote_peers(&self) -> impl Iterator<Item = (usize, &LocalPeer)> {
        self.peers.iter().filter(|peer| !peer.1.is_in_process).map(|(&rank, peer)| (rank, peer))
    }

    pub(crate) fn entries(&self) -> MutexGuard<'_, Entries> {
        lock(&self.entries)
    }

    /// Keeps `owner` for as long as the allocation that starts at `base` is registered. A graph's
    /// registration needs no keeping unless some peer may map the buffer.
    pub(crate) fn keep(&self, base: u64, owner: BufferOwner) {
        let mut entries = self.entries();
        let is_needed = self.doorbell.is_some() || entries.listed_at(base).is_some();
        let at_base = entries.by_id.values_mut().filter(|it| is_needed && it.buffer.base == base);
        at_base.for_each(|entry| _ = entry.owner.get_or_insert(owner.clone()));
    }

    /// Registers `buffer`, and waits for a while until the peers have mapped it.
    pub(crate) fn add(&self, buffer: ExportedBuffer) -> BufferUse {
        let mut entries = self.entries();
        let is_new = !entries.by_id.contains_key(&buffer.id);
        let entry = entries.by_id.entry(buffer.id).or_insert_with(|| Entry {
            buffer,
            in_use: BufferUse::default(),
            mappings: self.remote_peers().map(|(rank, _)| (rank, Mapping::Absent)).collect(),
            owner: None,
        });
        let was_unused = entry.in_use.is_last();
        let in_use = entry.in_use.clone();
        if is_new || was_unused {
            self.wait_until(entries, |entries| {
                let mut mappings = entries.by_id[&buffer.id].mappings.values();
                mappings.all(|mapping| matches!(mapping, Mapping::At(_) | Mapping::Refused))
            });
        }
        in_use
    }

    /// Waits for a while until the peers have unmapped the buffers that are no longer in use.
    pub(crate) fn await_unmapping(&self) {
        self.wait_until(self.entries(), |entries| {
            let is_unused = |entry: &&Entry| entries.is_closed || entry.in_use.is_last();
            !entries.by_id.values().filter(is_unused).any(Entry::is_mapped)
        });
    }

    /// Ends every use, whoever holds it. The rank's calls must be over.
    pub(crate) fn close(&self) {
        self.entries().is_closed = true;
    }

    fn wait_until(&self, mut entries: MutexGuard<'_, Entries>, is_done: impl Fn(&Entries) -> bool) {
        let Some(doorbell) = self.doorbell else {
            return entries.by_id.retain(|_, entry| !entry.in_use.is_last());
        };
        doorbell.ring();
        // A peer that is late with one answer must not cost every later caller the whole timeout.
        let oldest = entries.asked.values().map(|(_, time)| time.elapsed()).max();
        let limit = ANSWER_TIMEOUT.saturating_sub(oldest.unwrap_or_default());
        let waited = self.changed.wait_timeout_while(entries, limit, |it| !is_done(it));
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    /// Takes the peers' answers and makes the next requests. Returns the owners of the buffers that
    /// no peer maps any more, and whether any buffer is still registered.
    pub(crate) fn advance(&self) -> (Vec<BufferOwner>, bool) {
        let mut entries = self.entries();
        self.remote_peers().for_each(|(rank, peer)| entries.exchange_with(rank, peer));
        let is_over = |_: &u64, entry: &mut Entry| entry.in_use.is_last() && !entry.is_mapped();
        let owners = entries.by_id.extract_if(.., is_over).filter_map(|it| it.1.owner).collect();
        self.changed.notify_all();
        (owners, !entries.by_id.is_empty())
    }
}
