//! A plan bound to links, kernels and byte offsets, ready to be run any number of times.

mod shortcuts;

use std::{collections::HashMap, ops::Range};

use oxccl_abi::{Action, Call, Operand, Place, Plan, ROUNDS_IN_FLIGHT, ReduceOp};
use oxccl_link::{CommInfo, LinkClass, Links, MatchInfo};
use oxccl_plan::Layout;
use oxccl_reduce::Kernel;
use oxccl_select::{Choice, Description};

use self::shortcuts::Shortcuts;

/// The buffers that a run is given, by index.
pub(crate) const INPUT: usize = 0;
pub(crate) const OUTPUT: usize = 1;
pub(crate) const SCRATCH: usize = 2;

/// What tells a step's frames from those of the call's other steps. A label carries it added to the
/// call's signature, so matching it costs nothing.
///
/// It holds the step's bytes in all rounds, which checks uneven counts, and the step's position
/// among those that use the link in its direction. Lags decide the order in which those steps take
/// turns, so wrong ones bring a frame to a step in another position. The round need not be there:
/// a link keeps the order of one step's frames.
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

/// The label of every frame of a collective's step.
#[inline]
pub(crate) fn step_label(sequence: u64, signature: u64) -> MatchInfo {
    MatchInfo { kind: 0, sequence, signature }
}

/// Bytes in one of a run's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Local {
    pub(crate) buffer: usize,
    pub(crate) offset: usize,
    /// Bytes from one round to the next, and which bits of the round count.
    pub(crate) stride: usize,
    pub(crate) round_mask: usize,
    pub(crate) width: usize,
    pub(crate) wide: bool,
}

/// Messages on one direction of one link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remote {
    pub(crate) link: usize,
    pub(crate) channel: usize,
    pub(crate) width: usize,
    pub(crate) wide: bool,
    /// The call's signature with the step's [`StepKey`].
    pub(crate) signature: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Input {
    Local(Local),
    Remote(Remote),
}

impl Input {
    pub(crate) fn width(&self) -> usize {
        match self {
            Self::Local(Local { width, .. }) | Self::Remote(Remote { width, .. }) => *width,
        }
    }
}

#[derive(Debug)]
pub(crate) enum Work {
    Send { from: Local, to: Remote },
    Receive { from: Remote, to: Local },
    Copy { from: Local, to: Local },
    Scale { from: Local, to: Local },
    Reduce { inputs: Box<[Input]>, to: Local, divisor: Option<u32> },
}

#[derive(Debug)]
pub(crate) struct Op {
    pub(crate) work: Work,
    pub(crate) count: usize,
    pub(crate) rounds: usize,
    pub(crate) lag: usize,
    pub(crate) after: Box<[usize]>,
    /// The ops that wait for this one.
    pub(crate) before: Vec<usize>,
    /// The channels on which it takes turns with other ops.
    pub(crate) shared_channels: Vec<usize>,
    pub(crate) shortcuts: Shortcuts,
}

pub(crate) struct Program {
    pub(crate) description: Description,
    pub(crate) signature: u64,
    pub(crate) choice: Choice,
    pub(crate) ops: Vec<Op>,
    /// The ops that use each channel, in order.
    pub(crate) channels: Vec<Vec<usize>>,
    /// The position on each channel of the op that goes first.
    pub(crate) first_turns: Vec<usize>,
    /// A bit for each op that waits for no other.
    pub(crate) sources: Vec<u64>,
    pub(crate) chunk: usize,
    /// The times at which ops work, and how many work at the first.
    pub(crate) times: Range<usize>,
    pub(crate) first_ops: usize,
    /// Whether it has one round and no turns, so that an op may work once all before it are done.
    pub(crate) is_brief: bool,
    /// The bytes in the input and in the output.
    pub(crate) buffer_bytes: [usize; 2],
    pub(crate) scratch_bytes: usize,
    /// Whether the call reduces, so that frames must hold whole elements.
    pub(crate) reduces: bool,
    /// None for a call that moves data or has a user's operator.
    pub(crate) kernel: Option<Kernel>,
}

impl Op {
    pub(crate) fn remotes(&self) -> impl Iterator<Item = &Remote> {
        let (single, inputs) = match &self.work {
            Work::Send { to: remote, .. } | Work::Receive { from: remote, .. } => {
                (Some(remote), &[][..])
            }
            Work::Reduce { inputs, .. } => (None, &inputs[..]),
            Work::Copy { .. } | Work::Scale { .. } => (None, &[][..]),
        };
        single.into_iter().chain(inputs.iter().filter_map(|input| match input {
            Input::Remote(remote) => Some(remote),
            Input::Local(_) => None,
        }))
    }
}

