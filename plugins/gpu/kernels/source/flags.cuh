// The steps that signal and wait. Each thread serves one `DeviceFlag`.
//
// No thread ever spins by itself, which would starve the others of its wave on AMD. The block polls
// in rounds, and each thread keeps what it knows between them in a `Waiter`.

enum class Turn : u8 { IDLE, WAITING, TAKEN };

struct Waiter {
    // The odd number in the flag's `turns`.
    u64 turns;
    // Which piece of which transfer is next, in an exchange.
    u64 piece;
    u32 transfer;
    Turn turn;

    INLINE void start(u64 flag) {
        turns = peek(flag + 8) | 1;
        poke(flag + 8, turns);
        turn = Turn::WAITING;
    }

    // Takes the flag if it is raised, or stops the queue if it must.
    INLINE void poll(const Batch& batch, u64 flag, u64 expected) {
        // In this order, because the host sets `abort` before it raises a flag to free a waiter.
        const u64 value = acquire(flag);
        if (peek(batch.abort()) || (value && expected && value != expected)) {
            poke(batch.stopped(), 1);
            release(batch.stopped_at(), flag);
        } else if (value) {
            poke(flag, 0);
            release(flag + 8, turns + 1);
            turn = Turn::TAKEN;
        }
    }
};

INLINE bool has_stopped(const Batch& batch) {
    return any_thread([&](u32 thread) { return thread == 0 && peek(batch.stopped()); });
}

// Calls `work` with the number of each of the first `count` threads, and waits for them.
template <class Work> INLINE void first_threads(u32 count, Work work) {
    any_thread([&](u32 thread) {
        if (thread < count) work(thread);
        return false;
    });
}

// Two words a flag: its address, marked if the stamp is `COUNTED`, and the stamp's value.
struct FlagStep : Step {
    INLINE u64 flag(u32 index) const { return words[1 + 2 * index] & ~COUNTED; }

    INLINE u64 stamp(const Batch& batch, u32 index) const {
        const bool counted = words[1 + 2 * index] & COUNTED;
        return words[2 + 2 * index] + (counted ? peek(batch.counter()) : 0);
    }
};

INLINE void signal(const Batch& batch, FlagStep step) {
    first_threads(step.items(), [&](u32 i) { release(step.flag(i), step.stamp(batch, i)); });
}

// Shows the host which flags the driver will wait for next. Once the queue has stopped, nobody else
// may raise them, and the driver would wait for ever.
INLINE void announce(FlagStep step, Waiter* waiters, bool stopped) {
    first_threads(step.items(), [&](u32 i) {
        if (!stopped) return waiters[i].start(step.flag(i));
        if (!peek(step.flag(i))) poke(step.flag(i), 1);
    });
}

// Returns whether the queue has stopped.
INLINE bool wait(const Batch& batch, FlagStep step, Waiter* waiters) {
    for (u32 polls = 0;; polls++) {
        const bool waiting = any_thread([&](u32 i) {
            if (i >= step.items()) return false;
            Waiter& waiter = waiters[i];
            if (polls == 0) waiter.start(step.flag(i));
            if (waiter.turn == Turn::WAITING)
                waiter.poll(batch, step.flag(i), step.stamp(batch, i));
            return waiter.turn == Turn::WAITING;
        });
        if (!waiting) return false;
        if (has_stopped(batch)) return true;
        pause(polls);
    }
}

// Keeps a stopped queue's stream from going on, as if its call had finished, until the host says
// what is to happen. The flag is left raised, for the launches that follow.
INLINE void hold(const Batch& batch) {
    const auto is_held = [&](u32 thread) {
        if (thread != 0) return false;
        const u64 value = acquire(batch.hold);
        if (value == HOLD_TRAP) trap();
        if (value == HOLD_RELEASE) return false;
        // The host starts the grace period when it sees this.
        poke(batch.hold + 8, 1);
        return true;
    };
    for (u32 polls = 0; any_thread(is_held); polls++) pause(polls);
}
