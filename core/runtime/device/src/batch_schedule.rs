//! Lowers a plan to a batch of operations, with its steps in [serial order](bursts).

use oxccl_abi::{
    Action, Call, DEVICE_SOURCES, DeviceOp, DeviceOperand, Operand, Place, Plan, ReduceOp,
};
use oxccl_engine::CollArgs;
use oxccl_verify::{StepRound, bursts};

use crate::{
    batch::{ANY, Batch, ReduceArgs, counted, fixed},
    flag::RAISED,
    messages::{PlanMessages, round_len},
    scratch::ScratchLayout,
};

/// A plan, ready to be lowered for any buffers.
pub(crate) struct BatchSchedule {
    plan: Plan,
    messages: PlanMessages,
    /// Groups of steps that wait together, work, and then signal together.
    bursts: Vec<Vec<StepRound>>,
    scratch: ScratchLayout,
    /// What the last reduction divides by, or 0.
    divisor: u32,
}

impl BatchSchedule {
    /// Schedules a valid plan for one of `size` ranks.
    pub(crate) fn new(plan: Plan, call: &Call<'_>, size: usize, messages: PlanMessages) -> Self {
        Self {
            messages,
            bursts: bursts(&plan),
            scratch: ScratchLayout::new(&plan, call),
            divisor: if call.op == ReduceOp::AVERAGE { size as u32 } else { 0 },
            plan,
        }
    }

    pub(crate) fn weight(&self) -> usize {
        self.bursts.iter().map(Vec::len).sum()
    }

    /// The operations of `args`, unless the `room` bytes of scratch at `scratch` are too few. A
    /// `factor` is the device address of a scaled sum's factor.
    pub(crate) fn lower(
        &self,
        args: &CollArgs,
        factor: Option<u64>,
        scratch: u64,
        room: usize,
    ) -> Option<Batch> {
        let spare_at = self.scratch.spare_at;
        let spare = (scratch + spare_at as u64, room.checked_sub(spare_at)?);
        let mut batch = Batch::default();
        let mut counts = vec![0; self.messages.fifos.len()];
        let mut messages = Vec::new();
        for burst in &self.bursts {
            // Give each message of the burst its slot, and wait until those are free or full.
            messages.clear();
            for of_step in burst.iter().map(|item| &self.messages.of_steps[item.step]) {
                for &message in &of_step.each {
                    let fifo = &self.messages.fifos[message.fifo];
                    let slot = counts[message.fifo] % fifo.depth;
                    counts[message.fifo] += 1;
                    messages.push((fifo, slot, counted(of_step.stamp_of(message))));
                }
            }
            for &(fifo, slot, stamp) in &messages {
                batch.wait(fifo.flags(slot).0, if fifo.key.sends { ANY } else { stamp });
            }

            // Do the work of each step.
            let mut slots = messages.iter();
            for &item in burst {
                let locate = |operand: &Operand| {
                    let width = operand.width(args.call.element_size);
                    let passed = item.round.wrapping_mul(self.plan.chunk);
                    let at = |start: u64, at: usize| start + (at * width) as u64;
                    let address = match operand.place {
                        Place::INPUT => at(args.input.addr() as u64, operand.at + passed),
                        Place::OUTPUT => at(args.output.addr() as u64, operand.at + passed),
                        Place::SCRATCH => scratch + self.scratch.offset(operand),
                        _ => {
                            let (fifo, slot, _) = slots.next().expect("each message has a slot");
                            fifo.address(*slot, round_len(&self.plan, item) * width).device
                        }
                    };
                    DeviceOperand { address, wide: operand.wide }
                };
                let step = &self.plan.steps[item.step];
                let mut sources: Vec<_> =
                    step.inputs.iter().chain([&step.output]).map(locate).collect();
                let target = sources.pop().expect("a step has an output");
                self.work(&mut batch, (args, factor), item, (target, sources), spare)?;
            }

            // Tell the peers which slots are now full or free.
            for &(fifo, slot, stamp) in &messages {
                batch
                    .signal(fifo.flags(slot).1, if fifo.key.sends { stamp } else { fixed(RAISED) });
            }
        }
        Some(batch)
    }

