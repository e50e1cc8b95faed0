//! The rules of `docs/arithmetic.md`, with literal results.

use oxccl_abi::{DataType as T, ReduceOp as Op};
use oxccl_reduce::{Isa, Kernel, Unsupported};

use crate::harness::{KernelCall, scale};

/// Long enough to pass through a whole block and every size of tail.
const COUNT: usize = 127;

#[track_caller]
fn assert_call(call: KernelCall, inputs: &[u64], expected: u64) {
    let inputs: Vec<_> = inputs.iter().map(|&bits| vec![bits; COUNT]).collect();
    for isa in Isa::available() {
        assert_eq!(call.run(isa, &inputs, 0), [expected; COUNT], "{isa}, {call:?}");
    }
}

#[track_caller]
fn assert_gives(data_type: T, op: Op, inputs: &[u64], expected: u64) {
    let divisor = (op == Op::AVERAGE).then_some(inputs.len() as u32);
    assert_call(
        KernelCall { divisor, ..KernelCall::new(data_type, op, inputs.len()) },
        inputs,
        expected,
    );
}

fn single(value: f32) -> u64 {
    value.to_bits().into()
}

#[test]
fn integers_wrap() {
    assert_gives(T::I8, Op::SUM, &[127, 1], 0x80);
    assert_gives(T::U16, Op::PRODUCT, &[256, 257], 256);
    assert_gives(T::U64, Op::SUM, &[u64::MAX, 2], 1);
    assert_gives(T::I32, Op::PRODUCT, &[0x8000_0000, 0xffff_ffff], 0x8000_0000);
}

#[test]
fn the_order_is_pairwise() {
    // Beside 2^24, a lone 1 is lost and a 2 is kept.
    let [big, one, zero] = [16_777_216.0, 1.0, 0.0].map(single);
    assert_gives(T::F32, Op::SUM, &[big, one, one], big);
    assert_gives(T::F32, Op::SUM, &[big, zero, one, one], big + 1);
    assert_gives(T::F32, Op::SUM, &[big, zero, zero, one, one], big);
    assert_gives(T::F32, Op::SUM, &[big, zero, zero, zero, one, one], big + 1);
}

#[test]
fn nans_spread_and_come_out_canonical() {
    let cases = [
        (T::F64, 0xfff0_0000_0000_0001, 0x7fff_ffff_ffff_ffff),
        (T::F32, 0xff80_0001, 0x7fff_ffff),
        (T::F16, 0xfc01, 0x7fff),
        (T::BF16, 0xff81, 0x7fff),
        (T::F8E4M3, 0xff, 0x7f),
        (T::F8E5M2, 0xfd, 0x7f),
    ];
    for (data_type, nan, canonical) in cases {
        for op in [Op::SUM, Op::PRODUCT, Op::MIN, Op::MAX, Op::AVERAGE] {
            for inputs in [&[nan][..], &[nan, 1], &[1, nan], &[1, nan, 2]] {
                assert_gives(data_type, op, inputs, canonical);
            }
        }
    }
    assert_gives(T::F32, Op::SUM, &[f32::INFINITY, f32::NEG_INFINITY].map(single), 0x7fff_ffff);
}

#[test]
fn negative_zero_is_the_lesser_and_denormals_are_kept() {
    for data_type in [T::F64, T::F32, T::F16, T::BF16, T::F8E4M3, T::F8E5M2] {
        let negative_zero = 1 << (8 * data_type.size().unwrap() - 1);
        for zeros in [[0, negative_zero], [negative_zero, 0]] {
            assert_gives(data_type, Op::MIN, &zeros, negative_zero);
            assert_gives(data_type, Op::MAX, &zeros, 0);
        }
        assert_gives(data_type, Op::SUM, &[negative_zero; 3], negative_zero);
        assert_gives(data_type, Op::SUM, &[1, 2], 3);
    }
}

