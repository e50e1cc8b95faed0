//! Lowers a plan to the operations of one stream, with its steps in [serial order](bursts).

use std::{collections::BTreeMap, mem, sync::Arc};

use oxccl_abi::{
    Action, Call, DEVICE_SOURCES, DeviceOp, DeviceOperand, Operand, Place, Plan, ReduceOp, Step,
};
use oxccl_engine::CollArgs;
use oxccl_link::LinkClass;
use oxccl_select::{CachedPlan, CallDescription};
use oxccl_verify::{Direction, StepRound, bursts, messages};

use crate::{
    batch::{ANY, Batch, ReduceArgs, counted, fixed},
    call_table::{CallRecord, ProxyArgs, ProxyMsg, ProxyMsgKind},
    fifo::{Fifo, FifoKey},
    flag::{RAISED, stamp_of},
};

/// One message of a step in each round.
#[derive(Clone, Copy)]
struct StepMsg {
    /// A position in the schedule's FIFOs.
    fifo: usize,
    /// The step's position among those that use the FIFO.
    position: usize,
    stamp: u64,
    width: usize,
}

/// Everything that a call needs except its buffers.
pub(crate) struct DeviceSchedule {
    pub(crate) algorithm: String,
    pub(crate) record: Arc<CallRecord>,
    plan: Plan,
    fifos: Vec<Fifo>,
    /// The messages of each step, in the order of its operands.
    messages_of_steps: Vec<Vec<StepMsg>>,
    /// Groups of steps that wait together, work, and then signal together.
    bursts: Vec<Vec<StepRound>>,
    /// Where the wide scratch starts. `spare_at` is where it ends.
    wide_at: usize,
    spare_at: usize,
    /// What the last reduction divides by, or 0.
    divisor: u32,
}

/// The FIFOs that a plan uses.
pub(crate) fn fifo_keys(plan: &Plan) -> impl Iterator<Item = FifoKey> {
    plan.steps.iter().flat_map(remotes).map(|remote| remote.0)
}

/// The messages of a step, with the operands that they are.
fn remotes(step: &Step) -> impl Iterator<Item = (FifoKey, &Operand)> {
    let key = |Direction { peer, sends }| FifoKey { peer, class: LinkClass::Collective, sends };
    messages(step).map(move |(channel, operand)| (key(channel), operand))
}

impl CachedPlan for DeviceSchedule {
    const MAX_WEIGHT: usize = 1 << 18;

    fn weight(&self) -> usize {
        self.bursts.iter().map(Vec::len).sum()
    }
}

impl DeviceSchedule {
    /// Schedules a valid plan for one of `size` ranks. `fifos` must have all its [`fifo_keys`].
    pub(crate) fn new(
        plan: Plan,
        call: &Call<'_>,
        size: usize,
        algorithm: String,
        fifos: &BTreeMap<FifoKey, Fifo>,
    ) -> Self {
        let description = CallDescription::of(call);
        let mut used = BTreeMap::new();
        let mut messages_of = |step: &Step| {
            let message = |(key, operand): (FifoKey, &Operand)| {
                let width = operand.width(call.element_size);
                let next = used.len();
                let (fifo, users) = used.entry(key).or_insert((next, 0));
                let position = mem::replace(users, *users + 1);
                // The size of the whole step checks uneven counts too. The position stops a wrong
                // lag from bringing a message to another step.
                let [all, round] =
                    [step.count, step.count.min(plan.chunk)].map(|n| (n * width) as u64);
                let stamp = stamp_of(&[description.signature(), all, round, position as u64]);
                StepMsg { fifo: *fifo, position, stamp, width }
            };
            remotes(step).map(message).collect()
        };
        let messages_of_steps: Vec<Vec<StepMsg>> =
            plan.steps.iter().map(&mut messages_of).collect();
        let mut used: Vec<_> = used.into_iter().collect();
        used.sort_unstable_by_key(|key| key.1);
        let wide_at = (plan.scratch * call.element_size).next_multiple_of(256);
        let mut schedule = Self {
            algorithm,
            record: Arc::default(),
            fifos: used.into_iter().map(|key| fifos[&key.0]).collect(),
            bursts: bursts(&plan),
            messages_of_steps,
            wide_at,
            spare_at: (wide_at + plan.wide_scratch * size_of::<f32>()).next_multiple_of(256),
            divisor: if call.op == ReduceOp::AVERAGE { size as u32 } else { 0 },
            plan,
        };
        let proxy_work = schedule.proxy_work(call.collective.reduces());
        schedule.record = Arc::new(CallRecord { description: Some(description), proxy_work });
        schedule
    }

