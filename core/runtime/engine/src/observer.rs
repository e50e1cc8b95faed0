//! Lets an observer, such as the tracer, follow a communicator's collectives.
//!
//! The execution knows nothing of this. An observed engine compares where each step stands before
//! and after a poll, so times are as fine as one pass over the plan.

use oxccl_abi::Call;
use oxccl_link::Links;

use crate::{
    execution::Execution,
    schedule::{BoundStep, Schedule, StepKind},
};

/// Follows an engine's collectives, on whichever thread polls it.
pub trait Observer: Send {
    /// The time, on a clock of the observer's choice.
    fn now(&self) -> i64;

    /// Receives an event that happened at time `at`. Times never go back.
    fn on_event(&mut self, at: i64, event: ProfileEvent<'_>);
}

/// What an [`Observer`] receives. A call that fails never ends, nor do the rounds that it was in.
#[derive(Debug)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum ProfileEvent<'a> {
    /// The communicator's `call` with this `number`, from 1, began to run `algorithm`'s plan.
    CallBegan { number: u64, call: &'a Call<'a>, algorithm: &'a str },
    /// This `round` of a `step` now waits only for its `peers`. It does this `kind` of work on
    /// `count` elements.
    RoundBegan { step: usize, round: usize, kind: &'static str, peers: &'a [usize], count: usize },
    /// This `round` of a `step` is complete.
    RoundEnded { step: usize, round: usize },
    /// The call is complete.
    CallEnded,
}

/// An observer, and how much has been reported to it.
pub(crate) struct ObserverState {
    pub(crate) observer: Box<dyn Observer>,
    /// The number of the latest call that it has seen begin, and whether that has yet to end.
    number: u64,
    is_running: bool,
    /// How many rounds of each step it has seen begin, and end.
    reported: Vec<(usize, usize)>,
    peers: Vec<usize>,
}

impl ObserverState {
    pub(crate) fn new(observer: Box<dyn Observer>) -> Self {
        Self { observer, number: 0, is_running: false, reported: Vec::new(), peers: Vec::new() }
    }

    /// Reports what a poll that began at time `before` did to the latest call.
    pub(crate) fn report(
        &mut self,
        before: i64,
        (execution, schedule): (&Execution, &Schedule),
        algorithm: &str,
        links: &Links,
    ) {
        let after = self.observer.now();
        if execution.sequence != self.number {
            self.number = execution.sequence;
            self.is_running = true;
            self.reported.clear();
            self.reported.resize(schedule.steps.len(), (0, 0));
            let began = ProfileEvent::CallBegan {
                number: execution.sequence,
                call: execution.call(),
                algorithm,
            };
            self.observer.on_event(before, began);
        }
        if !self.is_running {
            return;
        }
        let steps =
            || (0..schedule.steps.len()).map(|step| (step, execution.progress(schedule, step)));
        for (step, progress) in steps() {
            self.begin(before, schedule, links, step, progress.worked);
        }
        for (step, progress) in steps() {
            for round in std::mem::replace(&mut self.reported[step].1, progress.done)..progress.done
            {
                self.observer.on_event(after, ProfileEvent::RoundEnded { step, round });
            }
        }
        for (step, progress) in steps() {
            self.begin(after, schedule, links, step, progress.ready);
        }
        if execution.is_complete() {
            self.is_running = false;
            self.observer.on_event(after, ProfileEvent::CallEnded);
        }
    }

    /// Reports those of a step's first `rounds` that the observer has not seen begin.
    fn begin(&mut self, at: i64, schedule: &Schedule, links: &Links, step: usize, rounds: usize) {
        let step_info = &schedule.steps[step];
        for round in self.reported[step].0..rounds {
            self.reported[step].0 = round + 1;
            self.peers.clear();
            self.peers.extend(step_info.remotes().map(|remote| links.entries[remote.link].peer));
            let count = (step_info.count - round * schedule.chunk).min(schedule.chunk);
            let began = ProfileEvent::RoundBegan {
                step,
                round,
                kind: kind(step_info),
                peers: &self.peers,
                count,
            };
            self.observer.on_event(at, began);
        }
    }
}

fn kind(step_info: &BoundStep) -> &'static str {
    match step_info.kind {
        StepKind::Send { .. } => "send",
        StepKind::Receive { .. } => "receive",
        StepKind::Copy { .. } => "copy",
        StepKind::Scale { .. } => "scale",
        StepKind::Reduce { .. } => "reduce",
    }
}
