//! One run of a program: which ops may go, and how far each has got.

mod ops;
mod tiles;

use oxccl_abi::{Call, ROUNDS_IN_FLIGHT};
use oxccl_link::{AlignedBuf, Completion, Link, LinkError, Links, MatchInfo, RawBuf};
use oxccl_reduce::Source;

use crate::{
    Job,
    program::{Op, Program, StepKey, Work},
};

/// Why a run cannot go on.
#[derive(Debug)]
pub(crate) enum Stop {
    /// The link with this index failed.
    Link(usize, LinkError),
    /// The next frame on the link is not of this call, or not for the step that is due.
    Foreign { link: usize, label: MatchInfo, expected: StepKey },
    /// A user's operator panicked.
    Panicked,
}

#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    /// The round that the op is in. Only a send can have earlier ones that are not `done`.
    round: usize,
    done: usize,
    /// How much of the round is behind it: bytes of a send or receive, else elements.
    offset: usize,
}

/// The state of the call that is running. Its memory is kept from call to call.
pub(crate) struct Run {
    pub(crate) sequence: u64,
    /// The call that is running, or is about to.
    pub(crate) job: Job,
    buffers: [RawBuf; 3],
    scratch: AlignedBuf,
    cursors: Vec<Cursor>,
    /// What each send's rounds in flight wait for.
    dues: Vec<[Completion; ROUNDS_IN_FLIGHT]>,
    /// Whose turn it is on each channel, as a position in its list of ops.
    turns: Vec<usize>,
    /// The first op that is not done, while a brief program is run in its order. Meanwhile,
    /// `turns` and `awake` are not kept.
    next: Option<usize>,
    /// A bit for each op that may be able to move.
    awake: Vec<u64>,
    /// The earliest time that is not complete, and how many ops have yet to complete it.
    floor: usize,
    at_floor: usize,
    sources: Vec<Source>,
}

// SAFETY: the pointers are a job's, which its submitter lent to whichever thread polls.
unsafe impl Send for Run {}

impl Run {
    pub(crate) fn new() -> Self {
        Self {
            sequence: 0,
            job: Job::barrier(),
            buffers: [RawBuf::EMPTY; 3],
            scratch: AlignedBuf::empty(),
            cursors: Vec::new(),
            dues: Vec::new(),
            turns: Vec::new(),
            next: None,
            awake: Vec::new(),
            floor: 0,
            at_floor: 0,
            sources: Vec::new(),
        }
    }

    /// Begins its job, as the next call.
    #[inline]
    pub(crate) fn start(&mut self, program: &Program) -> Result<(), LinkError> {
        let ops = program.ops.len();
        if self.scratch.all().size() < program.scratch_bytes {
            self.grow_scratch(program.scratch_bytes)?;
        }
        if self.dues.len() < ops {
            self.dues.resize(ops, Default::default());
        }
        self.sequence += 1;
        let [input, output] = program.buffer_bytes;
        self.buffers = [
            RawBuf::new(self.job.input, input),
            RawBuf::new(self.job.output, output),
            self.scratch.all(),
        ];
        self.cursors.clear();
        self.cursors.resize(ops, Cursor::default());
        (self.floor, self.at_floor) = (program.times.start, program.first_ops);
        self.next = Some(0);
        if !program.is_brief {
            self.leave_order(program);
        }
        Ok(())
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        self.scratch.all().size()
    }

    #[cold]
    fn grow_scratch(&mut self, size: usize) -> Result<(), LinkError> {
        // The old scratch goes first, so that the two are never held at once.
        self.scratch = AlignedBuf::empty();
        self.scratch = AlignedBuf::stable(size, "of scratch")?;
        Ok(())
    }

    /// Has ops go as they become free, from the start or from where the plan's order stopped.
    fn leave_order(&mut self, program: &Program) {
        self.turns.clone_from(&program.first_turns);
        self.awake.clone_from(&program.sources);
        if let Some(next @ 1..) = self.next.take() {
            (next..program.ops.len()).for_each(|index| self.wake(index));
        }
    }

    #[inline]
    pub(crate) fn is_complete(&self) -> bool {
        self.at_floor == 0
    }

    /// Moves the run as far as it goes without waiting. Most small calls need no scheduling: every
    /// op is done at its first go, but for the last, which waits for a peer.
    #[inline]
    pub(crate) fn poll(&mut self, program: &Program, links: &mut Links) -> Result<(), Stop> {
        while let Some(index) = self.next {
            let Some(op) = program.ops.get(index) else { return Ok(()) };
            if self.work(program, index, op.count, links)? {
                links.resources.progress_count += 1;
                let is_done = self.dues[index][0] == Completion::default();
                self.cursors[index] = Cursor { round: 1, done: is_done.into(), offset: 0 };
                if is_done {
                    self.at_floor -= 1;
                    self.next = Some(index + 1);
                    continue;
                }
            } else if self.at_floor == 1 {
                return Ok(());
            }
            self.leave_order(program);
        }
        self.poll_awake(program, links)
    }

    /// Gives each op that is awake one go, in the plan's order.
    #[inline(never)]
    fn poll_awake(&mut self, program: &Program, links: &mut Links) -> Result<(), Stop> {
        for word in 0..self.awake.len() {
            let mut ahead = u64::MAX;
            while self.awake[word] & ahead != 0 {
                let bit = (self.awake[word] & ahead).trailing_zeros();
                ahead = u64::MAX << bit << 1;
                self.awake[word] &= !(1 << bit);
                if self.advance(program, word * 64 + bit as usize, links)? {
                    self.awake[word] |= 1 << bit;
                }
            }
        }
        Ok(())
    }

