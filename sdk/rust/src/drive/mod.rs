//! Who drives an engine, and when: the caller that waits for it, or else the worker.

mod baton;
mod heirloom;
mod patience;
pub(crate) mod worker;

use std::{
    collections::BTreeSet,
    hint,
    sync::{self, Arc, atomic::AtomicBool},
    thread,
    time::{Duration, Instant},
};

use oxccl_engine::{Doorbell, Engine, Ticket};

use self::{
    baton::Held,
    heirloom::Heirloom,
    patience::{Patience, Pause},
};
use crate::{Error, Result, error::warn, op::Prepared};

/// Polls that a blocking call makes between looks at the clock.
const POLLS: usize = 48;

/// How many polls that move nothing count as one before the first look. They are so short that
/// [`POLLS`] of them would not outlast a message between two cores.
const IDLE_POLLS: usize = 8;

/// How often, at the least, a communicator that is being destroyed asks its peers again.
const ASK_AGAIN: Duration = Duration::from_millis(100);

pub(crate) struct State {
    pub(crate) engine: Engine,
    /// How many threads are waiting for calls. While any is, the worker stands back.
    callers: usize,
}

impl State {
    fn new(engine: Engine) -> Self {
        Self { engine, callers: 0 }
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

/// A call that the engine may still be working on. Dropping it in that state, as a panic would,
/// aborts the communicator, so the engine never outlasts the loan of a buffer.
pub(crate) struct Pending<'a> {
    driver: &'a Arc<Driver>,
    ticket: Option<Ticket>,
    outcome: Option<Result<()>>,
}

impl Drop for Pending<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.outcome.is_none() {
            self.driver.abort("panicked during a call");
        }
    }
}

impl<'a> Pending<'a> {
    /// Takes over the wait for `ticket`.
    pub(crate) fn new(driver: &'a Arc<Driver>, ticket: Ticket) -> Self {
        Self { driver, ticket: Some(ticket), outcome: None }
    }

    /// Submits a call without starting on it.
    ///
    /// # Safety
    /// As for [`Prepared::submit`], until the result is dropped; it must not be leaked.
    pub(crate) unsafe fn submit(driver: &'a Arc<Driver>, call: &Prepared) -> Self {
        // SAFETY: the caller's promise.
        Self::new(driver, unsafe { call.submit(&mut driver.take().engine) })
    }

    #[inline(always)]
    fn is_over(&mut self, engine: &mut Engine) -> bool {
        if self.outcome.is_none() {
            let outcome = self.ticket.and_then(|ticket| engine.outcome(ticket));
            self.outcome = outcome.map(|outcome| outcome.map_err(Error::from_failure));
        }
        self.outcome.is_some()
    }

