//! Lets an observer follow a communicator's collectives.
//!
//! The run knows nothing of this. An observed engine compares where each step stands before and
//! after a poll, so times are as fine as one pass over the plan.

use oxccl_abi::Call;
use oxccl_link::Links;

use crate::{
    program::{Op, Program, Work},
    run::Run,
};

/// Follows an engine's collectives, on whichever thread polls it.
pub trait Observer: Send {
    /// The time, on a clock of the observer's choice.
    fn now(&self) -> i64;

    /// Takes what happened at time `at`. Times never go back.
    fn see(&mut self, at: i64, sight: Sight<'_>);
}

/// What an [`Observer`] sees. A call that fails never ends, nor do the rounds that it was in.
#[derive(Debug)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Sight<'a> {
    /// The communicator's `call` with this `number`, from 1, began to run `algorithm`'s plan.
    CallBegan { number: u64, call: &'a Call<'a>, algorithm: &'a str },
    /// Nothing but its `peers` holds up this `round` of a `step` any longer. It does this `kind` of
    /// work on `count` elements.
    RoundBegan { step: usize, round: usize, kind: &'static str, peers: &'a [usize], count: usize },
    /// This `round` of a `step` is complete.
    RoundEnded { step: usize, round: usize },
    /// The call is complete.
    CallEnded,
}

/// An observer, and how much it has been told.
pub(crate) struct Observed {
    pub(crate) observer: Box<dyn Observer>,
    /// The number of the latest call that it has seen begin, and whether that has yet to end.
    number: u64,
    is_running: bool,
    /// How many rounds of each step it has seen begin, and end.
    told: Vec<(usize, usize)>,
    peers: Vec<usize>,
}

impl Observed {
    pub(crate) fn new(observer: Box<dyn Observer>) -> Self {
        Self { observer, number: 0, is_running: false, told: Vec::new(), peers: Vec::new() }
    }

    /// Tells what a poll that began at time `before` did to the latest call.
    pub(crate) fn tell(
        &mut self,
        before: i64,
        (run, program): (&Run, &Program),
        algorithm: &str,
        links: &Links,
    ) {
        let after = self.observer.now();
        if run.sequence != self.number {
            (self.number, self.is_running) = (run.sequence, true);
            self.told.clear();
            self.told.resize(program.ops.len(), (0, 0));
            let began = Sight::CallBegan { number: run.sequence, call: run.call(), algorithm };
            self.observer.see(before, began);
        }
        if !self.is_running {
            return;
        }
        let steps = || (0..program.ops.len()).map(|step| (step, run.progress(program, step)));
        for (step, progress) in steps() {
            self.begin(before, program, links, step, progress.worked);
        }
        for (step, progress) in steps() {
            for round in std::mem::replace(&mut self.told[step].1, progress.done)..progress.done {
                self.observer.see(after, Sight::RoundEnded { step, round });
            }
        }
        for (step, progress) in steps() {
            self.begin(after, program, links, step, progress.freed);
        }
        if run.is_complete() {
            self.is_running = false;
            self.observer.see(after, Sight::CallEnded);
        }
    }

    /// Tells of those of a step's first `rounds` that the observer has not seen begin.
    fn begin(&mut self, at: i64, program: &Program, links: &Links, step: usize, rounds: usize) {
        let op = &program.ops[step];
        for round in self.told[step].0..rounds {
            self.told[step].0 = round + 1;
            self.peers.clear();
            self.peers.extend(op.remotes().map(|remote| links.entries[remote.link].peer));
            let count = (op.count - round * program.chunk).min(program.chunk);
            let began =
                Sight::RoundBegan { step, round, kind: kind(op), peers: &self.peers, count };
            self.observer.see(at, began);
        }
    }
}

fn kind(op: &Op) -> &'static str {
    match op.work {
        Work::Send { .. } => "send",
        Work::Receive { .. } => "receive",
        Work::Copy { .. } => "copy",
        Work::Scale { .. } => "scale",
        Work::Reduce { .. } => "reduce",
    }
}