impl Program {
    /// Binds a plan that has been validated, and asks for the links that it needs.
    pub(crate) fn bind(
        plan: &Plan,
        call: &Call<'_>,
        setup: &CommInfo,
        choice: Choice,
        kernel: Option<Kernel>,
        links: &mut Links,
    ) -> Self {
        let description = Description::of(call);
        let (signature, rounds) = (description.signature(), plan.rounds());
        let wide_at = (plan.scratch * call.element_size).next_multiple_of(128);
        let scratch_stride = (wide_at + plan.wide_scratch * size_of::<f32>()).next_multiple_of(128);
        let local = |operand: &Operand| {
            let width = operand.width(call.element_size);
            let (buffer, base, stride, round_mask) = match operand.place {
                Place::SCRATCH => {
                    let base = if operand.wide { wide_at } else { 0 };
                    (SCRATCH, base, scratch_stride, ROUNDS_IN_FLIGHT - 1)
                }
                place => {
                    let buffer = if place == Place::INPUT { INPUT } else { OUTPUT };
                    (buffer, 0, plan.chunk.wrapping_mul(width), usize::MAX)
                }
            };
            let offset = base + operand.at * width;
            Local { buffer, offset, stride, round_mask, width, wide: operand.wide }
        };

        let (mut channels, mut channel_of) = (Vec::<Vec<usize>>::new(), HashMap::new());
        let mut ops: Vec<Op> = Vec::with_capacity(plan.steps.len());
        for (index, step) in plan.steps.iter().enumerate() {
            let mut remote = |operand: &Operand, sends: bool| {
                let channel = *channel_of.entry((operand.at, sends)).or_insert_with(|| {
                    channels.push(Vec::new());
                    channels.len() - 1
                });
                let position = channels[channel].len();
                channels[channel].push(index);
                let (link, width) = (
                    links.get_or_add(operand.at, LinkClass::Collective),
                    operand.width(call.element_size),
                );
                let signature = StepKey::new(position, step.count * width).signature(signature);
                Remote { link, channel, width, wide: operand.wide, signature }
            };
            let (first, output) = (&step.inputs[0], &step.output);
            let work = match (step.action, first.peer(), output.peer()) {
                (Action::COPY, _, Some(_)) => {
                    Work::Send { from: local(first), to: remote(output, true) }
                }
                (Action::COPY, Some(_), _) => {
                    Work::Receive { from: remote(first, false), to: local(output) }
                }
                (Action::COPY, ..) => Work::Copy { from: local(first), to: local(output) },
                (Action::SCALE, ..) => Work::Scale { from: local(first), to: local(output) },
                (action, ..) => {
                    let input = |operand: &Operand| match operand.peer() {
                        Some(_) => Input::Remote(remote(operand, false)),
                        None => Input::Local(local(operand)),
                    };
                    let divides = action == Action::FINISH && call.op == ReduceOp::AVERAGE;
                    let inputs = step.inputs.iter().map(input).collect();
                    Work::Reduce {
                        inputs,
                        to: local(output),
                        divisor: divides.then_some(setup.hosts.len() as u32),
                    }
                }
            };
            step.after.iter().for_each(|&earlier| ops[earlier].before.push(index));
            let (count, after) = (step.count, step.after.as_slice().into());
            let (before, shared_channels) = (Vec::new(), Vec::new());
            ops.push(Op {
                work,
                count,
                rounds: plan.rounds_of(count),
                lag: step.lag,
                after,
                before,
                shared_channels,
                shortcuts: Shortcuts::default(),
            });
        }
        shortcuts::find(&mut ops, call, setup, choice.protocol);

        let mut sources = vec![0; ops.len().div_ceil(64)];
        for (index, op) in ops.iter_mut().enumerate() {
            let used = op.remotes().map(|remote| remote.channel);
            op.shared_channels = used.filter(|&channel| channels[channel].len() > 1).collect();
            sources[index / 64] |= u64::from(op.after.is_empty()) << (index % 64);
        }
        let first_turn = |users: &Vec<usize>| (0..users.len()).min_by_key(|&i| ops[users[i]].lag);
        let start = ops.iter().map(|op| op.lag).min().unwrap_or(0);
        let layout = Layout::new(call, setup.rank, setup.hosts.len());
        Self {
            first_turns: channels.iter().filter_map(first_turn).collect(),
            times: start..ops.iter().map(|op| op.lag + op.rounds).max().unwrap_or(0),
            first_ops: ops.iter().filter(|op| op.lag == start).count(),
            is_brief: ops.iter().all(|op| (op.rounds, op.lag) == (1, start))
                && channels.iter().all(|users| users.len() == 1),
            description,
            signature,
            choice,
            ops,
            channels,
            sources,
            chunk: plan.chunk,
            buffer_bytes: [layout.input_len(), layout.output_len()]
                .map(|len| len * call.element_size),
            scratch_bytes: scratch_stride * rounds.min(ROUNDS_IN_FLIGHT),
            reduces: call.collective.reduces(),
            kernel,
        }
    }
}
