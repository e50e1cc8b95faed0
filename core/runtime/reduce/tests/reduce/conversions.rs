//! Every narrow float, and every boundary between two of them.

use oxccl_abi::{DataType, ReduceOp};
use oxccl_reduce::{F8E4M3, F8E5M2};

use crate::harness::{KernelCall, data_types};
use crate::reference::{decode, encode, mask};

fn narrow_types() -> impl Iterator<Item = DataType> {
    data_types().filter(|data_type| data_type.is_narrow_float())
}

/// `f32` bits on and beside every value, tie, overflow and NaN of every narrow type: all patterns
/// of the sign, the exponent and the eleven mantissa bits that decide an f16's rounding.
fn boundaries() -> impl Iterator<Item = u32> {
    (0..1u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| high << 12 | low))
}

#[test]
fn widening_and_copying_every_value() {
    for data_type in narrow_types() {
        for wide_target in [false, true] {
            KernelCall { wide_target, ..KernelCall::new(data_type, ReduceOp::SUM, 1) }
                .check(&[(0..=mask(data_type)).collect()], 0);
        }
    }
}

#[test]
fn narrowing_at_every_boundary() {
    let inputs = [boundaries().map(u64::from).collect()];
    for data_type in narrow_types() {
        KernelCall { wide_sources: vec![true], ..KernelCall::new(data_type, ReduceOp::SUM, 1) }
            .check(&inputs, 0);
    }
}

#[test]
fn fp8_types_convert_as_the_kernels_do() {
    let widened =
        |data_type, bits: u8| encode(DataType::F32, decode(data_type, bits.into())) as u32;
    for bits in 0..=u8::MAX {
        assert_eq!(F8E4M3::from_bits(bits).to_f32().to_bits(), widened(DataType::F8E4M3, bits));
        assert_eq!(f32::from(F8E5M2::from_bits(bits)).to_bits(), widened(DataType::F8E5M2, bits));
    }
    for value in boundaries().map(f32::from_bits) {
        assert_eq!(
            F8E4M3::from_f32(value).to_bits(),
            encode(DataType::F8E4M3, value.into()) as u8,
            "{value:e}"
        );
        assert_eq!(
            F8E5M2::from_f32(value).to_bits(),
            encode(DataType::F8E5M2, value.into()) as u8,
            "{value:e}"
        );
    }
}

#[test]
fn fp8_landmarks() {
    for (value, bits) in [(1.0, 0x38), (-448.0, 0xfe), (1.0 / 64.0, 0x08), (1.0 / 512.0, 0x01)] {
        assert_eq!(
            (F8E4M3::from_f32(value).to_bits(), F8E4M3::from_bits(bits).to_f32()),
            (bits, value)
        );
    }
    for (value, bits) in
        [(1.0, 0x3c), (-57344.0, 0xfb), (1.0 / 16384.0, 0x04), (1.0 / 65536.0, 0x01)]
    {
        assert_eq!(
            (F8E5M2::from_f32(value).to_bits(), F8E5M2::from_bits(bits).to_f32()),
            (bits, value)
        );
    }
    assert_eq!(F8E5M2::from_bits(0x7c).to_f32(), f32::INFINITY);
    assert_eq!(F8E5M2::from_f32(f32::INFINITY).to_bits(), 0x7b);
    assert_eq!(F8E4M3::from_f32(f32::NEG_INFINITY).to_bits(), 0xfe);
}

#[test]
fn fp8_compares_and_prints_as_a_number() {
    assert_eq!(F8E4M3::default(), F8E4M3::from_bits(0x80));
    assert!(F8E5M2::from_f32(-2.0) < F8E5M2::from_f32(-1.0));
    assert_eq!(F8E4M3::from_bits(0x7f).partial_cmp(&F8E4M3::from_bits(0x7f)), None);
    assert_eq!(format!("{:.2} {:?}", F8E4M3::from_f32(1.5), F8E5M2::from_f32(-2.0)), "1.50 -2.0");
}
