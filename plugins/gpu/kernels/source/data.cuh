// The work that moves data: copy, reduce and scale.
//
// An operand is cut into pieces of one 16-byte word, counted from its start whatever its alignment.
// So a thread block gets the same elements of every operand.

struct DataStep {
    // The operands, as `load_word` takes them. A target of 0 is skipped.
    const u64 *sources, *targets;
    // The flag for each target that takes packets.
    const u32* packet_flags;
    u32 source_count, target_count;
    // The size of a copy's operands, or else of an operand that is not wide.
    u64 bytes;
    u8 action, op, traits, element;
    // A reduction's divisor or zero, or a scale's factor.
    u64 argument;

    INLINE bool has(u32 trait) const { return traits & trait; }

    // Calls `store` with each target and its packets' flag.
    template <class Store> INLINE void for_targets(Store store) const {
        ROLLED for (u32 i = 0; i < target_count; i++) {
            if (targets[i]) store(targets[i], targets[i] & PACKETS ? packet_flags[i] : 0);
        }
    }
};

// A thread's share of a step. The tiles go to `blocks` blocks in turn. Of the pieces in the tiles
// of `block`, the thread takes the piece numbered `first`, and every `stride`th after that.
struct Share {
    u32 first, stride, block, blocks;
    // A tile has 2 to this power of pieces.
    u32 tile_bits;

    // Where the block's piece with this number starts.
    INLINE u64 offset(u64 piece) const {
        const u64 tile = (piece >> tile_bits) * blocks + block;
        return ((tile << tile_bits) + (u32(piece) & ((1u << tile_bits) - 1))) * WORD;
    }
};

// The loads that a thread of a copy has in flight at once. A single load would leave the memory
// idle.
constexpr u32 IN_FLIGHT = 4;

DATA_FUNCTION void copy(DataStep step, Share share) {
    const u64 source = step.sources[0];
    ROLLED for (u64 piece = share.first; share.offset(piece) < step.bytes;
                piece += IN_FLIGHT * share.stride) {
        const auto offset_of = [&](u32 i) { return share.offset(piece + i * share.stride); };
        Word words[IN_FLIGHT];
        load_words<IN_FLIGHT>(words, source, step.bytes, offset_of);
        step.for_targets([&](u64 target, u32 flag) {
            UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++) {
                const u64 offset = offset_of(i);
                if (offset >= step.bytes) break;
                store_word(target, flag, offset, bytes_at(offset, step.bytes), words[i]);
            }
        });
    }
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
        UNROLLED for (u32 i = 0; i < LANES; i++) {
            lanes[i] = with(lanes[i], other.lanes[i]);
        }
    }
};

