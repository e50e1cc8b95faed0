//! How a caller hands the pieces of one task to its workers.

use std::{
    hint,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{
        AtomicBool, AtomicPtr, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
    thread,
};

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// How often the caller polls for the last pieces before it yields. A worker that holds one may be
/// waiting for the caller's core.
const SPINS: usize = 2000;

/// The task that is running, if any.
#[derive(Default)]
pub(crate) struct TaskSlot {
    /// Points to a [`Task`] while any piece is unfinished.
    task: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    has_panicked: AtomicBool,
    is_closed: AtomicBool,
}

impl TaskSlot {
    /// Offers the pieces of `task`, calls `wake`, and works until all are finished. Returns whether
    /// any panicked. One thread at a time may call this.
    pub(crate) fn run(&self, pieces: usize, task: Task<'_>, wake: impl FnOnce()) -> bool {
        self.task.store((&raw const task).cast_mut().cast(), Relaxed);
        self.unfinished.store(pieces, Relaxed);

        // Release pairs with the Acquire of a claim: the task and its inputs are written first.
        self.unclaimed.store(pieces, Release);
        wake();
        while self.help() {}

        // Acquire pairs with the Release in `help`: the pieces' results are written first.
        let mut spins = 0..SPINS;
        while self.unfinished.load(Acquire) > 0 {
            if spins.next().is_some() { hint::spin_loop() } else { thread::yield_now() }
        }
        self.has_panicked.swap(false, Relaxed)
    }

    /// Claims a piece and runs it. Returns false if there was none to claim.
    pub(crate) fn help(&self) -> bool {
        let claim = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1));
        let Ok(left) = claim else { return false };
        // SAFETY: this thread holds an unfinished piece, so `run` has not returned and its task is
        // alive. The pointer is read after the claim, so it is that of the claimed piece's task.
        let task = unsafe { *self.task.load(Relaxed).cast::<Task<'_>>() };
        if catch_unwind(AssertUnwindSafe(|| task(left - 1))).is_err() {
            self.has_panicked.store(true, Relaxed);
        }
        self.unfinished.fetch_sub(1, Release);
        true
    }

    /// Tells the workers to end.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }
}
