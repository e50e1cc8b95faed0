//! Reductions that pass through the nearest cache a tile at a time, on their way to two places or
//! past the other caches.

use std::mem::MaybeUninit;

use oxccl_link::{Link, Links, MAX_REDUCED_ELEMENT, NonTemporal, RawBuf};

use super::{Run, Stop};
use crate::program::{Program, Work};

const TILE_BYTES: usize = MAX_REDUCED_ELEMENT;

#[repr(align(64))]
struct Tile([MaybeUninit<u8>; TILE_BYTES]);

impl Run {
    /// Combines some of the `count` gathered elements by the op's shortcuts, and returns how many.
    #[inline(never)]
    pub(super) fn combine_by_shortcut(
        &mut self,
        program: &Program,
        index: usize,
        target: RawBuf,
        count: usize,
        links: &mut Links,
    ) -> Result<usize, Stop> {
        let op = &program.ops[index];
        let Work::Reduce { to, divisor, .. } = &op.work else { unreachable!("it is a reduction") };
        let own = self.cursors[index];
        if let Some(send) = op.shortcuts.relay
            && let Work::Send { to: remote, .. } = &program.ops[send].work
            && self.cursors[send].round == own.round
            && self.cursors[send].offset == own.offset * to.width
            && self.has_turn(program, send)
            && let replaces = op.remotes().any(|it| (it.link, it.wide) == (remote.link, to.wide))
            && let (Link::Shm(link), commons) = links.get(remote.link)
            && let Some(frame) = link.reserve_send(commons, count * to.width, to.width, replaces)
        {
            let bytes = frame.size();
            self.combine_in_tiles(program, index, target, bytes / to.width, Some(frame))?;
            // The next rank cannot tell whether a buffer that this one read was still on loan.
            for from in op.remotes() {
                if let (Link::Shm(link), _) = links.get(from.link) {
                    link.confirm_viewed().map_err(|fault| Stop::Link(from.link, fault))?;
                }
            }
            let (Link::Shm(link), commons) = links.get(remote.link) else {
                unreachable!("the link has just given a vacancy")
            };
            link.commit_send(commons, self.label(remote), bytes);
            self.cursors[send].offset += bytes;
            return Ok(bytes / to.width);
        }
        // A result that was not relayed is about to be read by its send.
        match op.shortcuts.is_uncached && op.shortcuts.relay.is_none() {
            true => self.combine_in_tiles(program, index, target, count, None)?,
            false => self.combine(program, (target, to), count, *divisor)?,
        }
        Ok(count)
    }

    /// Combines `count` gathered elements into `frame` or else onto the stack, and copies each
    /// tile from there to `target`.
    fn combine_in_tiles(
        &mut self,
        program: &Program,
        index: usize,
        target: RawBuf,
        count: usize,
        frame: Option<RawBuf>,
    ) -> Result<(), Stop> {
        let op = &program.ops[index];
        let Work::Reduce { inputs, to, divisor } = &op.work else {
            unreachable!("it is a reduction")
        };
        let (mut tile, step) = (Tile([MaybeUninit::uninit(); _]), TILE_BYTES / to.width);
        let uncached = op.shortcuts.is_uncached.then(|| NonTemporal);
        for start in (0..count).step_by(step) {
            let (len, at) = (step.min(count - start), start * to.width);
            let own = RawBuf::new(tile.0.as_mut_ptr().cast(), TILE_BYTES);
            let result = frame.map_or(own, |frame| frame.skip(at)).first(len * to.width);
            self.combine(program, (result, to), len, *divisor)?;
            // SAFETY: the result was just written. Later tiles read none of this part of the
            // target, even if that is a source.
            unsafe { target.skip(at).copy_with(result, uncached.as_ref()) };
            for (source, input) in self.sources.iter_mut().zip(inputs) {
                source.ptr = source.ptr.wrapping_add(len * input.width());
            }
        }
        Ok(())
    }
}
