//! [`Engine`], the state machine of one rank of one communicator.

mod events;
mod pending_failure;
mod pieces;
mod profiled;
mod proxy;
mod slow_path;
mod switch;
mod timeouts;
mod wait_time;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use oxccl_link::{ClosedChannel, CommInfo, Connector, LinkContext, LinkReport, OobChannel, encode};
use oxccl_select::{CallKey, Planner};

use self::{
    pending_failure::PendingFailure, pieces::SplitTransfers, proxy::ProxyState,
    wait_time::WaitClock,
};
use crate::{
    Budget, CollArgs, CommError, ControlEndpoint, ErrorKind, Submission, Transfer,
    collectives::{Collectives, ShortRun},
    messages::EngineMsg,
    profiling::Profiling,
    request_id::{RequestId, RequestKind},
    tagged::TagMatcher,
    watchdog::{Stall, Watchdog},
};

pub use self::proxy::{AwaitedPeer, Proxy, ProxyContext, ProxyOp, ProxyOpState, ProxyWait};

/// The state machine of one rank of one communicator. No method blocks.
pub struct Engine {
    context: LinkContext,
    control: Arc<ControlEndpoint>,
    connector: Connector,
    /// None if every link is private.
    budget: Option<Arc<Budget>>,
    collectives: Collectives,
    tagged: TagMatcher,
    watchdog: Watchdog,
    /// The ranks that have asked about a call that has not begun, each with that call's number.
    status_waiters: BTreeMap<usize, u64>,
    /// Whether the rank's budget has asked for the caches to be freed.
    is_trim_due: bool,
    /// Counts the progress of collectives alone, which decides whether a collective has stalled.
    collective_progress_count: u64,
    collective_stall: Stall,
    wait_clock: WaitClock,
    /// When the network links are next polled whether or not a call needs them.
    next_service: Option<Instant>,
    /// A failure that is certain, while its cause is being established.
    pending_failure: Option<Box<PendingFailure>>,
    failure: Option<CommError>,
    profiling: Option<Box<Profiling>>,
    proxy_state: Option<Box<ProxyState>>,
    pieces: Option<Box<SplitTransfers>>,
}

impl Engine {
    /// An engine whose control events arrive at `control`. It has no links until calls need them.
    pub fn new(
        comm: CommInfo,
        planner: Planner,
        oob: Box<dyn OobChannel>,
        control: Arc<ControlEndpoint>,
    ) -> Self {
        Self {
            context: LinkContext::new(comm, oob, |message| encode(&EngineMsg::Connect(message))),
            connector: Connector::default(),
            budget: None,
            collectives: Collectives::new(planner, &control.recorder),
            control,
            tagged: TagMatcher::default(),
            watchdog: Watchdog::default(),
            status_waiters: BTreeMap::new(),
            is_trim_due: false,
            collective_progress_count: 0,
            collective_stall: Stall::default(),
            wait_clock: WaitClock::default(),
            next_service: None,
            pending_failure: None,
            failure: None,
            profiling: None,
            proxy_state: None,
            pieces: None,
        }
    }

    /// Makes a new engine send over the shared links of `budget` until it is busy. `ranks` has each
    /// rank's rank in the job. All ranks of the communicator must do the same.
    pub fn share(&mut self, budget: Arc<Budget>, ranks: Arc<[u32]>) {
        self.context.links.share(budget.links.clone(), self.context.comm.id, ranks);
        self.budget = Some(budget);
    }

    /// An engine that touches nothing and fails every call, as after [`Self::abort`]. It replaces
    /// an engine that must not be used, such as a parent's in a forked child.
    pub fn poisoned(comm: CommInfo, planner: Planner, why: &str) -> Self {
        let mut engine = Self::new(comm, planner, Box::new(ClosedChannel), Arc::default());
        engine.abort(why);
        engine
    }

    /// Makes a new engine count calls, frames and bytes from `initial_count`, so that tests reach
    /// large counts. All ranks must do the same. If any share memory, the next multiple of 2^32
    /// must be over 64 away.
    #[doc(hidden)]
    pub fn count_from(&mut self, initial_count: u64) {
        self.context.links.resources.initial_count = initial_count;
        self.collectives.count_from(initial_count);
    }

