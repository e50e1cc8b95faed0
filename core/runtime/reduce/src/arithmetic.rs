//! The operators, on one pair of values.

use bytemuck::Pod;

/// A way to combine two values. Every one is commutative, up to the bits of a NaN.
pub(crate) trait Operator<T> {
    fn apply(a: T, b: T) -> T;
}

pub(crate) struct Sum;
pub(crate) struct Product;
pub(crate) struct Min;
pub(crate) struct Max;
pub(crate) struct And;
pub(crate) struct Or;
pub(crate) struct Xor;

/// A type in which arithmetic is done.
pub(crate) trait Number: Pod {
    /// `self / divisor`, where `divisor` is not zero. Integers truncate.
    fn divide(self, divisor: u32) -> Self;
}

macro_rules! operator {
    ($operator:ty, $type:ty, |$a:ident, $b:ident| $result:expr) => {
        impl Operator<$type> for $operator {
            #[inline(always)]
            fn apply($a: $type, $b: $type) -> $type {
                $result
            }
        }
    };
}

// Signed sums and products have the bits of unsigned ones, and bitwise operators see only bytes.
operator!(And, u8, |a, b| a & b);
operator!(Or, u8, |a, b| a | b);
operator!(Xor, u8, |a, b| a ^ b);

macro_rules! integers {
    ($($unsigned:ty, $signed:ty;)*) => {$(
        operator!(Sum, $unsigned, |a, b| a.wrapping_add(b));
        operator!(Product, $unsigned, |a, b| a.wrapping_mul(b));
        operator!(Min, $unsigned, |a, b| a.min(b));
        operator!(Max, $unsigned, |a, b| a.max(b));
        operator!(Min, $signed, |a, b| a.min(b));
        operator!(Max, $signed, |a, b| a.max(b));
    )*};
}

integers! { u8, i8; u16, i16; u32, i32; u64, i64; }

/// Vector units divide only floats. That is exact here: a quotient that is not whole differs from
/// the next whole number by at least one part in the dividend, which `$float` resolves.
macro_rules! divide_as_float {
    ($float:ty: $($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn divide(self, divisor: u32) -> Self {
                let quotient = <$float>::from(self) / divisor.max(1) as $float;
                // SAFETY: the quotient lies between zero and `self`, so it is finite and fits.
                unsafe { quotient.to_int_unchecked() }
            }
        }
    )*};
}

divide_as_float!(f32: u8, i8, u16, i16);
divide_as_float!(f64: u32, i32);

impl Number for u64 {
    #[inline(always)]
    fn divide(self, divisor: u32) -> Self {
        self / u64::from(divisor)
    }
}

impl Number for i64 {
    #[inline(always)]
    fn divide(self, divisor: u32) -> Self {
        self / i64::from(divisor)
    }
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        operator!(Sum, $type, |a, b| a + b);
        operator!(Product, $type, |a, b| a * b);
        // The two minimums differ only for zeros, where the OR of their bits is -0 if either is,
        // and when there is a NaN, where the OR is a NaN.
        operator!(Min, $type, |a, b| {
            let one = if a < b { a } else { b };
            let other = if b < a { b } else { a };
            <$type>::from_bits(one.to_bits() | other.to_bits())
        });
        operator!(Max, $type, |a, b| -Min::apply(-a, -b));

        impl Number for $type {
            #[inline(always)]
            fn divide(self, divisor: u32) -> Self {
                self / divisor as $type
            }
        }
    )*};
}

floats!(f32, f64);
