//! The choice of a kernel, and the calls into it.

use std::fmt;
use std::mem::MaybeUninit;

use oxccl_abi::{DataType, ReduceOp};

use crate::float_mode::DefaultMode;
use crate::isa::{Isa, Portable};
use crate::operand::{Source, Target};
use crate::routines::{self, Routines};
use crate::tree::Pairwise;

/// Why there is no kernel for a type and an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unsupported {
    /// The type is plain data, or one that this release does not know.
    #[error("no built-in operator takes elements of type \"{0}\" (code {code}); use a numeric \
             type or a closure", code = .0.code())]
    Type(DataType),
    /// The operator is a closure, or one that this release does not know.
    #[error("the operator \"{0}\" (code {code}) has no built-in kernel; use a built-in operator", code = .0.code())]
    Operator(ReduceOp),
    /// The operator is bitwise and the type is a float.
    #[error("bitwise {1} takes integers, not {0}; use an integer type of the same size")]
    BitwiseFloat(DataType, ReduceOp),
    /// This CPU lacks the instruction set.
    #[error("this CPU does not run {0} kernels; the best that it runs is {best}", best = Isa::best())]
    Isa(Isa),
}

/// The loops for one element type and one operator, chosen once.
#[derive(Clone, Copy)]
pub struct Kernel {
    /// Compiled for an instruction set that this CPU has.
    routines: &'static Routines,
}

impl Kernel {
    /// The fastest kernel that this CPU runs.
    ///
    /// # Errors
    /// If the type or the operator is not built in, or the operator is bitwise and the type a
    /// float.
    pub fn new(data_type: DataType, op: ReduceOp) -> Result<Kernel, Unsupported> {
        Self::with_isa(Isa::best(), data_type, op)
    }

