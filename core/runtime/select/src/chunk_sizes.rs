//! The chunk sizes that the chooser tries, unless a setting fixes the size.

use oxccl_abi::{Call, LinkCost};

use crate::PlanTarget;

/// The chunk sizes at which a call's cost is estimated. On a tie, the earlier size wins.
///
/// 64 KiB comes first because it suits most collectives in shared memory. 256 KiB measured 12%
/// slower on all-to-all.
const CHUNKS: [usize; 7] = [64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20, 32 << 10, 16 << 10];

/// The same sizes, for ranks on a network that is slower than the default.
///
/// A rank that computes meanwhile may advance a call only once in a scheduler tick of 4 ms, so a
/// chunk should fill the link for that long. At 1 Gbit/s, 64 KiB chunks then measured 68 MB/s, and
/// 512 KiB chunks the link's full rate.
const SLOW_NETWORK_CHUNKS: [usize; 7] =
    [512 << 10, 1 << 20, 256 << 10, 128 << 10, 64 << 10, 32 << 10, 16 << 10];

/// The same, for a large call on one host whose ranks all have workers. A smaller chunk is too
/// little to share.
const WORKER_CHUNKS: [usize; 2] = [512 << 10, 1 << 20];

/// The sizes to try for the `shared` part of a call.
pub(crate) fn chunk_sizes(
    shared: &Call<'_>,
    target: &PlanTarget<'_>,
    all_have_workers: bool,
) -> &'static [usize] {
    let facts = &target.facts;
    let is_slow = facts.host_count() > 1 && facts.far.bandwidth < LinkCost::NETWORK.bandwidth;
    let is_in_memory = facts.host_count() == 1 && facts.shared_memory && target.devices.is_none();
    let is_large = shared.bytes(facts.size()) >= 2 * WORKER_CHUNKS[0];
    match is_slow {
        true => &SLOW_NETWORK_CHUNKS,
        false if is_in_memory && is_large && all_have_workers => &WORKER_CHUNKS,
        false => &CHUNKS,
    }
}
