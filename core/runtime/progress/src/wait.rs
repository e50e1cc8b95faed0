//! How a caller drives engines until its calls are over.

use std::{
    hint,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use oxccl_engine::{Engine, RequestId, Submission};

use crate::{
    Driver, Outcome,
    baton::Held,
    patience::{Nap, Patience, Pause},
    state::State,
};

/// Polls that a blocking call makes between looks at the clock.
const POLLS: usize = 48;

/// How many polls that move nothing count as one before the first look. They are so short that
/// [`POLLS`] of them would not outlast a message between two cores.
const IDLE_POLLS: usize = 8;

/// A caller's progress function, which is called between polls and says whether to stay awake.
pub type Progress<'a> = &'a mut dyn FnMut() -> bool;

/// What a wait does next.
#[derive(PartialEq, Eq)]
enum Next {
    Stop,
    StayAwake,
    MayNap,
}

impl Next {
    #[inline]
    fn after(progress: Progress<'_>) -> Self {
        if progress() { Self::StayAwake } else { Self::MayNap }
    }
}

/// A call that the engine may still be working on. Dropping it in that state, as a panic would,
/// aborts the communicator, so the engine never outlasts the loan of a buffer.
pub struct Pending<'a> {
    driver: &'a Arc<Driver>,
    ticket: Option<RequestId>,
    outcome: Option<Outcome>,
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
    pub fn new(driver: &'a Arc<Driver>, ticket: RequestId) -> Self {
        Self { driver, ticket: Some(ticket), outcome: None }
    }

    /// Submits a call without starting on it.
    ///
    /// # Safety
    /// As for [`Engine::submit`], until the result is dropped; it must not be leaked.
    pub unsafe fn submit(driver: &'a Arc<Driver>, call: &Submission) -> Self {
        // SAFETY: the caller's promise.
        Self::new(driver, unsafe { driver.take().engine.accept(call) })
    }

    #[inline(always)]
    fn is_over(&mut self, engine: &mut Engine) -> bool {
        if self.outcome.is_none() {
            let outcome = self.ticket.and_then(|ticket| engine.outcome(ticket));
            self.outcome = outcome.map(|outcome| outcome.map_err(Box::new));
        }
        self.outcome.is_some()
    }

    #[inline]
    fn take_outcome(&mut self) -> Outcome {
        self.outcome.replace(Ok(())).expect("the call is over")
    }
}

impl Driver {
    /// Makes a call and waits for it. It calls `progress` between polls.
    ///
    /// # Safety
    /// As for [`Engine::submit`], until this returns.
    #[inline(always)]
    pub unsafe fn run(self: &Arc<Self>, call: &Submission, progress: Progress<'_>) -> Outcome {
        let mut pending = Pending { driver: self, ticket: None, outcome: None };
        let mut state = self.take();
        // SAFETY: the caller's promise, which `pending` keeps even in a panic.
        pending.ticket = Some(unsafe { state.engine.accept(call) });
        self.finish(&mut pending, state, progress)
    }

    /// The rest of [`Self::run`], which is inlined so that a call is built in the engine.
    ///
    /// `pending` is lent, since copying what was just written field by field stalls the processor.
    fn finish(
        self: &Arc<Self>,
        pending: &mut Pending<'_>,
        mut state: Held<'_, State>,
        progress: Progress<'_>,
    ) -> Outcome {
        let mut left = if self.crowded { 1 } else { POLLS * IDLE_POLLS };
        while left > 0 {
            left = left.saturating_sub(if state.engine.poll() { IDLE_POLLS } else { 1 });
            if pending.is_over(&mut state.engine) {
                self.leave(state);
                return pending.take_outcome();
            }
        }
        drop(state);
        wait_while(std::slice::from_mut(pending), || Next::after(progress));
        pending.take_outcome()
    }
}

/// Drives the engines of `calls` until all are over, and returns the first error among them. It
/// calls `progress` between polls.
pub fn wait(calls: &mut [Pending<'_>], progress: Progress<'_>) -> Outcome {
    wait_while(calls, || Next::after(progress));
    calls.iter_mut().try_for_each(Pending::take_outcome)
}

/// Drives the engine of a call that has its buffers for good, until it is over or `limit` passes.
pub fn wait_for(driver: &Arc<Driver>, ticket: RequestId, limit: Duration) -> Option<Outcome> {
    let (mut calls, start) = ([Pending::new(driver, ticket)], Instant::now());
    wait_while(&mut calls, || if start.elapsed() < limit { Next::MayNap } else { Next::Stop });
    calls[0].outcome.replace(Ok(()))
}

/// Drives the engines of `calls` until all are over, or `next` says to stop. That is asked between
/// polls and after each nap, with no engine held.
///
/// Where ranks outnumber cores every call comes here to yield, and inlining it makes a small call a
/// few percent faster.
#[inline(always)]
fn wait_while(calls: &mut [Pending<'_>], mut next: impl FnMut() -> Next) {
    let Attended(calls) = &mut Attended::new(calls);
    let crowded = calls.iter().any(|call| call.driver.crowded);
    let polls = if crowded { 1 } else { POLLS };
    let mut patience = Patience::default();
    let mut prepared = None::<Nap>;
    loop {
        let (mut moved, mut waiting) = (false, None);
        for calls in calls.chunk_by_mut(same_engine) {
            let driver = calls[0].driver;
            let mut state = driver.take();
            let engine = &mut state.engine;
            let is_over = (0..polls).any(|_| {
                moved |= engine.poll();
                calls.iter_mut().all(|call| call.is_over(engine))
            });
            // An engine whose calls are over is still this thread's to tend, while others wait.
            if !is_over || waiting.is_some() || engine.has_work() {
                moved |= engine.handle_timeouts(Instant::now());
            }
            state.complete_callbacks();
            waiting = waiting.or((!is_over).then_some(driver));
        }
        let Some(driver) = waiting else { break };
        let next = next();
        if next == Next::Stop {
            break;
        }
        let nap = prepared.take();
        if moved {
            patience.reset();
            continue;
        }
        match (patience.next(Instant::now(), crowded), nap) {
            (Pause::Spin, _) => hint::spin_loop(),
            (Pause::Nap(limit), Some(nap)) if next == Next::MayNap => nap.take(limit),
            (Pause::Nap(_), None) if next == Next::MayNap => {
                prepared = Some(Nap::prepare(&mut driver.take().engine));
            }
            _ => thread::yield_now(),
        }
    }
}

fn same_engine(a: &Pending<'_>, b: &Pending<'_>) -> bool {
    Arc::ptr_eq(a.driver, b.driver)
}

/// Calls whose engines this thread drives in place of the worker. Dropping it gives them back, also
/// if a progress function panics.
struct Attended<'a, 'b>(&'a mut [Pending<'b>]);

impl<'a, 'b> Attended<'a, 'b> {
    #[inline(always)]
    fn new(calls: &'a mut [Pending<'b>]) -> Self {
        for calls in calls.chunk_by(same_engine) {
            let mut state = calls[0].driver.take();
            state.callers += 1;
            let tickets = calls.iter().filter_map(|call| call.ticket);
            tickets.for_each(|ticket| state.engine.await_call(ticket));
        }
        Self(calls)
    }
}

impl Drop for Attended<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        for calls in self.0.chunk_by(same_engine) {
            let mut state = calls[0].driver.take();
            state.callers -= 1;
            calls[0].driver.leave(state);
        }
    }
}
