//! The ranks of a job or a communicator, and where they are.

use std::{collections::HashMap, sync::Arc};

use oxccl_topology::Place;
use serde::{Deserialize, Serialize};

/// What each rank tells all the others at start.
#[derive(Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) place: Place,
    pub(crate) shares_memory: bool,
    /// Whether it is an old rank of a job that grows.
    pub(crate) is_founder: bool,
    /// Whether it has opened a file for the job's trace, or why it could not. Only rank 0 tries.
    pub(crate) traces: Result<bool, String>,
}

/// The ranks of a communicator, and where they are. Its duplicates share the list.
pub struct RankList {
    /// Each rank's rank in the job.
    pub ranks: Arc<[u32]>,
    /// The inverse of `ranks`.
    positions: HashMap<u32, u32>,
    pub(crate) hosts: Arc<[u32]>,
    pub(crate) shares_memory: bool,
}

impl RankList {
    pub(crate) fn new(ranks: Arc<[u32]>, job: &[Card]) -> Arc<Self> {
        let cards = || ranks.iter().map(|&rank| &job[rank as usize]);
        Arc::new(Self {
            positions: ranks.iter().copied().zip(0..).collect(),
            hosts: oxccl_topology::hosts(cards().map(|card| &card.place)).into(),
            shares_memory: cards().all(|card| card.shares_memory),
            ranks,
        })
    }

    /// What a rank of the job is in the communicator, if it is there.
    pub(crate) fn position(&self, job_rank: u32) -> Option<usize> {
        self.positions.get(&job_rank).map(|&position| position as usize)
    }
}
