//! Finds the steps of a schedule that can move their bytes in a faster way. No fast path changes
//! the bytes or the order of messages, so each rank decides for itself.

use std::collections::HashSet;

use oxccl_abi::{BUFFERED_BYTES, Call, MIN_DIRECT_READERS, Protocol};
use oxccl_link::{CommInfo, SendPattern};

use super::{BoundStep, OUTPUT, StepKind};

/// From this many bytes among the ranks of a core, output is written with non-temporal stores,
/// since it would not stay in the cache anyway. At 4 MiB it does stay, and those stores measured
/// 1.3 to 1.6 times slower.
const MIN_NON_TEMPORAL_BYTES: f64 = (8 << 20) as f64;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FastPaths {
    /// For a send, how the link is being used.
    pub(crate) pattern: SendPattern,
    /// For a reduction, the step that sends its result. The reduction may write straight into that
    /// step's frames, which saves a pass over the result.
    pub(crate) fused_send: Option<usize>,
    /// Whether the step writes with non-temporal stores.
    pub(crate) is_non_temporal: bool,
}

/// Chooses the fast paths of each step of a call.
pub(crate) fn find(steps: &mut [BoundStep], call: &Call<'_>, comm: &CommInfo, protocol: Protocol) {
    let links = |sends: bool| -> HashSet<usize> {
        let steps = steps.iter().filter(|step| matches!(step.kind, StepKind::Send { .. }) == sends);
        steps.flat_map(BoundStep::remotes).map(|remote| remote.link).collect()
    };
    let inbound = links(false);
    let receivers = links(true).len();
    let bytes_of_core = call.bytes(comm.hosts.len()) as f64 * comm.own_oversubscription;
    // In place, the output was the input a moment ago, and so is likelier to be cached.
    let is_cold = bytes_of_core >= MIN_NON_TEMPORAL_BYTES && !call.in_place;
    // Data flows to or from a root, or towards the higher ranks.
    let has_direction = call.collective.is_rooted() || call.collective.is_scan();
    for index in 0..steps.len() {
        let step = &steps[index];
        let pattern = match step.kind {
            StepKind::Send { to, .. } if has_direction && !inbound.contains(&to.link) => {
                if receivers < MIN_DIRECT_READERS {
                    SendPattern::OneWay
                } else {
                    SendPattern::SenderBusy
                }
            }
            _ => SendPattern::Exchange,
        };
        let can_fuse_with =
            |&later: &usize| protocol == Protocol::SIMPLE && can_fuse(step, &steps[later]);
        let fused_send = step.dependents.iter().copied().find(can_fuse_with);
        let is_alone =
            step.after.is_empty() && step.dependents.iter().all(|&later| Some(later) == fused_send);
        let fills_output = match step.kind {
            StepKind::Receive { to, .. } | StepKind::Reduce { to, .. } => to.buffer == OUTPUT,
            StepKind::Copy { from, to } => to.buffer == OUTPUT && from.buffer != OUTPUT,
            StepKind::Send { .. } | StepKind::Scale { .. } => false,
        };
        let is_non_temporal = is_cold && is_alone && fills_output;
        steps[index].fast_paths = FastPaths { pattern, fused_send, is_non_temporal };
    }
}

/// Whether `step` is a reduction, and `later` sends exactly its result and waits for nothing else.
fn can_fuse(step: &BoundStep, later: &BoundStep) -> bool {
    let (StepKind::Reduce { to, .. }, StepKind::Send { from, .. }) = (&step.kind, &later.kind)
    else {
        return false;
    };
    to == from
        && (step.count, step.lag) == (later.count, later.lag)
        && later.after.len() == 1
        && step.count * to.width > BUFFERED_BYTES
}