    /// Moves an op as far as it goes in one round. False if only another op can let it go on.
    #[inline]
    fn advance(
        &mut self,
        program: &Program,
        index: usize,
        links: &mut Links,
    ) -> Result<bool, Stop> {
        let op = &program.ops[index];
        let mut awake = self.may_work(program, index);
        if awake {
            let Cursor { round, .. } = self.cursors[index];
            let len = (op.count - round.wrapping_mul(program.chunk)).min(program.chunk);
            if self.work(program, index, len, links)? {
                links.resources.progress_count += 1;
                self.cursors[index] = Cursor { round: round + 1, offset: 0, ..self.cursors[index] };
                for &channel in &op.shared_channels {
                    self.pass_turn(program, channel, round + op.lag);
                }
                awake = round + 1 < op.rounds;
            }
        }
        while self.cursors[index].done < self.cursors[index].round {
            if let Work::Send { to, .. } = &op.work {
                let due = &mut self.dues[index][self.cursors[index].done % ROUNDS_IN_FLIGHT];
                let (link, commons) = links.get(to.link);
                if !link.is_complete(commons, *due) {
                    return Ok(true);
                }
                *due = Completion::default();
            }
            self.complete(program, op, index);
        }
        Ok(awake)
    }

    #[inline]
    fn may_work(&self, program: &Program, index: usize) -> bool {
        let (op, round) = (&program.ops[index], self.cursors[index].round);
        let is_past =
            |&other: &usize| self.cursors[other].done >= program.ops[other].rounds.min(round + 1);
        round < op.rounds
            && round + op.lag < self.floor + ROUNDS_IN_FLIGHT
            && op.after.iter().all(is_past)
            && self.has_turn(program, index)
    }

    #[inline]
    fn has_turn(&self, program: &Program, index: usize) -> bool {
        let is_next = |&channel: &usize| program.channels[channel][self.turns[channel]] == index;
        program.ops[index].shared_channels.iter().all(is_next)
    }

    #[inline]
    fn wake(&mut self, index: usize) {
        self.awake[index / 64] |= 1 << (index % 64);
    }

    /// Gives a channel, which was last used at time `now`, to the op whose message is next.
    fn pass_turn(&mut self, program: &Program, channel: usize, now: usize) {
        let users = &program.channels[channel];
        let time = |position: usize| {
            let (op, round) = (&program.ops[users[position]], self.cursors[users[position]].round);
            (round < op.rounds).then_some((round + op.lag, position))
        };
        let at_once = (self.turns[channel] + 1..users.len()).filter_map(time).find(|t| t.0 == now);
        if let Some((_, next)) = at_once.or_else(|| (0..users.len()).filter_map(time).min()) {
            self.turns[channel] = next;
            self.wake(users[next]);
        }
    }

    #[inline]
    fn complete(&mut self, program: &Program, op: &Op, index: usize) {
        op.before.iter().for_each(|&later| self.wake(later));
        self.at_floor -= usize::from(self.cursors[index].done + op.lag == self.floor);
        self.cursors[index].done += 1;
        while self.at_floor == 0 && self.floor + 1 < program.times.end {
            self.floor += 1;
            for (index, op) in program.ops.iter().enumerate() {
                if self.cursors[index].done < op.rounds {
                    self.at_floor += usize::from(self.cursors[index].done + op.lag == self.floor);
                    self.wake(index);
                }
            }
        }
    }

    pub(crate) fn call(&self) -> &Call<'_> {
        &self.job.call
    }

    pub(crate) fn progress(&self, program: &Program, index: usize) -> Progress {
        let Cursor { round, done, .. } = self.cursors[index];
        Progress { freed: round + usize::from(self.may_work(program, index)), worked: round, done }
    }

    /// The links that the run is waiting on, each with whether it waits to receive.
    pub(crate) fn awaited(&self, program: &Program, links: &mut Links) -> Vec<(usize, bool)> {
        let mut awaited = Vec::new();
        for (index, op) in program.ops.iter().enumerate() {
            let in_flight = self.cursors[index].done < self.cursors[index].round;
            if !in_flight && !self.may_work(program, index) {
                continue;
            }
            let receives = !matches!(op.work, Work::Send { .. });
            // Of a reduction's several inputs, those that have come hold nobody up. All may have,
            // if the last came after the poll, and the sender of an earlier one may rightly be
            // gone.
            let is_silent = |&link: &usize| {
                let (link, commons) = links.get(link);
                // A stream that is moving to a private link is still read from the shared one.
                let is_arriving = matches!(link, Link::Net(link) if !link.has_whole_frame());
                !receives || is_arriving || !matches!(link.peek(commons), Ok(Some(_)))
            };
            let silent = op.remotes().map(|remote| remote.link).filter(is_silent);
            awaited.extend(silent.map(|link| (link, receives)));
        }
        awaited
    }
}

/// How many of a step's rounds have been free to start, have done their work, and are complete.
pub(crate) struct Progress {
    pub(crate) freed: usize,
    pub(crate) worked: usize,
    pub(crate) done: usize,
}
