//! The plain sequential arithmetic that results are held to.

use oxccl::{Builtin, F8E4M3, F8E5M2, Number, bf16, f16};

pub fn hash(a: usize, b: usize) -> usize {
    let mixed = (a as u128 + 0x9e37_79b9_7f4a_7c15) * (b as u128 + 0x6a09_e667_f3bc_c909);
    (mixed >> 64) as usize ^ mixed as usize
}

pub trait Model: Number {
    /// The operators that `rank` reduces with.
    fn operators(rank: usize) -> Vec<Builtin<Self>>;

    /// An input element. Floats are such that no order of reduction rounds a partial result.
    fn sample(op: Builtin<Self>, rank: usize, index: usize) -> Self;

    /// The reduction of each rank's operator and element, from left to right.
    fn fold(inputs: impl ExactSizeIterator<Item = (Builtin<Self>, Self)>) -> Self;
}

macro_rules! integers {
    ($($t:ty)*) => {$(
        impl Model for $t {
            fn operators(rank: usize) -> Vec<Builtin<Self>> {
                use Builtin::*;
                vec![Sum, Product, Min, Max, Average, ScaledSum(hash(rank, 1) as $t), BitAnd, BitOr, BitXor]
            }

            fn sample(op: Builtin<Self>, rank: usize, index: usize) -> Self {
                let random = |salt: usize| hash(rank + salt * 1000, index) as $t;
                match op {
                    // These would otherwise come to all zeros or all ones.
                    Builtin::Product => random(0) | 1,
                    Builtin::BitAnd => random(0) | random(1) | random(2),
                    Builtin::BitOr => random(0) & random(1) & random(2),
                    _ => random(0),
                }
            }

            fn fold(inputs: impl ExactSizeIterator<Item = (Builtin<Self>, Self)>) -> Self {
                let ranks = inputs.len() as i128;
                let scaled = inputs.map(|(op, x)| match op {
                    Builtin::ScaledSum(factor) => (op, x.wrapping_mul(factor)),
                    _ => (op, x),
                });
                let (op, all) = scaled.reduce(|(op, a), (_, b)| (op, match op {
                    Builtin::Product => a.wrapping_mul(b),
                    Builtin::Min => a.min(b),
                    Builtin::Max => a.max(b),
                    Builtin::BitAnd => a & b,
                    Builtin::BitOr => a | b,
                    Builtin::BitXor => a ^ b,
                    _ => a.wrapping_add(b),
                })).unwrap();
                if op == Builtin::Average { (i128::from(all) / ranks) as $t } else { all }
            }
        }
    )*};
}

integers!(i8 u8 i16 u16 i32 u32 i64 u64);

macro_rules! floats {
    ($($t:ty: $wide:ty, $narrow:expr;)*) => {$(
        impl Model for $t {
            fn operators(rank: usize) -> Vec<Builtin<Self>> {
                use Builtin::*;
                vec![Sum, Product, Min, Max, Average, ScaledSum($narrow([2.0, -1.0, 0.5][rank % 3]))]
            }

            fn sample(op: Builtin<Self>, rank: usize, index: usize) -> Self {
                let choices: &[$wide] = match op {
                    Builtin::Product if (rank + index) % 4 == 0 => &[2.0, -0.5, -2.0, 1.5],
                    Builtin::Product => &[1.0, -1.0],
                    _ => &[-4.0, -3.0, -2.0, -1.0, 1.0, 2.0, 3.0, 4.0],
                };
                $narrow(choices[hash(rank, index) % choices.len()])
            }

            fn fold(inputs: impl ExactSizeIterator<Item = (Builtin<Self>, Self)>) -> Self {
                let ranks = inputs.len() as $wide;
                let scaled = inputs.map(|(op, x)| match op {
                    Builtin::ScaledSum(factor) => (op, <$wide>::from(x) * <$wide>::from(factor)),
                    _ => (op, <$wide>::from(x)),
                });
                let (op, all) = scaled.reduce(|(op, a), (_, b)| (op, match op {
                    Builtin::Product => a * b,
                    Builtin::Min => a.min(b),
                    Builtin::Max => a.max(b),
                    _ => a + b,
                })).unwrap();
                $narrow(if op == Builtin::Average { all / ranks } else { all })
            }
        }
    )*};
}

floats! {
    F8E4M3: f32, F8E4M3::from_f32;
    F8E5M2: f32, F8E5M2::from_f32;
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
    f32: f32, std::convert::identity::<f32>;
    f64: f64, std::convert::identity::<f64>;
}
