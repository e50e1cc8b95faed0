//! The events of collectives in host memory.
//!
//! The execution knows nothing of profilers. A profiled engine compares where each step stands
//! before and after a poll, so times are as fine as one pass over the plan.

use oxccl_abi::{Event, EventMask, StepKind};
use oxccl_link::Links;
use oxccl_select::Planner;

use super::{Profilers, call_info, event_time};
use crate::{
    execution::Execution,
    schedule::{self, BoundStep, Schedule},
};

/// How much of the collectives has been reported.
#[derive(Default)]
pub(crate) struct CollectiveEvents {
    /// The number of the latest call that has begun, and whether that has yet to end.
    number: u64,
    is_running: bool,
    /// How many rounds of each step have begun, and ended.
    reported: Vec<(usize, usize)>,
    peers: Vec<usize>,
}

impl CollectiveEvents {
    /// Reports what a poll that began at time `before` did to the latest call.
    pub(crate) fn report(
        &mut self,
        profilers: &mut Profilers,
        before: u64,
        (execution, schedule): (&Execution, &Schedule),
        (planner, links): (&Planner, &Links),
    ) {
        let after = event_time();
        if execution.sequence != self.number {
            self.number = execution.sequence;
            self.is_running = true;
            self.reported.clear();
            self.reported.resize(schedule.steps.len(), (0, 0));
            let algorithm = planner.chooser.name(&schedule.choice);
            let call =
                call_info(execution.call(), planner.hosts.len(), &schedule.choice, algorithm);
            profilers.emit(before, &Event::CallBegan { number: self.number, call });
        }
        if !self.is_running {
            return;
        }
        if profilers.want(EventMask::STEPS) {
            // Rounds that have done any work began before the poll. Those that are only ready did
            // not.
            let steps =
                || (0..schedule.steps.len()).map(|step| (step, execution.progress(schedule, step)));
            for (step, progress) in steps() {
                self.begin(profilers, before, (schedule, links), step, progress.worked);
            }
            for (step, progress) in steps() {
                let reported = std::mem::replace(&mut self.reported[step].1, progress.done);
                for round in reported..progress.done {
                    profilers.emit(after, &Event::StepEnded { step, round });
                }
            }
            for (step, progress) in steps() {
                self.begin(profilers, after, (schedule, links), step, progress.ready);
            }
        }
        if execution.is_complete() {
            self.is_running = false;
            profilers.emit(after, &Event::CallEnded { number: self.number });
        }
    }

    /// Reports those of a step's first `rounds` that have not been seen to begin.
    fn begin(
        &mut self,
        profilers: &mut Profilers,
        time: u64,
        (schedule, links): (&Schedule, &Links),
        step: usize,
        rounds: usize,
    ) {
        let bound = &schedule.steps[step];
        for round in self.reported[step].0..rounds {
            self.reported[step].0 = round + 1;
            self.peers.clear();
            self.peers.extend(bound.remotes().map(|remote| links.entries[remote.link].peer));
            let count = (bound.count - round * schedule.chunk).min(schedule.chunk);
            let peers = self.peers[..].into();
            profilers
                .emit(time, &Event::StepBegan { step, round, kind: kind(bound), count, peers });
        }
    }
}

fn kind(step: &BoundStep) -> StepKind {
    match step.kind {
        schedule::StepKind::Send { .. } => StepKind::SEND,
        schedule::StepKind::Receive { .. } => StepKind::RECEIVE,
        schedule::StepKind::Copy { .. } => StepKind::COPY,
        schedule::StepKind::Scale { .. } => StepKind::SCALE,
        schedule::StepKind::Reduce { .. } => StepKind::REDUCE,
    }
}
