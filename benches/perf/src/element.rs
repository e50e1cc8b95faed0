//! Test values for each type whose reduction is exact, in any order and on any number of ranks.
//!
//! At each position a few ranks *contribute* a value and the rest give the operator's neutral
//! element. That bounds every partial result, and makes the expected one cheap to work out.

use oxccl::{F8E4M3, F8E5M2, bf16, f16};

use crate::Operator::{self, *};

/// The most ranks that contribute at one position.
const CONTRIBUTORS: usize = 8;

/// Generates and reduces test values for a family of types, in a wider type that holds them all.
pub(crate) trait ValueGenerator: Copy {
    type Wide: Copy + From<u8> + std::ops::Mul<Output = Self::Wide>;

    /// How many ranks may contribute at one position.
    fn contributors(self, operator: Operator) -> usize;
    /// What the other ranks give.
    fn neutral(self, operator: Operator) -> Self::Wide;
    /// The value of the contributor in `place`, made from `random`.
    fn draw(self, operator: Operator, place: usize, random: u64) -> Self::Wide;
    fn combine(self, operator: Operator, a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn average(self, sum: Self::Wide, ranks: usize) -> Self::Wide;
}

/// A type that the benchmark can fill and check.
pub(crate) trait TestElement: oxccl::Number {
    type Generator: ValueGenerator;
    const GENERATOR: Self::Generator;

    fn narrow(wide: <Self::Generator as ValueGenerator>::Wide) -> Self;
}

/// Integers wrap, so every order gives the same result whatever the values.
#[derive(Clone, Copy)]
pub(crate) struct Integers {
    min: i128,
    max: i128,
}

impl Integers {
    fn wrap(self, value: i128) -> i128 {
        (value.wrapping_sub(self.min) & (self.max - self.min)) + self.min
    }
}

impl ValueGenerator for Integers {
    type Wide = i128;

    fn contributors(self, _: Operator) -> usize {
        CONTRIBUTORS
    }

    fn neutral(self, operator: Operator) -> i128 {
        match operator {
            Sum | Average | ScaledSum | Or | Xor => 0,
            Product => 1,
            Max => self.min,
            Min => self.max,
            And => self.wrap(-1),
        }
    }

    fn draw(self, operator: Operator, _: usize, random: u64) -> i128 {
        // Plain random values would take products and `and` to 0, and `or` to all ones.
        let sparse = random & random.rotate_left(21) & random.rotate_left(42);
        self.wrap(i128::from(match operator {
            Product => random | 1,
            And => !sparse,
            Or => sparse,
            _ => random,
        }))
    }

    fn combine(self, operator: Operator, a: i128, b: i128) -> i128 {
        self.wrap(match operator {
            Sum | Average | ScaledSum => a + b,
            Product => a.wrapping_mul(b),
            Max => a.max(b),
            Min => a.min(b),
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
        })
    }

    fn average(self, sum: i128, ranks: usize) -> i128 {
        sum / ranks as i128
    }
}

/// Floats take small whole numbers, and powers of two as factors, so that nothing is rounded.
#[derive(Clone, Copy)]
pub(crate) struct Floats {
    /// The bits of the significand: every whole number up to two to this power is exact.
    precision: u32,
}

impl Floats {
    fn limit(self) -> u64 {
        1 << self.precision
    }
}

impl ValueGenerator for Floats {
    type Wide = f64;

    fn contributors(self, operator: Operator) -> usize {
        // Each contributor needs at least two possible magnitudes, even after scaling by 2.
        CONTRIBUTORS.min(match operator {
            Sum | Average => self.limit() / 2,
            ScaledSum => self.limit() / 4,
            // 16 and four factors of 2 stay under 448, where the smallest range ends.
            Product => 5,
            _ => self.limit(),
        } as usize)
    }

    fn neutral(self, operator: Operator) -> f64 {
        match operator {
            Product => 1.0,
            Max => -(self.limit() as f64),
            Min => self.limit() as f64,
            _ => 0.0,
        }
    }

    fn draw(self, operator: Operator, place: usize, random: u64) -> f64 {
        // Every bound is a power of two.
        let up_to = |bound: u64| (1 + (random & (bound - 1))) as f64;
        let share = self.limit() / self.contributors(operator) as u64;
        let magnitude = match operator {
            Sum | Average => up_to(share),
            ScaledSum => up_to(share / 2),
            Product if place == 0 => up_to(self.limit().min(16)),
            Product => [0.5, 2.0][random as usize & 1],
            _ => up_to(self.limit()),
        };
        f64::from_bits(magnitude.to_bits() | random & 1 << 63)
    }

    fn combine(self, operator: Operator, a: f64, b: f64) -> f64 {
        match operator {
            Product => a * b,
            Max => a.max(b),
            Min => a.min(b),
            _ => a + b,
        }
    }

    /// The one rounding: the library divides once, at the end.
    fn average(self, sum: f64, ranks: usize) -> f64 {
        sum / ranks as f64
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl TestElement for $type {
            type Generator = Integers;
            const GENERATOR: Integers = Integers { min: Self::MIN as i128, max: Self::MAX as i128 };

            fn narrow(wide: i128) -> Self {
                wide as Self
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty, $precision:literal, $narrow:expr;)*) => {$(
        impl TestElement for $type {
            type Generator = Floats;
            const GENERATOR: Floats = Floats { precision: $precision };

            fn narrow(wide: f64) -> Self {
                $narrow(wide)
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);

floats! {
    f64, 53, f64::from;
    f32, 24, |wide| wide as f32;
    f16, 11, |wide| f16::from_f32(wide as f32);
    bf16, 8, |wide| bf16::from_f32(wide as f32);
    F8E4M3, 4, |wide| F8E4M3::from_f32(wide as f32);
    F8E5M2, 3, |wide| F8E5M2::from_f32(wide as f32);
}

/// Evaluates `$body` with `$T` naming the Rust type of a [`crate::DataType`].
macro_rules! with_type {
    ($data_type:expr, $T:ident => $body:expr) => {
        with_type!($data_type, $T, $body;
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64,
            F16 oxccl::f16, F32 f32, F64 f64, Bf16 oxccl::bf16,
            F8E4M3 oxccl::F8E4M3, F8E5M2 oxccl::F8E5M2)
    };
    ($data_type:expr, $T:ident, $body:expr; $($name:ident $type:ty),*) => {
        match $data_type {
            $($crate::DataType::$name => {
                type $T = $type;
                $body
            })*
        }
    };
}

pub(crate) use with_type;
