//! One execution of a schedule: which steps may run, and how far each has got.
//!
//! A small call runs its steps in order, with no bookkeeping. Any other call keeps a bit for each
//! runnable step, and a step that completes a round marks its dependents as runnable.

mod fused;
mod short;
mod steps;
mod tiles;

use oxccl_abi::{Call, ROUNDS_IN_FLIGHT};
use oxccl_link::{AlignedBuf, Completion, CopyTuner, Link, LinkError, Links, MatchInfo, RawBuf};
use oxccl_reduce::Source;

use crate::{
    CollArgs,
    schedule::{BoundStep, RemoteOperand, Schedule, StepKey, StepKind},
};

pub(crate) use self::short::ShortStop;

/// Why an execution cannot continue.
#[derive(Debug)]
pub(crate) enum StepError {
    /// The link with this index failed.
    Link(usize, LinkError),
    /// The next frame on the link is not of this call, or not for the step that is due.
    WrongFrame { link: usize, match_info: MatchInfo, expected: StepKey },
    /// The next frame has `sent` bytes, which are not whole elements within the step's `room`.
    WrongChunk { link: usize, sent: usize, room: usize },
    /// A user's operator panicked.
    Panicked,
}

#[derive(Clone, Copy, Debug, Default)]
struct StepCursor {
    /// The round that the step is in. Only a send can have earlier rounds that are not `done`.
    round: usize,
    done: usize,
    /// How much of the round is finished: bytes of a send or receive, or else elements.
    offset: usize,
}

/// The state of the call that is running. Its memory is kept from call to call.
pub(crate) struct Execution {
    pub(crate) sequence: u64,
    /// The call that is running, or is about to.
    pub(crate) args: CollArgs,
    buffers: [RawBuf; 3],
    scratch: AlignedBuf,
    cursors: Vec<StepCursor>,
    /// What each send's rounds in flight wait for. Between calls all are done.
    completions: Vec<Completion>,
    /// For each of the schedule's queues, the position of the step whose turn it is.
    turns: Vec<usize>,
    /// The first step that is not done, while a sequential schedule runs in order. Meanwhile,
    /// `turns` and `runnable` are not maintained.
    next: Option<usize>,
    /// A bit for each step that may be able to progress.
    runnable: Vec<u64>,
    /// The earliest time (group plus lag) that is not complete. `steps_at_oldest` counts the steps
    /// that have yet to complete it.
    oldest_time: usize,
    steps_at_oldest: usize,
    /// The inputs of the reduction that is running, and the places that its result is copied to.
    sources: Vec<Source>,
    copies: Vec<RawBuf>,
    /// For the steps that copy within this rank.
    copy_tuner: CopyTuner,
}

// SAFETY: the pointers are those of the call, whose submitter lets any polling thread use them.
unsafe impl Send for Execution {}

impl Execution {
    pub(crate) fn new() -> Self {
        Self {
            sequence: 0,
            args: CollArgs::barrier(),
            buffers: [RawBuf::EMPTY; 3],
            scratch: AlignedBuf::empty(),
            cursors: Vec::new(),
            completions: Vec::new(),
            turns: Vec::new(),
            next: None,
            runnable: Vec::new(),
            oldest_time: 0,
            steps_at_oldest: 0,
            sources: Vec::new(),
            copies: Vec::new(),
            copy_tuner: CopyTuner::default(),
        }
    }

    /// Begins the call in `args`, as the next call.
    #[inline]
    pub(crate) fn start(
        &mut self,
        schedule: &Schedule,
        links: &mut Links,
    ) -> Result<(), LinkError> {
        let steps = schedule.steps.len();
        if self.scratch.all().size() < schedule.scratch_bytes {
            self.grow_scratch(schedule.scratch_bytes)?;
        }
        if self.completions.len() < steps * schedule.window {
            self.completions.resize(steps * schedule.window, Completion::DONE);
        }
        self.sequence += 1;
        let [input, output] = schedule.buffer_bytes;
        self.buffers = [
            RawBuf::new(self.args.input, input),
            RawBuf::new(self.args.output, output),
            self.scratch.all(),
        ];
        self.cursors.clear();
        self.cursors.resize(steps, StepCursor::default());
        self.oldest_time = schedule.times.start;
        self.steps_at_oldest = schedule.first_steps;
        self.next = Some(0);
        if !schedule.is_sequential {
            self.start_scheduling(schedule);
        }
        if !schedule.sends_with_replies.is_empty() {
            self.open_grants(schedule, links);
        }
        Ok(())
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        self.scratch.all().size()
    }

