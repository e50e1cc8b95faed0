//! A [`Schedule`] is a plan bound to links, kernels and byte offsets, ready to run any number of
//! times.

mod fast_paths;
mod groups;
mod recount;

use std::{collections::HashMap, ops::Range};

use oxccl_abi::{
    Action, BUFFERED_BYTES, Call, INLINE_BYTES, Operand, Place, Plan, Protocol, ReduceOp,
};
use oxccl_link::{CommInfo, LinkClass, Links, MAX_SHORT_BYTES, MatchInfo, RawBuf};
use oxccl_plan::Layout;
use oxccl_reduce::Kernel;
use oxccl_select::{CallDescription, Choice, Label};

use self::{fast_paths::FastPaths, recount::BlockStarts};
use crate::CollArgs;

pub(crate) use self::{groups::RoundGroups, recount::moves_whole_blocks};

/// The indices of an execution's buffers.
pub(crate) const INPUT: usize = 0;
pub(crate) const OUTPUT: usize = 1;
pub(crate) const SCRATCH: usize = 2;

/// What distinguishes a step's frames from those of the call's other steps. A frame carries it
/// added to the call's signature, so matching it costs nothing.
///
/// The key holds the step's bytes over all rounds, which checks uneven counts. It also holds the
/// step's position among those that use the link in its direction: wrong lags bring a frame to a
/// step in another position. The round is not needed, because a link keeps one step's frames in
/// order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StepKey(u64);

impl StepKey {
    const BYTES_BITS: u32 = 44;

    pub(crate) fn new(position: usize, bytes: usize) -> Self {
        Self(((position as u64) << Self::BYTES_BITS).wrapping_add(bytes as u64))
    }

    /// The key in a step's `signature`, if the step is of a call with the signature `call`.
    pub(crate) fn within(signature: u64, call: u64) -> Self {
        Self(signature.wrapping_sub(call))
    }

    /// The step's signature in a call with the signature `call`.
    #[inline]
    pub(crate) fn signature(self, call: u64) -> u64 {
        call.wrapping_add(self.0)
    }

    pub(crate) fn position(self) -> u64 {
        self.0 >> Self::BYTES_BITS
    }

    pub(crate) fn bytes(self) -> u64 {
        self.0 & ((1 << Self::BYTES_BITS) - 1)
    }
}

/// The match information of every frame of a collective's step. The frame's kind is the `class` in
/// the call's label.
#[inline]
pub(crate) fn step_match_info(class: u8, sequence: u64, signature: u64) -> MatchInfo {
    MatchInfo { kind: class.into(), sequence, signature }
}

/// An operand in the input, the output or scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LocalOperand {
    pub(crate) buffer: usize,
    pub(crate) offset: usize,
    /// Bytes from one round to the next. `round_mask` makes scratch wrap after the rounds in
    /// flight.
    pub(crate) stride: usize,
    pub(crate) round_mask: usize,
    /// The index of the operand's block in [`CollArgs::shifts`], or else `usize::MAX`.
    pub(crate) block: usize,
    pub(crate) width: usize,
    pub(crate) wide: bool,
}

impl LocalOperand {
    /// Moves a `range` of the operand to where the call has put its block.
    #[inline(always)]
    pub(crate) fn shifted(&self, range: RawBuf, args: &CollArgs) -> RawBuf {
        match args.shifts.get(self.block) {
            Some(&shift) => RawBuf::new(range.start().wrapping_offset(shift), range.size()),
            None => range,
        }
    }
}

/// An operand that is sent to a peer, or received from one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemoteOperand {
    pub(crate) link: usize,
    /// The index of its queue in [`Schedule::queues`].
    pub(crate) queue: usize,
    pub(crate) width: usize,
    pub(crate) wide: bool,
    /// The call's signature with the step's [`StepKey`].
    pub(crate) step_signature: u64,
    /// The class in the call's label, or 0 in a step with no elements, which matches any class.
    pub(crate) class: u8,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum BoundOperand {
    Local(LocalOperand),
    Remote(RemoteOperand),
}

