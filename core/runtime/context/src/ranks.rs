//! The ranks of a job or a communicator, and where they are.

use std::{collections::HashMap, sync::Arc};

use oxccl_topology::RankLocation;
use serde::{Deserialize, Serialize};

/// What each rank tells all the others at start-up.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub(crate) place: RankLocation,
    pub(crate) shares_memory: bool,
    /// Whether the rank is an existing rank of a job that grows.
    pub(crate) is_existing_rank: bool,
    /// Whether the rank has opened a file for the job's trace, or why it could not. Only rank 0
    /// tries.
    pub(crate) traces: Result<bool, String>,
}

/// The ranks of a communicator, and where they are. Its duplicates share the list.
pub struct RankList {
    /// Each rank's rank in the job.
    pub ranks: Arc<[u32]>,
    /// The inverse of `ranks`.
    positions: HashMap<u32, u32>,
    pub(crate) hosts: Arc<[u32]>,
    pub(crate) domains: Option<Arc<[u32]>>,
    pub(crate) shares_memory: bool,
}

impl RankList {
    pub(crate) fn new(ranks: Arc<[u32]>, job: &[PeerInfo]) -> Arc<Self> {
        let infos = || ranks.iter().map(|&rank| &job[rank as usize]);
        Arc::new(Self {
            positions: ranks.iter().copied().zip(0..).collect(),
            hosts: oxccl_topology::hosts(infos().map(|info| &info.place)).into(),
            domains: oxccl_topology::domains(infos().map(|info| &info.place)).map(Arc::from),
            shares_memory: infos().all(|info| info.shares_memory),
            ranks,
        })
    }

    /// The rank in the communicator of a rank of the job, if it is a member.
    pub(crate) fn position(&self, job_rank: u32) -> Option<usize> {
        self.positions.get(&job_rank).map(|&position| position as usize)
    }
}
