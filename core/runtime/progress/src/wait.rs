//! How a caller polls engines until its calls are over.

use std::{
    hint, mem,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use oxccl_engine::{Engine, RequestId, Submission};

use crate::{
    CallResult, CpuSupply, SharedEngine,
    backoff::{Backoff, Pause, WaitSet},
    spin_lock::Guard,
    state::EngineState,
};

/// How many polls a blocking call makes between readings of the clock.
const POLLS: usize = 48;

/// On the fast path, this many idle polls count as one poll. An idle poll is so short that
/// [`POLLS`] of them would end before a peer's reply could arrive from another core.
const IDLE_POLLS: usize = 8;

/// How many idle polls a short call makes before it becomes an ordinary one: about a microsecond.
const SHORT_POLLS: usize = 256;

/// A caller's own progress function. It is called between polls, and returns whether to stay awake.
pub type ProgressHook<'a> = &'a mut dyn FnMut() -> bool;

/// What a wait does next.
#[derive(PartialEq, Eq)]
enum NextStep {
    Stop,
    StayAwake,
    MaySleep,
}

impl NextStep {
    #[inline]
    fn after(progress: ProgressHook<'_>) -> Self {
        if progress() { Self::StayAwake } else { Self::MaySleep }
    }
}

/// A call that the engine may still be working on. Dropping it in that state, as a panic would,
/// aborts the communicator, so the engine never uses a buffer after its borrow ends.
pub struct PendingCall<'a> {
    shared_engine: &'a Arc<SharedEngine>,
    request_id: Option<RequestId>,
    outcome: Option<CallResult>,
}

impl Drop for PendingCall<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.outcome.is_none() {
            self.shared_engine.abort("panicked during a call");
        }
    }
}

impl<'a> PendingCall<'a> {
    /// Takes over the wait for `request_id`.
    pub fn new(shared_engine: &'a Arc<SharedEngine>, request_id: RequestId) -> Self {
        Self { shared_engine, request_id: Some(request_id), outcome: None }
    }

    /// Submits a call without starting on it.
    ///
    /// # Safety
    /// As for [`Engine::submit`], until the result is dropped; it must not be leaked.
    pub unsafe fn submit(shared_engine: &'a Arc<SharedEngine>, call: &Submission) -> Self {
        // SAFETY: the caller keeps the buffers valid until the result is dropped, which ends the
        // call.
        Self::new(shared_engine, unsafe { shared_engine.lock().engine.submit(call) })
    }

    #[inline(always)]
    fn is_over(&mut self, engine: &mut Engine) -> bool {
        if self.outcome.is_none() {
            let outcome = self.request_id.and_then(|request_id| engine.outcome(request_id));
            self.outcome = outcome.map(|outcome| outcome.map_err(Box::new));
        }
        self.outcome.is_some()
    }

    #[inline]
    fn take_outcome(&mut self) -> CallResult {
        self.outcome.replace(Ok(())).expect("the call is over")
    }
}

impl SharedEngine {
    /// Makes a call and waits for it. It calls `progress` between polls.
    ///
    /// # Safety
    /// As for [`Engine::submit`], until this returns.
    #[inline(always)]
    pub unsafe fn run(
        self: &Arc<Self>,
        call: &Submission,
        progress: ProgressHook<'_>,
    ) -> CallResult {
        let mut pending = PendingCall { shared_engine: self, request_id: None, outcome: None };
        let mut state = self.lock();
        let patience = if self.cpu_supply == CpuSupply::Enough { SHORT_POLLS } else { 0 };
        // SAFETY: the caller's buffers are valid until this returns. If a panic unwinds first,
        // dropping `pending` aborts the call.
        pending.request_id = Some(unsafe {
            match call {
                // A short call leaves no work for the progress thread.
                Submission::Collective(args) if state.engine.run_collective(args, patience) => {
                    mem::forget(pending);
                    return Ok(());
                }
                Submission::Collective(_) => state.engine.unfinished_collective(),
                Submission::Transfer(transfer) => state.engine.submit_transfer(&{ *transfer }),
            }
        });
        self.finish(&mut pending, state, progress)
    }

    /// Polls until the call ends. This is separate from [`Self::run`] so that `run` can be inlined.
    ///
    /// `pending` is passed by reference, since copying what was just written field by field stalls
    /// the CPU.
    fn finish(
        self: &Arc<Self>,
        pending: &mut PendingCall<'_>,
        mut state: Guard<'_, EngineState>,
        progress: ProgressHook<'_>,
    ) -> CallResult {
        // The fast path: keep the lock and poll, with no clock. Most small calls end here.
        let mut left = if self.cpu_supply == CpuSupply::Enough { POLLS * IDLE_POLLS } else { 1 };
        while left > 0 {
            left = left.saturating_sub(if state.engine.poll() { IDLE_POLLS } else { 1 });
            if pending.is_over(&mut state.engine) {
                self.unlock(state);
                return pending.take_outcome();
            }
        }

        // The call is taking longer, so back off and check deadlines between polls. The lock is
        // held until this thread counts as a caller, so the progress thread never runs this call's
        // operator.
        let caller = CallerGuard::with_lock(pending, state);
        wait_while(caller, &mut Backoff::default(), || NextStep::after(progress));
        pending.take_outcome()
    }
}

