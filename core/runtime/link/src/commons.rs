//! What the links of one communicator share, and what they report.

use std::sync::Arc;

use crate::{
    Parts,
    allocations::Snapshot,
    device::DeviceRanges,
    memory::{Blocks, Pool},
};

/// What a communicator's links share.
pub struct Commons {
    pub(crate) communicator: u32,
    pub(crate) parts: Arc<Parts>,
    pub(crate) pool: Pool,
    pub(crate) blocks: Blocks,
    pub(crate) allocations: Snapshot,
    /// The device memory that they may be given.
    pub devices: DeviceRanges,
    /// What a new link's counts start at.
    pub origin: u64,
    /// Whether some network link has work that no call will poll it for.
    pub unsettled: bool,
    /// Whether the engine has something rare to see to after this poll, such as a link to make.
    pub needs_upkeep: bool,
    /// Counts frames that have moved, so that a caller can tell progress from none.
    pub moves: u64,
}

impl Commons {
    pub(crate) fn new(communicator: u32, parts: Arc<Parts>) -> Self {
        Self {
            communicator,
            parts,
            pool: Pool::default(),
            blocks: Blocks::default(),
            allocations: Snapshot::default(),
            devices: DeviceRanges::default(),
            origin: 0,
            unsettled: false,
            needs_upkeep: false,
            moves: 0,
        }
    }
}

/// Bytes that a rank has sent to a peer, by how they went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Copied through shared memory.
    pub staged: u64,
    /// Read by the peer straight from this rank's private memory.
    pub read: u64,
    /// Used by the peer where they lay, in a shared buffer.
    pub mapped: u64,
    /// Sent over a network.
    pub network: u64,
    /// Of those sent over a network, the bytes that it took straight from a device's memory.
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
    /// What this rank has sent over it.
    pub sent: Traffic,
}
