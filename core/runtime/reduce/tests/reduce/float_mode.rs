//! A caller whose thread flushes denormals and rounds toward zero.

use std::arch::asm;

use oxccl_abi::{DataType, ReduceOp};
use oxccl_reduce::Isa;

use crate::harness::{KernelCall, scale};

/// MXCSR with flush-to-zero, denormals-are-zero and rounding toward zero.
const UNUSUAL: u32 = 0xffc0;

/// Sets MXCSR and returns what it was.
fn swap_mode(new: u32) -> u32 {
    let mut old = 0u32;
    // SAFETY: both pointers are to live `u32`. Only the kernels compute with floats in this mode.
    unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const new) };
    old
}

#[test]
fn the_callers_mode_is_ignored_and_kept() {
    let one = 0x3f80_0000;
    let half = 0x3f00_0000;
    let three_quarters_of_a_last_place = 0x33c0_0000;
    for isa in Isa::available() {
        let sum = |inputs: &[Vec<u64>]| {
            KernelCall::new(DataType::F32, ReduceOp::SUM, inputs.len()).run(isa, inputs, 0)
        };
        let usual = swap_mode(UNUSUAL);
        let results = [
            sum(&[vec![1], vec![2]]),
            sum(&[vec![1], vec![2], vec![3]]),
            sum(&[vec![one], vec![three_quarters_of_a_last_place]]),
            scale(isa, DataType::F32, &[8], half, false),
        ];
        assert_eq!(swap_mode(usual), UNUSUAL, "{isa}");
        assert_eq!(results, [[3], [6], [one + 1], [4]], "{isa}");
    }
}