    #[cold]
    fn grow_scratch(&mut self, size: usize) -> Result<(), LinkError> {
        // Free the old scratch first, so that the two are never held at once.
        self.scratch = AlignedBuf::empty();
        self.scratch = AlignedBuf::stable(size, "of scratch")?;
        Ok(())
    }

    /// Switches from running the steps in order to running each as it becomes runnable.
    fn start_scheduling(&mut self, schedule: &Schedule) {
        self.turns.clone_from(&schedule.first_turns);
        self.runnable.clone_from(&schedule.initially_ready);
        if let Some(next @ 1..) = self.next.take() {
            (next..schedule.steps.len()).for_each(|index| self.mark_runnable(index));
        }
    }

    #[inline]
    pub(crate) fn is_complete(&self) -> bool {
        self.steps_at_oldest == 0
    }

    /// Advances the execution as far as possible without blocking.
    #[inline]
    pub(crate) fn poll(&mut self, schedule: &Schedule, links: &mut Links) -> Result<(), StepError> {
        // The sequential fast path. In most small calls every step finishes at its first try,
        // except the last, which waits for a peer.
        while let Some(index) = self.next {
            let Some(step) = schedule.steps.get(index) else { return Ok(()) };
            if self.work(schedule, index, step.count, links)? {
                links.resources.progress_count += 1;
                let is_done =
                    self.completions[schedule.completion_of(index, 0)] == Completion::DONE;
                self.cursors[index] = StepCursor { round: 1, done: is_done.into(), offset: 0 };
                if is_done {
                    self.steps_at_oldest -= 1;
                    self.next = Some(index + 1);
                    continue;
                }
            } else if self.steps_at_oldest == 1 {
                return Ok(());
            }

            // A step before the last is blocked, so let later steps overtake it.
            self.start_scheduling(schedule);
        }
        self.poll_runnable(schedule, links)
    }

    /// Gives each runnable step one try, in the plan's order.
    #[inline(never)]
    fn poll_runnable(&mut self, schedule: &Schedule, links: &mut Links) -> Result<(), StepError> {
        for word in 0..self.runnable.len() {
            let mut remaining = u64::MAX;
            while self.runnable[word] & remaining != 0 {
                let bit = (self.runnable[word] & remaining).trailing_zeros();
                remaining = u64::MAX << bit << 1;
                self.runnable[word] &= !(1 << bit);
                if self.advance(schedule, word * 64 + bit as usize, links)? {
                    self.runnable[word] |= 1 << bit;
                }
            }
        }
        Ok(())
    }

    /// Advances a step as far as possible in one round. Returns false if only another step can
    /// unblock it.
    #[inline]
    fn advance(
        &mut self,
        schedule: &Schedule,
        index: usize,
        links: &mut Links,
    ) -> Result<bool, StepError> {
        let step = &schedule.steps[index];

        // Do the work of the step's current round, and after a group pass its turn on each shared
        // queue.
        let mut is_runnable = self.may_work(schedule, index);
        if is_runnable {
            let StepCursor { round, .. } = self.cursors[index];
            let len = (step.count - round.wrapping_mul(schedule.chunk)).min(schedule.chunk);
            if self.work(schedule, index, len, links)? {
                links.resources.progress_count += 1;
                self.cursors[index] =
                    StepCursor { round: round + 1, offset: 0, ..self.cursors[index] };
                if schedule.groups.is_last(round, step.rounds) {
                    for &queue in &step.shared_queues {
                        self.pass_turn(schedule, queue, schedule.time(step, round));
                    }
                }
                is_runnable = round + 1 < step.rounds;
            }
        }

        // Complete the rounds whose work is done. A send must first wait until its buffer is free.
        while self.cursors[index].done < self.cursors[index].round {
            if let StepKind::Send { to, .. } = &step.kind {
                let completion =
                    &mut self.completions[schedule.completion_of(index, self.cursors[index].done)];
                let (link, resources) = links.get(to.link);
                if !link.is_complete(resources, *completion) {
                    return Ok(true);
                }
                *completion = Completion::DONE;
            }
            self.complete(schedule, step, index);
        }
        Ok(is_runnable)
    }

