// Reads and writes memory 16 bytes at a time, at any alignment.

constexpr u32 WORD = 16;

struct alignas(WORD) Word {
    u64 half[2];

    template <class Bits> INLINE Bits lane(u32 index) const {
        const u32 bit = index * sizeof(Bits) * 8;
        return Bits(half[bit / 64] >> bit % 64);
    }

    // The lane must still be zero.
    template <class Bits> INLINE void set_lane(u32 index, Bits bits) {
        const u32 bit = index * sizeof(Bits) * 8;
        half[bit / 64] |= u64(bits) << bit % 64;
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

// The 16 bytes that start `shift` bytes into `first` and continue into `second`.
INLINE Word straddle(Word first, Word second, u32 shift) {
    const bool far = shift >= 8;
    const u64 low = far ? first.half[1] : first.half[0];
    const u64 middle = far ? second.half[0] : first.half[1];
    const u64 high = far ? second.half[1] : second.half[0];
    const u32 bits = shift % 8 * 8;
    return {{low >> bits | middle << 1 << (63 - bits), middle >> bits | high << 1 << (63 - bits)}};
}

// The word at `offset` in a buffer of `size` bytes, with zeros for what lies past its end. No byte
// outside the buffer is read.
OUTLINE Word read_within(u64 buffer, u64 size, u64 offset) {
    const u64 address = buffer + offset;
    const u32 shift = address % WORD;
    if (shift == 0 && offset + WORD <= size) return read<Word>(address);
    if (shift <= offset && offset - shift + 2 * WORD <= size) {
        return straddle(read<Word>(address - shift), read<Word>(address - shift + WORD), shift);
    }
    Word word = {};
    UNROLLED for (u32 at = 0; at < WORD; at++) {
        if (offset + at < size) word.set_lane(at, read<u8>(address + at));
    }
    return word;
}

// Writes the first `size` bytes of `word`, up to the whole word.
OUTLINE void write_first(u64 address, u32 size, Word word) {
    if (address % WORD == 0 && size >= WORD) return write(address, word);
    UNROLLED for (u32 at = 0; at < WORD; at++) {
        if (at < size) write(address + at, word.lane<u8>(at));
    }
}