    fn len(&self, StepRound { step, round }: StepRound) -> usize {
        (self.plan.steps[step].count - round.wrapping_mul(self.plan.chunk)).min(self.plan.chunk)
    }

    /// The messages that the proxy must move.
    fn proxy_work(&self, reduces: bool) -> Vec<ProxyArgs> {
        let proxy_args = |&fifo| ProxyArgs { fifo, messages: Vec::new() };
        let mut proxy_work: Vec<ProxyArgs> = self.fifos.iter().map(proxy_args).collect();
        for &item in self.bursts.iter().flatten() {
            for &StepMsg { fifo, position, stamp, width } in &self.messages_of_steps[item.step] {
                let ProxyArgs { fifo, messages } = &mut proxy_work[fifo];
                if fifo.is_proxied() {
                    let slot = messages.len() % fifo.depth;
                    let bytes = self.len(item) * width;
                    let step_bytes = self.plan.steps[item.step].count * width;
                    let granule = if reduces { width } else { 1 };
                    let kind = ProxyMsgKind::Step { step_bytes, granule, position };
                    messages.push(ProxyMsg { slot, bytes, stamp, kind });
                }
            }
        }
        proxy_work.retain(|proxy_args| !proxy_args.messages.is_empty());
        proxy_work
    }

    /// The operations of `args`, with `room` bytes of scratch at `scratch`. Every round uses the
    /// same scratch, because steps that share any run at the same time. A `factor` is the device
    /// address of a scaled sum's factor.
    pub(crate) fn lower(
        &self,
        args: &CollArgs,
        factor: Option<u64>,
        scratch: u64,
        room: usize,
    ) -> Result<Batch, String> {
        let too_much = || Err(format!("algorithm {} needs too much scratch", self.algorithm));
        let Some(spare) = room.checked_sub(self.spare_at) else { return too_much() };
        let mut batch = Batch::default();
        let mut counts = vec![0; self.fifos.len()];
        let mut messages = Vec::new();
        for burst in &self.bursts {
            // Give each message of the burst its slot, and wait until those are free or full.
            messages.clear();
            for message in burst.iter().flat_map(|item| &self.messages_of_steps[item.step]) {
                let fifo = &self.fifos[message.fifo];
                let slot = counts[message.fifo] % fifo.depth;
                counts[message.fifo] += 1;
                messages.push((fifo, slot, counted(message.stamp)));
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
                        Place::SCRATCH if operand.wide => {
                            at(scratch + self.wide_at as u64, operand.at)
                        }
                        Place::SCRATCH => at(scratch, operand.at),
                        _ => {
                            let (fifo, slot, _) = slots.next().expect("each message has a slot");
                            fifo.address(*slot, self.len(item) * width).device
                        }
                    };
                    DeviceOperand { address, wide: operand.wide }
                };
                let step = &self.plan.steps[item.step];
                let mut sources: Vec<_> =
                    step.inputs.iter().chain([&step.output]).map(locate).collect();
                let target = sources.pop().expect("a step has an output");
                let spare = (scratch + self.spare_at as u64, spare);
                if self.work(&mut batch, (args, factor), item, (target, sources), spare).is_none() {
                    return too_much();
                }
            }

            // Tell the peers which slots are now full or free.
            for &(fifo, slot, stamp) in &messages {
                batch
                    .signal(fifo.flags(slot).1, if fifo.key.sends { stamp } else { fixed(RAISED) });
            }
        }
        Ok(batch)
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
        let count = self.len(item);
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
