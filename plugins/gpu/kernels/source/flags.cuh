// The steps that signal and wait. Each thread handles one `DeviceFlag`.
//
// No thread spins by itself, which on AMD would starve the other threads of its wave. The whole
// block polls in rounds, and each thread keeps its state between rounds in a `Waiter`.

enum class WaitState : u8 { IDLE, WAITING, TAKEN };

struct Waiter {
    // The odd value that this wait stored in the flag's `turns`.
    u64 turns;
    // In an exchange, the next piece and its transfer.
    u64 piece;
    u32 transfer;
    WaitState state;

    INLINE void start(u64 flag) {
        turns = load_relaxed(flag + 8) | 1;
        store_relaxed(flag + 8, turns);
        state = WaitState::WAITING;
    }

    // Takes the flag if it is raised. Stops the queue after an abort or a wrong stamp.
    INLINE void poll(const Batch& batch, u64 flag, u64 expected) {
        // Load the flag before `abort`: the host sets `abort` and then raises flags to free
        // waiters.
        const u64 value = acquire(flag);
        if (load_relaxed(batch.abort()) || (value && expected && value != expected)) {
            store_relaxed(batch.stopped(), 1);
            release(batch.stopped_at(), flag);
        } else if (value) {
            store_relaxed(flag, 0);
            release(flag + 8, turns + 1);
            state = WaitState::TAKEN;
        }
    }
};

INLINE bool has_stopped(const Batch& batch) {
    return any_thread([&](u32 thread) { return thread == 0 && load_relaxed(batch.stopped()); });
}

// Two words per flag: its address, marked if the stamp is `COUNTED`, and the stamp's value.
struct FlagStep : Step {
    INLINE u64 flag(u32 index) const { return words[1 + 2 * index] & ~COUNTED; }

    INLINE u64 stamp(const Batch& batch, u32 index) const {
        const bool counted = words[1 + 2 * index] & COUNTED;
        return words[2 + 2 * index] + (counted ? load_relaxed(batch.counter()) : 0);
    }
};

INLINE void signal(const Batch& batch, FlagStep step) {
    first_threads(step.items(), [&](u32 i) { release(step.flag(i), step.stamp(batch, i)); });
}

// Tells the host which flags the driver will wait for next. Once the queue has stopped, raises them
// instead: nothing else may do so, and the driver would wait for ever.
INLINE void announce(FlagStep step, Waiter* waiters, bool stopped) {
    first_threads(step.items(), [&](u32 i) {
        if (!stopped) return waiters[i].start(step.flag(i));
        if (!load_relaxed(step.flag(i))) store_relaxed(step.flag(i), 1);
    });
}

// Returns whether the queue has stopped.
INLINE bool wait(const Batch& batch, FlagStep step, Waiter* waiters) {
    for (u32 polls = 0;; polls++) {
        const bool waiting = any_thread([&](u32 i) {
            if (i >= step.items()) return false;
            Waiter& waiter = waiters[i];
            if (polls == 0) waiter.start(step.flag(i));
            if (waiter.state == WaitState::WAITING)
                waiter.poll(batch, step.flag(i), step.stamp(batch, i));
            return waiter.state == WaitState::WAITING;
        });
        if (!waiting) return false;
        if (has_stopped(batch)) return true;
        pause(polls);
    }
}
