//! Turns the steps of a plan into those of a kernel plan.
//!
//! A kernel plan keeps the plan's serial order, and saves time in two ways that cannot add a wait:
//!
//! - A send of what the step before it wrote or sent becomes one more target of that step, so the
//!   data is loaded once.
//! - Neighbouring copies that do not depend on each other run together.

use oxccl_abi::{Action, Call, KernelPlace, KernelStep, Operand, Place, Plan, Step, StepOrder};
use oxccl_plan::{Extent, Layout};

use super::{
    Base, PlanContext, RelativeOperand, RelativeStep, fifo_operand, in_place, memory_operand,
};
use crate::{fifo::Route, messages::PlanMessages, scratch::ScratchLayout};

/// The most sources and the most targets of a step, so that any step fits in a kernel plan. The
/// first is a power of two, which keeps the pairwise order of a reduction that is split.
const MAX_SOURCES: usize = 64;
const MAX_TARGETS: usize = 32;

/// The most steps that run together. A block has a warp for each.
const MAX_TOGETHER: usize = 16;

/// A step of the kernel plan, with what decides its order.
struct MergedStep {
    relative: RelativeStep,
    /// The steps of the plan that it does.
    members: Vec<usize>,
    /// The operand in memory that holds its result or the data that it sends.
    value: Operand,
}

struct Converter<'a> {
    plan: &'a Plan,
    call: &'a Call<'a>,
    context: PlanContext,
    messages: &'a PlanMessages,
    layout: Layout,
    scratch: ScratchLayout,
}

/// The kernel plan's steps, unless they need more than `scratch_bytes` of scratch.
pub(super) fn of_plan(
    plan: &Plan,
    call: &Call<'_>,
    context: PlanContext,
    messages: &PlanMessages,
    scratch_bytes: usize,
) -> Option<Vec<RelativeStep>> {
    let layout = Layout::new(call, context.rank, context.size);
    let scratch = ScratchLayout::new(plan, call);
    let converter = Converter { plan, call, context, messages, layout, scratch };
    let mut merged = converter.merge();
    converter.order(&mut merged);
    let mut steps = Vec::new();
    for step in merged {
        converter.split(step.relative, scratch_bytes, &mut steps)?;
    }
    Some(steps)
}

fn is_local(operand: &Operand) -> bool {
    operand.place != Place::PEER
}

