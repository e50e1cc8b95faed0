//! Runs a short call over shared memory in one go, with none of an execution's bookkeeping.
//!
//! Every step is one whole frame or one local operation, in the plan's order. At the first step
//! that cannot finish soon, the call becomes an ordinary execution that resumes at that step.

use oxccl_link::{Links, RawBuf, ShortPoll};
use oxccl_reduce::Source;

use super::{Execution, StepCursor, StepError, tiles::combine};
use crate::{
    CollArgs,
    schedule::{
        BoundOperand, BoundStep, LocalOperand, RemoteOperand, Schedule, StepKind, step_match_info,
    },
};

/// Why a short call stopped at a step. The step has then done nothing, unless it failed.
pub(crate) enum ShortStop {
    Blocked,
    Failed(Box<StepError>),
}

struct ShortCall<'a> {
    schedule: &'a Schedule,
    args: &'a CollArgs,
    buffers: [RawBuf; 3],
    sequence: u64,
    /// How many more polls may find nothing.
    patience: usize,
}

impl ShortCall<'_> {
    #[inline(always)]
    fn range(&self, local: &LocalOperand, count: usize) -> RawBuf {
        local.shifted(self.buffers[local.buffer].part(local.offset, count * local.width), self.args)
    }

    /// Waits for the step's message from a peer, and returns its bytes.
    #[inline(always)]
    fn await_message(
        &mut self,
        from: &RemoteOperand,
        count: usize,
        links: &mut Links,
    ) -> Result<RawBuf, ShortStop> {
        let (link, resources) = links.get_shm(from.link).ok_or(ShortStop::Blocked)?;
        let match_info = step_match_info(from.class, self.sequence, from.step_signature);
        loop {
            match link.poll_short(resources, match_info, count * from.width) {
                ShortPoll::Ready(bytes) => return Ok(bytes),
                ShortPoll::Empty if self.patience > 0 => self.patience -= 1,
                ShortPoll::Empty | ShortPoll::Declined => return Err(ShortStop::Blocked),
            }
        }
    }

    #[inline(always)]
    fn run_step(
        &mut self,
        step: &BoundStep,
        sources: &mut Vec<Source>,
        links: &mut Links,
    ) -> Result<(), ShortStop> {
        let count = step.count;
        let consume = |from: &RemoteOperand, links: &mut Links| {
            links.get_shm(from.link).expect("the message came by this link").0.consume_short();
        };
        match &step.kind {
            StepKind::Send { from, to } => {
                let (link, resources) = links.get_shm(to.link).ok_or(ShortStop::Blocked)?;
                let match_info = step_match_info(to.class, self.sequence, to.step_signature);
                // SAFETY: the range is in the call's buffers.
                let is_sent =
                    unsafe { link.send_short(resources, match_info, self.range(from, count)) };
                return is_sent.then_some(()).ok_or(ShortStop::Blocked);
            }
            StepKind::Receive { from, to } => {
                let target = self.range(to, count);
                let message = self.await_message(from, count, links)?;
                // SAFETY: the target is in the call's buffers, and the message is not yet consumed.
                unsafe { target.copy_from(message) };
                consume(from, links);
            }
            // SAFETY: both ranges are in the call's buffers.
            StepKind::Copy { from, to } => unsafe {
                self.range(to, count).copy_from(self.range(from, count))
            },
            StepKind::Scale { .. } => return Err(ShortStop::Blocked),
            StepKind::Reduce { inputs, to, divisor } => {
                let target = self.range(to, count);
                sources.clear();
                for input in inputs {
                    let (bytes, wide) = match input {
                        BoundOperand::Local(from) => (self.range(from, count), from.wide),
                        BoundOperand::Remote(from) => {
                            (self.await_message(from, count, links)?, from.wide)
                        }
                    };
                    sources.push(Source { ptr: bytes.start(), wide });
                }
                combine(self.schedule, self.args.combine, sources, (target, to), count, *divisor)
                    .map_err(|error| ShortStop::Failed(Box::new(error)))?;
                for input in inputs {
                    if let BoundOperand::Remote(from) = input {
                        consume(from, links);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Execution {
    /// Runs a [short](Schedule::is_short) call as the next call, and gives up after `patience`
    /// polls have found nothing. If it stops early, it returns the step at which it did.
    #[inline(always)]
    pub(crate) fn run_short(
        &mut self,
        schedule: &Schedule,
        args: &CollArgs,
        patience: usize,
        links: &mut Links,
    ) -> Result<(), (usize, ShortStop)> {
        let [input, output] = schedule.buffer_bytes;
        let scratch = if schedule.scratch_bytes > 0 { self.scratch.all() } else { RawBuf::EMPTY };
        let buffers = [RawBuf::new(args.input, input), RawBuf::new(args.output, output), scratch];
        let mut call = ShortCall { schedule, args, buffers, sequence: self.sequence + 1, patience };
        for (index, step) in schedule.steps.iter().enumerate() {
            call.run_step(step, &mut self.sources, links).map_err(|stop| (index, stop))?;
        }
        self.sequence += 1;
        Ok(())
    }

    /// Counts the first `steps` of a sequential call that has just started as done.
    pub(crate) fn skip_steps(&mut self, steps: usize) {
        self.cursors[..steps].fill(StepCursor { round: 1, done: 1, offset: 0 });
        self.steps_at_oldest -= steps;
        self.next = Some(steps);
    }
}