impl BoundOperand {
    pub(crate) fn width(&self) -> usize {
        match self {
            Self::Local(LocalOperand { width, .. }) | Self::Remote(RemoteOperand { width, .. }) => {
                *width
            }
        }
    }
}

#[derive(Debug)]
pub(crate) enum StepKind {
    Send { from: LocalOperand, to: RemoteOperand },
    Receive { from: RemoteOperand, to: LocalOperand },
    Copy { from: LocalOperand, to: LocalOperand },
    Scale { from: LocalOperand, to: LocalOperand },
    Reduce { inputs: Box<[BoundOperand]>, to: LocalOperand, divisor: Option<u32> },
}

#[derive(Debug)]
pub(crate) struct BoundStep {
    pub(crate) kind: StepKind,
    pub(crate) count: usize,
    pub(crate) rounds: usize,
    pub(crate) lag: usize,
    pub(crate) after: Box<[usize]>,
    /// The steps that wait for this step.
    pub(crate) dependents: Vec<usize>,
    /// The queues on which this step takes turns with other steps.
    pub(crate) shared_queues: Vec<usize>,
    pub(crate) fast_paths: FastPaths,
}

pub(crate) struct Schedule {
    pub(crate) description: CallDescription,
    pub(crate) description_hash: u64,
    pub(crate) call_signature: u64,
    pub(crate) choice: Choice,
    pub(crate) steps: Vec<BoundStep>,
    /// For each direction of each link, the steps that use it, in order.
    pub(crate) queues: Vec<Vec<usize>>,
    /// The position in each queue of the step that goes first.
    pub(crate) first_turns: Vec<usize>,
    /// A bit for each step that waits for no other.
    pub(crate) initially_ready: Vec<u64>,
    pub(crate) chunk: usize,
    pub(crate) groups: RoundGroups,
    /// The most rounds of one step that are in flight. It is a power of two.
    pub(crate) window: usize,
    /// The times (group plus lag) at which steps work. `first_steps` is how many work at the first.
    pub(crate) times: Range<usize>,
    pub(crate) first_steps: usize,
    /// Whether there is one round and no queue is shared, so that the steps can simply run in
    /// order.
    pub(crate) is_sequential: bool,
    /// Whether the steps can run in order with no record of progress: there is one round, each
    /// message is one frame, and no step needs a fast path of an ordinary call.
    pub(crate) is_short: bool,
    /// Whether final output is written with non-temporal stores.
    pub(crate) is_cold: bool,
    /// The sends that have a [reply](FastPaths::reply).
    pub(crate) sends_with_replies: Vec<usize>,
    /// Present if the schedule [takes any counts](recount).
    pub(crate) block_starts: Option<Box<BlockStarts>>,
    /// The bytes in the input and in the output.
    pub(crate) buffer_bytes: [usize; 2],
    pub(crate) scratch_bytes: usize,
    /// Whether the call reduces, so that frames must hold whole elements.
    pub(crate) reduces: bool,
    /// None for a call that moves data or has a user's operator.
    pub(crate) kernel: Option<Kernel>,
}

impl BoundStep {
    pub(crate) fn remotes(&self) -> impl Iterator<Item = &RemoteOperand> {
        let (single, inputs) = match &self.kind {
            StepKind::Send { to: remote, .. } | StepKind::Receive { from: remote, .. } => {
                (Some(remote), &[][..])
            }
            StepKind::Reduce { inputs, .. } => (None, &inputs[..]),
            StepKind::Copy { .. } | StepKind::Scale { .. } => (None, &[][..]),
        };
        single.into_iter().chain(inputs.iter().filter_map(|input| match input {
            BoundOperand::Remote(remote) => Some(remote),
            BoundOperand::Local(_) => None,
        }))
    }
}