    #[inline]
    fn take_outcome(&mut self) -> Result<()> {
        self.outcome.replace(Ok(())).expect("the call is over")
    }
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
        let is_unattended = state.engine.has_work() && state.callers == 0;
        drop(state);
        if is_unattended {
            worker::enlist(self);
        }
    }

    pub(crate) fn abort(&self, why: &str) {
        self.take().engine.abort(why);
    }

    /// Makes a call and waits for it. It calls `meanwhile` as [`wait_while`] does `goes_on`.
    ///
    /// # Safety
    /// As for [`Prepared::submit`], until this returns.
    #[inline(always)]
    pub(crate) unsafe fn run(
        self: &Arc<Self>,
        call: &Prepared,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<()> {
        let mut pending = Pending { driver: self, ticket: None, outcome: None };
        let mut state = self.take();
        // SAFETY: the caller's promise, which `pending` keeps even in a panic.
        pending.ticket = Some(unsafe { call.submit(&mut state.engine) });
        self.finish(&mut pending, state, meanwhile)
    }

    /// The rest of [`Self::run`], which is inlined so that a call is built in the engine.
    ///
    /// `pending` is lent, since copying what was just written field by field stalls the processor.
    fn finish(
        self: &Arc<Self>,
        pending: &mut Pending<'_>,
        mut state: Held<'_, State>,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<()> {
        let mut left = if self.crowded { 1 } else { POLLS * IDLE_POLLS };
        while left > 0 {
            left = left.saturating_sub(if state.engine.poll() { IDLE_POLLS } else { 1 });
            if pending.is_over(&mut state.engine) {
                self.leave(state);
                return pending.take_outcome();
            }
        }
        drop(state);
        wait_watched(std::slice::from_mut(pending), meanwhile)
    }

    /// Waits, for `timeout` at most, until peers have all that this rank sent, and closes.
    pub(crate) fn destroy(&self, timeout: Option<Duration>) {
        let (start, mut ask_at) = (Instant::now(), Duration::ZERO);
        let mut warning = Some(oxccl_log::warn_after(timeout));
        loop {
            let mut state = self.take();
            let (engine, waited) = (&mut state.engine, start.elapsed());
            engine.poll();
            engine.tend(start + waited);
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

/// Drives the engines of `calls` until all are over, and returns the first error among them.
pub(crate) fn wait(calls: &mut [Pending<'_>]) -> Result<()> {
    wait_watched(calls, &mut || {})
}

/// As [`wait`], calling `meanwhile` as [`wait_while`] does `goes_on`.
pub(crate) fn wait_watched(calls: &mut [Pending<'_>], meanwhile: &mut dyn FnMut()) -> Result<()> {
    wait_while(calls, &mut || {
        meanwhile();
        true
    });
    calls.iter_mut().try_for_each(Pending::take_outcome)
}

/// Drives the engine of a call that has its buffers for good, until it is over or `limit` passes.
pub(crate) fn wait_for(
    driver: &Arc<Driver>,
    ticket: Ticket,
    limit: Duration,
) -> Option<Result<()>> {
    let (mut calls, start) = ([Pending::new(driver, ticket)], Instant::now());
    wait_while(&mut calls, &mut || start.elapsed() < limit);
    calls[0].outcome.replace(Ok(()))
}

/// Drives the engines of `calls` until all are over, or `goes_on` says no. That is asked between
/// polls and after each nap, with no engine held.
fn wait_while(calls: &mut [Pending<'_>], goes_on: &mut dyn FnMut() -> bool) {
    let same_engine = |a: &Pending<'_>, b: &Pending<'_>| Arc::ptr_eq(a.driver, b.driver);
    for calls in calls.chunk_by(same_engine) {
        let mut state = calls[0].driver.take();
        state.callers += 1;
        calls
            .iter()
            .filter_map(|call| call.ticket)
            .for_each(|ticket| state.engine.await_call(ticket));
    }
    let crowded = calls.iter().any(|call| call.driver.crowded);
    let polls = if crowded { 1 } else { POLLS };
    let (mut patience, mut armed) = (Patience::default(), None::<Doorbell>);
    loop {
        let (mut moved, mut waiting) = (false, None);
        for calls in calls.chunk_by_mut(same_engine) {
            let driver = calls[0].driver;
            let engine = &mut driver.take().engine;
            let is_over = (0..polls).any(|_| {
                moved |= engine.poll();
                calls.iter_mut().all(|call| call.is_over(engine))
            });
            // An engine whose calls are over is still this thread's to tend, while others wait.
            if !is_over || waiting.is_some() || engine.has_work() {
                moved |= engine.tend(Instant::now());
            }
            waiting = waiting.or((!is_over).then_some(driver));
        }
        let Some(driver) = waiting.filter(|_| goes_on()) else { break };
        if moved {
            patience.reset();
            armed.take().inspect(Doorbell::disarm);
            continue;
        }
        match patience.next(Instant::now(), crowded) {
            Pause::Spin => hint::spin_loop(),
            Pause::Yield => thread::yield_now(),
            Pause::Nap(limit) => {
                let rest = driver.take().engine.rest();
                match &rest.doorbell {
                    // Poll once more, for whatever came before peers could see that they must ring.
                    Some(doorbell) if armed.is_none() => armed.insert(doorbell.clone()).arm(),
                    _ => {
                        patience::nap(&rest, limit);
                        armed.take().inspect(Doorbell::disarm);
                    }
                }
            }
        }
    }
    armed.inspect(Doorbell::disarm);
    for calls in calls.chunk_by(same_engine) {
        let mut state = calls[0].driver.take();
        state.callers -= 1;
        calls[0].driver.leave(state);
    }
}
