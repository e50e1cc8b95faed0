//! How ranks that share pipes tell each other when their memory may be freed.

use std::collections::BTreeMap;

use oxccl_link::RegionHandle;

use crate::flag::Words;

/// Where in a page its owner's stage is. The region's token comes first.
const STAGE_AT: usize = RegionHandle::TOKEN_BYTES;

/// How far a rank is with dropping its communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Working,
    /// It will receive no more.
    Leaving,
    /// It has let go of its neighbours' device memory.
    Unmapped,
}

/// The two pages that a rank shares with a neighbour.
#[derive(Clone, Copy)]
pub(crate) struct Neighbour {
    pub(crate) own: Words,
    pub(crate) theirs: Words,
    pub(crate) is_in_process: bool,
}

/// By their ranks.
pub(crate) type Neighbours = BTreeMap<usize, Neighbour>;

impl Neighbour {
    pub(crate) fn announce(&self, stage: Stage) {
        self.own.add(STAGE_AT).store(stage as u64);
    }

    pub(crate) fn stage(&self) -> Stage {
        match self.theirs.add(STAGE_AT).load() {
            0 => Stage::Working,
            1 => Stage::Leaving,
            _ => Stage::Unmapped,
        }
    }
}
