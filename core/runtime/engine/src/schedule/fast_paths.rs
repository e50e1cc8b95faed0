//! Finds the steps of a schedule that can move their bytes in a faster way. No fast path changes
//! the bytes or the order of messages, so each rank decides for itself.

use std::collections::{HashMap, HashSet};

use oxccl_abi::{BUFFERED_BYTES, Call, MIN_DIRECT_READERS, Protocol};
use oxccl_link::{CommInfo, Links, SendPattern};

use super::{BoundOperand, BoundStep, INPUT, OUTPUT, StepKind};

/// From this many bytes among the ranks of a core, output is written with non-temporal stores,
/// since it would not stay in the cache anyway. At 4 MiB it does stay, and those stores measured
/// 1.3 to 1.6 times slower.
const MIN_NON_TEMPORAL_BYTES: f64 = (8 << 20) as f64;

#[derive(Clone, Debug, Default)]
pub(crate) struct FastPaths {
    /// For a send, how the link is being used.
    pub(crate) pattern: SendPattern,
    /// For a send whose bytes go to several peers on this host, the first of those steps, and their
    /// number.
    pub(crate) multicast: Option<(usize, usize)>,
    /// For a send of a sum's terms, the step that receives the sums. The peer may be granted that
    /// step's memory.
    pub(crate) reply: Option<usize>,
    /// For a reduction, the steps that send its result. The reduction may write straight into their
    /// frames, which saves a pass over the result.
    pub(crate) fused_sends: Box<[usize]>,
    /// Whether the step reduces one message into local terms, and only the next step sends the
    /// result, back to that message's sender. No operand is wide.
    pub(crate) returns_result: bool,
    /// Whether the step writes output that no later step reads, so that it need not be cached.
    pub(crate) writes_final_output: bool,
}

impl FastPaths {
    /// Whether the step has a fast path that a short call would not take.
    pub(super) fn needs_ordinary_call(&self) -> bool {
        self.multicast.is_some() || !self.fused_sends.is_empty() && !self.returns_result
    }
}

/// Whether a call whose larger buffer has `bytes` should write its final output with non-temporal
/// stores. In place, the output was the input a moment ago, and so is likelier to be cached.
#[inline]
pub(super) fn is_cold(bytes: usize, call: &Call<'_>, comm: &CommInfo) -> bool {
    bytes as f64 * comm.own_oversubscription >= MIN_NON_TEMPORAL_BYTES && !call.in_place
}

/// Chooses the fast paths of each step of a call.
pub(super) fn find(
    steps: &mut [BoundStep],
    call: &Call<'_>,
    protocol: Protocol,
    (comm, links): (&CommInfo, &Links),
) {
    find_patterns(steps, call);
    if protocol == Protocol::SIMPLE {
        let is_local = |link: usize| {
            comm.shared_memory && comm.hosts[links.entries[link].peer] == comm.hosts[comm.rank]
        };
        find_multicasts(steps, is_local);
        if call.collective.reduces() {
            find_replies(steps, is_local);
        }
    }
    for index in 0..steps.len() {
        let step = &steps[index];
        let can_fuse_with =
            |&later: &usize| protocol == Protocol::SIMPLE && can_fuse(step, &steps[later]);
        let fused_sends: Box<[usize]> =
            step.dependents.iter().copied().filter(can_fuse_with).collect();
        let is_alone = step.after.is_empty() && step.dependents.len() == fused_sends.len();
        let fills_output = match step.kind {
            StepKind::Receive { to, .. } | StepKind::Reduce { to, .. } => to.buffer == OUTPUT,
            StepKind::Copy { from, to } => to.buffer == OUTPUT && from.buffer != OUTPUT,
            StepKind::Send { .. } | StepKind::Scale { .. } => false,
        };
        steps[index].fast_paths.returns_result =
            *fused_sends == [index + 1] && returns_result(step, &steps[index + 1]);
        steps[index].fast_paths.fused_sends = fused_sends;
        steps[index].fast_paths.writes_final_output = is_alone && fills_output;
    }
}

fn find_patterns(steps: &mut [BoundStep], call: &Call<'_>) {
    // Only data that flows to or from a root, or towards the higher ranks, can go one way.
    if !call.collective.is_rooted() && !call.collective.is_scan() {
        return;
    }
    let links = |sends: bool| -> HashSet<usize> {
        let steps = steps.iter().filter(|step| matches!(step.kind, StepKind::Send { .. }) == sends);
        steps.flat_map(BoundStep::remotes).map(|remote| remote.link).collect()
    };
    let inbound = links(false);
    let is_busy = links(true).len() >= MIN_DIRECT_READERS;
    for step in steps {
        if matches!(step.kind, StepKind::Send { to, .. } if !inbound.contains(&to.link)) {
            step.fast_paths.pattern =
                if is_busy { SendPattern::SenderBusy } else { SendPattern::OneWay };
        }
    }
}

/// Groups the sends of the same bytes. Sends that wait for the same steps see the same contents.
fn find_multicasts(steps: &mut [BoundStep], is_local: impl Fn(usize) -> bool) {
    let mut groups = HashMap::<_, Vec<usize>>::new();
    for (index, step) in steps.iter().enumerate() {
        if let StepKind::Send { from, to } = step.kind
            && step.count * to.width > BUFFERED_BYTES
            && is_local(to.link)
        {
            groups.entry((from, step.count, step.after.clone())).or_default().push(index);
        }
    }
    for group in groups.into_values().filter(|group| group.len() > 1) {
        for &index in &group {
            steps[index].fast_paths.multicast = Some((group[0], group.len()));
            // One copy for all the readers is faster than a system call by each.
            steps[index].fast_paths.pattern = SendPattern::Exchange;
        }
    }
}

/// Pairs the first send of input on each link with a receive of as much output, if nothing but that
/// send uses the output before the receive.
fn find_replies(steps: &mut [BoundStep], is_local: impl Fn(usize) -> bool) {
    let mut unpaired = HashMap::new();
    for index in 0..steps.len() {
        let step = &steps[index];
        match step.kind {
            StepKind::Send { from, to }
                if from.buffer == INPUT && step.after.is_empty() && is_local(to.link) =>
            {
                unpaired.entry(to.link).or_insert(Some(index));
            }
            StepKind::Receive { from, to }
                if to.buffer == OUTPUT && step.count * to.width > BUFFERED_BYTES =>
            {
                let is_pair = |&mut send: &mut usize| {
                    steps[send].count == step.count && step.after.iter().all(|&it| it == send)
                };
                if let Some(send) =
                    unpaired.get_mut(&from.link).and_then(|send| send.take_if(is_pair))
                {
                    steps[send].fast_paths.reply = Some(index);
                }
            }
            _ => {}
        }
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

/// Whether the fused send `later` goes to the peer that gave `step` its only message.
fn returns_result(step: &BoundStep, later: &BoundStep) -> bool {
    use BoundOperand::{Local, Remote};
    let (StepKind::Reduce { inputs, .. }, StepKind::Send { to, .. }) = (&step.kind, &later.kind)
    else {
        return false;
    };
    matches!(
        &inputs[..],
        [Local(own), Remote(from)] | [Remote(from), Local(own)]
            if from.link == to.link && !(own.wide || from.wide || to.wide)
    )
}
