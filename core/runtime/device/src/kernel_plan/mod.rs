//! Lowers calls to kernel plans, each of which a device runs in one launch.
//!
//! [`steps`] turns a plan's steps into a kernel plan's, once for each kind of call. [`in_place`]
//! finds the sends that a peer may read in the sender's buffer. [`KernelCall`] is a call with its
//! buffers' addresses filled in.

mod call;
mod in_place;
mod steps;

use oxccl_abi::{Call, KernelOperand, KernelPlace, KernelStep, Plan, ReduceOp};
use oxccl_engine::CollArgs;

pub(crate) use call::{KernelCall, Reports, fifo_operand, memory_operand};

use crate::messages::PlanMessages;

/// What a schedule depends on, besides its plan and its call.
#[derive(Clone, Copy)]
pub(crate) struct PlanContext {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Whether the algorithm is one of oxccl's own.
    pub(crate) is_built_in: bool,
}

/// The memory from whose start an operand's address counts, until a call gives that start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Base {
    Input,
    Output,
    Scratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RelativeOperand {
    operand: KernelOperand,
    /// `None` for a message, unless it is a send that may be read in place.
    base: Option<Base>,
    /// The peer, for a message.
    peer: usize,
}

#[derive(Clone, Debug)]
struct RelativeStep {
    step: KernelStep,
    /// Its sources, and then its targets.
    operands: Vec<RelativeOperand>,
}

/// A plan, ready to be lowered for any buffers.
pub(crate) struct KernelSchedule {
    steps: Vec<RelativeStep>,
    chunk_bytes: u64,
    divisor: u32,
    is_proxied: bool,
}

impl KernelSchedule {
    /// Schedules a valid plan, unless it needs more than `scratch_bytes` of scratch.
    pub(crate) fn new(
        plan: &Plan,
        call: &Call<'_>,
        context: PlanContext,
        messages: &PlanMessages,
        scratch_bytes: usize,
    ) -> Option<Self> {
        let longest = plan.steps.iter().map(|step| step.count).max().unwrap_or(0);
        let mut schedule = Self {
            steps: steps::of_plan(plan, call, context, messages, scratch_bytes)?,
            chunk_bytes: (plan.chunk.min(longest).max(1) * call.element_size) as u64,
            divisor: if call.op == ReduceOp::AVERAGE { context.size as u32 } else { 0 },
            is_proxied: messages.fifos.iter().any(|fifo| fifo.is_proxied()),
        };
        // A kernel plan waits for its readers as it ends, which must not be in the middle of a
        // call.
        if !call::fits_one_kernel_plan(schedule.steps.len(), schedule.weight(), schedule.is_proxied)
        {
            let operands = schedule.steps.iter_mut().flat_map(|step| &mut step.operands);
            operands.filter(|it| it.is_message()).for_each(|message| message.base = None);
        }
        Some(schedule)
    }

    /// The number of operands.
    pub(crate) fn weight(&self) -> usize {
        self.steps.iter().map(|step| step.operands.len()).sum()
    }

    /// The call of `args`, with its scratch at `scratch`. A `factor` is the device address of a
    /// scaled sum's factor. `address_for` takes a peer and the address and size of some bytes, and
    /// returns the peer's address of those bytes if the peer has one.
    pub(crate) fn lower(
        &self,
        args: &CollArgs,
        factor: Option<u64>,
        scratch: u64,
        mut address_for: impl FnMut(usize, u64, u64) -> Option<u64>,
    ) -> KernelCall {
        let mut call = KernelCall::new(self.chunk_bytes, false, self.is_proxied);
        if args.call.collective.reduces() {
            call.set_arithmetic(args.call.data_type, args.call.op, self.divisor);
            call.set_factor(args.factor, factor);
        }
        for RelativeStep { step, operands } in &self.steps {
            let absolute = |relative: &RelativeOperand| {
                let address = relative.base.map(|base| {
                    relative.operand.address
                        + match base {
                            Base::Input => args.input.addr() as u64,
                            Base::Output => args.output.addr() as u64,
                            Base::Scratch => scratch,
                        }
                });
                let address = match address {
                    Some(own) if relative.is_message() => {
                        address_for(relative.peer, own, step.bytes)
                    }
                    address => address,
                };
                KernelOperand { address: address.unwrap_or(0), ..relative.operand }
            };
            call.push(*step, operands.iter().map(absolute));
        }
        call
    }
}

impl RelativeOperand {
    fn is_message(&self) -> bool {
        self.operand.place == KernelPlace::Fifo
    }
}
