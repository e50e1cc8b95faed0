//! Shrinking as NCCL does it.

use std::collections::BTreeSet;

use oxccl::Communicator;

use crate::result::{Fault, Result};

/// A communicator of exactly the ranks that are not `excluded`.
///
/// [`Communicator::shrink`] also leaves out ranks that are dead or late. A program written for NCCL
/// works out the new numbers from its list alone, and would send to the wrong ranks.
pub(crate) fn exactly(world: &Communicator, excluded: &[usize]) -> Result<Communicator> {
    let shrunk = world.shrink(excluded)?;
    let kept = BTreeSet::from_iter((0..shrunk.size()).map(|rank| shrunk.job_rank(rank)));
    let is_missing =
        |&rank: &usize| !kept.contains(&world.job_rank(rank)) && !excluded.contains(&rank);
    let missing = Vec::from_iter((0..world.size()).filter(is_missing));
    if missing.is_empty() {
        return Ok(shrunk);
    }
    Err(Fault::remote(format!(
        "the new communicator would also lack {}, which died, came too late or was excluded by \
         another rank. Call ncclCommShrink again with that in excludeRanksList too",
        oxccl_log::ranks(missing)
    )))
}
