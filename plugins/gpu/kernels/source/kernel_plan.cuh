// The parameter of the kernel that runs kernel plans. `KernelPlan` in layout.rs describes each
// field.

struct KernelStep {
    u64 bytes, stamp;
    u32 lag;
    u8 first, sources, targets, code;

    INLINE u8 action() const { return code & ACTION_BITS; }
    INLINE bool has(u32 trait) const { return code & trait; }
    INLINE u32 end() const { return first + sources + targets; }
};

struct KernelOperand {
    u64 address;
    u32 fifo_and_traits;
    u16 salt;
    u8 first_use, step;

    INLINE u32 fifo() const { return fifo_and_traits >> 8; }
    INLINE bool has(u32 trait) const { return fifo_and_traits & trait; }
};

struct KernelPlan {
    u64 state, fifos, status, hold;
    u64 first_time, end_time, chunk_bytes;
    u64 factor, factor_address;
    u64 advance, started[2], ended[2];
    u32 divisor;
    u16 step_count, operand_count;
    u8 op, traits, element, element_bytes;
    KernelStep steps[KERNEL_STEPS];
    KernelOperand operands[KERNEL_OPERANDS];

    // The words of the `KernelState`. Its workspace counts the blocks that have ended, those that
    // have reached a grid-wide barrier, and the barriers that have been passed.
    INLINE u64 counter() const { return state; }
    INLINE u64 stopped() const { return state + 8; }
    INLINE u64 ended_blocks() const { return state + 16; }
    INLINE u64 barrier_blocks() const { return state + 24; }
    INLINE u64 barriers() const { return state + 32; }

    // The words of the `DeviceStatus`.
    INLINE u64 abort() const { return status; }
    INLINE u64 stopped_at() const { return status + 8; }

    INLINE bool is_exchange() const { return traits & IS_EXCHANGE; }
    INLINE u64 fifo_address(const KernelOperand& operand) const {
        return fifos + u64(operand.fifo()) * FIFO_BYTES;
    }
};
