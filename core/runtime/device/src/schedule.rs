//! A plan as the operations of one stream: its steps in [serial order](bursts).

use std::{collections::BTreeMap, mem, sync::Arc};

use oxccl_abi::{
    Action, Call, DEVICE_SOURCES, DeviceOp, DeviceOperand, Operand, Place, Plan, ReduceOp, Step,
};
use oxccl_engine::CollArgs;
use oxccl_link::LinkClass;
use oxccl_select::{Cached, Description};
use oxccl_verify::{Channel, StepRound, bursts, messages};

use crate::{
    batch::{ANY, Batch, Reduction, counted, fixed},
    flag::{RAISED, stamp_of},
    ledger::{Cargo, Errand, Message, Record},
    pipe::{Pipe, Way},
};

/// One message of a step in each round.
#[derive(Clone, Copy)]
struct Use {
    /// A position in the schedule's pipes.
    pipe: usize,
    /// The step's position among those that use the pipe.
    position: usize,
    stamp: u64,
    width: usize,
}

/// All that a call needs but its buffers.
pub(crate) struct Schedule {
    pub(crate) algorithm: String,
    pub(crate) record: Arc<Record>,
    plan: Plan,
    pipes: Vec<Pipe>,
    /// The messages of each step, in the order of its operands.
    uses: Vec<Vec<Use>>,
    /// Steps that wait together, work, and then signal together.
    bursts: Vec<Vec<StepRound>>,
    /// Where the wide scratch starts, and where it ends.
    wide_at: usize,
    spare_at: usize,
    /// What the last reduction divides by, or 0.
    divisor: u32,
}

/// The pipes that a plan uses.
pub(crate) fn ways(plan: &Plan) -> impl Iterator<Item = Way> {
    plan.steps.iter().flat_map(remotes).map(|remote| remote.0)
}

/// The messages of a step, with the operands that they are.
fn remotes(step: &Step) -> impl Iterator<Item = (Way, &Operand)> {
    let way = |Channel { peer, sends }| Way { peer, lane: LinkClass::Collective, sends };
    messages(step).map(move |(channel, operand)| (way(channel), operand))
}

impl Cached for Schedule {
    const WEIGHT_KEPT: usize = 1 << 18;

    fn weight(&self) -> usize {
        self.bursts.iter().map(Vec::len).sum()
    }
}

impl Schedule {
    /// Schedules a valid plan for one of `size` ranks, given all its [`ways`] in `pipes`.
    pub(crate) fn new(
        plan: Plan,
        call: &Call<'_>,
        size: usize,
        algorithm: String,
        pipes: &BTreeMap<Way, Pipe>,
    ) -> Self {
        let identity = Description::of(call);
        let mut used = BTreeMap::new();
        let mut uses_of = |step: &Step| {
            let one = |(way, operand): (Way, &Operand)| {
                let (width, next) = (operand.width(call.element_size), used.len());
                let (pipe, users) = used.entry(way).or_insert((next, 0));
                let position = mem::replace(users, *users + 1);
                // The size of the whole step checks uneven counts too. The position stops a wrong
                // lag from bringing a message to another step.
                let [all, round] =
                    [step.count, step.count.min(plan.chunk)].map(|n| (n * width) as u64);
                let stamp = stamp_of(&[identity.signature(), all, round, position as u64]);
                Use { pipe: *pipe, position, stamp, width }
            };
            remotes(step).map(one).collect()
        };
        let uses: Vec<Vec<Use>> = plan.steps.iter().map(&mut uses_of).collect();
        let mut used: Vec<_> = used.into_iter().collect();
        used.sort_unstable_by_key(|way| way.1);
        let wide_at = (plan.scratch * call.element_size).next_multiple_of(256);
        let mut schedule = Self {
            algorithm,
            record: Arc::default(),
            pipes: used.into_iter().map(|way| pipes[&way.0]).collect(),
            bursts: bursts(&plan),
            uses,
            wide_at,
            spare_at: (wide_at + plan.wide_scratch * size_of::<f32>()).next_multiple_of(256),
            divisor: if call.op == ReduceOp::AVERAGE { size as u32 } else { 0 },
            plan,
        };
        let errands = schedule.errands(call.collective.reduces());
        schedule.record = Arc::new(Record { identity: Some(identity), errands });
        schedule
    }

    fn len(&self, StepRound { step, round }: StepRound) -> usize {
        (self.plan.steps[step].count - round.wrapping_mul(self.plan.chunk)).min(self.plan.chunk)
    }

    /// The messages that the proxy carries.
    fn errands(&self, reduces: bool) -> Vec<Errand> {
        let errand = |&pipe| Errand { pipe, messages: Vec::new() };
        let mut errands: Vec<Errand> = self.pipes.iter().map(errand).collect();
        for &item in self.bursts.iter().flatten() {
            for &Use { pipe, position, stamp, width } in &self.uses[item.step] {
                let Errand { pipe, messages } = &mut errands[pipe];
                if pipe.is_proxied() {
                    let (slot, bytes) = (messages.len() % pipe.depth, self.len(item) * width);
                    let step_bytes = self.plan.steps[item.step].count * width;
                    let granule = if reduces { width } else { 1 };
                    let cargo = Cargo::Step { step_bytes, granule, position };
                    messages.push(Message { slot, bytes, stamp, cargo });
                }
            }
        }
        errands.retain(|errand| !errand.messages.is_empty());
        errands
    }

