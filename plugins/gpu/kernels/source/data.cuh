// The steps that move data: copy, reduce and scale.
//
// A step is cut into pieces of one 16-byte word, which the threads of the grid share. The cuts
// follow the target's alignment, so there is a shorter piece at each end.

struct DataStep : Step {
    u64 target, count;
    // A reduction's divisor or zero, or a scale's factor.
    u64 argument;

    INLINE u64 source(u32 index) const { return words[4 + index]; }
};

// This thread's first piece, and the distance to its next piece.
struct Share {
    u64 first, stride;
};

// Calls `any` with the first element and the length of each of this thread's pieces. If all
// operands have the same alignment (`uniform`), the full pieces take a faster path instead: one
// call of `whole`, with the first element, the end and the stride.
template <u32 LANES, class Whole, class Any>
INLINE void for_pieces(u64 target, u32 element_size, u64 count, bool uniform, Share share,
                       Whole whole, Any any) {
    const u64 head = least<u64>(count, u32(0 - target) % WORD / element_size);
    const u64 full = (count - head) / LANES;
    const u64 tail = head + full * LANES;
    if (uniform) whole(head + share.first * LANES, tail, share.stride * LANES);
    ROLLED for (u64 piece = share.first; piece < 2 + (uniform ? 0 : full); piece += share.stride) {
        const u64 start = piece == 0 ? 0 : piece == 1 ? tail : head + (piece - 2) * LANES;
        const u32 length = piece == 0 ? head : piece == 1 ? count - tail : LANES;
        if (length > 0) any(start, length);
    }
}

// The loads that a thread has in flight at once. A single load would leave the memory idle.
constexpr u32 IN_FLIGHT = 4;

INLINE void copy(u64 target, u64 source, u64 size, Share share) {
    const auto whole = [&](u64 at, u64 end, u64 stride) {
        ROLLED for (; at < end; at += IN_FLIGHT * stride) {
            Word words[IN_FLIGHT] = {};
            UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++) {
                if (at + i * stride < end) words[i] = read<Word>(source + at + i * stride);
            }
            UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++) {
                if (at + i * stride < end) write(target + at + i * stride, words[i]);
            }
        }
    };
    const auto any = [&](u64 at, u32 length) {
        write_first(target + at, length, read_within(source, size, at));
    };
    for_pieces<WORD>(target, 1, size, (target - source) % WORD == 0, share, whole, any);
}

// The values of one piece.
template <class Type> struct Piece {
    using Bits = typename Type::Bits;
    using Value = typename Type::Value;
    static constexpr u32 LANES = WORD / sizeof(Bits);

    Value lanes[LANES];

    // Fills lanes from `first` on with the elements of `word`, which have the type `Stored`.
    template <class Stored> INLINE void decode(Word word, u32 first = 0) {
        UNROLLED for (u32 i = 0; i < WORD / sizeof(typename Stored::Bits); i++) {
            lanes[first + i] = Stored::decode(word.lane<typename Stored::Bits>(i));
        }
    }

    template <class Stored> INLINE Word encode(bool copied, u32 first = 0) const {
        Word word = {};
        UNROLLED for (u32 i = 0; i < WORD / sizeof(typename Stored::Bits); i++) {
            word.set_lane(i, Stored::encode(lanes[first + i], copied));
        }
        return word;
    }

    template <class With> INLINE void zip(const Piece& other, With with) {
        UNROLLED for (u32 i = 0; i < LANES; i++) lanes[i] = with(lanes[i], other.lanes[i]);
    }
};

