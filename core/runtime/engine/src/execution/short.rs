//! Runs a short call over shared memory in one go, with none of an execution's bookkeeping.
//!
//! Every step is one whole frame or one local operation, in the plan's order. At the first step
//! that cannot finish soon, the call becomes an ordinary execution that resumes at that step.

use oxccl_link::{LinkResources, Links, RawBuf, ShmLink, ShortFrame, ShortPoll};
use oxccl_reduce::{Kernel, Source};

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

#[derive(Clone, Copy)]
struct ShortCall<'a> {
    schedule: &'a Schedule,
    args: &'a CollArgs,
    buffers: &'a [RawBuf; 3],
    sequence: u64,
    /// How many polls for one message may find nothing.
    patience: usize,
}

impl ShortCall<'_> {
    #[inline(always)]
    fn range(self, local: &LocalOperand, count: usize) -> RawBuf {
        local.shifted(self.buffers[local.buffer].part(local.offset, count * local.width), self.args)
    }

    /// Waits for the step's message from a peer, and returns the message with its link.
    #[inline(always)]
    fn await_message<'l>(
        self,
        from: &RemoteOperand,
        count: usize,
        links: &'l mut Links,
    ) -> Result<(&'l mut ShmLink, ShortFrame, &'l mut LinkResources), ShortStop> {
        let (link, resources) = links.get_shm(from.link).ok_or(ShortStop::Blocked)?;
        let match_info = step_match_info(from.class, self.sequence, from.step_signature);
        let mut patience = self.patience;
        loop {
            match link.poll_short(resources, match_info, count * from.width) {
                ShortPoll::Ready(frame) => return Ok((link, frame, resources)),
                ShortPoll::Empty if patience > 0 => patience -= 1,
                ShortPoll::Empty | ShortPoll::Declined => return Err(ShortStop::Blocked),
            }
        }
    }

    /// Returns how many steps it has done, from the step at `index`.
    ///
    /// Work before a wait overlaps with the message's way between the cores, and work after the
    /// wait does not. So each step first does all that needs no message.
    #[inline(always)]
    fn run_step(
        self,
        (index, step): (usize, &BoundStep),
        sources: &mut Vec<Source>,
        links: &mut Links,
    ) -> Result<usize, ShortStop> {
        let count = step.count;
        match &step.kind {
            StepKind::Send { from, to } => {
                let (link, resources) = links.get_shm(to.link).ok_or(ShortStop::Blocked)?;
                let match_info = step_match_info(to.class, self.sequence, to.step_signature);
                // SAFETY: the range is in the call's buffers.
                let is_sent =
                    unsafe { link.send_short(resources, match_info, self.range(from, count)) };
                return is_sent.then_some(1).ok_or(ShortStop::Blocked);
            }
            StepKind::Receive { from, to } => {
                let target = self.range(to, count);
                let (link, frame, _) = self.await_message(from, count, links)?;
                // SAFETY: the target is in the call's buffers, and the message is not yet consumed.
                unsafe { target.copy_from(frame.bytes) };
                link.consume_short(frame);
            }
            // SAFETY: both ranges are in the call's buffers.
            StepKind::Copy { from, to } => unsafe {
                self.range(to, count).copy_from(self.range(from, count))
            },
            StepKind::Scale { .. } => return Err(ShortStop::Blocked),
            StepKind::Reduce { inputs, to, divisor } => {
                use BoundOperand::{Local, Remote};
                let ([Local(own), Remote(from)] | [Remote(from), Local(own)], Some(kernel), None) =
                    (&inputs[..], &self.schedule.kernel, divisor)
                else {
                    return self
                        .reduce_any(inputs, (to, *divisor), count, sources, links)
                        .map(|()| 1);
                };
                // Built-in operators commute, so the order of the two sources does not matter.
                let (target, terms) = (self.range(to, count), self.range(own, count));
                if step.fast_paths.returns_result
                    && self.reduce_and_return(index, (kernel, from), [target, terms], links)?
                {
                    return Ok(2);
                }
                let pair = kernel.prepare_pair(to.wide, [own.wide, from.wide]);
                let (link, frame, _) = self.await_message(from, count, links)?;
                // SAFETY: all three have `count` elements, the message is not yet consumed, and a
                // valid plan has the target and the terms the same or disjoint.
                unsafe { pair.run(target.start(), [terms.start(), frame.bytes.start()], count) };
                link.consume_short(frame);
            }
        }
        Ok(1)
    }

    /// Does the reduction at `index` and the send after it, by writing the result over the message
    /// too, and sending that back. Returns false if the message cannot be sent back.
    #[inline(never)]
    fn reduce_and_return(
        self,
        index: usize,
        (kernel, from): (&Kernel, &RemoteOperand),
        [target, terms]: [RawBuf; 2],
        links: &mut Links,
    ) -> Result<bool, ShortStop> {
        let send = &self.schedule.steps[index + 1];
        let to = send.remotes().next().expect("a send has a peer");
        let match_info = step_match_info(to.class, self.sequence, to.step_signature);
        let (link, frame, resources) = self.await_message(from, send.count, links)?;
        let Some(message) = link.returnable(resources, frame).map(RawBuf::start) else {
            return Ok(false);
        };
        // SAFETY: all three have the step's elements, this rank holds the message's buffer, and a
        // valid plan has the target and the terms the same or disjoint.
        unsafe {
            kernel.reduce_twice([message, target.start()], [terms.start(), message], send.count)
        };
        link.return_short(resources, match_info, frame);
        Ok(true)
    }

    /// A reduction with any inputs and operator.
    #[inline(never)]
    fn reduce_any(
        self,
        inputs: &[BoundOperand],
        (to, divisor): (&LocalOperand, Option<u32>),
        count: usize,
        sources: &mut Vec<Source>,
        links: &mut Links,
    ) -> Result<(), ShortStop> {
        let target = self.range(to, count);
        sources.clear();
        for input in inputs {
            let (bytes, wide) = match input {
                BoundOperand::Local(from) => (self.range(from, count), from.wide),
                BoundOperand::Remote(from) => {
                    (self.await_message(from, count, links)?.1.bytes, from.wide)
                }
            };
            sources.push(Source { ptr: bytes.start(), wide });
        }
        combine(self.schedule, self.args.combine, sources, (target, to), count, divisor)
            .map_err(|error| ShortStop::Failed(Box::new(error)))?;
        for input in inputs {
            if let BoundOperand::Remote(from) = input {
                let Ok((link, frame, _)) = self.await_message(from, count, links) else {
                    unreachable!("the message has arrived")
                };
                link.consume_short(frame);
            }
        }
        Ok(())
    }
}

