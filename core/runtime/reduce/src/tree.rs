//! The pairwise order, over tiles that keep partial results in the first-level cache.

use std::mem::MaybeUninit;

use crate::operand::{Source, Target};

const TILE_BYTES: usize = 2048;

/// Stack space for a partial result: [`TILE_BYTES`], or one `T` if that is more.
#[repr(C, align(64))]
pub(crate) union Tile<T: Copy> {
    bytes: [u8; TILE_BYTES],
    element: T,
}

/// A run of elements that fits in a tile.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) count: usize,
}

/// Combines two buffers, and builds the pairwise reduction of any number from that.
pub(crate) trait Pairwise {
    /// A type at least as large as a wide element.
    type Largest: Copy;

    /// Bytes in an element; not zero.
    fn size(&self, wide: bool) -> usize;

    /// `target[i] = a[i] op b[i]`.
    ///
    /// # Safety
    /// Each buffer holds `count` elements. A source is the target's range or disjoint from it.
    unsafe fn pair(&self, target: Target, a: Source, b: Source, count: usize);

    /// The spans that cover `count` elements.
    fn spans(&self, count: usize) -> impl Iterator<Item = Span> {
        let step = (TILE_BYTES / self.size(true).next_power_of_two()).max(1);
        (0..count).step_by(step).map(move |start| Span { start, count: step.min(count - start) })
    }

    /// The part of `target` that starts with `span`.
    fn part(&self, target: Target, span: Span) -> Target {
        Target { ptr: target.ptr.wrapping_add(span.start * self.size(target.wide)), ..target }
    }

    /// Combines `span` of two or more sources into the start of `target`. Only the last step writes
    /// there, so `target` may be that span of any source.
    ///
    /// # Safety
    /// `span` is one of [`Self::spans`], and lies within every source. `target` holds that many
    /// elements, and is that span of a source or disjoint from it.
    unsafe fn fold(&self, target: Target, sources: &[Source], span: Span) {
        let (left, right) = sources.split_at(1 << (sources.len() - 1).ilog2());
        let mut left_tile = MaybeUninit::uninit();
        let mut right_tile = MaybeUninit::uninit();
        // SAFETY: each operand is that span of a source, or a tile that lives until the return.
        unsafe {
            let a = self.operand(&mut left_tile, left, span);
            let b = self.operand(&mut right_tile, right, span);
            self.pair(target, a, b, span.count);
        }
    }

    /// Reduces `span` of the sources into `tile`, as wide elements. A single source is used in
    /// place.
    ///
    /// # Safety
    /// `span` is one of [`Self::spans`], and lies within every source.
    #[inline(always)]
    unsafe fn operand(
        &self,
        tile: &mut MaybeUninit<Tile<Self::Largest>>,
        sources: &[Source],
        span: Span,
    ) -> Source {
        if let [only] = *sources {
            return Source {
                ptr: only.ptr.wrapping_add(span.start * self.size(only.wide)),
                ..only
            };
        }
        let partial = Target { ptr: tile.as_mut_ptr().cast(), wide: true };
        // SAFETY: a span of wide elements fits in a tile, and the borrow makes this one disjoint.
        unsafe { self.fold(partial, sources, span) };
        partial.as_source()
    }
}
