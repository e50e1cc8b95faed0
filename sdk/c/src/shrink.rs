//! Shrinking with NCCL's rules.

use std::collections::BTreeSet;

use oxccl::Communicator;

use crate::{
    comm::Comm,
    result::{ApiError, Result},
};

/// Creates a communicator of exactly the ranks that are not `excluded`, or fails.
///
/// [`Communicator::shrink`] also leaves out ranks that are dead or late. A program written for NCCL
/// computes the new rank numbers from its own list, and would then send to the wrong ranks.
pub(crate) fn shrink_exactly(world: &Communicator, excluded: &[usize]) -> Result<Communicator> {
    let shrunk = world.shrink(excluded)?;
    let kept = BTreeSet::from_iter((0..shrunk.size()).map(|rank| shrunk.job_rank(rank)));
    let is_missing =
        |&rank: &usize| !kept.contains(&world.job_rank(rank)) && !excluded.contains(&rank);
    let missing = Vec::from_iter((0..world.size()).filter(is_missing));
    if missing.is_empty() {
        return Ok(shrunk);
    }
    Err(ApiError::remote(format!(
        "the new communicator would also lack {}, which died, came too late or was excluded by \
         another rank. Call ncclCommShrink again with that in excludeRanksList too",
        oxccl_log::ranks(missing)
    )))
}

/// A revoked communicator cannot run the collectives of a split or a grow. This gives a working one
/// with the same ranks.
pub(crate) fn restored_if_revoked(comm: &Comm) -> Result<Option<Communicator>> {
    comm.is_revoked().then(|| shrink_exactly(&comm.backends()?.world, &[])).transpose()
}
