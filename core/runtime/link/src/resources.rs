//! The resources that the links of one communicator share, and their traffic reports.

use std::sync::Arc;

use oxccl_workers::Workers;

use crate::{
    NonTemporal, RawBuf, Transports,
    allocations::AllocationCache,
    copy_tuner::{CopyTuner, MIN_TUNED_BYTES},
    device::DeviceRanges,
    memory::BlockPool,
    pool::SlicePool,
};

/// The bytes that one thread copies at a time, when workers share a copy.
const COPIED_PIECE: usize = 64 << 10;

/// The buffers, plugins and flags that all of a communicator's links share.
pub struct LinkResources {
    pub(crate) communicator: u32,
    pub(crate) transports: Arc<Transports>,
    pub(crate) pool: SlicePool,
    pub(crate) blocks: BlockPool,
    pub(crate) allocations: AllocationCache,
    /// The device memory that the links may be given.
    pub devices: DeviceRanges,
    /// The value at which a new link's frame counts start. Tests set it to exercise wrapping.
    pub initial_count: u64,
    /// Whether some network link has background work, which no call will poll it for.
    pub needs_service: bool,
    /// Whether the engine has rare work to do after this poll, such as making a link.
    pub needs_slow_path: bool,
    /// Rises whenever a frame moves, so that a caller can tell whether a poll made progress.
    pub progress_count: u64,
}

impl LinkResources {
    pub(crate) fn new(communicator: u32, transports: Arc<Transports>) -> Self {
        Self {
            communicator,
            transports,
            pool: SlicePool::default(),
            blocks: BlockPool::default(),
            allocations: AllocationCache::default(),
            devices: DeviceRanges::default(),
            initial_count: 0,
            needs_service: false,
            needs_slow_path: false,
            progress_count: 0,
        }
    }

    /// The threads that share the rank's large copies and reductions.
    #[inline]
    pub fn workers(&self) -> &Workers {
        &self.transports.cpus.workers
    }

    /// Copies all of `source` to the start of `target`, with the workers' help if it is large.
    /// The `tuner` chooses the method for a copy that stays on this thread and in the cache.
    ///
    /// # Safety
    /// As for [`RawBuf::copy_with`], and the two must be the same or not overlap.
    #[inline]
    pub unsafe fn copy(
        &self,
        target: RawBuf,
        source: RawBuf,
        is_non_temporal: bool,
        tuner: &mut CopyTuner,
    ) {
        // SAFETY: the caller guarantees both ranges, and each thread has its own part of them.
        let copy = move |target: RawBuf, source| unsafe {
            target.copy_with(source, is_non_temporal.then(|| NonTemporal).as_ref());
        };
        let are_apart = target.start().addr().abs_diff(source.start().addr()) >= source.size();
        let is_tuned = source.size() >= MIN_TUNED_BYTES && !is_non_temporal && are_apart;
        match self.workers().gain_on(2 * source.size()) {
            true => self.workers().split(source.size(), COPIED_PIECE, &move |part| {
                copy(target.skip(part.start), source.part(part.start, part.len()));
            }),
            // SAFETY: the caller guarantees both ranges, which do not overlap.
            false if is_tuned => unsafe { tuner.copy(target, source) },
            false => copy(target, source),
        }
    }

    /// Forgets the multicasts of a call that is over.
    #[inline]
    pub fn end_multicasts(&mut self) {
        self.pool.end_multicasts();
    }
}

/// Bytes that a rank has sent to a peer, by how they travelled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Copied through shared memory.
    pub staged: u64,
    /// The part of `staged` that was copied only once for several peers.
    pub multicast: u64,
    /// Read by the peer straight from this rank's private memory.
    pub read: u64,
    /// Read by the peer in this rank's shared buffer, or written into the peer's.
    pub mapped: u64,
    /// Sent over a network.
    pub network: u64,
    /// The part of `network` that was sent straight from a device's memory.
    pub device: u64,
}

/// How a rank is linked to one peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkReport {
    /// The peer.
    pub peer: usize,
    /// The plugin whose memory or network carries the link.
    pub plugin: String,
    /// What this rank has sent over the link.
    pub sent: Traffic,
    /// Whether the link is over a network, and encrypted.
    pub is_encrypted: bool,
    /// How many connections carry the link's data, if it is over a network.
    pub connections: usize,
    /// Why the link is not delivering, if it is known not to.
    pub stall: Option<String>,
}

impl LinkReport {
    /// A report that has only what was `sent` over earlier links.
    pub(crate) fn new(peer: usize, sent: Traffic) -> Self {
        Self { peer, plugin: String::new(), sent, is_encrypted: false, connections: 0, stall: None }
    }
}
