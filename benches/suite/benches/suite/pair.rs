//! Two ranks, on pinned threads.

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Times `calls` calls of the closure that `prepare` returns, on two pinned threads, and returns
/// the slower thread's time. One untimed call first maps the buffers and faults their pages in.
pub(crate) fn on_two_cores<F: FnMut(u64)>(
    calls: u64,
    prepare: impl Fn(usize) -> F + Sync,
) -> Duration {
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let start = Barrier::new(2);
    let rank = |rank: usize| {
        let mut own = CpuSet::new();
        own.set(cores[rank % cores.len()]);
        sched_setaffinity(None, &own).unwrap();
        let mut call = prepare(rank);
        call(0);
        start.wait();
        let began = Instant::now();
        (1..=calls).for_each(call);
        began.elapsed()
    };
    thread::scope(|scope| {
        let threads = [0, 1].map(|number| scope.spawn(move || rank(number)));
        threads.map(|thread| thread.join().unwrap()).into_iter().max().unwrap()
    })
}
