//! What each kind of op does with memory.
//!
//! A job's submitter promised that its buffers are as long as its call says, and every range here
//! is checked to lie inside them.

use oxccl_abi::ROUNDS_IN_FLIGHT;
use oxccl_link::{Link, LinkError, Links, MatchInfo, NonTemporal, Outgoing, RawBuf};
use oxccl_reduce::{Source, Target};

use super::{Cursor, Run, Stop};
use crate::program::{INPUT, Input, Local, Program, Remote, StepKey, Work, step_label};

impl Run {
    /// The `len` elements of an operand in one round.
    #[inline]
    fn range(&self, local: &Local, round: usize, len: usize) -> RawBuf {
        let moved = (round & local.round_mask).wrapping_mul(local.stride);
        self.buffers[local.buffer].part(local.offset + moved, len * local.width)
    }

    #[inline]
    pub(super) fn label(&self, remote: &Remote) -> MatchInfo {
        step_label(self.sequence, remote.signature)
    }

    /// Works on the `len` elements of an op's present round. True once they are all behind it.
    #[inline(always)]
    pub(super) fn work(
        &mut self,
        program: &Program,
        index: usize,
        len: usize,
        links: &mut Links,
    ) -> Result<bool, Stop> {
        let (round, shortcuts) = (self.cursors[index].round, &program.ops[index].shortcuts);
        match &program.ops[index].work {
            Work::Send { from, to } => self.send(program, index, from, to, len, links),
            Work::Receive { from, to } => {
                self.receive(program, index, from, self.range(to, round, len), links)
            }
            Work::Reduce { inputs, to, divisor } => {
                while let Some(mut count) = self.gather(program, index, inputs, len, links)? {
                    let Cursor { offset, .. } = self.cursors[index];
                    let target = self.range(to, round, len).skip(offset * to.width);
                    if shortcuts.relay.is_some() || shortcuts.is_uncached {
                        count = self.combine_by_shortcut(program, index, target, count, links)?;
                    } else {
                        self.combine(program, (target, to), count, *divisor)?;
                    }
                    for input in inputs {
                        if let Input::Remote(from) = input {
                            let (link, commons) = links.get(from.link);
                            link.consume(commons, count * from.width)
                                .map_err(|f| Stop::Link(from.link, f))?;
                        }
                    }
                    self.cursors[index].offset += count;
                    if offset + count == len {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
            Work::Copy { from, to } => {
                let (source, target) = (self.range(from, round, len), self.range(to, round, len));
                // SAFETY: no other op touches the target in this round. An uncached copy is between
                // two buffers of a call that is not in place.
                unsafe {
                    target.copy_with(source, shortcuts.is_uncached.then(|| NonTemporal).as_ref())
                };
                Ok(true)
            }
            Work::Scale { from, to } => {
                let kernel = program.kernel.as_ref().expect("a scaled sum has a kernel");
                let (source, target) = (self.range(from, round, len), self.range(to, round, len));
                // SAFETY: both ranges have `len` elements, and a valid plan has them the same or
                // disjoint.
                unsafe { kernel.scale(target.start(), source.start(), len, self.job.factor) };
                Ok(true)
            }
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        program: &Program,
        index: usize,
        from: &Local,
        to: &Remote,
        len: usize,
        links: &mut Links,
    ) -> Result<bool, Stop> {
        let (link, commons) = links.get(to.link);
        let Cursor { round, offset, .. } = self.cursors[index];
        // The reduction before it may have relayed all of the round.
        if offset > 0 && offset == len * to.width {
            return Ok(true);
        }
        let mut outgoing = Outgoing {
            match_info: self.label(to),
            bytes: self.range(from, round, len).skip(offset),
            protocol: program.choice.protocol,
            granule: if program.reduces { to.width } else { 1 },
            message_size: program.ops[index].count * to.width,
            pattern: program.ops[index].shortcuts.flow,
            is_result: from.buffer != INPUT,
        };
        let due = &mut self.dues[index][round % ROUNDS_IN_FLIGHT];
        loop {
            // SAFETY: no op writes the range, nor does the call end, until
            // this round is complete, which waits for `due`.
            let sent = unsafe { link.send(commons, &outgoing, due) };
            let Some(sent) = sent.map_err(|f| Stop::Link(to.link, f))? else { return Ok(false) };
            if sent == outgoing.bytes.size() {
                return Ok(true);
            }
            self.cursors[index].offset += sent;
            outgoing.bytes = outgoing.bytes.skip(sent);
        }
    }

    /// Whether the next frame from a peer has come. It must be of this call, and fit in `room`.
    #[inline(always)]
    fn expect(
        &self,
        program: &Program,
        from: &Remote,
        room: usize,
        links: &mut Links,
    ) -> Result<bool, Stop> {
        let (link, commons) = links.get(from.link);
        let Some(head) = link.peek(commons).map_err(|f| Stop::Link(from.link, f))? else {
            return Ok(false);
        };
        if head.match_info != self.label(from) {
            let expected = StepKey::within(from.signature, program.signature);
            return Err(Stop::Foreign { link: from.link, label: head.match_info, expected });
        }
        let whole = !program.reduces || head.len == room || head.len.is_multiple_of(from.width);
        if head.len > room || !whole {
            return Err(Stop::Link(
                from.link,
                LinkError::new("their plans cut a message differently"),
            ));
        }
        Ok(true)
    }

    #[inline(always)]
    fn receive(
        &mut self,
        program: &Program,
        index: usize,
        from: &Remote,
        to: RawBuf,
        links: &mut Links,
    ) -> Result<bool, Stop> {
        while let target = to.skip(self.cursors[index].offset)
            && self.expect(program, from, target.size(), links)?
        {
            let (link, commons) = links.get(from.link);
            // SAFETY: no other op touches the range until this round is complete.
            let read = unsafe {
                match link {
                    Link::Shm(link) if program.ops[index].shortcuts.is_uncached => {
                        link.read::<true>(commons, target).map(Some)
                    }
                    _ => link.read(commons, target),
                }
            };
            let Some(read) = read.map_err(|f| Stop::Link(from.link, f))? else { break };
            self.cursors[index].offset += read;
            if read == target.size() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Points `sources` at the next elements of each input, and returns how many all of them have.
    #[inline(always)]
    fn gather(
        &mut self,
        program: &Program,
        index: usize,
        inputs: &[Input],
        len: usize,
        links: &mut Links,
    ) -> Result<Option<usize>, Stop> {
        let Cursor { round, offset, .. } = self.cursors[index];
        let (mut count, mut complete) = (len - offset, true);
        self.sources.clear();
        for input in inputs {
            let source = match input {
                Input::Local(from) => Source {
                    ptr: self.range(from, round, len).skip(offset * from.width).start(),
                    wide: from.wide,
                },
                Input::Remote(from) => {
                    let has_come =
                        self.expect(program, from, (len - offset) * from.width, links)?;
                    let (link, commons) = links.get(from.link);
                    let view = if has_come { link.view(commons, from.width) } else { Ok(None) };
                    // The other inputs are still polled, so that they all arrive at once.
                    let Some(bytes) = view.map_err(|f| Stop::Link(from.link, f))? else {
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

    #[inline(always)]
    pub(super) fn combine(
        &self,
        program: &Program,
        (target, to): (RawBuf, &Local),
        count: usize,
        divisor: Option<u32>,
    ) -> Result<(), Stop> {
        let target = Target { ptr: target.first(count * to.width).start(), wide: to.wide };
        // SAFETY: each source has `count` elements, and the target is one of them or none's. A
        // user's operator is valid until its job ends.
        unsafe {
            match (&program.kernel, self.job.combine) {
                (Some(kernel), _) => kernel.reduce(target, &self.sources, count, divisor),
                (None, Some(combine))
                    if combine.as_ref().combine(target.ptr, &self.sources, count) => {}
                (None, _) => return Err(Stop::Panicked),
            }
        }
        Ok(())
    }
}
