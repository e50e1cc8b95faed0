// One kernel for each element type. Each runs the steps of a batch in order.
//
// A barrier separates the steps, but only within a block. A launch of several blocks therefore has
// either data steps that are independent of each other, or one exchange.

template <class Type, bool EXCHANGES> INLINE void run(const Batch& batch) {
    SHARED Waiter waiters[EXCHANGES ? THREADS : MAX_FLAGS];
    bool stopped = has_stopped(batch);
    for (u32 at = 0; at < batch.length;) {
        const Step step = {batch.words + at, batch.words[at]};
        const u32 action = step.action();
        at += step.length();
        if (action == ANNOUNCE) {
            announce({step}, waiters, stopped);
        } else if (stopped) {
            continue;
        } else if (action == ADVANCE) {
            const u64 counter = batch.counter();
            first_threads(1, [&](u32) {
                store_relaxed(counter, load_relaxed(counter) + step.words[1]);
            });
        } else if (action == SIGNAL) {
            signal(batch, {step});
        } else if (action == WAIT) {
            stopped = wait(batch, {step}, waiters);
        } else if (action == EXCHANGE) {
            if constexpr (EXCHANGES) stopped = exchange(batch, step, waiters);
        } else {
            const DataStep data = {step, step.words[1], step.words[2], step.words[3]};
            first_threads(THREADS, [&](u32 thread) {
                const Share share = {u64(block_index()) * THREADS + thread,
                                     u64(block_count()) * THREADS};
                if (action == COPY) return copy(data.target, data.source(0), data.count, share);
                Reduction<Type>{data}.run(share);
            });
        }
    }
    if (stopped && batch.hold) hold(batch);
}

KERNEL(oxccl_int8, run<Integer<u8>, true>)
KERNEL(oxccl_int16, run<Integer<u16>, false>)
KERNEL(oxccl_int32, run<Integer<u32>, false>)
KERNEL(oxccl_int64, run<Integer<u64>, false>)
KERNEL(oxccl_f16, run<F16, false>)
KERNEL(oxccl_bf16, run<Bf16, false>)
KERNEL(oxccl_f32, run<F32, false>)
KERNEL(oxccl_f64, run<F64, false>)
KERNEL(oxccl_e4m3, run<E4m3, false>)
KERNEL(oxccl_e5m2, run<E5m2, false>)
