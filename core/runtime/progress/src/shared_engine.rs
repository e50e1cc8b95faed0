//! [`SharedEngine`], the thread-safe handle on an engine.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::AtomicBool},
    thread,
    time::{Duration, Instant},
};

use oxccl_engine::Engine;
use oxccl_link::WakeSource;
use oxccl_log::warn;

use crate::{
    CpuSupply,
    fork_guard::ForkGuard,
    progress_thread::{self, ProgressTask},
    spin_lock::Guard,
    state::EngineState,
};

/// How often, at the least, a communicator that is being destroyed asks its peers again.
const ASK_AGAIN: Duration = Duration::from_millis(100);

/// An engine behind a lock, which application threads and the progress thread share.
pub struct SharedEngine {
    state: ForkGuard,
    /// Whether the progress thread has this engine on its list.
    is_queued: AtomicBool,
    pub(crate) cpu_supply: CpuSupply,
}

impl SharedEngine {
    /// `cpu_supply` decides how callers wait.
    pub fn new(engine: Engine, cpu_supply: CpuSupply) -> Self {
        Self { state: ForkGuard::new(engine), is_queued: AtomicBool::new(false), cpu_supply }
    }

    /// Locks the engine. The guard must be held only briefly.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, EngineState> {
        self.state.lock()
    }

    /// Whether this is a forked child's copy, on which every call fails.
    pub fn is_inherited(&self) -> bool {
        self.state.is_inherited()
    }

    /// Unlocks the engine, and leaves whatever it still has to do to the progress thread.
    #[inline]
    pub fn unlock(self: &Arc<Self>, state: Guard<'_, EngineState>) {
        let needs_progress_thread = state.needs_progress_thread();
        drop(state);
        if needs_progress_thread {
            progress_thread::enqueue(self);
        }
    }

    /// As [`Engine::abort`].
    pub fn abort(&self, why: &str) {
        let mut state = self.lock();
        state.engine.abort(why);
        state.complete_callbacks();
    }

    /// Waits, for the timeout at most, until peers have all that this rank sent, and closes the
    /// engine.
    pub fn destroy(&self) {
        let timeout = self.lock().engine.comm_info().timeout;
        let start = Instant::now();
        let mut ask_at = Duration::ZERO;
        let mut warning = Some(oxccl_log::warn_after(timeout));
        loop {
            let mut state = self.lock();
            let waited = start.elapsed();
            state.advance(start + waited);
            let engine = &mut state.engine;
            let undrained = engine.undrained();
            if undrained.is_empty() || timeout.is_some_and(|timeout| waited >= timeout) {
                if !undrained.is_empty() {
                    warn(&format!(
                        "ranks {undrained:?} never confirmed that they received all that was sent \
                         to them before the communicator was destroyed"
                    ));
                }
                // Report what this rank has received, which ends its peers' own waits.
                engine.send_closing();
                return engine.close();
            }
            if let Some(after) = warning.take_if(|after| waited >= *after) {
                let ranks = oxccl_log::ranks(BTreeSet::from_iter(undrained));
                warn(&format!(
                    "destroying a communicator has waited {after:?} for {ranks} to receive what \
                     was sent"
                ));
            }
            if waited >= ask_at {
                engine.send_closing();
                ask_at = waited + waited.clamp(Duration::from_millis(2), ASK_AGAIN);
            }
            drop(state);
            thread::sleep((waited / 8).min(ASK_AGAIN / 10));
        }
    }
}

/// A thread that holds the engine for long, as in a slow operator, must not block the progress
/// thread. The progress thread then tries again after a short sleep.
impl ProgressTask for SharedEngine {
    fn is_queued(&self) -> &AtomicBool {
        &self.is_queued
    }

    fn advance(&self, now: Instant) -> bool {
        self.state.try_lock().is_some_and(|mut state| state.callers == 0 && state.advance(now))
    }

    fn has_work(&self) -> bool {
        self.state.try_lock().is_none_or(|state| state.needs_progress_thread())
    }

    fn must_spin(&self) -> bool {
        self.state.try_lock().is_some_and(|state| state.engine.must_spin())
    }

    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> Option<Duration> {
        self.state.try_lock()?.engine.wake_sources(found)
    }

    fn abort_after_panic(&self) {
        self.abort("panicked in oxccl's progress thread");
    }
}
