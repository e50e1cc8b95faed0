//! Reductions that go through the first-level cache a tile at a time, because their result goes to
//! two places or is written with non-temporal stores.

use std::mem::MaybeUninit;

use oxccl_link::{Link, Links, MAX_REDUCED_ELEMENT, NonTemporal, RawBuf};

use super::{Execution, StepError};
use crate::schedule::{Schedule, StepKind};

const TILE_BYTES: usize = MAX_REDUCED_ELEMENT;

#[repr(align(64))]
struct Tile([MaybeUninit<u8>; TILE_BYTES]);

impl Execution {
    /// Combines some of the `count` collected elements by the step's fast paths, and returns how
    /// many.
    #[inline(never)]
    pub(super) fn combine_by_fast_path(
        &mut self,
        schedule: &Schedule,
        index: usize,
        target: RawBuf,
        count: usize,
        links: &mut Links,
    ) -> Result<usize, StepError> {
        let step = &schedule.steps[index];
        let StepKind::Reduce { to, divisor, .. } = &step.kind else {
            unreachable!("it is a reduction")
        };
        let own = self.cursors[index];

        // Reduce straight into the outgoing frame, if the send has kept pace with the reduction.
        if let Some(send) = step.fast_paths.fused_send
            && let StepKind::Send { to: remote, .. } = &schedule.steps[send].kind
            && self.cursors[send].round == own.round
            && self.cursors[send].offset == own.offset * to.width
            && self.has_turn(schedule, send)
            && let overwrites_input =
                step.remotes().any(|it| (it.link, it.wide) == (remote.link, to.wide))
            && let (Link::Shm(link), resources) = links.get(remote.link)
            && let Some(frame) =
                link.reserve_send(resources, count * to.width, to.width, overwrites_input)
        {
            let bytes = frame.size();
            self.combine_in_tiles(schedule, index, target, bytes / to.width, Some(frame))?;
            // Check the inputs here: the next rank cannot tell whether their senders had aborted.
            for from in step.remotes() {
                if let (Link::Shm(link), _) = links.get(from.link) {
                    link.confirm_viewed().map_err(|error| StepError::Link(from.link, error))?;
                }
            }
            let (Link::Shm(link), resources) = links.get(remote.link) else {
                unreachable!("the link has just reserved a frame")
            };
            link.commit_send(resources, self.match_info(remote), bytes);
            self.cursors[send].offset += bytes;
            return Ok(bytes / to.width);
        }
        // A result that was not sent above is about to be read by its send, so it stays in the
        // cache.
        match step.fast_paths.is_non_temporal && step.fast_paths.fused_send.is_none() {
            true => self.combine_in_tiles(schedule, index, target, count, None)?,
            false => self.combine(schedule, (target, to), count, *divisor)?,
        }
        Ok(count)
    }

    /// Combines `count` collected elements into `frame`, or else onto the stack, and copies each
    /// tile from there to `target`.
    fn combine_in_tiles(
        &mut self,
        schedule: &Schedule,
        index: usize,
        target: RawBuf,
        count: usize,
        frame: Option<RawBuf>,
    ) -> Result<(), StepError> {
        let op = &schedule.steps[index];
        let StepKind::Reduce { inputs, to, divisor } = &op.kind else {
            unreachable!("it is a reduction")
        };
        let mut tile = Tile([MaybeUninit::uninit(); _]);
        let step = TILE_BYTES / to.width;
        let non_temporal = op.fast_paths.is_non_temporal.then(|| NonTemporal);
        for start in (0..count).step_by(step) {
            let len = step.min(count - start);
            let at = start * to.width;
            let own = RawBuf::new(tile.0.as_mut_ptr().cast(), TILE_BYTES);
            let result = frame.map_or(own, |frame| frame.skip(at)).first(len * to.width);
            self.combine(schedule, (result, to), len, *divisor)?;
            // SAFETY: the result was just written. Later tiles read none of this part of the
            // target, even if that is a source.
            unsafe { target.skip(at).copy_with(result, non_temporal.as_ref()) };
            for (source, input) in self.sources.iter_mut().zip(inputs) {
                source.ptr = source.ptr.wrapping_add(len * input.width());
            }
        }
        Ok(())
    }
}
