//! The loops over buffers, written once for every format and instruction set.
//!
//! Each step loads a whole block before it stores one. The compiler can then use vector
//! instructions without proving that the buffers are disjoint, which in place they are not.

use crate::format::{self, Format};

/// `target[i] = f(source[i])`.
///
/// # Safety
/// Each pointer is valid for `count` elements of its format, and the CPU runs both formats. The
/// buffers are disjoint, or the same range.
#[inline(always)]
pub(crate) unsafe fn unary<T: Format, S: Format<Value = T::Value>>(
    target: *mut u8,
    source: *const u8,
    count: usize,
    f: impl Fn(T::Value) -> T::Value,
) {
    // SAFETY: every block lies within the first `count` elements.
    unsafe {
        for_blocks!(T::Value, count, |at, N| store::<T, N>(
            target,
            at,
            format::map(load::<S, N>(source, at), &f)
        ));
    }
}

/// `target[i] = f(a[i], b[i])`.
///
/// # Safety
/// As for [`unary`], with each of `a` and `b` as the source.
#[inline(always)]
pub(crate) unsafe fn binary<T: Format, A: Format<Value = T::Value>, B: Format<Value = T::Value>>(
    target: *mut u8,
    a: *const u8,
    b: *const u8,
    count: usize,
    f: impl Fn(T::Value, T::Value) -> T::Value,
) {
    // SAFETY: every block lies within the first `count` elements.
    unsafe {
        for_blocks!(T::Value, count, |at, N| store::<T, N>(
            target,
            at,
            zip(load::<A, N>(a, at), load::<B, N>(b, at), &f)
        ));
    }
}

/// `target[i] = f(a[i], b[i])` for both `targets`.
///
/// # Safety
/// As for [`binary`], with each of the targets. Those two are disjoint.
#[inline(always)]
pub(crate) unsafe fn binary_twice<T: Format>(
    [first, second]: [*mut u8; 2],
    [a, b]: [*const u8; 2],
    count: usize,
    f: impl Fn(T::Value, T::Value) -> T::Value,
) {
    // SAFETY: every block lies within the first `count` elements.
    unsafe {
        for_blocks!(T::Value, count, |at, N| {
            let elements = T::encode(zip(load::<T, N>(a, at), load::<T, N>(b, at), &f));
            write_block(first, at, elements);
            write_block(second, at, elements);
        });
    }
}

/// Runs `$step` on blocks of `$lanes` elements from `$at`, which together cover `$count`: blocks of
/// 64 bytes of values for as long as they fit, then one block for each bit of the remainder.
macro_rules! for_blocks {
    ($value:ty, $count:ident, |$at:ident, $lanes:ident| $step:expr) => {
        let mut $at = 0;
        for_blocks!(@sizes $value, $count, $at, $lanes, $step, 64 32 16 8 4 2 1);
    };
    (@sizes $value:ty, $count:ident, $at:ident, $lanes:ident, $step:expr, $($size:literal)*) => {$({
        const $lanes: usize = $size;
        if const { $lanes == widest_block::<$value>() } {
            while $count - $at >= $lanes {
                $step;
                $at += $lanes;
                // Emits nothing, but stops the compiler from vectorising across blocks, with
                // gathers and shuffles, instead of within one.
                std::hint::black_box(());
            }
        } else if const { $lanes < widest_block::<$value>() } {
            if $count & $lanes != 0 {
                $at = $count & !(2 * $lanes - 1);
                $step;
            }
        }
    })*};
}
use for_blocks;

const fn widest_block<V>() -> usize {
    (64 / size_of::<V>().next_power_of_two()).next_power_of_two()
}

#[inline(always)]
fn zip<V: Copy, const N: usize>(mut a: [V; N], b: [V; N], f: impl Fn(V, V) -> V) -> [V; N] {
    let mut lane = 0;
    while lane < N {
        a[lane] = f(a[lane], b[lane]);
        lane += 1;
    }
    a
}

/// # Safety
/// Elements `at..at + N` of `buffer` are readable, and the CPU runs the format.
#[inline(always)]
unsafe fn load<F: Format, const N: usize>(buffer: *const u8, at: usize) -> [F::Value; N] {
    // SAFETY: the caller guarantees that the block is readable. Any bits are a valid element.
    unsafe {
        F::decode(buffer.cast::<F::Element>().add(at).cast::<[F::Element; N]>().read_unaligned())
    }
}

/// # Safety
/// Elements `at..at + N` of `buffer` are writable, and the CPU runs the format.
#[inline(always)]
unsafe fn store<F: Format, const N: usize>(buffer: *mut u8, at: usize, values: [F::Value; N]) {
    // SAFETY: the caller's guarantee is the same.
    unsafe { write_block(buffer, at, F::encode(values)) }
}

/// # Safety
/// Elements `at..at + N` of `buffer` are writable.
#[inline(always)]
unsafe fn write_block<E, const N: usize>(buffer: *mut u8, at: usize, elements: [E; N]) {
    // SAFETY: the caller guarantees that the block is writable.
    unsafe { buffer.cast::<E>().add(at).cast::<[E; N]>().write_unaligned(elements) }
}
