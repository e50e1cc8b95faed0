// The element types, with the arithmetic of docs/arithmetic.md.
//
// A type has `Bits` in memory and a `Value` to compute with. `Wide` is the type of its partial
// results. Conversions use integer instructions and plain f32 sums and products, never a vendor's
// own, so that their bits are the same on every machine.

// For both signed and unsigned integers. `sign` is the top bit for a signed type, and otherwise
// zero.
template <class Unsigned> struct Integer {
    using Bits = Unsigned;
    using Value = Unsigned;
    using Wide = Integer;
    static constexpr bool BITWISE = true;

    static INLINE Value decode(Bits bits) { return bits; }
    static INLINE Bits encode(Value value, bool) { return value; }
    static INLINE Value product(Value a, Value b) { return 1u * a * b; }
    static INLINE Value min(Value a, Value b, Bits sign) { return (a ^ sign) < (b ^ sign) ? a : b; }
    static INLINE Value max(Value a, Value b, Bits sign) { return (a ^ sign) < (b ^ sign) ? b : a; }

    static INLINE Value divide(Value value, u32 divisor, Bits sign) {
        const Value quotient = Value(value & sign ? 0u - value : value) / divisor;
        return value & sign ? 0u - quotient : quotient;
    }
};

template <class Real, class Unsigned> struct Float {
    using Bits = Unsigned;
    using Value = Real;
    using Wide = Float;
    static constexpr bool BITWISE = false;
    static constexpr Bits CANONICAL_NAN = ~Bits(0) >> 1;

    static INLINE Bits bits(Value value) { return reinterpret<Bits>(value); }
    static INLINE Value negate(Value value) { return decode(bits(value) ^ ~CANONICAL_NAN); }

    static INLINE Value decode(Bits bits) { return reinterpret<Value>(bits); }
    static INLINE Bits encode(Value value, bool) {
        return value != value ? CANONICAL_NAN : bits(value);
    }
    static INLINE Value product(Value a, Value b) { return a * b; }
    static INLINE Value divide(Value value, u32 divisor, Bits) { return value / Value(divisor); }

    // The two selections differ only for zeros and NaNs, where the union of their bits is correct.
    static INLINE Value min(Value a, Value b, Bits) {
        return decode((a < b ? bits(a) : bits(b)) | (b < a ? bits(b) : bits(a)));
    }

    static INLINE Value max(Value a, Value b, Bits) { return negate(min(negate(a), negate(b), 0)); }
};

using F32 = Float<float, u32>;
using F64 = Float<double, u64>;

INLINE u32 shift_to_nearest_even(u32 bits, u32 shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

struct Bf16 : F32 {
    using Bits = u16;

    static INLINE float decode(u16 bits) { return F32::decode(u32(bits) << 16); }

    static INLINE u16 encode(float value, bool) {
        return value != value ? CANONICAL_NAN >> 16 : shift_to_nearest_even(bits(value), 16);
    }
};

// A float with a shorter exponent than that of f32. `LARGEST` is the bits of its largest finite
// value. Above them lie infinity, if there is one, and the NaNs.
template <class Unsigned, u32 MANTISSA, u32 LARGEST, bool SATURATES> struct Short : F32 {
    using Bits = Unsigned;
    static constexpr u32 SPARE = 32 - 8 * sizeof(Bits);
    static constexpr u32 MAGNITUDE = CANONICAL_NAN >> SPARE;
    static constexpr u32 DROPPED = 23 - MANTISSA;
    static constexpr u32 REBIAS = (127 - (MAGNITUDE >> (MANTISSA + 1))) << 23;
    // These are bits of an f32.
    static constexpr u32 LEAST_NORMAL = REBIAS + (1 << 23);
    static constexpr u32 QUANTUM = LEAST_NORMAL - (MANTISSA << 23);
    static constexpr u32 ANCHOR = QUANTUM + (23 << 23);

    static INLINE float decode(Bits narrow) {
        const u32 magnitude = narrow & MAGNITUDE;
        const u32 normal = (magnitude << DROPPED) + REBIAS;
        const u32 denormal = bits(F32::decode(ANCHOR + magnitude) - F32::decode(ANCHOR));
        const u32 finite = magnitude < 1 << MANTISSA ? denormal : normal;
        const u32 positive = magnitude > LARGEST ? normal | 0x7f800000 : finite;
        return F32::decode(positive | (u32(narrow) << SPARE & ~CANONICAL_NAN));
    }

    // A value that was only `copied` keeps its infinity.
    static INLINE Bits encode(float value, bool copied) {
        const u32 ceiling = SATURATES && !copied ? LARGEST : LARGEST + 1;
        const u32 magnitude = least(bits(value) & CANONICAL_NAN, (ceiling << DROPPED) + REBIAS);
        const u32 normal = shift_to_nearest_even(magnitude - REBIAS, DROPPED);
        // The anchor's last place is worth one quantum, so the addition does the rounding.
        const u32 denormal = bits(F32::decode(magnitude) + F32::decode(ANCHOR)) - ANCHOR;
        const u32 positive = magnitude < LEAST_NORMAL ? denormal : normal;
        return value != value ? MAGNITUDE : positive | (bits(value) & ~CANONICAL_NAN) >> SPARE;
    }
};

using F16 = Short<u16, 10, 0x7bff, false>;
using E4m3 = Short<u8, 3, 0x7e, true>;
using E5m2 = Short<u8, 2, 0x7b, true>;
