// The parameter of the kernel that runs batches of operations, as oxccl-gpu writes it.

struct Batch {
    // Two words of the device's memory: the queue's counter, and whether it has stopped.
    u64 queue;
    // A `DeviceStatus`.
    u64 status;
    // The `DeviceFlag` at which the queue waits once it has stopped, or 0 for none.
    u64 hold;
    u64 length;
    u64 words[BATCH_WORDS];

    INLINE u64 counter() const { return queue; }
    INLINE u64 stopped() const { return queue + 8; }
    INLINE u64 abort() const { return status; }
    INLINE u64 stopped_at() const { return status + 8; }
};

// One step: a header word, followed by the words that its action takes.
struct Step {
    const u64* words;
    u64 header;

    INLINE u8 action() const { return u8(header); }
    INLINE u8 op() const { return u8(header >> 8); }
    INLINE u8 traits() const { return u8(header >> 16); }
    INLINE u8 element() const { return u8(header >> 24); }
    // The number of its sources, flags or transfers.
    INLINE u32 items() const { return u16(header >> 32); }
    INLINE u32 length() const { return header >> 48; }
};
