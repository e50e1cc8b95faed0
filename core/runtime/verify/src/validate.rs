//! The rules that one rank's plan must meet before it may run on real memory.

use std::collections::HashSet;

use oxccl_abi::{
    Action, Call, Operand, Place, Plan, ROUNDS_IN_FLIGHT, ReduceOp, SCRATCH_LIMIT, Step,
};
use oxccl_plan::Layout;

use crate::overlap;

const MAX_LAG: usize = 1 << 16;

/// Why a plan cannot be run.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPlan {
    /// The chunk has no elements.
    #[error("its chunk is empty")]
    EmptyChunk,
    /// The plan needs more scratch than its executor has.
    #[error("it needs {bytes} bytes of scratch, and the limit is {limit}")]
    TooMuchScratch {
        /// The scratch that the plan needs, over all rounds in flight.
        bytes: usize,
        /// [`SCRATCH_LIMIT`], or more for a user's operator or on a device.
        limit: usize,
    },
    /// A message does not fit in a slot of a device's FIFO.
    #[error(
        "step {step} has a message of {bytes} bytes, and a device's slot holds {slot}; call \
         `pipeline` on every rank"
    )]
    MessageExceedsSlot {
        /// The step's position.
        step: usize,
        /// The size of the message.
        bytes: usize,
        /// The size of a slot.
        slot: usize,
    },
    /// Two steps would reach the same elements in different rounds, which nothing orders.
    #[error(
        "steps {first} and {second} use spans that overlap but start at different elements, which \
         `pipeline` allows only inside one chunk; cut the buffer into the same parts in every step"
    )]
    ShiftedOverlap {
        /// The earlier step's position.
        first: usize,
        /// The later step's position.
        second: usize,
    },
    /// A step breaks a rule.
    #[error("step {step} {rule}")]
    Step {
        /// The step's position.
        step: usize,
        /// The rule that the step breaks.
        rule: &'static str,
    },
}

/// Checks that `rank`'s plan stays inside its buffers, does not write its input, and names only
/// valid peers. To prove that the plan is correct, use [`check`](crate::check).
pub fn validate(plan: &Plan, call: &Call<'_>, rank: usize, size: usize) -> Result<(), InvalidPlan> {
    // A user's element type can be large, and an ordered operator needs an element from every rank.
    let for_operator = ROUNDS_IN_FLIGHT * 2 * size * call.element_size;
    let limit = if call.op.is_custom() { SCRATCH_LIMIT.max(for_operator) } else { SCRATCH_LIMIT };
    validate_within(plan, call, rank, size, ROUNDS_IN_FLIGHT, limit)
}

/// Like [`validate`], for an executor that has `limit` bytes of scratch for `rounds_in_flight`
/// rounds.
pub(crate) fn validate_within(
    plan: &Plan,
    call: &Call<'_>,
    rank: usize,
    size: usize,
    rounds_in_flight: usize,
    limit: usize,
) -> Result<(), InvalidPlan> {
    if plan.chunk == 0 {
        return Err(InvalidPlan::EmptyChunk);
    }
    let copies = plan.rounds().min(rounds_in_flight);
    let bytes = plan.scratch_bytes(call.element_size).saturating_mul(copies);
    if bytes > limit {
        return Err(InvalidPlan::TooMuchScratch { bytes, limit });
    }
    let validator = Validator { plan, call, rank, size, layout: Layout::new(call, rank, size) };
    plan.steps.iter().enumerate().try_for_each(|(index, step)| {
        validator.step(index, step).map_err(|rule| InvalidPlan::Step { step: index, rule })
    })?;
    let overlap = overlap::find_shifted(plan, &validator.layout);
    overlap.map_or(Ok(()), |(first, second)| Err(InvalidPlan::ShiftedOverlap { first, second }))
}

struct Validator<'a> {
    plan: &'a Plan,
    call: &'a Call<'a>,
    rank: usize,
    size: usize,
    layout: Layout,
}

fn require(holds: bool, rule: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(rule) }
}

impl Validator<'_> {
    fn step(&self, index: usize, step: &Step) -> Result<(), &'static str> {
        let Step { inputs, output, count, .. } = step;

        // Dependencies and lag.
        require(step.after.iter().all(|&other| other < index), "waits for a later step")?;
        let lags_enough = step.after.iter().all(|&other| self.plan.steps[other].lag <= step.lag);
        require(lags_enough, "waits for a step that lags more")?;
        let uses_scratch = |step: &Step| {
            step.inputs.iter().chain([&step.output]).any(|o| o.place == Place::SCRATCH)
        };
        let differs =
            |other: &Step| other.lag != step.lag && uses_scratch(other) && uses_scratch(step);
        require(
            !step.after.iter().any(|&other| differs(&self.plan.steps[other])),
            "shares scratch with a step that lags less",
        )?;
        require(step.lag <= MAX_LAG, "lags by more than 65,536 rounds")?;

        // Operands.
        require(output.place != Place::INPUT, "writes the input")?;
        require(!inputs.is_empty(), "has no input")?;
        inputs.iter().chain([output]).try_for_each(|operand| self.operand(operand, *count))?;
        let mut peers = HashSet::new();
        let distinct = inputs.iter().filter_map(Operand::peer).all(|peer| peers.insert(peer));
        require(distinct, "receives twice from one peer")?;

        let extent = |operand: &Operand| self.layout.extent(*operand, *count, self.plan.chunk);
        if let Some(written) = extent(output) {
            let shifted = |read: &_| written.overlaps(read) && written != *read;
            let clean = !inputs.iter().filter_map(extent).any(|read| shifted(&read));
            require(clean, "writes a range that partly overlaps one that it reads")?;
        }

        // What each action accepts.
        let local_input = peers.is_empty();
        let local_output = output.peer().is_none();
        let one_to_one = inputs.len() == 1 && inputs[0].wide == output.wide;
        match step.action {
            Action::COPY => {
                require(one_to_one, "copies other than one input of the output's width")?;
                require(local_input || local_output, "copies from a peer to a peer")
            }
            Action::REDUCE | Action::FINISH => {
                require(self.call.collective.reduces(), "reduces in a call with no operator")?;
                require(local_output, "reduces into a peer")
            }
            Action::SCALE => {
                require(self.call.op == ReduceOp::SCALED_SUM, "scales in a call with no factor")?;
                let plain = one_to_one && local_input && local_output && !output.wide;
                require(plain, "scales other than one local range in the call's type")
            }
            _ => Err("has an unknown action"),
        }
    }

    fn operand(&self, operand: &Operand, count: usize) -> Result<(), &'static str> {
        if operand.wide {
            require(self.call.widens(), "widens a type that has no wide form")?;
            let own = matches!(operand.place, Place::SCRATCH | Place::PEER);
            require(own, "takes a user's buffer as wide")?;
        }
        let (len, room) = match operand.place {
            Place::INPUT => (count, self.layout.input_len()),
            Place::OUTPUT => (count, self.layout.output_len()),
            Place::SCRATCH if operand.wide => (count.min(self.plan.chunk), self.plan.wide_scratch),
            Place::SCRATCH => (count.min(self.plan.chunk), self.plan.scratch),
            Place::PEER => {
                let real = operand.at < self.size && operand.at != self.rank;
                return require(real, "names a peer that is itself or not in the communicator");
            }
            _ => return Err("has an operand in an unknown place"),
        };
        let inside = operand.at.checked_add(len).is_some_and(|end| end <= room);
        require(inside, "reaches past the end of a buffer")
    }
}
