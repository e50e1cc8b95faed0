//! An engine that threads share.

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
    baton::Held,
    heirloom::Heirloom,
    state::State,
    worker::{self, Task},
};

/// How often, at the least, a communicator that is being destroyed asks its peers again.
const ASK_AGAIN: Duration = Duration::from_millis(100);

/// An engine, and what it takes to share it among threads.
pub struct Driver {
    state: Heirloom,
    /// Whether the worker has it on its list.
    enlisted: AtomicBool,
    /// Whether ranks outnumber cores here, so that spinning would hold a peer up.
    pub(crate) crowded: bool,
}

impl Driver {
    /// `crowded` says whether ranks outnumber cores here.
    pub fn new(engine: Engine, crowded: bool) -> Self {
        Self { state: Heirloom::new(engine), enlisted: AtomicBool::new(false), crowded }
    }

    /// Takes the engine, for a short spell.
    #[inline(always)]
    pub fn take(&self) -> Held<'_, State> {
        self.state.take()
    }

    /// Whether this is a forked child's copy, on which every call fails.
    pub fn is_inherited(&self) -> bool {
        self.state.is_inherited()
    }

    /// Puts the engine down, and leaves whatever it still has to do to the worker.
    #[inline]
    pub fn leave(self: &Arc<Self>, state: Held<'_, State>) {
        let is_unattended = state.is_unattended();
        drop(state);
        if is_unattended {
            worker::enlist(self);
        }
    }

    /// As [`Engine::abort`].
    pub fn abort(&self, why: &str) {
        let mut state = self.take();
        state.engine.abort(why);
        state.complete_callbacks();
    }

    /// Waits, for the timeout at most, until peers have all that this rank sent, and closes.
    pub fn destroy(&self) {
        let timeout = self.take().engine.comm_info().timeout;
        let (start, mut ask_at) = (Instant::now(), Duration::ZERO);
        let mut warning = Some(oxccl_log::warn_after(timeout));
        loop {
            let mut state = self.take();
            let waited = start.elapsed();
            state.advance(start + waited);
            let engine = &mut state.engine;
            let undrained = engine.undrained();
            if undrained.is_empty() || timeout.is_some_and(|timeout| waited >= timeout) {
                if !undrained.is_empty() {
                    warn(&format!("ranks {undrained:?} never received all that was sent to them"));
                }
                // What this rank has received ends its peers' own waits.
                engine.announce_closing();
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
                engine.announce_closing();
                ask_at = waited + waited.clamp(Duration::from_millis(2), ASK_AGAIN);
            }
            drop(state);
            thread::sleep((waited / 8).min(ASK_AGAIN / 10));
        }
    }
}

/// A thread that holds the engine for long, as in a slow operator, must not hold the worker up. The
/// worker then tries again after a nap.
impl Task for Driver {
    fn enlisted(&self) -> &AtomicBool {
        &self.enlisted
    }

    fn advance(&self, now: Instant) -> bool {
        self.state.try_take().is_some_and(|mut state| state.callers == 0 && state.advance(now))
    }

    fn has_work(&self) -> bool {
        self.state.try_take().is_none_or(|state| state.is_unattended())
    }

    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> Option<Duration> {
        self.state.try_take()?.engine.wake_sources(found)
    }

    fn abort_after_panic(&self) {
        self.abort("panicked in oxccl's bootstrap thread");
    }
}
