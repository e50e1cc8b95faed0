//! How ranks that share FIFOs tell each other when their memory may be freed.

use std::collections::BTreeMap;

use oxccl_link::RegionHandle;

use crate::flag::PinnedWords;

/// Where in a page its owner's stage is. The region's token comes first.
const STAGE_AT: usize = RegionHandle::TOKEN_BYTES;

/// How far a rank is with dropping its communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ShutdownStage {
    Working,
    /// The rank will receive no more.
    Leaving,
    /// The rank has unmapped its peers' device memory.
    Unmapped,
}

/// The two pages that a rank shares with a local peer.
#[derive(Clone, Copy)]
pub(crate) struct LocalPeer {
    pub(crate) own: PinnedWords,
    pub(crate) theirs: PinnedWords,
    /// The first page of the peer's region.
    pub(crate) first_page: PinnedWords,
    pub(crate) is_in_process: bool,
}

/// By their ranks.
pub(crate) type LocalPeers = BTreeMap<usize, LocalPeer>;

impl LocalPeer {
    pub(crate) fn announce(&self, stage: ShutdownStage) {
        self.own.add(STAGE_AT).store(stage as u64);
    }

    pub(crate) fn stage(&self) -> ShutdownStage {
        match self.theirs.add(STAGE_AT).op() {
            0 => ShutdownStage::Working,
            1 => ShutdownStage::Leaving,
            _ => ShutdownStage::Unmapped,
        }
    }
}
