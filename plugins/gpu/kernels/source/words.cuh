// Reads and writes memory 16 bytes at a time: at any alignment, or as packets.

constexpr u32 WORD = 16;

struct alignas(WORD) Word {
    u32 parts[4];

    template <class Bits> INLINE Bits lane(u32 index) const {
        if constexpr (sizeof(Bits) == 8) {
            return parts[2 * index] | u64(parts[2 * index + 1]) << 32;
        } else {
            const u32 bit = index * sizeof(Bits) * 8;
            return Bits(parts[bit / 32] >> bit % 32);
        }
    }

    // The lane must still be zero.
    template <class Bits> INLINE void set_lane(u32 index, Bits bits) {
        const u32 bit = index * sizeof(Bits) * 8;
        parts[bit / 32] |= u32(bits) << bit % 32;
        if constexpr (sizeof(Bits) == 8) parts[bit / 32 + 1] = bits >> 32;
    }
};

template <class To, class From> INLINE To reinterpret(From from) {
    union {
        From from;
        To to;
    } both = {from};
    return both.to;
}

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }

// Loads `size` bytes in parts of 1 or 2. A part past the end is loaded from the start instead, and
// then dropped, so that no load has a branch.
template <class Part> INLINE Word read_parts(u64 address, u32 size) {
    constexpr u32 PARTS = WORD / sizeof(Part);
    Part parts[PARTS];
    UNROLLED for (u32 i = 0; i < PARTS; i++) {
        parts[i] = read<Part>(address + (i * sizeof(Part) < size ? i * sizeof(Part) : 0));
    }
    Word word = {};
    UNROLLED for (u32 i = 0; i < PARTS; i++) {
        word.set_lane<Part>(i, i * sizeof(Part) < size ? parts[i] : 0);
    }
    return word;
}

template <class Part> INLINE void write_parts(u64 address, u32 size, Word word) {
    UNROLLED for (u32 i = 0; i < WORD / sizeof(Part); i++) {
        if (i * sizeof(Part) < size) write(address + i * sizeof(Part), word.lane<Part>(i));
    }
}

// The first `size` bytes at `address`, of which there is at least one, followed by zeros. This and
// `write_bytes` are not inlined, because they are long and rarely run.
OUTLINE Word read_bytes(u64 address, u32 size) {
    return (address | size) % 2 ? read_parts<u8>(address, size) : read_parts<u16>(address, size);
}

OUTLINE void write_bytes(u64 address, u32 size, Word word) {
    if ((address | size) % 2) return write_parts<u8>(address, size, word);
    write_parts<u16>(address, size, word);
}

INLINE u64 packet(u32 data, u32 flag) { return data | u64(flag) << 32; }

// An operand is an address, which may be marked as `WIDE` or as holding `PACKETS`.
INLINE u64 address_of(u64 operand) { return operand & ~(WIDE | PACKETS); }

// The bytes of the word at `offset` that are inside an operand of `size` bytes.
INLINE u32 bytes_at(u64 offset, u64 size) {
    return offset < size ? least<u64>(size - offset, WORD) : 0;
}

// The ways to load some words, from the fastest.
enum class Loads { WHOLE, IN_PARTS, BY_BYTES };

// The way that suits all of some words, given the OR of their operands and the OR of their sizes.
INLINE Loads loads_for(u64 operands, u32 sizes) {
    const u32 low_bits = u32(operands) | sizes;
    if (low_bits % 4 != 0) return Loads::BY_BYTES;
    return low_bits % WORD != 0 || operands & PACKETS ? Loads::IN_PARTS : Loads::WHOLE;
}

// The `size` bytes at `offset` in an operand, followed by zeros. It loads whole or in parts, and
// has no branch, so the loads of neighbouring calls are in flight together.
template <Loads LOADS> INLINE Word load_word(u64 operand, u64 offset, u32 size) {
    const bool has_packets = LOADS != Loads::WHOLE && operand & PACKETS;
    const u64 address = address_of(operand) + (has_packets ? 2 * offset : offset);
    if constexpr (LOADS == Loads::WHOLE) return read_if<Word>(size > 0, address);
    Word word;
    UNROLLED for (u32 i = 0; i < 4; i++) {
        word.parts[i] = read_if<u32>(4 * i < size, address + i * (has_packets ? 8 : 4));
    }
    return word;
}

// Loads `COUNT` words of one operand of `size` bytes, each from the offset that `offset_of` gives.
template <u32 COUNT, class Offset>
INLINE void load_words(Word* words, u64 operand, u64 size, Offset offset_of) {
    u64 offsets[COUNT];
    u32 sizes[COUNT], all_sizes = 0;
    UNROLLED for (u32 i = 0; i < COUNT; i++) {
        offsets[i] = offset_of(i);
        all_sizes |= sizes[i] = bytes_at(offsets[i], size);
    }
    const Loads loads = loads_for(operand, all_sizes);
    if (loads == Loads::WHOLE) {
        UNROLLED for (u32 i = 0; i < COUNT; i++) {
            words[i] = load_word<Loads::WHOLE>(operand, offsets[i], sizes[i]);
        }
    } else if (loads == Loads::IN_PARTS || operand & PACKETS) {
        UNROLLED for (u32 i = 0; i < COUNT; i++) {
            words[i] = load_word<Loads::IN_PARTS>(operand, offsets[i], sizes[i]);
        }
    } else {
        UNROLLED for (u32 i = 0; i < COUNT; i++) {
            words[i] = sizes[i] ? read_bytes(address_of(operand) + offsets[i], sizes[i]) : Word{};
        }
    }
}

// Writes the first `size` bytes of `word` at `offset` in an operand. Packets get `flag`.
INLINE void store_word(u64 operand, u32 flag, u64 offset, u32 size, Word word) {
    if (operand & PACKETS) {
        const u64 address = address_of(operand) + 2 * offset;
        UNROLLED for (u32 i = 0; i < 4; i += 2) {
            if (4 * i >= size) break;
            store_packets(address + 8 * i, packet(word.parts[i], flag),
                          packet(word.parts[i + 1], flag));
        }
        return;
    }
    const u64 address = address_of(operand) + offset;
    if (size == WORD && address % WORD == 0) return write(address, word);
    if ((address | size) % 4 != 0) return write_bytes(address, size, word);
    write_parts<u32>(address, size, word);
}
