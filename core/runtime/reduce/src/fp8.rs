//! The two 8-bit floats.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::narrow;

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident, $layout:expr) => {
        $(#[$doc])*
        ///
        /// Comparisons are numeric: the two zeros are equal, and a NaN equals nothing.
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        pub struct $name(u8);

        impl $name {
            /// The value that has these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The bits of this value.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest value, ties to even. Anything larger than the largest finite value,
            /// infinity included, saturates to it. A NaN gives the bits `0x7f`.
            #[inline]
            pub fn from_f32(value: f32) -> Self {
                Self($layout.round(value) as u8)
            }

            /// The same value, exactly.
            #[inline]
            pub fn to_f32(self) -> f32 {
                narrow::canonical_f32($layout.widen(self.0.into()))
            }
        }

        impl From<$name> for f32 {
            #[inline]
            fn from(value: $name) -> f32 {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    };
}

fp8! {
    /// A float with 4 exponent bits, 3 mantissa bits and no infinity. Its largest value is 448.
    F8E4M3, narrow::E4M3
}

fp8! {
    /// A float with 5 exponent bits and 2 mantissa bits. Its largest finite value is 57344.
    F8E5M2, narrow::E5M2
}