    /// The kernel for a stated instruction set.
    ///
    /// # Errors
    /// As for [`Self::new`], and if this CPU lacks `isa`.
    #[doc(hidden)]
    pub fn with_isa(isa: Isa, data_type: DataType, op: ReduceOp) -> Result<Kernel, Unsupported> {
        if !isa.is_available() {
            return Err(Unsupported::Isa(isa));
        }
        let routines = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => routines::find::<crate::x86::Avx2>(data_type, op),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => routines::find::<crate::x86::Avx512>(data_type, op),
            _ => routines::find::<Portable>(data_type, op),
        };
        routines.map(|routines| Kernel { routines }).ok_or(match op {
            _ if data_type.size().is_none() => Unsupported::Type(data_type),
            ReduceOp::BIT_AND | ReduceOp::BIT_OR | ReduceOp::BIT_XOR => {
                Unsupported::BitwiseFloat(data_type, op)
            }
            _ => Unsupported::Operator(op),
        })
    }

    /// Sets `target[i]` to `sources[0][i] op sources[1][i] op ...` for each `i` below `count`.
    ///
    /// The order is pairwise: a range of sources splits at the largest power of two below its
    /// length, so five give `((a b) (c d)) e`. Narrow floats are combined as `f32`, and rounded
    /// once unless the target is wide. A `divisor` divides the result once, before that rounding;
    /// integers truncate. Average and scaled sum combine as sum does. A single source is widened,
    /// narrowed or copied. Every NaN that is written is canonical.
    ///
    /// # Safety
    /// The target is valid for writing `count` elements, and each source for reading as many, at
    /// any alignment. Each source is either exactly the target's range, with the same pointer and
    /// width, or disjoint from it. Only buffers of a narrow float type are wide.
    ///
    /// # Panics
    /// If there is no source, or the divisor is zero.
    #[inline]
    pub unsafe fn reduce(
        &self,
        target: Target,
        sources: &[Source],
        count: usize,
        divisor: Option<u32>,
    ) {
        if let (&[a, b], None) = (sources, divisor) {
            let pair = self.prepare_pair(target.wide, [a.wide, b.wide]);
            // SAFETY: the caller guarantees `count` elements in all three buffers.
            unsafe { pair.run(target.ptr, [a.ptr, b.ptr], count) }
        } else {
            // SAFETY: `reduce_any` has this function's contract.
            unsafe { self.reduce_any(target, sources, count, divisor) }
        }
    }

    /// Does all of [`Self::reduce`] that needs no data, for two sources and no divisor. Each flag
    /// says whether that buffer is wide.
    #[inline(always)]
    pub fn prepare_pair(&self, wide_target: bool, wide_sources: [bool; 2]) -> PreparedPair {
        let wide_count = usize::from(wide_sources[0]) + usize::from(wide_sources[1]);
        PreparedPair {
            combine: self.routines.combine[usize::from(wide_target)][wide_count],
            swaps: wide_sources[1],
            _mode: self.routines.is_float.then(DefaultMode::enter),
        }
    }

    /// As [`Self::reduce`] with two sources and no divisor, but writes the result to both `targets`
    /// in one pass.
    ///
    /// # Safety
    /// As for [`Self::reduce`], with each of the targets. Those two are disjoint, and no buffer is
    /// wide.
    #[inline]
    pub unsafe fn reduce_twice(
        &self,
        targets: [*mut u8; 2],
        sources: [*const u8; 2],
        count: usize,
    ) {
        let _mode = self.routines.is_float.then(DefaultMode::enter);
        // SAFETY: the caller guarantees valid buffers, and `with_isa` checked the CPU.
        unsafe { (self.routines.combine_twice)(targets, sources, count) }
    }

    /// Sets `target[i]` to `source[i] * factor` for each `i` below `count`, rounded to the element
    /// type; integers wrap. `factor` starts with the native-endian bytes of one element.
    ///
    /// # Safety
    /// `target` is valid for writing `count` elements, and `source` for reading as many, at any
    /// alignment. They are exactly the same range or disjoint. Neither is wide.
    #[inline]
    pub unsafe fn scale(&self, target: *mut u8, source: *const u8, count: usize, factor: [u8; 8]) {
        let _mode = self.routines.is_float.then(DefaultMode::enter);
        // SAFETY: the caller guarantees valid buffers, and `with_isa` checked the CPU.
        unsafe { (self.routines.scale)(target, source, count, factor) }
    }

    /// The general case of [`Self::reduce`]. It is separate so that a plain pair sets up no tiles.
    #[inline(never)]
    unsafe fn reduce_any(
        &self,
        target: Target,
        sources: &[Source],
        count: usize,
        divisor: Option<u32>,
    ) {
        assert!(!sources.is_empty(), "a reduction needs at least one source");
        assert!(divisor != Some(0), "a reduction cannot divide by zero");
        if count == 0 {
            return;
        }
        // Integers need the default mode too, because they are divided as floats.
        let _mode = DefaultMode::enter();
        // SAFETY: the caller guarantees valid buffers, and each span lies inside them.
        unsafe {
            match (sources, divisor) {
                (&[only], None) => self.convert(target, only, count),
                (_, None) => self
                    .spans(count)
                    .for_each(|span| self.fold(self.part(target, span), sources, span)),
                (_, Some(divisor)) => self.reduce_and_divide(target, sources, count, divisor),
            }
        }
    }

    /// # Safety
    /// As for [`Self::reduce`].
    unsafe fn reduce_and_divide(
        &self,
        target: Target,
        sources: &[Source],
        count: usize,
        divisor: u32,
    ) {
        let divide = self.routines.divide[usize::from(target.wide)];
        let mut tile = MaybeUninit::uninit();
        for span in self.spans(count) {
            // SAFETY: the span lies within every buffer and fits in the tile. A result that is not
            // yet wide is a lone source, so the tile is free to take it.
            unsafe {
                let mut total = self.operand(&mut tile, sources, span);
                if self.size(total.wide) != self.size(true) {
                    let widened = Target { ptr: tile.as_mut_ptr().cast(), wide: true };
                    self.convert(widened, total, span.count);
                    total = widened.as_source();
                }
                divide(self.part(target, span).ptr, total.ptr, span.count, divisor);
            }
        }
    }

    /// # Safety
    /// As for [`Self::reduce`].
    unsafe fn convert(&self, target: Target, source: Source, count: usize) {
        let convert = self.routines.convert[usize::from(target.wide)][usize::from(source.wide)];
        // SAFETY: the caller guarantees valid buffers, and `with_isa` checked the CPU.
        unsafe { convert(target.ptr, source.ptr, count) }
    }
}

/// A reduction of two sources that waits only for its data. Until it is dropped, the thread's
/// floating-point unit may be in its default mode.
pub struct PreparedPair {
    combine: routines::Combine,
    /// Built-in operators commute, so one loop serves a wide source on either side.
    swaps: bool,
    _mode: Option<DefaultMode>,
}

impl PreparedPair {
    /// # Safety
    /// As for [`Kernel::reduce`], with buffers that are as wide as was said.
    #[inline(always)]
    pub unsafe fn run(self, target: *mut u8, [a, b]: [*const u8; 2], count: usize) {
        let (first, second) = if self.swaps { (b, a) } else { (a, b) };
        // SAFETY: the caller guarantees valid buffers, and `with_isa` checked the CPU.
        unsafe { (self.combine)(target, first, second, count) }
    }
}

impl Pairwise for Kernel {
    type Largest = u64;

    #[inline(always)]
    fn size(&self, wide: bool) -> usize {
        self.routines.size[usize::from(wide)]
    }

    #[inline(always)]
    unsafe fn pair(&self, target: Target, a: Source, b: Source, count: usize) {
        let combine = self.routines.combine[usize::from(target.wide)]
            [usize::from(a.wide) + usize::from(b.wide)];
        // Built-in operators commute, so one loop serves a wide source on either side.
        let (first, second) = if b.wide { (b, a) } else { (a, b) };
        // SAFETY: the caller guarantees valid buffers, and `with_isa` checked the CPU.
        unsafe { combine(target.ptr, first.ptr, second.ptr, count) }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").finish_non_exhaustive()
    }
}
