//! Finds out at start-up whether the ranks of each host can share memory.
//!
//! Algorithms are chosen before any link exists, and all ranks must choose alike. So each rank maps
//! a word of the previous rank on its host, and the job then agrees on the first rank that could not.

use oxccl_abi::RegionBox;
use oxccl_bootstrap::Exchange;
use oxccl_link::{CommInfo, RegionHandle, RegionKind};

use crate::{Error, Result, ranks::PeerInfo};

const KIND: RegionKind = RegionKind::StartUpProbe;

#[derive(Default)]
pub(crate) struct MemoryProbe {
    /// The next rank on this host may be mapping this until all ranks have agreed.
    _region: Option<RegionBox>,
    /// This rank, and its warning, if it could not map its peer's word.
    failure: Option<(u64, String)>,
}

impl MemoryProbe {
    /// Probes among the ranks of this host that have a plugin for shared memory.
    pub(crate) fn run(
        exchange: &mut Exchange<'_>,
        comm: &CommInfo,
        ranks: &[PeerInfo],
    ) -> Result<Self> {
        let takes_part =
            |&rank: &usize| comm.hosts[rank] == comm.hosts[comm.rank] && ranks[rank].shares_memory;
        let local = Vec::from_iter((0..ranks.len()).filter(takes_part));
        let position = local.iter().position(|&rank| rank == comm.rank);
        let Some(position) = position.filter(|_| local.len() > 1) else {
            return Ok(Self::default());
        };
        let next = local[(position + 1) % local.len()];
        let previous = local[(position + local.len() - 1) % local.len()];

        // A rank that is at a limit learns nothing here. Its first link reports the limit.
        let created = RegionHandle::create(comm, KIND, RegionHandle::TOKEN_BYTES);
        let is_at_limit = created.is_err();
        let (region, handle) = created.ok().flatten().unzip();
        let note = handle.and_then(|handle| postcard::to_stdvec(&handle).ok()).unwrap_or_default();
        let note = exchange.pass_note(note, next as u32, previous as u32);
        let theirs = postcard::from_bytes::<RegionHandle>(&note.map_err(Error::from_bootstrap)?);
        let why = match theirs {
            _ if region.is_none() && !is_at_limit => Some("its plugin cannot make any".into()),
            Ok(theirs) => {
                let attached =
                    theirs.attach_or_explain(comm, KIND, previous, RegionHandle::TOKEN_BYTES);
                attached.ok().and_then(std::result::Result::err)
            }
            Err(_) => None,
        };
        let warning = |why| {
            format!(
                "rank {} cannot share memory with rank {previous}, although both are on {} ({why}). \
                 Such ranks use the network, which is slower. Ranks share memory if they have the \
                 same user and network namespace",
                comm.rank,
                ranks[comm.rank].place.host_name()
            )
        };
        Ok(Self { _region: region, failure: why.map(|why| (comm.rank as u64, warning(why))) })
    }

    /// This rank's value for the minimum over all ranks.
    pub(crate) fn vote(&self) -> u64 {
        self.failure.as_ref().map_or(u64::MAX, |(rank, _)| *rank)
    }

    /// Whether every host's ranks share memory, given the minimum of all votes. If not, one rank of
    /// the job warns.
    pub(crate) fn conclude(self, lowest_vote: u64) -> bool {
        if let Some((_, warning)) = self.failure.filter(|(rank, _)| *rank == lowest_vote) {
            oxccl_log::warn(&warning);
        }
        lowest_vote == u64::MAX
    }
}