// A reduce or scale step. The operator is chosen at run time, by a branch that is uniform across
// threads. Memory bandwidth is the limit anyway, and one kernel per type keeps the module small.
template <class Type> struct Reduction {
    using Wide = typename Type::Wide;
    using Bits = typename Type::Bits;
    using Value = typename Type::Value;
    using Values = Piece<Type>;
    static constexpr u32 LANES = Values::LANES;
    // Words in a piece of a wide buffer.
    static constexpr u32 WIDE_WORDS = sizeof(Value) / sizeof(Bits);

    DataStep step;

    static INLINE bool is_wide(u64 operand) { return WIDE_WORDS > 1 && operand & WIDE; }
    INLINE Bits sign() const { return Bits(step.has(SIGNED)) << (8 * sizeof(Bits) - 1); }

    // Every operator commutes, up to the bits of a NaN.
    INLINE void combine(Values& into, const Values& other) const {
        const u32 op = step.op();
        if (op == SUM) return into.zip(other, [](Value a, Value b) { return Value(a + b); });
        if (op == PRODUCT)
            return into.zip(other, [](Value a, Value b) { return Type::product(a, b); });
        if (op == MIN)
            return into.zip(other, [&](Value a, Value b) { return Type::min(a, b, sign()); });
        if (op == MAX)
            return into.zip(other, [&](Value a, Value b) { return Type::max(a, b, sign()); });
        if constexpr (Type::BITWISE) {
            if (op == AND) return into.zip(other, [](Value a, Value b) { return Value(a & b); });
            if (op == OR) return into.zip(other, [](Value a, Value b) { return Value(a | b); });
            into.zip(other, [](Value a, Value b) { return Value(a ^ b); });
        }
    }

    // Combines `count` leaves pairwise. The stack holds one subtree for each set bit in the number
    // of leaves so far, so a new leaf merges like a carry in binary addition.
    template <class Leaf> INLINE Values fold(u32 count, Values* stack, Leaf leaf) const {
        u32 depth = 0;
        ROLLED for (u32 index = 0;; index++) {
            Values values = leaf(index);
            const bool last = index + 1 == count;
            ROLLED for (u32 carry = index; depth > 0 && (last || carry & 1); carry >>= 1) {
                combine(values, stack[--depth]);
            }
            if (last) return finish(values);
            stack[depth++] = values;
        }
    }

    INLINE Values finish(Values values) const {
        if (step.action() == SCALE) {
            const Value factor = Type::decode(Bits(step.argument));
            values.zip(values, [&](Value a, Value) { return Type::product(a, factor); });
        } else if (const u32 divisor = step.argument) {
            values.zip(values, [&](Value a, Value) { return Type::divide(a, divisor, sign()); });
        }
        return values;
    }

    // Combines up to four sources from `first` on, in registers.
    INLINE Values four(u32 first, u64 offset) const {
        const u32 count = step.items() - first;
        Word words[IN_FLIGHT] = {};
        UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++) {
            if (i < count) words[i] = read<Word>(step.source(first + i) + offset);
        }
        const auto pair = [&](u32 i) {
            Values left, right;
            left.template decode<Type>(words[i]);
            if (i + 1 < count) {
                right.template decode<Type>(words[i + 1]);
                combine(left, right);
            }
            return left;
        };
        Values values = pair(0);
        if (count > 2) combine(values, pair(2));
        return values;
    }

    INLINE Values load(u64 source, u64 at) const {
        Values values;
        if (is_wide(source)) {
            UNROLLED for (u32 i = 0; i < WIDE_WORDS; i++) {
                const u64 size = step.count * sizeof(Value), offset = at * sizeof(Value) + i * WORD;
                values.template decode<Wide>(read_within(source - WIDE, size, offset),
                                             i * LANES / WIDE_WORDS);
            }
        } else {
            values.template decode<Type>(
                read_within(source, step.count * sizeof(Bits), at * sizeof(Bits)));
        }
        return values;
    }

    INLINE void store(u64 at, u32 length, const Values& values) const {
        if (is_wide(step.target)) {
            const u64 address = step.target - WIDE + at * sizeof(Value);
            const u32 size = length * sizeof(Value);
            UNROLLED for (u32 i = 0; i < WIDE_WORDS; i++) {
                const Word word = values.template encode<Wide>(false, i * LANES / WIDE_WORDS);
                if (i * WORD < size) write_first(address + i * WORD, size - i * WORD, word);
            }
        } else {
            const Word word = values.template encode<Type>(step.has(COPIED));
            write_first(step.target + at * sizeof(Bits), length * sizeof(Bits), word);
        }
    }

    INLINE void run(Share share) const {
        Values stack[DEPTH];
        const u32 sources = step.items();
        const auto whole = [&](u64 at, u64 end, u64 stride) {
            ROLLED for (; at < end; at += stride) {
                const u64 offset = at * sizeof(Bits);
                const auto leaf = [&](u32 index) { return four(index * IN_FLIGHT, offset); };
                const Values values = fold((sources + IN_FLIGHT - 1) / IN_FLIGHT, stack, leaf);
                write(step.target + offset, values.template encode<Type>(step.has(COPIED)));
            }
        };
        const u32 target_size = is_wide(step.target) ? sizeof(Value) : sizeof(Bits);
        const auto any = [&](u64 at, u32 length) {
            store(at, length,
                  fold(sources, stack, [&](u32 i) { return load(step.source(i), at); }));
        };
        for_pieces<LANES>(step.target, target_size, step.count, step.has(UNIFORM), share, whole,
                          any);
    }
};