#[test]
fn narrow_floats_round_once_to_even() {
    // In f16, 0x6800 is 2048, its last place is worth 2, and 0x3c00 is 1.
    assert_gives(T::F16, Op::SUM, &[0x6800, 0x3c00], 0x6800);
    assert_gives(T::F16, Op::SUM, &[0x6801, 0x3c00], 0x6802);
    assert_gives(T::F16, Op::SUM, &[0x6800, 0x3c00, 0x3c00], 0x6801);
    assert_call(
        KernelCall { wide_target: true, ..KernelCall::new(T::F16, Op::SUM, 2) },
        &[0x6800, 0x3c00],
        single(2049.0),
    );
}

#[test]
fn fp8_saturates_and_other_floats_overflow() {
    assert_gives(T::F16, Op::SUM, &[0x7bff, 0x7bff], 0x7c00);
    assert_gives(T::BF16, Op::SUM, &[0xff7f, 0xff7f], 0xff80);
    assert_gives(T::F8E4M3, Op::SUM, &[0x7e, 0x7e], 0x7e);
    assert_gives(T::F8E5M2, Op::SUM, &[0xfb, 0xfb], 0xfb);
    assert_gives(T::F8E5M2, Op::MAX, &[0x7c, 0], 0x7b);
    // Nothing saturates part-way, or in a copy.
    assert_gives(T::F8E4M3, Op::SUM, &[0x7e, 0x7e, 0xfe], 0x7e);
    assert_gives(T::F8E5M2, Op::SUM, &[0x7c], 0x7c);
}

#[test]
fn an_average_divides_once_at_the_end() {
    // 5 * (1 / 3) would end in 6.
    assert_gives(T::F32, Op::AVERAGE, &[1.0, 2.0, 2.0].map(single), 0x3fd5_5555);
    assert_gives(T::F16, Op::AVERAGE, &[0x7bff, 0x7bff], 0x7bff);
    assert_gives(T::I8, Op::AVERAGE, &[0xfd, 0xfc], 0xfd);
    assert_gives(T::U8, Op::AVERAGE, &[200, 100], 22);
    // 300 ranks: the sum wraps to 44, and the divisor must not.
    assert_gives(T::I8, Op::AVERAGE, &[1; 300], 0);
}

#[test]
fn scaling_rounds_to_the_element_type() {
    for isa in Isa::available() {
        assert_eq!(scale(isa, T::U8, &[100], 3, false), [44]);
        // 1.125 * 1.125 is nearest to 1.25.
        assert_eq!(scale(isa, T::F8E4M3, &[0x39], 0x39, false), [0x3a]);
    }
}

#[test]
fn refusals_name_the_cause() {
    let refusal = |data_type, op| Kernel::new(data_type, op).unwrap_err();
    assert_eq!(
        refusal(T::BF16, Op::BIT_XOR).to_string(),
        "bitwise xor takes integers, not bf16; use an integer type of the same size"
    );
    for data_type in [T::OPAQUE, T::from_code(99)] {
        assert_eq!(refusal(data_type, Op::BIT_OR), Unsupported::Type(data_type));
    }
    for op in [Op::COMMUTATIVE, Op::ORDERED, Op::from_code(99)] {
        assert_eq!(refusal(T::I32, op), Unsupported::Operator(op));
    }
}

#[test]
fn only_available_instruction_sets_have_kernels() {
    for isa in [Isa::Portable, Isa::Avx2, Isa::Avx512] {
        let expected =
            (!Isa::available().any(|other| other == isa)).then_some(Unsupported::Isa(isa));
        assert_eq!(Kernel::with_isa(isa, T::F32, Op::SUM).err(), expected);
    }
}

#[test]
#[should_panic = "divide by zero"]
fn a_divisor_of_zero_panics() {
    KernelCall { divisor: Some(0), ..KernelCall::new(T::I32, Op::AVERAGE, 1) }.run(
        Isa::Portable,
        &[vec![1]],
        0,
    );
}
