//! Finds out which algorithm and transports a run used.

use std::collections::BTreeSet;

use oxccl::Communicator;

use crate::gpu::PerfDevice;

/// The algorithm of the latest collective.
pub(crate) fn algorithm(world: &Communicator, gpu: Option<&PerfDevice>) -> Option<String> {
    gpu.map_or_else(|| world.latest_algorithm(), |gpu| gpu.ranks.latest_algorithm())
}

/// On rank 0, returns the sorted names of all ranks' transports, and on GPUs their routes too.
pub(crate) fn transports(
    world: &Communicator,
    gpu: Option<&PerfDevice>,
) -> oxccl::Result<Vec<String>> {
    let links = gpu.map_or_else(|| world.links(), |gpu| gpu.ranks.links());
    let routes = (0..world.size()).filter_map(|peer| Some(gpu?.ranks.route(peer)?.to_string()));
    let own = BTreeSet::from_iter(links.into_iter().map(|link| link.plugin).chain(routes));
    let all = world.gather_values(&own, 0)?.into_iter().flatten().flatten();
    Ok(BTreeSet::from_iter(all).into_iter().collect())
}
