// One block's view of one end of a FIFO. `DeviceFifo` in oxccl-sdk states the protocol.

constexpr u32 WARP = 32;

// The start of a `DeviceFifo`. Its workspace follows, and counts the blocks that have read the
// message in each slot.
struct alignas(WORD) FifoFields {
    u64 slots, small_slots, flags, free, stall;
    u32 depth, slot_bytes, small_bytes, has_packets;
    u64 count;
};

// What a receiver found in a header.
struct Header {
    bool has_come, is_withdrawn;
    u64 stamp, location;
};

struct Fifo : FifoFields {
    // The slot of message `count`.
    u32 slot;
    // Whether the host has been told that the block waits for this FIFO.
    bool is_stall_reported;
    // One more than the number of the latest message that the peer may have been told to read in
    // this rank's buffer, or 0.
    u64 in_place_end;

    INLINE void load(u64 address) {
        struct Words {
            Word words[sizeof(FifoFields) / WORD];
        } loaded;
        UNROLLED for (u32 i = 0; i < sizeof(FifoFields) / WORD; i++) {
            loaded.words[i] = read<Word>(address + i * WORD);
        }
        static_cast<FifoFields&>(*this) = reinterpret<FifoFields>(loaded);
        slot = count % depth;
        is_stall_reported = false;
        in_place_end = 0;
    }

    INLINE void save(u64 address) const { write(address + sizeof(FifoFields) - 8, count); }

    INLINE void advance() {
        count++;
        slot = slot + 1 == depth ? 0 : slot + 1;
    }

    INLINE u32 packet_flag() const { return u32(count) | 1u << 31; }
    INLINE u64 header() const { return flags + slot * SLOT_FLAG_BYTES; }
    INLINE u64 withdrawn() const { return flags + 32; }
    INLINE u64 slice_flag(u32 slice) const { return header() + SLICE_FLAGS_AT + 8 * slice; }
    INLINE bool is_small(u64 bytes) const { return small_bytes > 0 && bytes <= small_bytes; }
    INLINE u64 small_slot() const { return small_slots + slot * (small_bytes << has_packets); }

    // The operand for the next message, if that has `bytes` and is in its slot.
    INLINE u64 operand(u64 bytes) const {
        if (!is_small(bytes)) return slots + u64(slot) * slot_bytes;
        return small_slot() | (has_packets ? PACKETS : 0);
    }

    // Whether the message that is `ahead` of the next has room. `ahead` is below the depth.
    INLINE bool has_room(u32 ahead) const {
        const u32 its_slot = slot + ahead - (slot + ahead < depth ? 0 : depth);
        return load_relaxed(free + 8 * its_slot) + depth > count + ahead;
    }

    // Whether the peer has yet to read the message that `has_room(ahead)` waits for, and that is no
    // later than one that was sent in place.
    INLINE bool awaits_reader(u32 ahead) const {
        return in_place_end && count + ahead < in_place_end + depth && !has_room(ahead);
    }

    INLINE void send_header(u64 stamp, u64 location) const {
        const u32 flag = packet_flag();
        store_packets(header(), packet(stamp, flag), packet(stamp >> 32, flag));
        store_packets(header() + 16, packet(location, flag), packet(location >> 32, flag));
    }

    // Raises the flags of this block's slices, of the `slices` that the message has.
    INLINE void raise_slices(u32 slices) const {
        fence();
        ROLLED for (u32 slice = block_index(); slice < slices; slice += block_count()) {
            store_relaxed(slice_flag(slice), count + 1);
        }
    }

    // Polls the header, and the share of `lane` in polling the flags of this block's slices. If the
    // data is in packets, that share is of the packets instead. Returns whether all that the lane
    // polled has come. No load depends on another, so they are in flight together.
    INLINE bool poll(u32 lane, u64 bytes, u32 slices, u32 tile_bits, Header& found) const {
        const u32 flag = packet_flag();
        u64 packets[4];
        load_packets(header(), packets[0], packets[1]);
        load_packets(header() + 16, packets[2], packets[3]);
        const bool is_withdrawn = load_relaxed(withdrawn());
        bool has_data = true;
        if (has_packets && is_small(bytes)) {
            has_data =
                has_all_packets({lane, WARP, block_index(), block_count(), tile_bits}, bytes);
        } else if (lane < slices && (lane & (block_count() - 1)) == block_index()) {
            has_data = acquire(slice_flag(lane)) > count;
        }
        found = {true, is_withdrawn, u32(packets[0]) | packets[1] << 32,
                 u32(packets[2]) | packets[3] << 32};
        UNROLLED for (u32 i = 0; i < 4; i++) { found.has_come &= packets[i] >> 32 == flag; }
        return found.has_come && has_data;
    }

    INLINE bool has_all_packets(Share share, u32 bytes) const {
        const u32 flag = packet_flag();
        u32 wrong_bits = 0;
        ROLLED for (u32 piece = share.first; share.offset(piece) < bytes; piece += 2 * WARP) {
            // A piece is two pairs of packets. A pair past the end is replaced by the first pair.
            u64 packets[8];
            UNROLLED for (u32 i = 0; i < 4; i++) {
                const u32 offset = share.offset(piece + i / 2 * WARP) + i % 2 * 8;
                const u32 inside = offset < bytes ? offset : share.offset(piece);
                load_packets(small_slot() + 2 * inside, packets[2 * i], packets[2 * i + 1]);
            }
            UNROLLED for (u32 i = 0; i < 8; i++) { wrong_bits |= u32(packets[i] >> 32) ^ flag; }
        }
        return wrong_bits == 0;
    }

    // Notes that this block, which is one of `readers`, has read its part of the message. The last
    // of them frees the slot. No fence is needed, because the block has used all that it loaded.
    INLINE void finish_reading(u64 address, u32 readers) const {
        if (readers > 1 && !is_last_of(address + sizeof(FifoFields) + 4 * slot, readers)) return;
        if (has_packets && (count + depth) % (1 << 30) < depth) {
            ROLLED for (u32 at = 0; at < 2 * small_bytes; at += WORD)
                write(small_slot() + at, Word{});
            fence();
        }
        store_relaxed(free + 8 * slot, count + 1);
    }

    // Tells the host that the block is in a long wait for this FIFO, or that such a wait is over.
    // A waiting block repeats this, because another block may have ended a wait of its own.
    INLINE void report_stall(bool is_waiting) {
        if (is_waiting || is_stall_reported) store_relaxed(stall, is_waiting);
        if (!is_waiting && is_stall_reported) store_relaxed(stall + 8, count + 1);
        is_stall_reported = is_waiting;
    }
};