/// Where each block ends, in elements, in a buffer whose blocks may be shifted.
fn block_ends(call: &Call<'_>, counts: &[usize]) -> Vec<usize> {
    let mut end = 0;
    let counts = counts.iter().filter(|_| !call.collective.counts_are_shared());
    Vec::from_iter(counts.map(|count| {
        end += count;
        end
    }))
}

impl Schedule {
    /// The time of a step's round, which orders messages and bounds the rounds in flight.
    #[inline]
    pub(crate) fn time(&self, step: &BoundStep, round: usize) -> usize {
        self.groups.of_round(round) + step.lag
    }

    /// The position of a send's round among an execution's completions.
    #[inline]
    pub(crate) fn completion_of(&self, index: usize, round: usize) -> usize {
        index * self.window + (round & (self.window - 1))
    }

    /// Binds a plan that has been validated, and adds the links that it needs.
    pub(crate) fn bind(
        plan: &Plan,
        (call, label): (&Call<'_>, Label),
        comm: &CommInfo,
        (description, choice, groups): (CallDescription, Choice, RoundGroups),
        kernel: Option<Kernel>,
        links: &mut Links,
    ) -> Self {
        let description = description.labelled(label);
        let call_signature = description.signature();
        let rounds = plan.rounds();
        let window = groups.rounds_in_flight().min(rounds.next_power_of_two());

        // Each round in flight has its own scratch: the narrow part, and then the wide part.
        let wide_at = (plan.scratch * call.element_size).next_multiple_of(128);
        let scratch_stride = (wide_at + plan.wide_scratch * size_of::<f32>()).next_multiple_of(128);
        let block_ends =
            [call.input_counts(), call.output_counts()].map(|counts| block_ends(call, counts));
        let local = |operand: &Operand| {
            let width = operand.width(call.element_size);
            let (buffer, base, stride, round_mask) = match operand.place {
                Place::SCRATCH => {
                    let base = if operand.wide { wide_at } else { 0 };
                    (SCRATCH, base, scratch_stride, window - 1)
                }
                place => {
                    let buffer = if place == Place::INPUT { INPUT } else { OUTPUT };
                    (buffer, 0, plan.chunk.wrapping_mul(width), usize::MAX)
                }
            };
            let offset = base + operand.at * width;
            let block =
                block_ends.get(buffer).filter(|ends| !ends.is_empty()).map_or(usize::MAX, |ends| {
                    let rank = ends.partition_point(|&end| end <= operand.at).min(ends.len() - 1);
                    buffer * ends.len() + rank
                });
            LocalOperand { buffer, offset, stride, round_mask, block, width, wide: operand.wide }
        };

        // Bind each step's operands to buffer offsets or to links.
        let mut queues = Vec::<Vec<usize>>::new();
        let mut queue_of = HashMap::new();
        let mut steps: Vec<BoundStep> = Vec::with_capacity(plan.steps.len());
        for (index, step) in plan.steps.iter().enumerate() {
            let mut remote = |operand: &Operand, sends: bool| {
                let queue = *queue_of.entry((operand.at, sends)).or_insert_with(|| {
                    queues.push(Vec::new());
                    queues.len() - 1
                });
                let position = queues[queue].len();
                queues[queue].push(index);
                let link = links.get_or_add(operand.at, LinkClass::Collective);
                let width = operand.width(call.element_size);
                let step_signature =
                    StepKey::new(position, step.count * width).signature(call_signature);
                let class = if step.count == 0 { 0 } else { label.class };
                RemoteOperand { link, queue, width, wide: operand.wide, step_signature, class }
            };
            let first = &step.inputs[0];
            let output = &step.output;
            let kind = match (step.action, first.peer(), output.peer()) {
                (Action::COPY, _, Some(_)) => {
                    StepKind::Send { from: local(first), to: remote(output, true) }
                }
                (Action::COPY, Some(_), _) => {
                    StepKind::Receive { from: remote(first, false), to: local(output) }
                }
                (Action::COPY, ..) => StepKind::Copy { from: local(first), to: local(output) },
                (Action::SCALE, ..) => StepKind::Scale { from: local(first), to: local(output) },
                (action, ..) => {
                    let input = |operand: &Operand| match operand.peer() {
                        Some(_) => BoundOperand::Remote(remote(operand, false)),
                        None => BoundOperand::Local(local(operand)),
                    };
                    let divides = action == Action::FINISH && call.op == ReduceOp::AVERAGE;
                    let inputs = step.inputs.iter().map(input).collect();
                    StepKind::Reduce {
                        inputs,
                        to: local(output),
                        divisor: divides.then_some(comm.hosts.len() as u32),
                    }
                }
            };
            step.after.iter().for_each(|&earlier| steps[earlier].dependents.push(index));
            let count = step.count;
            let after = step.after.as_slice().into();
            let dependents = Vec::new();
            let shared_queues = Vec::new();
            steps.push(BoundStep {
                kind,
                count,
                rounds: plan.rounds_of(count),
                lag: step.lag,
                after,
                dependents,
                shared_queues,
                fast_paths: FastPaths::default(),
            });
        }
        fast_paths::find(&mut steps, call, choice.protocol, (comm, links));

        // Precompute what the execution needs in order to start, and to order steps on a link.
        let mut initially_ready = vec![0; steps.len().div_ceil(64)];
        for (index, bound) in steps.iter_mut().enumerate() {
            let used = bound.remotes().map(|remote| remote.queue);
            bound.shared_queues = used.filter(|&queue| queues[queue].len() > 1).collect();
            initially_ready[index / 64] |= u64::from(bound.after.is_empty()) << (index % 64);
        }
        let first_turn = |users: &Vec<usize>| (0..users.len()).min_by_key(|&i| steps[users[i]].lag);
        let start = steps.iter().map(|bound| bound.lag).min().unwrap_or(0);
        let end_of = |bound: &BoundStep| groups.of_round(bound.rounds - 1) + bound.lag + 1;
        let layout = Layout::new(call, comm.rank, comm.hosts.len());
        let buffer_bytes =
            [layout.input_len(), layout.output_len()].map(|len| len * call.element_size);
        let has_reply = |&index: &usize| steps[index].fast_paths.reply.is_some();
        let mut schedule = Self {
            is_short: false,
            is_cold: fast_paths::is_cold(buffer_bytes[INPUT].max(buffer_bytes[OUTPUT]), call, comm),
            sends_with_replies: (0..steps.len()).filter(has_reply).collect(),
            block_starts: None,
            first_turns: queues.iter().filter_map(first_turn).collect(),
            times: start..steps.iter().map(end_of).max().unwrap_or(0),
            first_steps: steps.iter().filter(|bound| bound.lag == start).count(),
            is_sequential: steps.iter().all(|bound| (bound.rounds, bound.lag) == (1, start))
                && queues.iter().all(|users| users.len() == 1),
            description,
            description_hash: description.hash(),
            call_signature,
            choice,
            steps,
            queues,
            initially_ready,
            chunk: plan.chunk,
            groups,
            window,
            buffer_bytes,
            scratch_bytes: scratch_stride * rounds.min(window),
            reduces: call.collective.reduces(),
            kernel,
        };
        schedule.is_short = schedule.has_only_short_steps();
        schedule
    }

    fn has_only_short_steps(&self) -> bool {
        let most = match self.choice.protocol {
            Protocol::LL => INLINE_BYTES,
            Protocol::LL128 => BUFFERED_BYTES,
            _ => MAX_SHORT_BYTES,
        };
        let is_short = |step: &BoundStep| {
            (step.rounds, step.lag) == (1, self.times.start)
                && !step.fast_paths.needs_ordinary_call()
                && step.remotes().all(|it| step.count * it.width <= most)
        };
        !self.is_cold && self.steps.iter().all(is_short)
    }

    /// Whether a step writes with non-temporal stores.
    #[inline]
    pub(crate) fn is_non_temporal(&self, index: usize) -> bool {
        self.is_cold && self.steps[index].fast_paths.writes_final_output
    }
}
