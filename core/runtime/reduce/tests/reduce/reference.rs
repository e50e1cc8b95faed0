//! The arithmetic, one element at a time, sharing no code with the kernels.
//!
//! An element is its bits in a `u64`. Integers are computed in `i128`, f16 and bf16 are converted
//! by the `half` crate, and fp8 is rounded by searching its values.

use std::sync::LazyLock;

use half::{bf16, f16};
use oxccl_abi::{DataType, ReduceOp};

pub(crate) fn is_float(data_type: DataType) -> bool {
    data_type.is_narrow_float() || matches!(data_type, DataType::F32 | DataType::F64)
}

/// The type of the elements in a buffer.
pub(crate) fn stored(data_type: DataType, wide: bool) -> DataType {
    if wide { DataType::F32 } else { data_type }
}

pub(crate) fn mask(data_type: DataType) -> u64 {
    u64::MAX >> (64 - 8 * data_type.size().unwrap())
}

/// Reduces `inputs`, each a pair of bits and whether they are wide.
pub(crate) fn reduce(
    data_type: DataType,
    op: ReduceOp,
    inputs: &[(u64, bool)],
    wide: bool,
    divisor: Option<u32>,
) -> u64 {
    if !is_float(data_type) {
        let values = inputs.iter().map(|&(bits, _)| integer(data_type, bits)).collect();
        let total = pairwise(values, |a, b| integer(data_type, integer_op(op, a, b) as u64));
        return (total / i128::from(divisor.unwrap_or(1))) as u64 & mask(data_type);
    }
    // Rounding an f64 result to f32 equals doing the operation in f32, because 53 >= 2 * 24 + 2.
    let round = |x: f64| if data_type == DataType::F64 { x } else { f64::from(x as f32) };
    let values = inputs.iter().map(|&(bits, wide)| decode(stored(data_type, wide), bits)).collect();
    let total = pairwise(values, |a, b| round(float_op(op, a, b)));
    match (inputs, divisor) {
        (&[(bits, from_wide)], None) if from_wide == wide && !total.is_nan() => bits,
        _ => encode(stored(data_type, wide), round(total / round(divisor.unwrap_or(1).into()))),
    }
}

/// Joins neighbours, level by level, which builds the same tree as splitting from the top.
pub(crate) fn pairwise<T: Copy>(mut level: Vec<T>, join: impl Fn(T, T) -> T) -> T {
    while level.len() > 1 {
        level = level.chunks(2).map(|pair| pair.iter().copied().reduce(&join).unwrap()).collect();
    }
    level[0]
}

fn integer(data_type: DataType, bits: u64) -> i128 {
    match data_type {
        DataType::I8 => (bits as i8).into(),
        DataType::I16 => (bits as i16).into(),
        DataType::I32 => (bits as i32).into(),
        DataType::I64 => (bits as i64).into(),
        _ => (bits & mask(data_type)).into(),
    }
}

fn integer_op(op: ReduceOp, a: i128, b: i128) -> i128 {
    match op {
        ReduceOp::PRODUCT => a.wrapping_mul(b),
        ReduceOp::MIN => a.min(b),
        ReduceOp::MAX => a.max(b),
        ReduceOp::BIT_AND => a & b,
        ReduceOp::BIT_OR => a | b,
        ReduceOp::BIT_XOR => a ^ b,
        _ => a + b,
    }
}

fn float_op(op: ReduceOp, a: f64, b: f64) -> f64 {
    match op {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        ReduceOp::PRODUCT => a * b,
        ReduceOp::MIN => std::cmp::min_by(a, b, f64::total_cmp),
        ReduceOp::MAX => std::cmp::max_by(a, b, f64::total_cmp),
        _ => a + b,
    }
}

/// The finite values of each fp8 type from zero up, so that an index is a value's bits.
fn fp8_values(data_type: DataType) -> &'static [f64] {
    fn values(count: i32, steps: i32, bias: i32) -> Vec<f64> {
        let value = |bits: i32| {
            let exponent = bits / steps;
            let fraction = f64::from(bits % steps) / f64::from(steps);
            if exponent == 0 {
                fraction * 2f64.powi(1 - bias)
            } else {
                (1.0 + fraction) * 2f64.powi(exponent - bias)
            }
        };
        (0..count).map(value).collect()
    }
    static E4M3: LazyLock<Vec<f64>> = LazyLock::new(|| values(0x7f, 8, 7));
    static E5M2: LazyLock<Vec<f64>> = LazyLock::new(|| values(0x7c, 4, 15));
    if data_type == DataType::F8E4M3 { &E4M3 } else { &E5M2 }
}

pub(crate) fn decode(data_type: DataType, bits: u64) -> f64 {
    match data_type {
        DataType::F64 => f64::from_bits(bits),
        DataType::F32 => f32::from_bits(bits as u32).into(),
        DataType::F16 => f16::from_bits(bits as u16).to_f32_const().into(),
        DataType::BF16 => bf16::from_bits(bits as u16).to_f32().into(),
        _ => {
            let magnitude = match fp8_values(data_type).get(bits as usize & 0x7f) {
                Some(&finite) => finite,
                None if bits & 0x7f == 0x7c => f64::INFINITY,
                None => f64::NAN,
            };
            if bits & 0x80 == 0 { magnitude } else { -magnitude }
        }
    }
}

/// Rounds `value`, by way of f32 unless the type is f64.
pub(crate) fn encode(data_type: DataType, value: f64) -> u64 {
    match data_type {
        _ if value.is_nan() => mask(data_type) >> 1,
        DataType::F64 => value.to_bits(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F16 => f16::from_f32_const(value as f32).to_bits().into(),
        DataType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        _ => {
            let values = fp8_values(data_type);
            let magnitude = f64::from(value as f32).abs();
            let below = values.partition_point(|&v| v <= magnitude) - 1;
            let rounds_up = values.get(below + 1).is_some_and(|above| {
                let middle = (values[below] + above) / 2.0;
                magnitude > middle || (magnitude == middle && below % 2 == 1)
            });
            below as u64 + u64::from(rounds_up) + (u64::from(value.is_sign_negative()) << 7)
        }
    }
}
