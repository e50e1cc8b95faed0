// What a whole thread block does together, in batches and in kernel plans.

// Calls `work` with the index of each of the first `count` threads, followed by a barrier.
template <class Work> INLINE void first_threads(u32 count, Work work) {
    any_thread([&](u32 thread) FLATTEN {
        if (thread < count) work(thread);
        return false;
    });
}

// Blocks a stopped queue's stream at the `DeviceFlag` at `flag` until the host decides, so that the
// failed call does not look complete. The flag stays raised for the launches that follow.
INLINE void hold(u64 flag) {
    const auto is_held = [&](u32 thread) {
        if (thread != 0) return false;
        const u64 value = acquire(flag);
        if (value == HOLD_TRAP) trap();
        if (value == HOLD_RELEASE) return false;
        // The host starts the grace period when it sees this.
        store_relaxed(flag + 8, 1);
        return true;
    };
    for (u32 polls = 0; any_thread(is_held); polls++) pause(polls);
}
