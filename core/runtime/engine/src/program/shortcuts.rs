//! Finds the ops of a program that can move their bytes in a faster way. No way changes the bytes,
//! or the order of messages, so each rank decides for itself.

use std::collections::HashSet;

use oxccl_abi::{BUFFERED_BYTES, Call, MIN_DIRECT_READERS, Protocol};
use oxccl_link::{CommInfo, SendPattern};

use super::{OUTPUT, Op, Work};

/// From this many bytes between the ranks of a core, output is written past the cache, where it
/// would not stay anyway.
const UNCACHED_FROM: f64 = (8 << 20) as f64;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shortcuts {
    /// For a send, how the link is being used.
    pub(crate) flow: SendPattern,
    /// For a reduction, the send of its result, whose frames it may fill as it goes.
    pub(crate) relay: Option<usize>,
    /// Whether the op writes past the cache.
    pub(crate) is_uncached: bool,
}

/// Gives each op of a call its shortcuts.
pub(crate) fn find(ops: &mut [Op], call: &Call<'_>, setup: &CommInfo, protocol: Protocol) {
    let links = |sends: bool| -> HashSet<usize> {
        let ops = ops.iter().filter(|op| matches!(op.work, Work::Send { .. }) == sends);
        ops.flat_map(Op::remotes).map(|remote| remote.link).collect()
    };
    let (inbound, receivers) = (links(false), links(true).len());
    let bytes_of_core = call.bytes(setup.hosts.len()) as f64 * setup.own_oversubscription;
    // In place, the output was the input a moment ago, and so is likelier to be cached.
    let is_cold = bytes_of_core >= UNCACHED_FROM && !call.in_place;
    for index in 0..ops.len() {
        let op = &ops[index];
        let flow = match op.work {
            Work::Send { to, .. } if call.collective.is_rooted() && !inbound.contains(&to.link) => {
                if receivers < MIN_DIRECT_READERS {
                    SendPattern::OneWay
                } else {
                    SendPattern::SenderBusy
                }
            }
            _ => SendPattern::Exchange,
        };
        let relays = |&later: &usize| protocol == Protocol::SIMPLE && can_relay(op, &ops[later]);
        let relay = op.before.iter().copied().find(relays);
        let is_alone = op.after.is_empty() && op.before.iter().all(|&later| Some(later) == relay);
        let fills_output = match op.work {
            Work::Receive { to, .. } | Work::Reduce { to, .. } => to.buffer == OUTPUT,
            Work::Copy { from, to } => to.buffer == OUTPUT && from.buffer != OUTPUT,
            Work::Send { .. } | Work::Scale { .. } => false,
        };
        let is_uncached = is_cold && is_alone && fills_output;
        ops[index].shortcuts = Shortcuts { flow, relay, is_uncached };
    }
}

/// Whether `op` is a reduction, and `later` waits for nothing else to send just its result.
fn can_relay(op: &Op, later: &Op) -> bool {
    let (Work::Reduce { to, .. }, Work::Send { from, .. }) = (&op.work, &later.work) else {
        return false;
    };
    to == from
        && (op.count, op.lag) == (later.count, later.lag)
        && later.after.len() == 1
        && op.count * to.width > BUFFERED_BYTES
}
