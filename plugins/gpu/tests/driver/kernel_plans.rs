//! Kernel plans of one step. The conformance kit tests their FIFOs.

use oxccl_abi::{
    Action, DataType, DeviceOp, DeviceOperand, KERNEL_OPERANDS, KernelOperand, KernelPlace,
    KernelPlan, KernelState, KernelStep, ReduceOp, StepOrder,
};

use crate::test_queue::TestQueue;

/// Several tiles, so that long steps have several blocks and several rounds.
const CHUNK_BYTES: u64 = 10_000;

/// A copy, a reduction or a scaling, as a kernel plan.
#[derive(Clone)]
pub(crate) struct OneStep {
    step: KernelStep,
    operands: Vec<KernelOperand>,
    data_type: DataType,
    op: ReduceOp,
    divisor: u32,
    factor: [u8; 8],
}

impl OneStep {
    /// Returns `None` if `op` has too many sources.
    pub(crate) fn of(op: DeviceOp<'_>) -> Option<Self> {
        let narrow = |address| DeviceOperand { address, wide: false };
        let new = |action, operands: Vec<DeviceOperand>, count: usize, data_type: DataType| {
            let place = KernelPlace::Buffer;
            let operand = |DeviceOperand { address, wide }| KernelOperand {
                address,
                fifo: 0,
                salt: 0,
                place,
                wide,
            };
            let step = KernelStep {
                bytes: (count * data_type.size().unwrap()) as u64,
                stamp: 0,
                lag: 0,
                sources: (operands.len() - 1) as u8,
                targets: 1,
                action,
                order: StepOrder::AfterSlice,
            };
            let operands = operands.into_iter().map(operand).collect();
            Self { step, operands, data_type, op: ReduceOp::SUM, divisor: 0, factor: [0; 8] }
        };
        let plan = match op {
            DeviceOp::Copy { target, source, bytes } => {
                new(Action::COPY, vec![narrow(source), narrow(target)], bytes, DataType::U8)
            }
            DeviceOp::Scale { target, source, count, data_type, factor } => Self {
                factor,
                ..new(Action::SCALE, vec![narrow(source), narrow(target)], count, data_type)
            },
            DeviceOp::Reduce { target, sources, count, data_type, op, divisor } => {
                let operands = [&sources[..], &[target]].concat();
                Self { op, divisor, ..new(Action::FINISH, operands, count, data_type) }
            }
            _ => unreachable!("only data steps are compared"),
        };
        (plan.operands.len() <= KERNEL_OPERANDS).then_some(plan)
    }

    /// Runs the kernel plan with the `KernelState` at `state`, and waits for it.
    pub(crate) fn run(&self, queue: &mut TestQueue, state: u64) -> Result<(), String> {
        let steps = [self.step];
        let plan = KernelPlan {
            state,
            fifos: 0,
            steps: steps[..].into(),
            operands: self.operands[..].into(),
            times: [0, self.step.bytes / CHUNK_BYTES + 1],
            chunk_bytes: CHUNK_BYTES,
            is_exchange: false,
            data_type: self.data_type,
            op: self.op,
            divisor: self.divisor,
            factor: self.factor,
            factor_address: 0,
            advance: 0,
            started: Default::default(),
            ended: Default::default(),
        };
        // SAFETY: each test keeps its memory until the work is done.
        unsafe { queue.queue.run(queue.stream.handle(), [plan][..].into()) }.into_result()?;
        queue.finish();
        Ok(())
    }
}

#[test]
fn a_kernel_plan_that_breaks_a_rule_is_refused() {
    let mut queue = TestQueue::new();
    let state = queue.upload(&[0; size_of::<KernelState>()]);
    let valid = OneStep::of(DeviceOp::Copy { target: 0, source: 0, bytes: 0 }).unwrap();
    valid.run(&mut queue, state.address()).unwrap();
    let mut refuses = |why: &str, change: fn(&mut OneStep)| {
        let mut plan = valid.clone();
        change(&mut plan);
        let error = plan.run(&mut queue, state.address()).unwrap_err();
        assert!(error.contains(why), "{error}");
    };
    refuses("too many operands", |it| it.operands = it.operands.repeat(KERNEL_OPERANDS));
    refuses("do not use exactly", |it| it.step.targets = 2);
    refuses("no source or no target", |it| (it.step.sources, it.step.targets) = (0, 2));
    refuses("u8 has no wide form", |it| it.operands[0].wide = true);
    refuses("position is too large", |it| it.operands[0].fifo = 1 << 24);
    refuses("cannot do the action", |it| it.step.action = Action::from_code(99));
}
