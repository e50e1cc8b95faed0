//! AVX2 and AVX-512, and their f16 conversions.
//!
//! bfloat16 keeps its portable rounding: the instruction in AVX512-BF16 flushes denormals.

use std::arch::x86_64::{
    _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm512_cvtph_ps, _mm512_cvtps_ph,
};

use bytemuck::Pod;

use crate::arithmetic::{Number, Operator};
use crate::format::{self, Format};
use crate::isa::{Loops, compile_loops};
use crate::narrow::canonical_f32;

compile_loops!(Avx2, f16 = HardwareF16<8>, features = "avx2,f16c");
compile_loops!(Avx512, f16 = HardwareF16<16>, features = "avx512f,avx512bw,avx512dq,avx512vl");

/// f16, converted by F16C if `LANES` is 8, and by F16C and AVX-512 F if it is 16.
pub(crate) struct HardwareF16<const LANES: usize>;

impl<const LANES: usize> Format for HardwareF16<LANES> {
    type Element = u16;
    type Value = f32;

    #[inline(always)]
    unsafe fn decode<const N: usize>(elements: [u16; N]) -> [f32; N] {
        assert!(N <= 16, "a block is at most 64 bytes of values");
        // SAFETY: the caller guarantees the instructions that `LANES` names.
        unsafe {
            if const { N <= 8 } {
                resize(_mm256_cvtph_ps(resize(elements)))
            } else if const { LANES == 16 } {
                resize(_mm512_cvtph_ps(resize(elements)))
            } else {
                let [low, high] = resize(elements);
                resize([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
            }
        }
    }

    #[inline(always)]
    unsafe fn encode<const N: usize>(values: [f32; N]) -> [u16; N] {
        assert!(N <= 16, "a block is at most 64 bytes of values");
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        // The instruction keeps the upper bits of a NaN, so a canonical one stays canonical.
        let values = format::map(values, canonical_f32);
        // SAFETY: the caller guarantees the instructions that `LANES` names.
        unsafe {
            if const { N <= 8 } {
                resize(_mm256_cvtps_ph::<NEAREST>(resize(values)))
            } else if const { LANES == 16 } {
                resize(_mm512_cvtps_ph::<NEAREST>(resize(values)))
            } else {
                let [low, high] = resize(values);
                resize([_mm256_cvtps_ph::<NEAREST>(low), _mm256_cvtps_ph::<NEAREST>(high)])
            }
        }
    }
}

/// The bytes of `from` as another type, cut short or padded with zeros.
#[inline(always)]
fn resize<A: Pod, B: Pod>(from: A) -> B {
    let mut to = B::zeroed();
    let len = size_of::<A>().min(size_of::<B>());
    bytemuck::bytes_of_mut(&mut to)[..len].copy_from_slice(&bytemuck::bytes_of(&from)[..len]);
    to
}