// A reduce or scale step. The operator is chosen at run time, by a branch that is uniform across
// threads. Memory bandwidth is the limit anyway, and one function per type keeps the module small.
template <class Type> struct Reduction {
    using Wide = typename Type::Wide;
    using Bits = typename Type::Bits;
    using Value = typename Type::Value;
    using Values = Piece<Type>;
    static constexpr u32 LANES = Values::LANES;
    // Words in a piece of a wide buffer.
    static constexpr u32 WIDE_WORDS = sizeof(Value) / sizeof(Bits);
    // The sources whose loads are in flight together. Bytes take too many registers for more.
    static constexpr u32 GROUP = sizeof(Bits) > 1 ? 8 : 4;

    const DataStep& step;

    static INLINE bool is_wide(u64 operand) { return WIDE_WORDS > 1 && operand & WIDE; }
    INLINE Bits sign() const { return Bits(step.has(SIGNED)) << (8 * sizeof(Bits) - 1); }

    // Every operator commutes, up to the bits of a NaN.
    INLINE void combine(Values& into, const Values& other) const {
        const u32 op = step.op;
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
        if (step.action == SCALE) {
            const Value factor = Type::decode(Bits(step.argument));
            values.zip(values, [&](Value a, Value) { return Type::product(a, factor); });
        } else if (const u32 divisor = step.argument) {
            values.zip(values, [&](Value a, Value) { return Type::divide(a, divisor, sign()); });
        }
        return values;
    }

    // Combines pairwise the first `count` of `SIZE` words, of which there is at least one.
    template <u32 SIZE> INLINE Values tree(const Word* words, u32 count) const {
        Values values;
        if constexpr (SIZE == 1) {
            values.template decode<Type>(words[0]);
        } else {
            values = tree<SIZE / 2>(words, count);
            if (count > SIZE / 2)
                combine(values, tree<SIZE / 2>(words + SIZE / 2, count - SIZE / 2));
        }
        return values;
    }

    // Combines up to `GROUP` sources from `first` on, in registers. None is wide, or needs to be
    // loaded by bytes.
    INLINE Values group(u32 first, u64 offset, bool is_whole) const {
        const u32 count = step.source_count - first, size = bytes_at(offset, step.bytes);
        // Fetch the addresses first, or each fetch would wait for the load before it.
        u64 sources[GROUP];
        UNROLLED for (u32 i = 0; i < GROUP; i++) {
            sources[i] = step.sources[first + least(i, count - 1)];
        }
        Word words[GROUP];
        if (is_whole) {
            UNROLLED for (u32 i = 0; i < GROUP; i++) {
                words[i] = load_word<Loads::WHOLE>(sources[i], offset, i < count ? size : 0);
            }
        } else {
            UNROLLED for (u32 i = 0; i < GROUP; i++) {
                words[i] = load_word<Loads::IN_PARTS>(sources[i], offset, i < count ? size : 0);
            }
        }
        return tree<GROUP>(words, count);
    }

    // The piece of one source that is at `offset` in an operand that is not wide.
    INLINE Values load(u64 source, u64 offset) const {
        Values values;
        if (is_wide(source)) {
            Word words[WIDE_WORDS];
            const auto offset_of = [&](u32 i) { return offset * WIDE_WORDS + i * WORD; };
            load_words<WIDE_WORDS>(words, source, step.bytes * WIDE_WORDS, offset_of);
            UNROLLED for (u32 i = 0; i < WIDE_WORDS; i++) {
                values.template decode<Wide>(words[i], i * LANES / WIDE_WORDS);
            }
        } else {
            Word word;
            load_words<1>(&word, source, step.bytes, [&](u32) { return offset; });
            values.template decode<Type>(word);
        }
        return values;
    }

    INLINE void store(u64 offset, const Values& values) const {
        const auto to_all = [&](u64 at, u64 size, Word word) {
            step.for_targets([&](u64 target, u32 flag) {
                store_word(target, flag, at, bytes_at(at, size), word);
            });
        };
        if (!is_wide(step.targets[0])) {
            return to_all(offset, step.bytes, values.template encode<Type>(step.has(COPIED)));
        }
        UNROLLED for (u32 i = 0; i < WIDE_WORDS; i++) {
            to_all(offset * WIDE_WORDS + i * WORD, step.bytes * WIDE_WORDS,
                   values.template encode<Wide>(false, i * LANES / WIDE_WORDS));
        }
    }

    INLINE void run(Share share) const {
        Values stack[DEPTH];
        u64 all_sources = 0;
        for (u32 i = 0; i < step.source_count; i++) all_sources |= step.sources[i];
        ROLLED for (u64 piece = share.first;; piece += share.stride) {
            const u64 offset = share.offset(piece);
            if (offset >= step.bytes) return;
            const Loads loads = loads_for(all_sources, bytes_at(offset, step.bytes));
            const bool in_groups = loads != Loads::BY_BYTES && !is_wide(all_sources);
            const u32 leaves = in_groups ? (step.source_count - 1) / GROUP + 1 : step.source_count;
            const auto leaf = [&](u32 i) {
                if (in_groups) return group(GROUP * i, offset, loads == Loads::WHOLE);
                return load(step.sources[i], offset);
            };
            store(offset, fold(leaves, stack, leaf));
        }
    }
};

template <class Type> DATA_FUNCTION void reduce(DataStep step, Share share) {
    Reduction<Type>{step}.run(share);
}

// Does a thread's share of any step. The cases are in the order of `Element`.
INLINE void move_data(const DataStep& step, Share share) {
    if (step.action == COPY) return copy(step, share);
    switch (step.element) {
        case 0: return reduce<Integer<u8>>(step, share);
        case 1: return reduce<Integer<u16>>(step, share);
        case 2: return reduce<Integer<u32>>(step, share);
        case 3: return reduce<Integer<u64>>(step, share);
        case 4: return reduce<F16>(step, share);
        case 5: return reduce<Bf16>(step, share);
        case 6: return reduce<F32>(step, share);
        case 7: return reduce<F64>(step, share);
        case 8: return reduce<E4m3>(step, share);
        case 9: return reduce<E5m2>(step, share);
    }
}
