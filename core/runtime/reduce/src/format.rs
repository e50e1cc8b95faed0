//! How elements in memory become values to compute with, and back.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::narrow;

/// The representation of a buffer's elements, converted a block at a time.
pub(crate) trait Format {
    type Element: Pod;
    type Value: Pod;

    /// The exact values of the elements.
    ///
    /// # Safety
    /// The CPU has the instructions that this format names, if it names any.
    unsafe fn decode<const N: usize>(elements: [Self::Element; N]) -> [Self::Value; N];

    /// The elements nearest to the values. A NaN gives the canonical one.
    ///
    /// # Safety
    /// As for [`Self::decode`].
    unsafe fn encode<const N: usize>(values: [Self::Value; N]) -> [Self::Element; N];
}

/// `array::map`, but certain to be inlined, and so compiled for the caller's instruction set.
#[inline(always)]
pub(crate) fn map<A: Pod, B: Pod, const N: usize>(block: [A; N], f: impl Fn(A) -> B) -> [B; N] {
    let mut mapped = [B::zeroed(); N];
    let mut lane = 0;
    while lane < N {
        mapped[lane] = f(block[lane]);
        lane += 1;
    }
    mapped
}

/// Elements that are their own values, whatever their bits.
pub(crate) struct Plain<T>(PhantomData<T>);

impl<T: Pod> Format for Plain<T> {
    type Element = T;
    type Value = T;

    #[inline(always)]
    unsafe fn decode<const N: usize>(elements: [T; N]) -> [T; N] {
        elements
    }

    #[inline(always)]
    unsafe fn encode<const N: usize>(values: [T; N]) -> [T; N] {
        values
    }
}

macro_rules! formats {
    ($($(#[$doc:meta])* $name:ident: $element:ty => $value:ty, $decode:expr, $encode:expr;)*) => {$(
        $(#[$doc])*
        pub(crate) struct $name;

        impl Format for $name {
            type Element = $element;
            type Value = $value;

            #[inline(always)]
            unsafe fn decode<const N: usize>(elements: [$element; N]) -> [$value; N] {
                map(elements, $decode)
            }

            #[inline(always)]
            unsafe fn encode<const N: usize>(values: [$value; N]) -> [$element; N] {
                map(values, $encode)
            }
        }
    )*};
}

formats! {
    F64: u64 => f64, f64::from_bits, |value| if value.is_nan() { u64::MAX >> 1 } else { value.to_bits() };
    F32: u32 => f32, f32::from_bits, |value| narrow::canonical_f32(value).to_bits();
    Bf16: u16 => f32, narrow::widen_bf16, narrow::round_bf16;
    F16: u16 => f32, |bits| narrow::F16.widen(bits.into()), |value| narrow::F16.round(value) as u16;
    E4m3: u8 => f32, |bits| narrow::E4M3.widen(bits.into()), |value| narrow::E4M3.round(value) as u8;
    E5m2: u8 => f32, |bits| narrow::E5M2.widen(bits.into()), |value| narrow::E5M2.round(value) as u8;
    /// Copies e5m2 without rounding it, which would saturate its infinities.
    E5m2Copy: u8 => u8, |bits| bits, |bits| if bits & 0x7f > 0x7c { 0x7f } else { bits };
}
