// The step that sends and receives through FIFO slots.
//
// Transfers that wait on the same flags use the same FIFO. They are adjacent in the step, and form
// a *chain*. One thread owns each slot of each chain, and passes that slot's pieces in order. The
// slots are spread over the blocks. A block copies a piece only once its flag has been taken, so a
// slot that is not ready never blocks another.

// A `DeviceTransfer`.
struct Transfer {
    u64 buffer, bytes, slots;
    // The flags that this end waits for, and the flags that it raises.
    u64 wait_flags, signal_flags;
    u64 stamp;
    u64 details;

    INLINE u64 slot_bytes() const { return u32(details); }
    INLINE u32 first() const { return u8(details >> 32); }
    INLINE bool sends() const { return details >> 40; }
};

struct Exchange {
    const Batch& batch;
    Step step;
    Waiter* waiters;

    INLINE Transfer transfer(u32 index) const {
        const u64* w = step.words + 1 + TRANSFER_WORDS * index;
        return {w[0], w[1], w[2], w[3], w[4], w[5], w[6]};
    }

    INLINE bool starts_chain(u32 index) const {
        return index == 0 || transfer(index).wait_flags != transfer(index - 1).wait_flags;
    }

    static INLINE u32 slot_id(u32 thread) { return thread * block_count() + block_index(); }
    static INLINE u32 slot(u32 thread) { return slot_id(thread) % SLOTS; }
    static INLINE u64 flag(u64 array, u32 thread) { return array + 16 * slot(thread); }

    INLINE void enter(u32 thread, u32 index) const {
        waiters[thread].transfer = index;
        waiters[thread].piece = (slot(thread) + SLOTS - transfer(index).first()) % SLOTS;
    }

    // Starts waiting for the slot's next piece. If the transfer has no more pieces for this slot,
    // moves on to the chain's next transfer.
    INLINE void seek(u32 thread) const {
        Waiter& waiter = waiters[thread];
        for (;;) {
            const Transfer now = transfer(waiter.transfer);
            if (waiter.piece == 0 || waiter.piece * now.slot_bytes() < now.bytes) {
                return waiter.start(flag(now.wait_flags, thread));
            }
            const u32 next = waiter.transfer + 1;
            if (next == step.items() || starts_chain(next)) break;
            enter(thread, next);
        }
        waiter.state = WaitState::IDLE;
    }

    INLINE void begin(u32 thread) const {
        waiters[thread].state = WaitState::IDLE;
        for (u32 index = 0, chains = 0; index < step.items(); index++) {
            if (starts_chain(index) && chains++ == slot_id(thread) / SLOTS) {
                enter(thread, index);
                return seek(thread);
            }
        }
    }

    // Returns whether the thread's flag has been taken.
    INLINE bool poll(u32 thread) const {
        Waiter& waiter = waiters[thread];
        if (waiter.state == WaitState::WAITING) {
            const Transfer now = transfer(waiter.transfer);
            waiter.poll(batch, flag(now.wait_flags, thread), now.sends() ? 0 : now.stamp);
        }
        return waiter.state == WaitState::TAKEN;
    }

    // Does `thread`'s share of copying the piece whose flag `owner` has taken.
    INLINE void move(u32 owner, u32 thread) const {
        const Transfer now = transfer(waiters[owner].transfer);
        const u64 offset = waiters[owner].piece * now.slot_bytes();
        const u64 own = now.buffer + offset, staged = now.slots + slot(owner) * now.slot_bytes();
        const u64 size = least(now.bytes - offset, now.slot_bytes());
        const u64 source = now.sends() ? own : staged, target = now.sends() ? staged : own;
        copy({&source, &target, nullptr, 1, 1, size, COPY, 0, 0, 0, 0}, {thread, THREADS, 0, 1, 0});
    }

    // If the thread's piece was copied, signals the peer and moves on. Returns whether the slot has
    // more pieces.
    INLINE bool signal_and_advance(u32 thread) const {
        Waiter& waiter = waiters[thread];
        if (waiter.state == WaitState::TAKEN) {
            const Transfer now = transfer(waiter.transfer);
            release(flag(now.signal_flags, thread), now.sends() ? now.stamp : 1);
            waiter.piece += SLOTS;
            seek(thread);
        }
        return waiter.state == WaitState::WAITING;
    }

    INLINE bool run() const {
        const u32 owners = (step.items() * SLOTS + block_count() - 1) / block_count();

        // Each owner starts waiting for its slot's first piece.
        first_threads(owners, [&](u32 thread) { begin(thread); });
        for (u32 polls = 0;; polls++) {
            // Phase 1: the owners poll. The barrier in `any_thread` tells the whole block.
            const bool taken =
                any_thread([&](u32 thread) { return thread < owners && poll(thread); });
            if (has_stopped(batch)) return true;

            // Phase 2: the whole block copies every piece that is ready. The barrier in
            // `first_threads` orders all of its writes before the signals.
            if (taken) {
                first_threads(THREADS, [&](u32 thread) {
                    ROLLED for (u32 owner = 0; owner < owners; owner++) {
                        if (waiters[owner].state == WaitState::TAKEN) move(owner, thread);
                    }
                });
                polls = 0;
            }

            // Phase 3: the owners signal, and start waiting for their next pieces.
            const auto has_more = [&](u32 thread) {
                return thread < owners && signal_and_advance(thread);
            };
            if (!any_thread(has_more)) return false;
            if (!taken) pause(polls);
        }
    }
};

// Returns whether the queue has stopped.
INLINE bool exchange(const Batch& batch, Step step, Waiter* waiters) {
    return Exchange{batch, step, waiters}.run();
}