/// Polls the engines of `calls` until all are over, and returns the first error among them. It
/// calls `progress` between polls.
pub fn wait(calls: &mut [PendingCall<'_>], progress: ProgressHook<'_>) -> CallResult {
    wait_while(CallerGuard::new(calls), &mut Backoff::default(), || NextStep::after(progress));
    calls.iter_mut().try_for_each(PendingCall::take_outcome)
}

/// Polls the engine of a call that owns its buffers, until the call is over or `limit` passes.
/// The caller keeps `backoff` between such waits, so that each does not start by spinning again.
pub fn wait_for(
    shared_engine: &Arc<SharedEngine>,
    request_id: RequestId,
    limit: Duration,
    backoff: &mut Backoff,
) -> Option<CallResult> {
    let mut calls = [PendingCall::new(shared_engine, request_id)];
    let start = Instant::now();
    wait_while(CallerGuard::new(&mut calls), backoff, || {
        if start.elapsed() < limit { NextStep::MaySleep } else { NextStep::Stop }
    });
    calls[0].outcome.replace(Ok(()))
}

/// Polls the engines of the `caller`'s calls until all are over, or `next` says to stop. `next` is
/// called between polls and after each sleep, with no engine locked.
///
/// Where ranks outnumber cores every call comes here to yield, and inlining this makes a small call
/// a few percent faster.
#[inline(always)]
fn wait_while(
    mut caller: CallerGuard<'_, '_>,
    backoff: &mut Backoff,
    mut next: impl FnMut() -> NextStep,
) {
    let CallerGuard(calls) = &mut caller;
    let cpu_supply =
        calls.iter().map(|call| call.shared_engine.cpu_supply).max().unwrap_or_default();
    let polls = if cpu_supply == CpuSupply::Enough { POLLS } else { 1 };
    let mut prepared = None::<WaitSet>;
    loop {
        let mut moved = false;
        let mut waiting = None;
        for calls in calls.chunk_by_mut(same_engine) {
            let shared_engine = calls[0].shared_engine;
            let mut state = shared_engine.lock();
            let engine = &mut state.engine;
            let is_over = (0..polls).any(|_| {
                moved |= engine.poll();
                calls.iter_mut().all(|call| call.is_over(engine))
            });
            // An engine whose calls are over still needs its tick if it has other work, or if this
            // thread goes on waiting for another engine.
            if !is_over || waiting.is_some() || engine.has_work() {
                moved |= engine.tick(Instant::now());
            }
            state.complete_callbacks();
            waiting = waiting.or((!is_over).then_some(shared_engine));
        }
        let Some(shared_engine) = waiting else { break };
        let next = next();
        if next == NextStep::Stop {
            break;
        }
        let wait_set = prepared.take();
        if moved {
            backoff.reset();
            continue;
        }

        // Nothing moved. A sleep takes two passes: arm the wake sources, poll again, and then
        // sleep.
        match (backoff.next(Instant::now(), cpu_supply), wait_set) {
            (Pause::Spin, _) => hint::spin_loop(),
            (Pause::Sleep(limit), Some(wait_set)) if next == NextStep::MaySleep => {
                wait_set.sleep(limit)
            }
            (Pause::Sleep(_), None) if next == NextStep::MaySleep => {
                prepared = Some(WaitSet::prepare(&mut shared_engine.lock().engine));
            }
            _ => thread::yield_now(),
        }
    }
}

fn same_engine(a: &PendingCall<'_>, b: &PendingCall<'_>) -> bool {
    Arc::ptr_eq(a.shared_engine, b.shared_engine)
}

/// Calls whose engines this thread polls in place of the progress thread. Dropping the guard hands
/// them back, also if a progress function panics.
struct CallerGuard<'a, 'b>(&'a mut [PendingCall<'b>]);

impl<'a, 'b> CallerGuard<'a, 'b> {
    #[inline(always)]
    fn new(calls: &'a mut [PendingCall<'b>]) -> Self {
        for calls in calls.chunk_by(same_engine) {
            let mut state = calls[0].shared_engine.lock();
            state.callers += 1;
            let request_ids = calls.iter().filter_map(|call| call.request_id);
            request_ids.for_each(|request_id| state.engine.await_call(request_id));
        }
        Self(calls)
    }

    /// The guard of one call, whose engine's `state` is locked already.
    #[inline(always)]
    fn with_lock(call: &'a mut PendingCall<'b>, mut state: Guard<'_, EngineState>) -> Self {
        state.callers += 1;
        call.request_id.inspect(|&request_id| state.engine.await_call(request_id));
        Self(std::slice::from_mut(call))
    }
}

impl Drop for CallerGuard<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        for calls in self.0.chunk_by(same_engine) {
            let mut state = calls[0].shared_engine.lock();
            state.callers -= 1;
            calls[0].shared_engine.unlock(state);
        }
    }
}
