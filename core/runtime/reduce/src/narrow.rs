//! Conversions between `f32` and the narrow floats.
//!
//! Each function computes every case and then selects one, so that loops over it vectorise. None
//! needs an `f32` denormal to survive an arithmetic instruction.

const F32_MANTISSA: u32 = 23;
const F32_BIAS: u32 = 127;
const F32_SIGN: u32 = 1 << 31;

/// The canonical NaN. In every type it has all bits set but the sign.
const F32_NAN: u32 = !F32_SIGN;

/// The shape of a float whose exponent is shorter than that of `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    width: u32,
    mantissa: u32,
    /// The bits of the largest finite value. Above them lie infinity, if there is one, and the NaNs.
    max: u32,
    saturates: bool,
}

pub(crate) const F16: Layout = Layout { width: 16, mantissa: 10, max: 0x7bff, saturates: false };
pub(crate) const E4M3: Layout = Layout { width: 8, mantissa: 3, max: 0x7e, saturates: true };
pub(crate) const E5M2: Layout = Layout { width: 8, mantissa: 2, max: 0x7b, saturates: true };

impl Layout {
    /// The exact value of `bits`. A NaN gives some NaN.
    #[inline(always)]
    pub(crate) fn widen(self, bits: u32) -> f32 {
        let magnitude = bits & self.nan();
        let normal = self.widen_normal(magnitude);
        let denormal = (magnitude as i32 as f32 * f32::from_bits(self.quantum())).to_bits();
        let finite = if magnitude < 1 << self.mantissa { denormal } else { normal };
        let unsigned = if magnitude > self.max { normal | f32::INFINITY.to_bits() } else { finite };
        f32::from_bits(unsigned | (bits << (32 - self.width) & F32_SIGN))
    }

    /// The bits of the value nearest to `value`, ties to even. A NaN gives the canonical one.
    #[inline(always)]
    pub(crate) fn round(self, value: f32) -> u32 {
        let ceiling = self.widen_normal(if self.saturates { self.max } else { self.max + 1 });
        let magnitude = (value.to_bits() & !F32_SIGN).min(ceiling);
        let normal =
            shift_to_nearest_even(magnitude.wrapping_sub(self.rebias()), self.dropped_bits());
        // The last place of `anchor` is worth one quantum, so the adder does the rounding.
        let anchor = self.quantum() + (F32_MANTISSA << F32_MANTISSA);
        let denormal =
            (f32::from_bits(magnitude) + f32::from_bits(anchor)).to_bits().wrapping_sub(anchor);
        let unsigned =
            if magnitude < self.widen_normal(1 << self.mantissa) { denormal } else { normal };
        let signed = unsigned | (value.to_bits() & F32_SIGN) >> (32 - self.width);
        if value.is_nan() { self.nan() } else { signed }
    }

    /// The canonical NaN, which is also the mask of the magnitude.
    #[inline(always)]
    fn nan(self) -> u32 {
        F32_NAN >> (32 - self.width)
    }

    #[inline(always)]
    fn dropped_bits(self) -> u32 {
        F32_MANTISSA - self.mantissa
    }

    /// The difference between the two exponent biases, in the exponent field of an `f32`.
    #[inline(always)]
    fn rebias(self) -> u32 {
        let bias = self.nan() >> (self.mantissa + 1);
        (F32_BIAS - bias) << F32_MANTISSA
    }

    /// The `f32` bits of a magnitude, read as a normal number.
    #[inline(always)]
    fn widen_normal(self, magnitude: u32) -> u32 {
        (magnitude << self.dropped_bits()) + self.rebias()
    }

    /// The `f32` bits of the smallest denormal.
    #[inline(always)]
    fn quantum(self) -> u32 {
        self.widen_normal(1 << self.mantissa) - (self.mantissa << F32_MANTISSA)
    }
}

/// The exact value of a bfloat16, which is the upper half of an `f32`.
#[inline(always)]
pub(crate) fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The bfloat16 nearest to `value`, ties to even. A NaN gives the canonical one.
#[inline(always)]
pub(crate) fn round_bf16(value: f32) -> u16 {
    let rounded = shift_to_nearest_even(value.to_bits(), 16);
    (if value.is_nan() { F32_NAN >> 16 } else { rounded }) as u16
}

/// `value`, or the canonical NaN if it is a NaN.
#[inline(always)]
pub(crate) fn canonical_f32(value: f32) -> f32 {
    f32::from_bits(if value.is_nan() { F32_NAN } else { value.to_bits() })
}

/// `bits >> shift`, rounded. A carry out of a mantissa raises the exponent, as it should.
#[inline(always)]
fn shift_to_nearest_even(bits: u32, shift: u32) -> u32 {
    let below_half = (1 << (shift - 1)) - 1;
    bits.wrapping_add(below_half + (bits >> shift & 1)) >> shift
}