    /// Whether a step may work on its current round: the round is within the rounds in flight, the
    /// step's dependencies have completed that round, and it has the turn on its queues.
    #[inline]
    fn may_work(&self, schedule: &Schedule, index: usize) -> bool {
        let step = &schedule.steps[index];
        let round = self.cursors[index].round;
        let is_past = |&other: &usize| {
            self.cursors[other].done >= schedule.steps[other].rounds.min(round + 1)
        };
        round < step.rounds
            && schedule.time(step, round) < self.oldest_time + ROUNDS_IN_FLIGHT
            && step.after.iter().all(is_past)
            && self.has_turn(schedule, index)
    }

    #[inline]
    fn has_turn(&self, schedule: &Schedule, index: usize) -> bool {
        let is_next = |&queue: &usize| schedule.queues[queue][self.turns[queue]] == index;
        schedule.steps[index].shared_queues.iter().all(is_next)
    }

    #[inline]
    fn mark_runnable(&mut self, index: usize) {
        self.runnable[index / 64] |= 1 << (index % 64);
    }

    /// Gives a queue, which was last used at time `now`, to the step whose message is next.
    fn pass_turn(&mut self, schedule: &Schedule, queue: usize, now: usize) {
        let users = &schedule.queues[queue];
        let time = |position: usize| {
            let step = &schedule.steps[users[position]];
            let round = self.cursors[users[position]].round;
            (round < step.rounds).then_some((schedule.time(step, round), position))
        };

        // A message's time is its group plus its step's lag. Messages go in order of time, and then
        // of position in the plan. The peer uses the same order.
        let same_time = (self.turns[queue] + 1..users.len()).filter_map(time).find(|t| t.0 == now);
        if let Some((_, next)) = same_time.or_else(|| (0..users.len()).filter_map(time).min()) {
            self.turns[queue] = next;
            self.mark_runnable(users[next]);
        }
    }

    /// Completes a step's oldest round, and advances `oldest_time` if that was its last step.
    #[inline]
    fn complete(&mut self, schedule: &Schedule, step: &BoundStep, index: usize) {
        step.dependents.iter().for_each(|&later| self.mark_runnable(later));
        let done = self.cursors[index].done;
        self.steps_at_oldest -= usize::from(
            schedule.time(step, done) == self.oldest_time
                && schedule.groups.is_last(done, step.rounds),
        );
        self.cursors[index].done += 1;
        while self.steps_at_oldest == 0 && self.oldest_time + 1 < schedule.times.end {
            self.oldest_time += 1;
            for (index, step) in schedule.steps.iter().enumerate() {
                if self.cursors[index].done < step.rounds {
                    self.steps_at_oldest += usize::from(
                        schedule.time(step, self.cursors[index].done) == self.oldest_time,
                    );
                    self.mark_runnable(index);
                }
            }
        }
    }

    pub(crate) fn call(&self) -> &Call<'_> {
        &self.args.call
    }

    pub(crate) fn progress(&self, schedule: &Schedule, index: usize) -> StepProgress {
        let StepCursor { round, done, .. } = self.cursors[index];
        StepProgress {
            ready: round + usize::from(self.may_work(schedule, index)),
            worked: round,
            done,
        }
    }

    /// Passes to `found` each link that the execution is waiting on, with whether it waits to
    /// receive.
    pub(crate) fn for_each_awaited(
        &self,
        schedule: &Schedule,
        links: &mut Links,
        mut found: impl FnMut(&mut Links, usize, bool),
    ) {
        for (index, step) in schedule.steps.iter().enumerate() {
            let in_flight = self.cursors[index].done < self.cursors[index].round;
            if !in_flight && !self.may_work(schedule, index) {
                continue;
            }
            let receives = !matches!(step.kind, StepKind::Send { .. });
            // Of a reduction's several inputs, those that have arrived are not awaited. All may
            // have, if the last arrived after the poll, and the sender of an earlier input may
            // rightly be gone.
            for &RemoteOperand { link: index, .. } in step.remotes() {
                let (link, resources) = links.get(index);
                // A substream that is switching to a private link is still read from the shared
                // link.
                let is_arriving = matches!(link, Link::Net(link) if !link.has_whole_frame());
                if !receives || is_arriving || !matches!(link.peek(resources), Ok(Some(_))) {
                    found(links, index, receives);
                }
            }
        }
    }
}

/// How many of a step's rounds have been ready to start, have done their work, and are complete.
pub(crate) struct StepProgress {
    pub(crate) ready: usize,
    pub(crate) worked: usize,
    pub(crate) done: usize,
}