    /// Queues a collective behind those before it.
    ///
    /// # Safety
    /// The buffers in `args` must be as long as its call says, with a count for each rank wherever
    /// the call needs them, and its root must be a rank. The buffers, the counts and the operator
    /// must stay valid, and otherwise unused, until [`Self::outcome`] gives an outcome, the engine
    /// fails or it is dropped. Any thread that polls may use them.
    #[inline(always)]
    pub unsafe fn submit_collective(&mut self, args: &CollArgs) -> RequestId {
        if self.failure.is_some() {
            return RequestId(RequestKind::AlreadyFailed);
        }
        RequestId(RequestKind::Collective(self.collectives.submit(args)))
    }

    /// As [`Self::submit_collective`], for a caller that will wait. If the engine has nothing else
    /// to do, and the call is short and like an earlier one, it runs at once, until `patience`
    /// polls for one message have found nothing. Returns true if the call is complete and has left
    /// no work. Otherwise [`Self::unfinished_collective`] names it.
    ///
    /// # Safety
    /// As for [`Self::submit_collective`].
    #[inline(always)]
    pub unsafe fn run_collective(&mut self, args: &CollArgs, patience: usize) -> bool {
        // SAFETY: the caller's guarantee is the same. The copy lets the caller keep the arguments
        // in registers until here.
        unsafe { self.run_with_key(CallKey::new(&args.call, args.label), &{ *args }, patience) }
    }

    /// # Safety
    /// As for [`Self::submit_collective`].
    #[inline(never)]
    unsafe fn run_with_key(&mut self, key: CallKey, args: &CollArgs, patience: usize) -> bool {
        let is_idle = !self.collectives.is_busy()
            && !self.tagged.is_busy()
            && !self.context.links.resources.needs_slow_path
            && !self.control.queue.has_events();
        let is_plain = self.is_healthy() && self.profiling.is_none() && self.proxy_state.is_none();
        if is_idle && is_plain {
            let rank = (&self.context.comm, &self.control.recorder.history);
            self.collective_progress_count += 1;
            match self.collectives.run_short((key, args), patience, rank, &mut self.context.links) {
                ShortRun::Declined => {}
                ShortRun::Started(error) => {
                    error.into_iter().for_each(|error| self.handle_coll_error(*error));
                    return false;
                }
                // Rare work that the call has found is left to the caller's next poll.
                ShortRun::Done => return !self.context.links.resources.needs_slow_path,
            }
        }
        // SAFETY: the caller's guarantee is the same.
        unsafe { self.submit_collective(args) };
        false
    }

    /// The call that [`Self::run_collective`] has just left unfinished. Returning this from there
    /// would go through memory, which stalls a short call.
    #[inline]
    pub fn unfinished_collective(&self) -> RequestId {
        RequestId(match self.failure {
            Some(_) => RequestKind::AlreadyFailed,
            None => RequestKind::Collective(self.collectives.submitted()),
        })
    }

    /// Queues a send or a receive.
    ///
    /// # Safety
    /// As for [`Self::submit_collective`], of the transfer's buffer.
    pub unsafe fn submit_transfer(&mut self, transfer: &Transfer) -> RequestId {
        if self.failure.is_some() {
            return RequestId(RequestKind::AlreadyFailed);
        }
        self.control.recorder.history.record_transfer(transfer);
        // A proxy's transfers are only pieces of the program's.
        if self.proxy_state.is_none() {
            self.control.recorder.calls.add_transfer(transfer.sends, transfer.buffer.size());
        }
        let request_id = if self.pieces.as_ref().is_some_and(|it| it.applies_to(transfer.peer)) {
            self.submit_pieces(transfer)
        } else {
            let (slot, link) = self.tagged.submit(transfer, &mut self.context.links);
            RequestId(RequestKind::Transfer { slot, link })
        };
        if let (Some(profiling), None) = (&mut self.profiling, &self.proxy_state) {
            profiling.begin_transfer(request_id, transfer);
        }
        request_id
    }