impl Execution {
    /// Runs a [short](Schedule::is_short) call as the next call, and gives up once `patience`
    /// polls for a message have found nothing. If it stops early, it returns the step at which it
    /// did.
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
        let buffers = &[RawBuf::new(args.input, input), RawBuf::new(args.output, output), scratch];
        let call = ShortCall { schedule, args, buffers, sequence: self.sequence + 1, patience };
        let mut index = 0;
        while let Some(step) = schedule.steps.get(index) {
            index += call
                .run_step((index, step), &mut self.sources, links)
                .map_err(|stop| (index, stop))?;
        }
        self.sequence += 1;
        Ok(())
    }

    /// Counts the first `steps` of a short call that has just started as done.
    pub(crate) fn skip_steps(&mut self, schedule: &Schedule, steps: usize) {
        self.cursors[..steps].fill(StepCursor { round: 1, done: 1, offset: 0 });
        self.steps_at_oldest -= steps;
        if schedule.is_sequential {
            self.next = Some(steps);
            return;
        }
        for (turn, users) in self.turns.iter_mut().zip(&schedule.queues) {
            *turn = users.iter().position(|&user| user >= steps).unwrap_or(0);
        }
        (steps..schedule.steps.len()).for_each(|index| self.mark_runnable(index));
    }
}