    /// Adds what one round of a step does to memory, unless the `spare` scratch is too small.
    fn work(
        &self,
        batch: &mut Batch,
        (args, factor): (&CollArgs, Option<u64>),
        item: StepRound,
        (target, sources): (DeviceOperand, Vec<DeviceOperand>),
        spare: (u64, usize),
    ) -> Option<()> {
        let step = &self.plan.steps[item.step];
        let count = round_len(&self.plan, item);
        let call = &args.call;
        let source = sources[0].address;
        let data_type = call.data_type;
        match step.action {
            _ if count == 0 => {}
            Action::COPY => {
                batch.copy(target.address, source, count * step.output.width(call.element_size));
            }
            Action::SCALE if let Some(factor) = factor => {
                scale_by(batch, factor, [target.address, source], count, call, spare)?;
            }
            Action::SCALE => {
                let target = target.address;
                let factor = args.factor;
                batch.push(DeviceOp::Scale { target, source, count, data_type, factor });
            }
            action => {
                let divisor = if action == Action::FINISH { self.divisor } else { 0 };
                let whole = ReduceArgs { target, sources, count, data_type, op: call.op, divisor };
                in_groups(whole, call, spare)?.into_iter().for_each(|part| batch.reduce(part));
            }
        }
        Some(())
    }
}

/// Multiplies by the element at `factor`. A device's own scaling takes a constant, so this fills
/// the `spare` scratch with the element, and takes products with that.
fn scale_by(
    batch: &mut Batch,
    factor: u64,
    [target, source]: [u64; 2],
    count: usize,
    &Call { data_type, element_size: size, .. }: &Call<'_>,
    (spare, room): (u64, usize),
) -> Option<()> {
    // Operands that are aligned alike go fastest.
    const ALIGNMENT: usize = 256;
    let copies = spare + target % ALIGNMENT as u64;
    let max_elements =
        (room / ALIGNMENT).checked_sub(1).filter(|&units| units > 0)? * ALIGNMENT / size;
    let bytes = count.min(max_elements) * size;
    batch.copy(copies, factor, size);
    let mut filled = size;
    while filled < bytes {
        batch.copy(copies + filled as u64, copies, filled.min(bytes - filled));
        filled *= 2;
    }
    let narrow = |address| DeviceOperand { address, wide: false };
    for first in (0..count).step_by(max_elements) {
        let [target, source] = [target, source].map(|start| narrow(start + (first * size) as u64));
        let sources = vec![source, narrow(copies)];
        let count = max_elements.min(count - first);
        let op = ReduceOp::PRODUCT;
        batch.reduce(ReduceArgs { target, sources, count, data_type, op, divisor: 0 });
    }
    Some(())
}

/// Splits a reduction into several that a device can take. Groups whose size is a power of two keep
/// the pairwise order.
pub(crate) fn in_groups(
    mut whole: ReduceArgs,
    call: &Call<'_>,
    (mut spare, mut room): (u64, usize),
) -> Option<Vec<ReduceArgs>> {
    let mut transports = Vec::new();
    let wide = call.widens();
    let bytes = whole.count * if wide { size_of::<f32>() } else { call.element_size };
    while whole.sources.len() > DEVICE_SOURCES {
        for sources in std::mem::take(&mut whole.sources).chunks(DEVICE_SOURCES) {
            let target = DeviceOperand { address: spare, wide };
            spare += bytes as u64;
            room = room.checked_sub(bytes)?;
            transports.push(ReduceArgs { target, sources: sources.into(), divisor: 0, ..whole });
            whole.sources.push(target);
        }
    }
    transports.push(whole);
    Some(transports)
}
