//! The loops of a reduction. A result that goes to several places, or past the cache, passes
//! through the first-level cache a tile at a time. A large reduction is shared with the rank's
//! workers.

use std::{mem::MaybeUninit, ops::Range, ptr::NonNull};

use oxccl_link::{LinkResources, MAX_REDUCED_ELEMENT, NonTemporal, RawBuf};
use oxccl_reduce::{Source, Target};

use super::StepError;
use crate::{
    Combine,
    schedule::{BoundOperand, LocalOperand, Schedule},
};

const TILE_BYTES: usize = MAX_REDUCED_ELEMENT;

/// The bytes that one thread reads and writes at a time, when workers share a reduction.
const PIECE_TRAFFIC: usize = 128 << 10;

/// The most inputs of a reduction that workers share. Each thread keeps its own list on its stack.
const MAX_SHARED_SOURCES: usize = 64;

#[repr(align(64))]
struct Tile([MaybeUninit<u8>; TILE_BYTES]);

/// Combines `count` elements of each of the `sources` into the target, with the schedule's kernel
/// or else the user's `operator`.
#[inline(always)]
pub(super) fn combine(
    schedule: &Schedule,
    operator: Option<NonNull<dyn Combine>>,
    sources: &[Source],
    (target, to): (RawBuf, &LocalOperand),
    count: usize,
    divisor: Option<u32>,
) -> Result<(), StepError> {
    let target = Target { ptr: target.first(count * to.width).start(), wide: to.wide };
    // SAFETY: each source has `count` elements, and the target is exactly one of them or overlaps
    // none. A user's operator is valid until its call ends.
    unsafe {
        match (&schedule.kernel, operator) {
            (Some(kernel), _) => kernel.reduce(target, sources, count, divisor),
            (None, Some(operator)) if operator.as_ref().combine(target.ptr, sources, count) => {}
            (None, _) => return Err(StepError::Panicked),
        }
    }
    Ok(())
}

/// Some elements of one reduction step, and the places that their result goes to.
pub(super) struct Reduction<'a> {
    pub(super) schedule: &'a Schedule,
    pub(super) operator: Option<NonNull<dyn Combine>>,
    pub(super) inputs: &'a [BoundOperand],
    pub(super) to: &'a LocalOperand,
    pub(super) divisor: Option<u32>,
    /// Where the result is computed. With none, it is computed on the stack.
    pub(super) first: Option<RawBuf>,
    /// Where the result is then copied. Each place is one of the sources, or overlaps none.
    pub(super) copies: &'a [RawBuf],
    pub(super) is_non_temporal: bool,
}

/// A reduction with a built-in kernel, of which each thread takes its own elements.
struct SharedReduction<'a>(&'a Reduction<'a>, &'a [Source]);

// SAFETY: a built-in kernel keeps no state, and threads touch different elements of each buffer.
unsafe impl Sync for SharedReduction<'_> {}

impl SharedReduction<'_> {
    fn run(&self, elements: Range<usize>) {
        let Self(reduction, all) = *self;
        let mut sources = [all[0]; MAX_SHARED_SOURCES];
        let sources = &mut sources[..all.len()];
        sources.copy_from_slice(all);
        reduction.skip(sources, elements.start);
        reduction.run_part(sources, elements).expect("a built-in kernel cannot fail");
    }
}

impl Reduction<'_> {
    /// Combines `count` elements of the `sources`, which it may leave pointing anywhere.
    pub(super) fn run(
        &self,
        sources: &mut [Source],
        count: usize,
        resources: &LinkResources,
    ) -> Result<(), StepError> {
        let traffic_of_one = (sources.len() + self.copies.len() + 1) * self.to.width;
        // A user's operator runs only on the thread that made the call.
        let may_share = self.schedule.kernel.is_some() && sources.len() <= MAX_SHARED_SOURCES;
        if !may_share || !resources.workers().gain_on(count * traffic_of_one) {
            return self.run_part(sources, 0..count);
        }
        let shared = SharedReduction(self, sources);
        let piece = (PIECE_TRAFFIC / traffic_of_one).next_power_of_two();
        resources.workers().split(count, piece, &|elements| shared.run(elements));
        Ok(())
    }

    /// Combines the `elements`, to the first of which the `sources` point.
    fn run_part(&self, sources: &mut [Source], elements: Range<usize>) -> Result<(), StepError> {
        let Self { schedule, operator, to, divisor, .. } = *self;
        if self.run_in_one_pass(sources, &elements) {
            return Ok(());
        }
        let mut tile = Tile([MaybeUninit::uninit(); _]);
        let on_stack = RawBuf::new(tile.0.as_mut_ptr().cast(), TILE_BYTES);
        let step =
            if self.copies.is_empty() { elements.len().max(1) } else { TILE_BYTES / to.width };
        let non_temporal = self.is_non_temporal.then(|| NonTemporal);
        for start in elements.clone().step_by(step) {
            let len = step.min(elements.end - start);
            let at = start * to.width;
            let result = self.first.map_or(on_stack, |first| first.skip(at)).first(len * to.width);
            combine(schedule, operator, sources, (result, to), len, divisor)?;
            self.skip(sources, len);
            self.prefetch(sources, (elements.end - start - len).min(step));
            for copy in self.copies {
                // SAFETY: the result was just written. Later tiles read none of this part of the
                // copy's memory, even if that is a source.
                unsafe { copy.skip(at).copy_with(result, non_temporal.as_ref()) };
            }
        }
        Ok(())
    }

    /// As [`Self::run_part`], with no tiles, if two sources go to two places through the cache.
    /// Returns whether they do. A tile's copy would leave the link between the cores idle.
    fn run_in_one_pass(&self, sources: &[Source], elements: &Range<usize>) -> bool {
        let (Some(kernel), &[a, b], Some(first), &[second], None) =
            (&self.schedule.kernel, sources, self.first, self.copies, self.divisor)
        else {
            return false;
        };
        if self.is_non_temporal || self.to.wide || a.wide || b.wide {
            return false;
        }
        let (at, len) = (elements.start * self.to.width, elements.len() * self.to.width);
        let targets = [first, second].map(|target| target.part(at, len).start());
        // SAFETY: each source has these elements. The two targets are disjoint, and each is exactly
        // one of the sources or overlaps none.
        unsafe { kernel.reduce_twice(targets, [a.ptr, b.ptr], elements.len()) };
        true
    }

    /// Starts to fetch the next `count` elements from peers, so that those lines cross between the
    /// cores while the last tile is being copied. Many sources divide one tile's worth among them.
    fn prefetch(&self, sources: &[Source], count: usize) {
        let count = count / (sources.len() - 1).max(1);
        for (source, input) in sources.iter().zip(self.inputs) {
            if let BoundOperand::Remote(from) = input {
                RawBuf::new(source.ptr, count * from.width).prefetch();
            }
        }
    }

    fn skip(&self, sources: &mut [Source], elements: usize) {
        for (source, input) in sources.iter_mut().zip(self.inputs) {
            source.ptr = source.ptr.wrapping_add(elements * input.width());
        }
    }
}