    /// Queues a call of either kind.
    ///
    /// # Safety
    /// As for [`Self::submit_collective`].
    #[inline(always)]
    pub unsafe fn submit(&mut self, call: &Submission) -> RequestId {
        // SAFETY: the caller promises that the call's buffers stay valid.
        unsafe {
            match call {
                Submission::Collective(args) => self.submit_collective(args),
                Submission::Transfer(transfer) => self.submit_transfer(&{ *transfer }),
            }
        }
    }

    /// Records that a caller is now waiting for a call. A send or receive has no deadline until
    /// then, since a receive may be posted long before its message is due.
    pub fn await_call(&mut self, request_id: RequestId) {
        match (request_id.0, &self.failure) {
            (RequestKind::Transfer { slot, link }, None) => self.tagged.await_transfer(slot, link),
            (RequestKind::Pieces(number), None) => self.await_pieces(number),
            _ => {}
        }
    }

    /// How a call ended, if it has. Its buffers are then free.
    #[inline(always)]
    pub fn outcome(&mut self, request_id: RequestId) -> Option<Result<(), CommError>> {
        match request_id.0 {
            RequestKind::Collective(number) if number <= self.collectives.completed() => {
                Some(Ok(()))
            }
            RequestKind::Collective(_) if self.failure.is_none() => None,
            _ => self.other_outcome(&request_id.0),
        }
    }

    /// This is a separate function so that a collective's caller, which asks at each poll, takes no
    /// jump table.
    #[inline(never)]
    fn other_outcome(&mut self, kind: &RequestKind) -> Option<Result<(), CommError>> {
        let outcome = self.transfer_outcome(kind);
        if let (Some(profiling), Some(_)) = (&mut self.profiling, &outcome) {
            profiling.end_transfers(|request_id| request_id.0 == *kind);
        }
        outcome
    }

    /// How a transfer ended, or else the communicator's failure.
    #[inline(always)]
    fn transfer_outcome(&mut self, kind: &RequestKind) -> Option<Result<(), CommError>> {
        match *kind {
            // A poisoned engine has no links, but gets the request ids of the engine that it
            // replaces.
            RequestKind::Transfer { slot, link } if link < self.context.links.entries.len() => {
                if let Some(outcome) = self.tagged.collect(slot) {
                    self.watchdog.end_wait(Some(link), &self.control.recorder);
                    return Some(outcome.map_err(|mismatch| self.mismatch_error(&mismatch)));
                }
            }
            RequestKind::Pieces(number) if self.pieces.is_some() => {
                return self.pieces_outcome(number);
            }
            _ => {}
        }
        self.report_failure().map(Err)
    }

