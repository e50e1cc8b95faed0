//! The instruction sets, and the loops compiled for each.

use std::fmt;

use crate::arithmetic::{Number, Operator};
use crate::format::{self, Format};

/// An instruction set for which the kernels are compiled. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// What every CPU of the build's target has, such as SSE2 or NEON.
    Portable,
    /// AVX2 with F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
}

impl Isa {
    /// The instruction sets that this CPU runs, slowest first.
    pub fn available() -> impl Iterator<Item = Isa> {
        [Self::Portable, Self::Avx2, Self::Avx512].into_iter().filter(|isa| isa.is_available())
    }

    /// The fastest instruction set that this CPU runs.
    pub fn best() -> Isa {
        Self::available().last().unwrap_or(Self::Portable)
    }

    pub(crate) fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            _ => self == Self::Portable,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        })
    }
}

/// The loops of one instruction set. `T` is the format of the target.
///
/// Every method needs a CPU with that set, and buffers as [`crate::loops::unary`] describes.
pub(crate) trait Loops {
    /// The fastest way to convert f16.
    type F16: Format<Value = f32>;

    /// `target[i] = a[i] op b[i]`.
    unsafe fn combine<O, T, A, B>(target: *mut u8, a: *const u8, b: *const u8, count: usize)
    where
        O: Operator<T::Value>,
        T: Format,
        A: Format<Value = T::Value>,
        B: Format<Value = T::Value>;

    /// `target[i] = a[i] op b[i]` for both `targets`, which are disjoint.
    unsafe fn combine_twice<O: Operator<T::Value>, T: Format>(
        targets: [*mut u8; 2],
        sources: [*const u8; 2],
        count: usize,
    );

    /// `target[i] = source[i]`.
    unsafe fn convert<T: Format, S: Format<Value = T::Value>>(
        target: *mut u8,
        source: *const u8,
        count: usize,
    );

    /// `target[i] = source[i] / divisor`.
    unsafe fn divide<T, S>(target: *mut u8, source: *const u8, count: usize, divisor: u32)
    where
        T: Format<Value: Number>,
        S: Format<Value = T::Value>;

    /// `target[i] = source[i] op operand`, where `operand` starts with the bytes of one element.
    unsafe fn apply<O: Operator<T::Value>, T: Format>(
        target: *mut u8,
        source: *const u8,
        count: usize,
        operand: [u8; 8],
    );
}

/// Declares a type whose [`Loops`] are compiled with the given target features.
macro_rules! compile_loops {
    ($name:ident, f16 = $f16:ty $(, features = $features:literal)?) => {
        pub(crate) struct $name;

        impl Loops for $name {
            type F16 = $f16;

            $(#[target_feature(enable = $features)])?
            #[inline(never)]
            unsafe fn combine<O, T, A, B>(target: *mut u8, a: *const u8, b: *const u8, count: usize)
            where
                O: Operator<T::Value>,
                T: Format,
                A: Format<Value = T::Value>,
                B: Format<Value = T::Value>,
            {
                // SAFETY: the caller guarantees valid buffers, and a CPU that runs the loop.
                unsafe { $crate::loops::binary::<T, A, B>(target, a, b, count, O::apply) }
            }

            $(#[target_feature(enable = $features)])?
            #[inline(never)]
            unsafe fn combine_twice<O: Operator<T::Value>, T: Format>(
                targets: [*mut u8; 2],
                sources: [*const u8; 2],
                count: usize,
            ) {
                // SAFETY: the caller guarantees valid buffers, and a CPU that runs the loop.
                unsafe { $crate::loops::binary_twice::<T>(targets, sources, count, O::apply) }
            }

            $(#[target_feature(enable = $features)])?
            unsafe fn convert<T: Format, S: Format<Value = T::Value>>(target: *mut u8, source: *const u8, count: usize) {
                // SAFETY: the caller guarantees valid buffers, and a CPU that runs the loop.
                unsafe { $crate::loops::unary::<T, S>(target, source, count, |value| value) }
            }

            $(#[target_feature(enable = $features)])?
            unsafe fn divide<T, S>(target: *mut u8, source: *const u8, count: usize, divisor: u32)
            where
                T: Format<Value: Number>,
                S: Format<Value = T::Value>,
            {
                // SAFETY: the caller guarantees valid buffers, and a CPU that runs the loop.
                unsafe { $crate::loops::unary::<T, S>(target, source, count, |value| value.divide(divisor)) }
            }

            $(#[target_feature(enable = $features)])?
            unsafe fn apply<O: Operator<T::Value>, T: Format>(
                target: *mut u8,
                source: *const u8,
                count: usize,
                operand: [u8; 8],
            ) {
                let operand = bytemuck::pod_read_unaligned(&operand[..size_of::<T::Element>()]);
                // SAFETY: the caller guarantees valid buffers, and a CPU that runs the loop.
                unsafe {
                    let [operand] = T::decode([operand]);
                    $crate::loops::unary::<T, T>(target, source, count, |value| O::apply(value, operand))
                }
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(crate) use compile_loops;

compile_loops!(Portable, f16 = format::F16);