impl Converter<'_> {
    fn extent(&self, operand: Operand, step: &Step) -> Option<Extent> {
        self.layout.extent(operand, step.count, self.plan.chunk)
    }

    /// The memory that a step reads or writes, and whether it writes it.
    fn accesses(&self, index: usize) -> impl Iterator<Item = (Extent, bool)> {
        let step = &self.plan.steps[index];
        let operands = step.inputs.iter().map(|input| (*input, false)).chain([(step.output, true)]);
        operands.filter_map(|(operand, writes)| Some((self.extent(operand, step)?, writes)))
    }

    /// Whether one of two steps writes what the other reads or writes.
    fn conflict(&self, first: usize, second: usize) -> bool {
        self.accesses(first).any(|(a, a_writes)| {
            self.accesses(second).any(|(b, b_writes)| (a_writes || b_writes) && a.overlaps(&b))
        })
    }

    fn in_memory(&self, operand: &Operand) -> RelativeOperand {
        let in_buffer = (operand.at * self.call.element_size) as u64;
        let (base, place, offset) = match operand.place {
            Place::INPUT => (Base::Input, KernelPlace::Buffer, in_buffer),
            Place::OUTPUT => (Base::Output, KernelPlace::Buffer, in_buffer),
            _ => (Base::Scratch, KernelPlace::Scratch, self.scratch.offset(operand)),
        };
        let operand = memory_operand(place, offset, operand.wide);
        RelativeOperand { operand, base: Some(base), peer: 0 }
    }

    /// The operands of a step of the plan. Its output is the last.
    fn operands(&self, index: usize) -> Vec<RelativeOperand> {
        let step = &self.plan.steps[index];
        let mut messages = self.messages.of_steps[index].each.iter();
        let relative = |operand: &Operand| {
            let Some(peer) = operand.peer() else { return self.in_memory(operand) };
            let message = messages.next().expect("each peer has a message");
            let fifo = &self.messages.fifos[message.fifo];
            let end = fifo.kernel_plan.expect("a queue that runs kernel plans has FIFOs for them");
            let operand = fifo_operand(end.index, message.salt(), operand.wide);
            let mut relative = RelativeOperand { operand, base: None, peer };
            if fifo.key.sends
                && fifo.route == Route::Mapped
                && in_place::is_allowed(self.plan, index, self.call, &self.layout, self.context)
            {
                let source = self.in_memory(&step.inputs[0]);
                relative.base = source.base;
                relative.operand.address = source.operand.address;
            }
            relative
        };
        step.inputs.iter().chain([&step.output]).map(relative).collect()
    }

    /// Whether the step at `index` can be one more target of `last`.
    fn can_merge(&self, last: &MergedStep, index: usize) -> bool {
        let step = &self.plan.steps[index];
        let first = &self.plan.steps[last.members[0]];
        let is_new_target = |&member: &usize| match step.output.peer() {
            Some(peer) => self.plan.steps[member].output.peer() != Some(peer),
            None => !self.conflict(member, index),
        };
        step.action == Action::COPY
            && step.inputs[0] == last.value
            && (step.count, step.lag) == (first.count, first.lag)
            && last.members.len() < MAX_TARGETS
            && last.members.iter().all(is_new_target)
    }

    fn merge(&self) -> Vec<MergedStep> {
        let mut merged: Vec<MergedStep> = Vec::new();
        for (index, step) in self.plan.steps.iter().enumerate() {
            let Step { action, ref inputs, output, count, lag, .. } = *step;
            let is_self_copy =
                action == Action::COPY && self.extent(inputs[0], step) == self.extent(output, step);
            if (count == 0 || is_self_copy) && inputs.iter().chain([&output]).all(is_local) {
                continue;
            }
            let mut operands = self.operands(index);
            if let Some(last) = merged.last_mut().filter(|last| self.can_merge(last, index)) {
                last.members.push(index);
                last.relative.operands.extend(operands.pop());
                last.relative.step.targets += 1;
                continue;
            }
            let step = KernelStep {
                bytes: (count * self.call.element_size) as u64,
                stamp: self.messages.of_steps[index].stamp,
                lag: lag as u32,
                // `split` counts the sources, which may be too many for this field.
                sources: 0,
                targets: 1,
                action,
                order: StepOrder::AfterSlice,
            };
            let value = if is_local(&output) { output } else { inputs[0] };
            let relative = RelativeStep { step, operands };
            merged.push(MergedStep { relative, members: vec![index], value });
        }
        merged
    }

    /// For each step of the plan, whether it shares memory with an operand that starts elsewhere,
    /// where some step writes. The same element is then in different slices of the two.
    fn shifted_steps(&self) -> Vec<bool> {
        let steps = 0..self.plan.steps.len();
        let mut accesses: Vec<(Extent, bool, usize)> = steps
            .flat_map(|index| self.accesses(index).map(move |it| (it.0, it.1, index)))
            .filter(|access| !access.0.range.is_empty())
            .collect();
        accesses.sort_unstable_by_key(|access| (access.0.memory as u8, access.0.range.start));

        // Look at each run of operands that overlap.
        let mut is_shifted = vec![false; self.plan.steps.len()];
        let mut rest = &accesses[..];
        while let Some((first, ..)) = rest.first() {
            let mut covered = first.clone();
            let extends = |(extent, ..): &&(Extent, bool, usize)| {
                let overlaps = covered.overlaps(extent);
                covered.range.end = covered.range.end.max(extent.range.end);
                overlaps
            };
            let (run, after) = rest.split_at(rest.iter().take_while(extends).count());
            let has_shift = run.iter().any(|access| access.0.range.start != first.range.start);
            if has_shift && run.iter().any(|access| access.1) {
                run.iter().for_each(|access| is_shifted[access.2] = true);
            }
            rest = after;
        }
        is_shifted
    }

    /// Whether the plan's step `later` may run before, or at the same time as, the step `earlier`.
    fn is_independent(&self, earlier: usize, later: usize) -> bool {
        let [first, second] = [earlier, later].map(|index| &self.plan.steps[index]);
        let uses_one_fifo = match (first.output.peer(), first.inputs[0].peer()) {
            (Some(peer), _) => second.output.peer() == Some(peer),
            (_, peer) => peer.is_some() && second.inputs[0].peer() == peer,
        };
        // A send after a receive may be a signal that the receive has happened.
        let is_answer = !is_local(&first.inputs[0]) && !is_local(&second.output);
        (first.action, second.action) == (Action::COPY, Action::COPY)
            && !(uses_one_fifo || is_answer || self.conflict(earlier, later))
            && !second.after.contains(&earlier)
    }

    fn order(&self, merged: &mut [MergedStep]) {
        let is_shifted = self.shifted_steps();
        let mut start = 0;
        for index in 0..merged.len() {
            let members = &merged[index].members;
            let mut running = merged[start..index].iter().flat_map(|step| &step.members);
            let order = if members.iter().any(|&member| is_shifted[member]) {
                StepOrder::AfterAll
            } else if index - start < MAX_TOGETHER
                && members.iter().all(|&it| self.plan.steps[it].action == Action::COPY)
                && running.all(|&other| members.iter().all(|&it| self.is_independent(other, it)))
            {
                StepOrder::Together
            } else {
                StepOrder::AfterSlice
            };
            if order != StepOrder::Together {
                start = index;
            }
            merged[index].relative.step.order = order;
        }
    }

    /// Adds a step to `steps`. A reduction of too many sources becomes several, whose partial
    /// results go in the spare scratch. Returns `None` if the scratch is too small.
    fn split(
        &self,
        RelativeStep { mut step, mut operands }: RelativeStep,
        scratch_bytes: usize,
        steps: &mut Vec<RelativeStep>,
    ) -> Option<()> {
        let targets = operands.split_off(operands.len() - usize::from(step.targets));
        let mut sources = operands;
        let wide = self.call.widens();
        let len = (step.bytes as usize / self.call.element_size).min(self.plan.chunk);
        let partial_bytes = len * if wide { size_of::<f32>() } else { self.call.element_size };
        let mut spare = self.scratch.spare_at;
        while sources.len() > MAX_SOURCES {
            for group in std::mem::take(&mut sources).chunks(MAX_SOURCES) {
                let operand = memory_operand(KernelPlace::Scratch, spare as u64, wide);
                let partial = RelativeOperand { operand, base: Some(Base::Scratch), peer: 0 };
                spare += partial_bytes.next_multiple_of(256);
                // Reductions of different sizes lay the spare scratch out differently.
                step.order = StepOrder::AfterAll;
                let action = Action::REDUCE;
                let step = KernelStep { sources: group.len() as u8, targets: 1, action, ..step };
                steps.push(RelativeStep { step, operands: [group, &[partial]].concat() });
                sources.push(partial);
            }
        }
        step.sources = sources.len() as u8;
        steps.push(RelativeStep { step, operands: [sources, targets].concat() });
        (spare <= scratch_bytes).then_some(())
    }
}
