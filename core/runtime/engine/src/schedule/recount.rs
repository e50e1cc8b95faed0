//! Gives a schedule new counts, without a new plan.
//!
//! In an uneven gather, scatter or all-to-all, no rank knows all the counts, so each block goes
//! straight to its rank whatever its size. One schedule then serves every call, and only the
//! positions and lengths of its steps change. That matters in a mixture-of-experts model, whose
//! counts are new in every call.

use oxccl_abi::{Action, Call, Place, Plan, Shape};
use oxccl_link::CommInfo;

use super::{INPUT, LocalOperand, OUTPUT, RemoteOperand, Schedule, StepKey, StepKind, fast_paths};
use crate::CollArgs;

/// Whether a plan for blocks of one element each would have the same steps for any counts: each
/// step copies one whole block, and waits for no other.
pub(crate) fn moves_whole_blocks(plan: &Plan) -> bool {
    plan.steps.iter().all(|step| {
        let avoids_scratch =
            step.inputs.iter().chain([&step.output]).all(|it| it.place != Place::SCRATCH);
        (step.action, step.count, step.lag) == (Action::COPY, 1, 0)
            && step.after.is_empty()
            && avoids_scratch
    })
}

/// What a schedule needs in order to take new counts.
#[derive(Default)]
pub(crate) struct BlockStarts([Vec<usize>; 2]);

impl BlockStarts {
    /// Finds where each block of the input and of the output starts, and where the last ends.
    fn update(&mut self, call: &Call<'_>, rank: usize) {
        let sides = [
            (call.input_shape(rank), call.input_counts()),
            (call.output_shape(rank), call.output_counts()),
        ];
        for (starts, (shape, counts)) in self.0.iter_mut().zip(sides) {
            let counts = if shape == Shape::OneBlock { &[call.count] } else { counts };
            let mut end = 0;
            starts.clear();
            starts.push(0);
            starts.extend(counts.iter().map(|count| {
                end += count;
                end
            }));
        }
    }

    /// Moves `operand` to its block, and returns the block's count.
    fn place(&self, operand: &mut LocalOperand) -> usize {
        let starts = &self.0[operand.buffer];
        let blocks = starts.len() - 1;
        let rank =
            if operand.block == usize::MAX { 0 } else { operand.block - operand.buffer * blocks };
        operand.offset = starts[rank] * operand.width;
        starts[rank + 1] - starts[rank]
    }
}

impl Schedule {
    /// Sets the steps to the counts of `args`, if this schedule takes any counts.
    #[inline]
    pub(crate) fn recount(&mut self, args: &CollArgs, comm: &CommInfo) {
        if self.block_starts.is_some() {
            self.recount_steps(args, comm);
        }
    }

    #[inline(never)]
    fn recount_steps(&mut self, CollArgs { call, label, .. }: &CollArgs, comm: &CommInfo) {
        let Some(starts) = &mut self.block_starts else { return };
        starts.update(call, comm.rank);
        let mut rounds = 1;
        for step in &mut self.steps {
            let sign = |remote: &mut RemoteOperand, count: usize| {
                remote.step_signature =
                    StepKey::new(0, count * remote.width).signature(self.call_signature);
                remote.class = if count == 0 { 0 } else { label.class };
                count
            };
            step.count = match &mut step.kind {
                StepKind::Send { from, to } => sign(to, starts.place(from)),
                StepKind::Receive { from, to } => sign(from, starts.place(to)),
                StepKind::Copy { from, to } => starts.place(from).min(starts.place(to)),
                StepKind::Scale { .. } | StepKind::Reduce { .. } => unreachable!("it only copies"),
            };
            step.rounds =
                if step.count <= self.chunk { 1 } else { step.count.div_ceil(self.chunk) };
            rounds = rounds.max(step.rounds);
        }
        self.buffer_bytes = [INPUT, OUTPUT]
            .map(|side| starts.0[side][starts.0[side].len() - 1] * call.element_size);
        self.times = 0..self.groups.of_round(rounds - 1) + 1;
        self.is_sequential = rounds == 1;
        self.is_cold = fast_paths::is_cold(
            self.buffer_bytes[INPUT].max(self.buffer_bytes[OUTPUT]),
            call,
            comm,
        );
        self.is_short = self.has_only_short_steps();
    }

    /// Makes a schedule whose plan [moves whole blocks](moves_whole_blocks) take any counts.
    pub(crate) fn allow_recounts(&mut self) -> bool {
        let has_own_queues = self.queues.iter().all(|users| users.len() == 1);
        self.block_starts = has_own_queues.then(Box::default);
        self.window = self.groups.rounds_in_flight();
        has_own_queues
    }
}