    /// Moves data as far as possible without blocking, and returns whether any moved.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        if self.profiling.is_some() { self.poll_profiled() } else { self.poll_unprofiled() }
    }

    #[inline(always)]
    fn poll_unprofiled(&mut self) -> bool {
        let before = self.context.links.resources.progress_count;
        if self.control.queue.has_events() {
            self.handle_events();
        }
        if self.collectives.is_busy() && self.is_healthy() {
            let before = self.context.links.resources.progress_count;
            let result = self.collectives.poll(
                &self.context.comm,
                &self.control.recorder.history,
                &mut self.context.links,
            );
            self.collective_progress_count += self.context.links.resources.progress_count - before;
            if let Err(error) = result {
                self.handle_coll_error(*error);
            }
        }
        if self.proxy_state.is_some() {
            self.poll_proxy();
        }
        if self.tagged.is_busy()
            && self.is_healthy()
            && let Err((link, error)) = self.tagged.poll(&mut self.context.links)
        {
            self.link_failed(self.context.links.entries[link].peer, error);
        }
        if self.context.links.resources.needs_slow_path {
            self.run_slow_path();
        }
        let has_moved = self.context.links.resources.progress_count != before;
        if self.wait_clock.is_open && has_moved {
            self.close_wait(Instant::now());
        }
        has_moved
    }

    #[inline]
    fn is_healthy(&self) -> bool {
        self.failure.is_none() && self.pending_failure.is_none()
    }

    /// Whether some thread must keep calling `poll` and `tick`, even if no caller waits.
    #[inline]
    pub fn has_work(&self) -> bool {
        let calls = self.collectives.is_busy() || self.tagged.is_busy();
        let has_background_work = self.context.links.resources.needs_service
            || self.connector.is_connecting()
            || self.connector.has_timers()
            || self.watchdog.has_status_query();
        self.control.queue.has_events()
            || self.failure.is_none()
                && (calls || has_background_work || self.pending_failure.is_some())
            || self.proxy_state.is_some() && self.proxy_has_work()
    }

    /// Fails every call, now and later, here and on the other ranks. When it returns, no buffer is
    /// in use. `why` completes a sentence that starts with this rank's name.
    pub fn abort(&mut self, why: &str) {
        self.fail_own(ErrorKind::Aborted, &why);
        self.report_failure();
    }

    /// Why the communicator has failed, if it has.
    pub fn failure(&self) -> Option<&CommError> {
        self.failure.as_ref()
    }

    /// As [`Self::failure`], for a caller that passes the failure on to the program.
    pub fn report_failure(&mut self) -> Option<CommError> {
        let failure = self.failure.clone()?;
        self.control.recorder.is_failure_known.store(true, SeqCst);
        Some(failure)
    }

    /// The failure, if the program has been told of it or caused it. After that, a rank makes no
    /// child of this communicator, and tells that to peers that wait for it in such a child.
    pub fn known_failure(&self) -> Option<CommError> {
        self.control.recorder.known_failure()
    }

    /// Sets how long a call may go without progress, for the calls under way too.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.context.comm.timeout = timeout;
        self.context.comm.timeout_is_overridden = true;
    }

    /// Drops all links and the out-of-band channel, without failing the other ranks.
    pub fn close(&mut self) {
        self.profiling = None;
        if self.failure.is_none() {
            self.leave_last_calls();
            let rank = self.context.comm.rank;
            let text = format!("rank {rank} destroyed the communicator");
            self.stop(CommError { kind: ErrorKind::Aborted, rank, text });
        }
        self.context.oob = Box::new(ClosedChannel);
    }

    /// How this rank is linked to each peer that it has talked to.
    pub fn links(&mut self) -> Vec<LinkReport> {
        self.context.links.report()
    }

    /// The name of the algorithm of the latest collective.
    pub fn latest_algorithm(&self) -> Option<&str> {
        Some(self.planner().chooser.name(self.collectives.latest_choice()?))
    }

    /// This rank's position in the communicator.
    pub fn comm_info(&self) -> &CommInfo {
        &self.context.comm
    }

    /// The planner of this engine's collectives.
    pub fn planner(&self) -> &Planner {
        &self.collectives.planner
    }

    /// Makes later calls of one collective use `choice`, so that it can be measured. None restores
    /// the chooser's. All ranks must do this between the same two calls, with no call under way.
    pub fn force_choice(&mut self, choice: Option<(oxccl_abi::Collective, oxccl_select::Choice)>) {
        self.collectives.force_choice(choice);
    }

    /// Fails, and tells the other ranks why.
    #[cold]
    fn fail(&mut self, failure: CommError) {
        if self.failure.is_none() {
            let failure = failure.truncated();
            self.context.oob.announce(encode(&failure));
            self.control.recorder.note_announced();
            self.stop(failure);
        }
    }

    /// Fails on this rank alone, and releases everything that could touch a user's buffer.
    fn stop(&mut self, failure: CommError) {
        self.connector.close();
        self.context.links.close();
        self.budget.take().inspect(|budget| budget.entries().remove(self.context.comm.id));
        self.collectives.close();
        self.tagged.close();
        self.pending_failure = None;
        self.control.recorder.note_failure(&failure);
        self.profiling.iter_mut().for_each(|profiling| profiling.fail(&failure.text));
        self.failure = Some(failure);
        self.stop_proxy();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}
