//! What each kind of step does with memory.
//!
//! The submitter of a call guarantees that its buffers are as long as the call says, and every
//! range here is checked to lie inside them, before any shift of its block.

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{Link, Links, MatchInfo, Multicast, Outgoing, RawBuf};
use oxccl_reduce::Source;
use oxccl_select::Label;

use super::{Execution, StepCursor, StepError, tiles::combine};
use crate::schedule::{
    BoundOperand, INPUT, LocalOperand, RemoteOperand, Schedule, StepKey, StepKind, step_match_info,
};

impl Execution {
    /// The `len` elements of an operand in one round.
    #[inline]
    pub(super) fn range(&self, local: &LocalOperand, round: usize, len: usize) -> RawBuf {
        let moved = (round & local.round_mask).wrapping_mul(local.stride);
        let range = self.buffers[local.buffer].part(local.offset + moved, len * local.width);
        local.shifted(range, &self.args)
    }

    #[inline]
    pub(super) fn match_info(&self, remote: &RemoteOperand) -> MatchInfo {
        step_match_info(remote.class, self.sequence, remote.step_signature)
    }

    /// Works on the `len` elements of a step's current round. Returns true once all are finished.
    #[inline(always)]
    pub(super) fn work(
        &mut self,
        schedule: &Schedule,
        index: usize,
        len: usize,
        links: &mut Links,
    ) -> Result<bool, StepError> {
        let round = self.cursors[index].round;
        match &schedule.steps[index].kind {
            StepKind::Send { from, to } => self.send(schedule, index, from, to, len, links),
            StepKind::Receive { from, to } => {
                self.receive(schedule, index, from, self.range(to, round, len), links)
            }
            StepKind::Reduce { inputs, to, divisor } => {
                // Reduce as many elements as every input has ready, straight from where the frames
                // lie, and then consume those bytes of the frames.
                while let Some(mut count) =
                    self.collect_sources(schedule, index, inputs, len, links)?
                {
                    let StepCursor { offset, .. } = self.cursors[index];
                    let target = self.range(to, round, len).skip(offset * to.width);
                    // A short reduction gains nothing by a fast path.
                    if len * to.width > BUFFERED_BYTES {
                        count = self.combine_and_send(schedule, index, target, count, links)?;
                    } else {
                        let sources = &self.sources;
                        combine(
                            schedule,
                            self.args.combine,
                            sources,
                            (target, to),
                            count,
                            *divisor,
                        )?;
                    }
                    for input in inputs {
                        if let BoundOperand::Remote(from) = input {
                            let (link, resources) = links.get(from.link);
                            link.consume(resources, count * from.width)
                                .map_err(|error| StepError::Link(from.link, error))?;
                        }
                    }
                    self.cursors[index].offset += count;
                    if offset + count == len {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
            StepKind::Copy { from, to } => {
                let source = self.range(from, round, len);
                let target = self.range(to, round, len);
                // SAFETY: no other step touches the target in this round. A non-temporal copy is
                // between two buffers of a call that is not in place.
                unsafe {
                    links.resources.copy(
                        target,
                        source,
                        schedule.is_non_temporal(index),
                        &mut self.copy_tuner,
                    )
                };
                Ok(true)
            }
            StepKind::Scale { from, to } => {
                let kernel = schedule.kernel.as_ref().expect("a scaled sum has a kernel");
                let source = self.range(from, round, len);
                let target = self.range(to, round, len);
                // SAFETY: both ranges have `len` elements, and a valid plan has them the same or
                // disjoint.
                unsafe { kernel.scale(target.start(), source.start(), len, self.args.factor) };
                Ok(true)
            }
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        schedule: &Schedule,
        index: usize,
        from: &LocalOperand,
        to: &RemoteOperand,
        len: usize,
        links: &mut Links,
    ) -> Result<bool, StepError> {
        let (link, resources) = links.get(to.link);
        let StepCursor { round, offset, .. } = self.cursors[index];
        // The reduction before this step may have sent the whole round already.
        if offset > 0 && offset == len * to.width {
            return Ok(true);
        }
        let fast_paths = &schedule.steps[index].fast_paths;
        let mut outgoing = Outgoing {
            match_info: self.match_info(to),
            bytes: self.range(from, round, len).skip(offset),
            protocol: schedule.choice.protocol,
            granule: if schedule.reduces { to.width } else { 1 },
            total_bytes: schedule.steps[index].count * to.width,
            pattern: fast_paths.pattern,
            is_result: from.buffer != INPUT,
            is_granting: fast_paths.reply.is_some()
                && matches!(link, Link::Shm(link) if link.has_grant()),
        };
        let completion = &mut self.completions[schedule.completion_of(index, round)];
        loop {
            // SAFETY: no step writes the range, and the call does not end, until this round is
            // complete, which waits for `completion`.
            let sent = unsafe {
                match (&mut *link, fast_paths.multicast) {
                    (Link::Shm(link), Some((message, readers))) => {
                        let position = round.wrapping_mul(schedule.chunk) * to.width
                            + self.cursors[index].offset;
                        let multicast = Multicast { message, position, readers };
                        link.send_multicast(resources, &outgoing, multicast, completion)
                    }
                    _ => link.send(resources, &outgoing, completion),
                }
            };
            let Some(sent) = sent.map_err(|error| StepError::Link(to.link, error))? else {
                return Ok(false);
            };
            if sent == outgoing.bytes.size() {
                return Ok(true);
            }
            self.cursors[index].offset += sent;
            outgoing.bytes = outgoing.bytes.skip(sent);
        }
    }

    /// Whether the next frame from a peer has arrived. It must be of this step, and fit in `room`.
    #[inline(always)]
    fn has_frame(
        &self,
        schedule: &Schedule,
        from: &RemoteOperand,
        room: usize,
        links: &mut Links,
    ) -> Result<bool, StepError> {
        let (link, resources) = links.get(from.link);
        let Some(head) = link.peek(resources).map_err(|error| StepError::Link(from.link, error))?
        else {
            return Ok(false);
        };
        let MatchInfo { kind, sequence, signature } = head.match_info;
        if (sequence, signature) != (self.sequence, from.step_signature)
            || !Label::classes_match(kind as u8, from.class)
        {
            let expected = StepKey::within(from.step_signature, schedule.call_signature);
            return Err(StepError::WrongFrame {
                link: from.link,
                match_info: head.match_info,
                expected,
            });
        }
        let is_whole = !schedule.reduces || head.len == room || head.len.is_multiple_of(from.width);
        if head.len > room || !is_whole {
            return Err(StepError::WrongChunk { link: from.link, sent: head.len, room });
        }
        Ok(true)
    }

    #[inline(always)]
    fn receive(
        &mut self,
        schedule: &Schedule,
        index: usize,
        from: &RemoteOperand,
        to: RawBuf,
        links: &mut Links,
    ) -> Result<bool, StepError> {
        while let target = to.skip(self.cursors[index].offset)
            && self.has_frame(schedule, from, target.size(), links)?
        {
            let (link, resources) = links.get(from.link);
            // SAFETY: no other step touches the range until this round is complete.
            let read = unsafe {
                match link {
                    Link::Shm(link) if schedule.is_non_temporal(index) => {
                        link.read::<true>(resources, target).map(Some)
                    }
                    _ => link.read(resources, target),
                }
            };
            let Some(read) = read.map_err(|error| StepError::Link(from.link, error))? else {
                break;
            };
            self.cursors[index].offset += read;
            if read == target.size() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Points `sources` at the next elements of each input, and returns how many all of them have.
    #[inline(always)]
    fn collect_sources(
        &mut self,
        schedule: &Schedule,
        index: usize,
        inputs: &[BoundOperand],
        len: usize,
        links: &mut Links,
    ) -> Result<Option<usize>, StepError> {
        let StepCursor { round, offset, .. } = self.cursors[index];
        let mut count = len - offset;
        let mut complete = true;
        self.sources.clear();
        for input in inputs {
            let source = match input {
                BoundOperand::Local(from) => Source {
                    ptr: self.range(from, round, len).skip(offset * from.width).start(),
                    wide: from.wide,
                },
                BoundOperand::Remote(from) => {
                    let has_arrived =
                        self.has_frame(schedule, from, (len - offset) * from.width, links)?;
                    let (link, resources) = links.get(from.link);
                    let view =
                        if has_arrived { link.view(resources, from.width) } else { Ok(None) };
                    // Still poll the other inputs, so that they all arrive in parallel.
                    let Some(bytes) = view.map_err(|error| StepError::Link(from.link, error))?
                    else {
                        complete = false;
                        continue;
                    };
                    if bytes.size() < count * from.width {
                        count = bytes.size() / from.width;
                    }
                    Source { ptr: bytes.start(), wide: from.wide }
                }
            };
            self.sources.push(source);
        }
        Ok(complete.then_some(count))
    }
}
