//! One call, as the kernel plans that run it.

use std::ops::Range;

use oxccl_abi::{
    Action, DataType, KERNEL_OPERANDS, KERNEL_STEPS, KernelOperand, KernelPlace, KernelPlan,
    KernelReport, KernelStep, ReduceOp, StepOrder,
};

use crate::{fifo_table::REQUEST_FIFO, flag::CALL_INCREMENT};

/// What a call stores in the host's memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reports {
    pub(crate) started: KernelReport,
    pub(crate) ended: KernelReport,
}

/// The steps and operands of one kernel plan.
struct Part {
    steps: Range<usize>,
    operands: Range<usize>,
}

/// A call's steps, in parts that each fit in a kernel plan. Nearly every call has a single part.
pub(crate) struct KernelCall {
    steps: Vec<KernelStep>,
    operands: Vec<KernelOperand>,
    parts: Vec<Part>,
    /// The fields that are the same in all of its kernel plans.
    shared: KernelPlan<'static>,
    reports: Reports,
}

pub(crate) fn memory_operand(place: KernelPlace, address: u64, wide: bool) -> KernelOperand {
    KernelOperand { address, fifo: 0, salt: 0, place, wide }
}

pub(crate) fn fifo_operand(fifo: u32, salt: u16, wide: bool) -> KernelOperand {
    KernelOperand { address: 0, fifo, salt, place: KernelPlace::Fifo, wide }
}

/// Whether a call with so many steps and operands, besides any request of the proxy, has one part.
pub(super) fn fits_one_kernel_plan(steps: usize, operands: usize, is_proxied: bool) -> bool {
    let request = usize::from(is_proxied);
    steps + request <= KERNEL_STEPS && operands + 2 * request <= KERNEL_OPERANDS
}

impl KernelCall {
    /// A call with no steps yet, apart from its request if it `is_proxied`.
    pub(crate) fn new(chunk_bytes: u64, is_exchange: bool, is_proxied: bool) -> Self {
        let shared = KernelPlan {
            state: 0,
            fifos: 0,
            steps: [][..].into(),
            operands: [][..].into(),
            times: [0, 1],
            chunk_bytes,
            is_exchange,
            data_type: DataType::U8,
            op: ReduceOp::SUM,
            divisor: 0,
            factor: [0; 8],
            factor_address: 0,
            advance: 0,
            started: KernelReport::default(),
            ended: KernelReport::default(),
        };
        let mut call = Self {
            steps: Vec::with_capacity(KERNEL_STEPS / 4),
            operands: Vec::with_capacity(KERNEL_OPERANDS / 2),
            parts: vec![Part { steps: 0..0, operands: 0..0 }],
            shared,
            reports: Reports::default(),
        };
        if is_proxied {
            let nothing = memory_operand(KernelPlace::Scratch, 0, false);
            call.push_copy(0, 0, nothing, fifo_operand(REQUEST_FIFO, 0, false));
        }
        call
    }

    pub(super) fn set_arithmetic(&mut self, data_type: DataType, op: ReduceOp, divisor: u32) {
        self.shared = KernelPlan { data_type, op, divisor, ..self.shared };
    }

    pub(super) fn set_factor(&mut self, factor: [u8; 8], address: Option<u64>) {
        self.shared = KernelPlan { factor, factor_address: address.unwrap_or(0), ..self.shared };
    }

    /// Starts another part, unless the current part has room for so many more steps and operands.
    pub(crate) fn reserve(&mut self, steps: usize, operands: usize) {
        let part = self.parts.last().expect("a call has a part");
        if !fits_one_kernel_plan(part.steps.len() + steps, part.operands.len() + operands, false) {
            let [steps, operands] = [part.steps.end, part.operands.end].map(|end| end..end);
            self.parts.push(Part { steps, operands });
        }
    }

    pub(super) fn push(
        &mut self,
        step: KernelStep,
        operands: impl ExactSizeIterator<Item = KernelOperand>,
    ) {
        self.reserve(1, operands.len());
        self.steps.push(step);
        self.operands.extend(operands);
        let part = self.parts.last_mut().expect("a call has a part");
        part.steps.end = self.steps.len();
        part.operands.end = self.operands.len();
    }

    /// Adds a copy that need not wait for the step before it.
    pub(crate) fn push_copy(
        &mut self,
        bytes: u64,
        stamp: u64,
        source: KernelOperand,
        target: KernelOperand,
    ) {
        let order = StepOrder::Together;
        let action = Action::COPY;
        let step = KernelStep { bytes, stamp, lag: 0, sources: 1, targets: 1, action, order };
        self.push(step, [source, target].into_iter());
    }

    /// Gives the call its number in the call table, which any request carries to the proxy.
    pub(crate) fn set_number(&mut self, number: u64, reports: Reports) {
        let is_request = |target: &KernelOperand| {
            target.place == KernelPlace::Fifo && target.fifo == REQUEST_FIFO
        };
        if self.operands.get(1).is_some_and(is_request) {
            self.steps[0].stamp = number;
        }
        self.reports = reports;
    }

    /// The times at which a step has a round.
    fn times(&self, step: &KernelStep) -> Range<u64> {
        let first = u64::from(step.lag);
        first..first + step.bytes.div_ceil(self.shared.chunk_bytes).max(1)
    }

    /// Adds the call's kernel plans to `kernel_plans`, given the addresses of the queue's state and
    /// FIFOs. A collective of several parts takes a kernel plan for each part at each time, since
    /// all steps of one time come before those of the next.
    pub(crate) fn add_kernel_plans<'a>(
        &'a self,
        [state, fifos]: [u64; 2],
        kernel_plans: &mut Vec<KernelPlan<'a>>,
    ) {
        let kernel_plan = |part: &Part, times| KernelPlan {
            state,
            fifos,
            steps: self.steps[part.steps.clone()].into(),
            operands: self.operands[part.operands.clone()].into(),
            times,
            ..self.shared
        };
        let first = kernel_plans.len();
        let end_time = self.steps.iter().map(|step| self.times(step).end).max().unwrap_or(1);
        match &self.parts[..] {
            parts if self.shared.is_exchange => {
                kernel_plans.extend(parts.iter().map(|part| kernel_plan(part, [0, 1])));
            }
            [only] => kernel_plans.push(kernel_plan(only, [0, end_time])),
            parts => {
                for time in 0..end_time {
                    let has_round = |part: &&Part| {
                        let steps = &self.steps[part.steps.clone()];
                        steps.iter().any(|step| self.times(step).contains(&time))
                    };
                    let active = parts.iter().filter(has_round);
                    kernel_plans.extend(active.map(|part| kernel_plan(part, [time, time + 1])));
                }
            }
        }
        let last = kernel_plans.len() - 1;
        kernel_plans[first].advance = if self.shared.is_exchange { 0 } else { CALL_INCREMENT };
        kernel_plans[first].started = self.reports.started;
        kernel_plans[last].ended = self.reports.ended;
    }
}
