//! Who drives an engine, and when: the caller that waits for it, or else the worker.

mod baton;
mod callbacks;
mod heirloom;
mod patience;
mod relay;
mod sleep;
mod wait;
pub(crate) mod worker;

use std::{
    collections::BTreeSet,
    sync::{self, Arc, atomic::AtomicBool},
    thread,
    time::{Duration, Instant},
};

use oxccl_engine::{Engine, Ticket, WakeSource};

use self::{baton::Held, heirloom::Heirloom, worker::Task};
pub(crate) use self::{
    callbacks::CallbackThread,
    wait::{Pending, Progress, wait, wait_for},
};
use crate::{Error, Result, error::warn};

/// How often, at the least, a communicator that is being destroyed asks its peers again.
const ASK_AGAIN: Duration = Duration::from_millis(100);

pub(crate) struct State {
    pub(crate) engine: Engine,
    /// How many threads are waiting for calls. While any is, the worker stands back.
    callers: usize,
    /// The calls that end in a callback, in the order that they were given one.
    callbacks: Vec<(Ticket, CallbackThread, Callback)>,
}

type Callback = Box<dyn FnOnce(Result<()>) + Send>;

impl State {
    fn new(engine: Engine) -> Self {
        Self { engine, callers: 0, callbacks: Vec::new() }
    }

    /// Does all that the engine can do without waiting, and says whether anything moved.
    pub(crate) fn advance(&mut self, now: Instant) -> bool {
        let moved = self.engine.poll() | self.engine.tend(now);
        self.complete_callbacks();
        moved
    }

    /// Has `thread` run `callback` with the outcome of a call that nobody else waits for.
    pub(crate) fn on_complete(
        &mut self,
        ticket: Ticket,
        thread: CallbackThread,
        callback: Callback,
    ) {
        self.engine.await_call(ticket);
        self.callbacks.push((ticket, thread, callback));
    }

    fn complete_callbacks(&mut self) {
        let mut index = 0;
        while let Some(&(ticket, ..)) = self.callbacks.get(index) {
            let Some(outcome) = self.engine.outcome(ticket) else {
                index += 1;
                continue;
            };
            let (_, thread, callback) = self.callbacks.remove(index);
            thread.run(Box::new(move || callback(outcome.map_err(Error::from_failure))));
        }
    }

    /// Whether it has work that only the worker would do.
    #[inline]
    fn is_unattended(&self) -> bool {
        (self.engine.has_work() || !self.callbacks.is_empty()) && self.callers == 0
    }
}

/// An engine, and what it takes to share it among threads.
pub(crate) struct Driver {
    state: Heirloom,
    /// Whether the worker has it on its list.
    enlisted: AtomicBool,
    /// Whether ranks outnumber cores here, so that spinning would hold a peer up.
    crowded: bool,
}

impl Driver {
    pub(crate) fn new(engine: Engine, crowded: bool) -> Self {
        Self { state: Heirloom::new(engine), enlisted: AtomicBool::new(false), crowded }
    }

    #[inline(always)]
    pub(crate) fn take(&self) -> Held<'_, State> {
        self.state.take()
    }

    /// Whether this is a forked child's copy, on which every call fails.
    pub(crate) fn is_inherited(&self) -> bool {
        self.state.is_inherited()
    }

    /// Puts the engine down, and leaves whatever it still has to do to the worker.
    #[inline]
    pub(crate) fn leave(self: &Arc<Self>, state: Held<'_, State>) {
        let is_unattended = state.is_unattended();
        drop(state);
        if is_unattended {
            worker::enlist(self);
        }
    }

    pub(crate) fn abort(&self, why: &str) {
        let mut state = self.take();
        state.engine.abort(why);
        state.complete_callbacks();
    }

    /// Waits, for the timeout at most, until peers have all that this rank sent, and closes.
    pub(crate) fn destroy(&self) {
        let timeout = self.take().engine.setup().timeout;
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
        self.abort("panicked in oxccl's background thread");
    }
}