    /// The operations of `job`, with `room` bytes of scratch at `scratch`. Every round uses the
    /// same scratch: steps that share any run at the same time. A `factor` is the address of the
    /// job's own.
    pub(crate) fn lower(
        &self,
        job: &CollArgs,
        factor: Option<u64>,
        scratch: u64,
        room: usize,
    ) -> Result<Batch, String> {
        let too_much = || Err(format!("algorithm {} needs too much scratch", self.algorithm));
        let Some(spare) = room.checked_sub(self.spare_at) else { return too_much() };
        let (mut batch, mut counts) = (Batch::default(), vec![0; self.pipes.len()]);
        let mut messages = Vec::new();
        for burst in &self.bursts {
            messages.clear();
            for one in burst.iter().flat_map(|item| &self.uses[item.step]) {
                let pipe = &self.pipes[one.pipe];
                let slot = counts[one.pipe] % pipe.depth;
                counts[one.pipe] += 1;
                messages.push((pipe, slot, counted(one.stamp)));
            }
            for &(pipe, slot, stamp) in &messages {
                batch.wait(pipe.flags(slot).0, if pipe.way.sends { ANY } else { stamp });
            }
            let mut slots = messages.iter();
            for &item in burst {
                let locate = |operand: &Operand| {
                    let width = operand.width(job.call.element_size);
                    let passed = item.round.wrapping_mul(self.plan.chunk);
                    let at = |start: u64, at: usize| start + (at * width) as u64;
                    let address = match operand.place {
                        Place::INPUT => at(job.input.addr() as u64, operand.at + passed),
                        Place::OUTPUT => at(job.output.addr() as u64, operand.at + passed),
                        Place::SCRATCH if operand.wide => {
                            at(scratch + self.wide_at as u64, operand.at)
                        }
                        Place::SCRATCH => at(scratch, operand.at),
                        _ => {
                            let (pipe, slot, _) = slots.next().expect("each message has a slot");
                            pipe.address(*slot, self.len(item) * width).device
                        }
                    };
                    DeviceOperand { address, wide: operand.wide }
                };
                let step = &self.plan.steps[item.step];
                let mut sources: Vec<_> =
                    step.inputs.iter().chain([&step.output]).map(locate).collect();
                let target = sources.pop().expect("a step has an output");
                let spare = (scratch + self.spare_at as u64, spare);
                if self.work(&mut batch, (job, factor), item, (target, sources), spare).is_none() {
                    return too_much();
                }
            }
            for &(pipe, slot, stamp) in &messages {
                batch
                    .signal(pipe.flags(slot).1, if pipe.way.sends { stamp } else { fixed(RAISED) });
            }
        }
        Ok(batch)
    }

    /// Adds what one round of a step does to memory, unless the `spare` scratch is too small.
    fn work(
        &self,
        batch: &mut Batch,
        (job, factor): (&CollArgs, Option<u64>),
        item: StepRound,
        (target, sources): (DeviceOperand, Vec<DeviceOperand>),
        spare: (u64, usize),
    ) -> Option<()> {
        let (step, count, call) = (&self.plan.steps[item.step], self.len(item), &job.call);
        let (source, data_type) = (sources[0].address, call.data_type);
        match step.action {
            _ if count == 0 => {}
            Action::COPY => {
                batch.copy(target.address, source, count * step.output.width(call.element_size));
            }
            Action::SCALE if let Some(factor) = factor => {
                scale_by(batch, factor, [target.address, source], count, call, spare)?;
            }
            Action::SCALE => {
                let (target, factor) = (target.address, job.factor);
                batch.push(DeviceOp::Scale { target, source, count, data_type, factor });
            }
            action => {
                let divisor = if action == Action::FINISH { self.divisor } else { 0 };
                let whole = Reduction { target, sources, count, data_type, op: call.op, divisor };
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
    let most = (room / ALIGNMENT).checked_sub(1).filter(|&units| units > 0)? * ALIGNMENT / size;
    let bytes = count.min(most) * size;
    batch.copy(copies, factor, size);
    let mut filled = size;
    while filled < bytes {
        batch.copy(copies + filled as u64, copies, filled.min(bytes - filled));
        filled *= 2;
    }
    let narrow = |address| DeviceOperand { address, wide: false };
    for first in (0..count).step_by(most) {
        let [target, source] = [target, source].map(|start| narrow(start + (first * size) as u64));
        let (sources, count) = (vec![source, narrow(copies)], most.min(count - first));
        let op = ReduceOp::PRODUCT;
        batch.reduce(Reduction { target, sources, count, data_type, op, divisor: 0 });
    }
    Some(())
}

/// A reduction as some that a device takes. Groups whose size is a power of two keep the order.
pub(crate) fn in_groups(
    mut whole: Reduction,
    call: &Call<'_>,
    (mut spare, mut room): (u64, usize),
) -> Option<Vec<Reduction>> {
    let (mut parts, wide) = (Vec::new(), call.widens());
    let bytes = whole.count * if wide { size_of::<f32>() } else { call.element_size };
    while whole.sources.len() > DEVICE_SOURCES {
        for sources in std::mem::take(&mut whole.sources).chunks(DEVICE_SOURCES) {
            let target = DeviceOperand { address: spare, wide };
            (spare, room) = (spare + bytes as u64, room.checked_sub(bytes)?);
            parts.push(Reduction { target, sources: sources.into(), divisor: 0, ..whole });
            whole.sources.push(target);
        }
    }
    parts.push(whole);
    Some(parts)
}
