// The two kernels: one runs batches of operations, and the other runs kernel plans.

// The words of a data step are its header, target, bytes and argument, and then its sources.
INLINE void run_data_step(Step step) {
    const u64* words = step.words;
    const DataStep data = {words + 4, words + 1,     nullptr,   step.items(),  1,
                           words[2],  step.action(), step.op(), step.traits(), step.element(),
                           words[3]};
    first_threads(THREADS, [&](u32 thread) {
        move_data(data, {block_index() * THREADS + thread, block_count() * THREADS, 0, 1, 0});
    });
}

// Runs the steps of a batch in order. A barrier separates the steps, but only within a block. A
// launch of several blocks therefore has either data steps that are independent of each other, or
// one exchange.
INLINE void run_batch(const Batch& batch) {
    SHARED Waiter waiters[THREADS];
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
            first_threads(
                1, [&](u32) { store_relaxed(counter, load_relaxed(counter) + step.words[1]); });
        } else if (action == SIGNAL) {
            signal(batch, {step});
        } else if (action == WAIT) {
            stopped = wait(batch, {step}, waiters);
        } else if (action == EXCHANGE) {
            stopped = exchange(batch, step, waiters);
        } else {
            run_data_step(step);
        }
    }
    if (stopped && batch.hold) hold(batch.hold);
}

INLINE void run_kernel_plan(const KernelPlan& plan) {
    SHARED BlockState shared;
    Interpreter{plan, shared}.run();
}

KERNEL(oxccl_batch, Batch, run_batch)
KERNEL(oxccl_plan, KernelPlan, run_kernel_plan)
