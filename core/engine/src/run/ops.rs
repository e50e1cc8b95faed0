//! What each kind of op does with memory.
//!
//! Every pointer here comes from a plan that was validated against the call's counts, and from
//! buffers that the job's submitter promised are that long.

use oxccl_abi::ROUNDS_IN_FLIGHT;
use oxccl_reduce::{Source, Target};

use super::{Cursor, Run, Stop};
use crate::{
    cpu::Uncached,
    frame::{Label, StepKey},
    link::{Fault, Link, Links, Outgoing},
    program::{INPUT, Input, Local, Program, Remote, Work},
};

impl Run {
    #[inline]
    fn address(&self, local: &Local, round: usize) -> *mut u8 {
        let moved = (round & local.round_mask).wrapping_mul(local.stride);
        self.buffers[local.buffer].wrapping_add(local.offset + moved)
    }

    #[inline]
    pub(super) fn label(&self, remote: &Remote) -> Label {
        Label::of_step(self.sequence, remote.signature)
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
            Work::Send { from, to } => self.send(program, index, from, to, len * to.width, links),
            Work::Receive { from, to } => {
                self.receive(program, index, from, to, len * to.width, links)
            }
            Work::Reduce { inputs, to, divisor } => {
                while let Some(mut count) = self.gather(program, index, inputs, len, links)? {
                    let Cursor { offset, .. } = self.cursors[index];
                    let ptr = self.address(to, round).wrapping_add(offset * to.width);
                    let target = Target { ptr, wide: to.wide };
                    if shortcuts.relay.is_some() || shortcuts.is_uncached {
                        count = self.combine_by_shortcut(program, index, target, count, links)?;
                    } else {
                        self.combine(program, target, count, *divisor)?;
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
                let (source, target) = (self.address(from, round), self.address(to, round));
                // SAFETY: both ranges are in bounds; see the module's comment. An uncached copy is
                // between two buffers of a call that is not in place.
                unsafe {
                    match shortcuts.is_uncached {
                        true => Uncached.copy(target, source, len * to.width),
                        false => oxccl_reduce::copy(target, source, len * to.width),
                    }
                }
                Ok(true)
            }
            Work::Scale { from, to } => {
                let kernel = program.kernel.as_ref().expect("a scaled sum has a kernel");
                // SAFETY: both ranges are in bounds, and the same or disjoint.
                unsafe {
                    kernel.scale(
                        self.address(to, round),
                        self.address(from, round),
                        len,
                        self.job.factor,
                    )
                };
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
        bytes: usize,
        links: &mut Links,
    ) -> Result<bool, Stop> {
        let (link, commons) = links.get(to.link);
        let Cursor { round, offset, .. } = self.cursors[index];
        // The reduction before it may have relayed all of the round.
        if offset > 0 && offset == bytes {
            return Ok(true);
        }
        let mut outgoing = Outgoing {
            label: self.label(to),
            address: self.address(from, round).wrapping_add(offset),
            len: bytes - offset,
            protocol: program.choice.protocol,
            granule: if program.reduces { to.width } else { 1 },
            whole: program.ops[index].count * to.width,
            flow: program.ops[index].shortcuts.flow,
            is_result: from.buffer != INPUT,
        };
        let due = &mut self.dues[index][round % ROUNDS_IN_FLIGHT];
        loop {
            // SAFETY: the range is in bounds, and no op writes it, nor does the call end, until
            // this round is complete, which waits for `due`.
            let sent = unsafe { link.send(commons, &outgoing, due) };
            let Some(sent) = sent.map_err(|f| Stop::Link(to.link, f))? else { return Ok(false) };
            if sent == outgoing.len {
                return Ok(true);
            }
            self.cursors[index].offset += sent;
            outgoing.address = outgoing.address.wrapping_add(sent);
            outgoing.len -= sent;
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
        if head.label != self.label(from) {
            let expected = StepKey::within(from.signature, program.signature);
            return Err(Stop::Foreign { link: from.link, label: head.label, expected });
        }
        let whole = !program.reduces || head.len == room || head.len.is_multiple_of(from.width);
        if head.len > room || !whole {
            return Err(Stop::Link(from.link, Fault::new("their plans cut a message differently")));
        }
        Ok(true)
    }

    #[inline(always)]
    fn receive(
        &mut self,
        program: &Program,
        index: usize,
        from: &Remote,
        to: &Local,
        bytes: usize,
        links: &mut Links,
    ) -> Result<bool, Stop> {
        while self.expect(program, from, bytes - self.cursors[index].offset, links)? {
            let Cursor { round, offset, .. } = self.cursors[index];
            let (link, commons) = links.get(from.link);
            let target = self.address(to, round).wrapping_add(offset);
            // SAFETY: the frame fits in the rest of the range, which no other op touches until
            // this round is complete.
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
            if offset + read == bytes {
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
                    ptr: self.address(from, round).wrapping_add(offset * from.width),
                    wide: from.wide,
                },
                Input::Remote(from) => {
                    let has_come =
                        self.expect(program, from, (len - offset) * from.width, links)?;
                    let (link, commons) = links.get(from.link);
                    let view = if has_come { link.view(commons, from.width) } else { Ok(None) };
                    // The other inputs are still polled, so that they all arrive at once.
                    let Some((ptr, bytes)) = view.map_err(|f| Stop::Link(from.link, f))? else {
                        complete = false;
                        continue;
                    };
                    if bytes < count * from.width {
                        count = bytes / from.width;
                    }
                    Source { ptr, wide: from.wide }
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
        target: Target,
        count: usize,
        divisor: Option<u32>,
    ) -> Result<(), Stop> {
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
