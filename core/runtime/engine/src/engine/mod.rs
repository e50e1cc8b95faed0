//! One rank of one communicator.

mod doubt;
mod guest;
mod news;
mod pieces;
mod switch;
mod tend;
mod upkeep;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use oxccl_link::{ClosedChannel, CommInfo, Connector, LinkContext, LinkReport, OobChannel, encode};
use oxccl_select::Planner;

use self::{doubt::Doubt, guest::Lodger, pieces::Pieces};
use crate::{
    Budget, ErrorKind, Failure, Job, Mailbox, Submission, Transfer,
    collectives::Collectives,
    letter::Letter,
    observer::{Observed, Observer},
    tagged::Tagged,
    watch::{Stall, Watch},
};

pub use self::guest::{Awaited, Guest, Parcel, Passage, Ports, Stalled};

/// Stands for a submitted call until its outcome is collected, which must be done once only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(Claim);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Claim {
    Collective(u64),
    Transfer {
        slot: usize,
        link: usize,
    },
    /// A transfer that was cut up, by its number.
    Pieces(u64),
    /// The communicator had already failed.
    Refused,
}

/// One rank of one communicator. No method waits.
pub struct Engine {
    context: LinkContext,
    mailbox: Arc<Mailbox>,
    connector: Connector,
    /// None if every link is private.
    budget: Option<Arc<Budget>>,
    collectives: Collectives,
    tagged: Tagged,
    watch: Watch,
    /// The ranks that have asked about a call which has not begun, each with that call's number.
    askers: BTreeMap<usize, u64>,
    /// Whether the rank's budget has asked for the caches to be freed.
    is_trim_due: bool,
    /// Counts the frames of collectives, to tell their progress from the engine's.
    collective_moves: u64,
    collective_stall: Stall,
    /// When the network links are next polled whether or not a call needs them.
    next_service: Option<Instant>,
    /// A failure that is certain, while its cause is being established.
    doubt: Option<Box<Doubt>>,
    failure: Option<Failure>,
    observed: Option<Box<Observed>>,
    lodger: Option<Box<Lodger>>,
    pieces: Option<Box<Pieces>>,
}

impl Engine {
    /// An engine whose `oob` brings its news to `mailbox`. It has no links until calls need
    /// them.
    pub fn new(
        setup: CommInfo,
        planner: Planner,
        courier: Box<dyn OobChannel>,
        mailbox: Arc<Mailbox>,
    ) -> Self {
        Self {
            context: LinkContext::new(setup, courier, |letter| encode(&Letter::Connect(letter))),
            connector: Connector::default(),
            budget: None,
            collectives: Collectives::new(planner, &mailbox.diary.history),
            mailbox,
            tagged: Tagged::default(),
            watch: Watch::default(),
            askers: BTreeMap::new(),
            is_trim_due: false,
            collective_moves: 0,
            collective_stall: Stall::default(),
            next_service: None,
            doubt: None,
            failure: None,
            observed: None,
            lodger: None,
            pieces: None,
        }
    }

    /// Has a new engine send over the shared links of `budget` until it is busy. `ranks` has each
    /// rank's rank in the job. All ranks of the communicator must do the same.
    pub fn share(&mut self, budget: Arc<Budget>, ranks: Arc<[u32]>) {
        self.context.links.share(budget.links.clone(), self.context.comm.id, ranks);
        self.budget = Some(budget);
    }

    /// An engine that touches nothing and fails every call, as after [`Self::abort`], to stand in
    /// for one that must not be used.
    pub fn stand_in(setup: CommInfo, planner: Planner, why: &str) -> Self {
        let mut engine = Self::new(setup, planner, Box::new(ClosedChannel), Arc::default());
        engine.abort(why);
        engine
    }

    /// Has `observer` follow the collectives, none of which may have been submitted yet.
    pub fn observe(&mut self, observer: Box<dyn Observer>) {
        self.observed = Some(Box::new(Observed::new(observer)));
    }

    /// Has a new engine count calls, frames and bytes from `initial_count`, so that tests reach
    /// large counts. All ranks must do the same, and the next multiple of 2^32 be over 64 away if
    /// any share memory.
    #[doc(hidden)]
    pub fn count_from(&mut self, origin: u64) {
        self.context.links.resources.initial_count = origin;
        self.collectives.count_from(origin);
    }

    /// Queues a collective behind those before it.
    ///
    /// # Safety
    /// The job's buffers must be as long as its call says, with a count for each rank wherever
    /// the call needs them, and its root a rank. They, the counts and the operator must stay
    /// valid, and otherwise unused, until [`Self::outcome`] gives an outcome, the engine fails or
    /// it is dropped. Any thread that polls may use them.
    #[inline(always)]
    pub unsafe fn submit(&mut self, job: &Job) -> Ticket {
        if self.failure.is_some() {
            return Ticket(Claim::Refused);
        }
        Ticket(Claim::Collective(self.collectives.submit(job)))
    }

    /// Queues a send or a receive.
    ///
    /// # Safety
    /// As for [`Self::submit`], of the transfer's buffer.
    pub unsafe fn transfer(&mut self, transfer: &Transfer) -> Ticket {
        if self.failure.is_some() {
            return Ticket(Claim::Refused);
        }
        self.mailbox.diary.history.record_transfer(transfer);
        if self.pieces.as_ref().is_some_and(|pieces| pieces.applies_to(transfer.peer)) {
            return self.submit_pieces(transfer);
        }
        let (slot, link) = self.tagged.submit(transfer, &mut self.context.links);
        Ticket(Claim::Transfer { slot, link })
    }

    /// Queues a call of either kind.
    ///
    /// # Safety
    /// As for [`Self::submit`].
    #[inline(always)]
    pub unsafe fn accept(&mut self, call: &Submission) -> Ticket {
        // SAFETY: the caller promises that the call's buffers stay valid.
        unsafe {
            match call {
                Submission::Collective(job) => self.submit(job),
                Submission::Transfer(transfer) => self.transfer(&{ *transfer }),
            }
        }
    }

    /// Notes that a caller is now waiting for a call. A send or receive has no deadline until
    /// the first time, since a receive may be posted long before its message is due.
    pub fn await_call(&mut self, ticket: Ticket) {
        match (ticket.0, &self.failure) {
            (Claim::Transfer { slot, link }, None) => self.tagged.await_transfer(slot, link),
            (Claim::Pieces(number), None) => self.await_pieces(number),
            _ => {}
        }
    }

    /// How a call ended, if it has. Its buffers are then free.
    #[inline(always)]
    pub fn outcome(&mut self, ticket: Ticket) -> Option<Result<(), Failure>> {
        match ticket.0 {
            Claim::Collective(number) if number <= self.collectives.completed() => Some(Ok(())),
            Claim::Collective(_) if self.failure.is_none() => None,
            _ => self.other_outcome(&ticket.0),
        }
    }

    /// It stands apart so that a collective's caller, which asks at each poll, takes no jump table.
    #[inline(never)]
    fn other_outcome(&mut self, claim: &Claim) -> Option<Result<(), Failure>> {
        match *claim {
            // A stand-in has no links, and gets the tickets of the engine that it stands in for.
            Claim::Transfer { slot, link } if link < self.context.links.entries.len() => {
                if let Some(outcome) = self.tagged.collect(slot) {
                    self.watch.end_wait(Some(link), &self.mailbox.diary);
                    return Some(outcome.map_err(|clash| self.clash(&clash)));
                }
            }
            Claim::Pieces(number) if self.pieces.is_some() => return self.pieces_outcome(number),
            _ => {}
        }
        self.report_failure().map(Err)
    }

    /// Moves data as far as it goes without waiting, and says whether any moved.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        if self.observed.is_some() {
            return self.poll_observed();
        }
        let before = self.context.links.resources.progress_count;
        if self.mailbox.queue.has_events() {
            self.read_news();
        }
        if self.collectives.is_busy() && self.is_sound() {
            let before = self.context.links.resources.progress_count;
            let result = self.collectives.poll(
                &self.context.comm,
                &self.mailbox.diary.history,
                &mut self.context.links,
            );
            self.collective_moves += self.context.links.resources.progress_count - before;
            if let Err(halt) = result {
                self.halt(*halt);
            }
        }
        if self.lodger.is_some() {
            self.poll_guest();
        }
        if self.tagged.is_busy()
            && self.is_sound()
            && let Err((link, fault)) = self.tagged.poll(&mut self.context.links)
        {
            self.fault(self.context.links.entries[link].peer, fault);
        }
        if self.context.links.resources.needs_slow_path {
            self.do_upkeep();
        }
        self.context.links.resources.progress_count != before
    }

    #[cold]
    #[inline(never)]
    fn poll_observed(&mut self) -> bool {
        let mut observed = self.observed.take().expect("the engine is observed");
        let (before, was_busy) = (observed.observer.now(), self.collectives.is_busy());
        let moved = self.poll();
        if let Some((run, program)) = self.collectives.latest().filter(|_| was_busy) {
            let algorithm = self.planner().chooser.name(&program.choice);
            observed.tell(before, (run, program), algorithm, &self.context.links);
        }
        self.observed = Some(observed);
        moved
    }

    #[inline]
    fn is_sound(&self) -> bool {
        self.failure.is_none() && self.doubt.is_none()
    }

    /// Whether somebody must go on polling and tending, even if no caller waits.
    #[inline]
    pub fn has_work(&self) -> bool {
        let calls = self.collectives.is_busy() || self.tagged.is_busy();
        let upkeep = self.context.links.resources.needs_service
            || self.connector.is_connecting()
            || self.watch.is_calling_roll();
        self.mailbox.queue.has_events()
            || self.failure.is_none() && (calls || upkeep || self.doubt.is_some())
            || self.lodger.is_some() && self.guest_has_work()
    }

    /// Fails every call, now and later, here and on the other ranks. When it returns, no buffer
    /// is in use. `why` ends the sentence "rank so-and-so ...".
    pub fn abort(&mut self, why: &str) {
        let rank = self.context.comm.rank;
        let text = format!("{} {why}", self.context.oob.name(rank));
        self.fail(Failure { kind: ErrorKind::Aborted, rank, text });
        self.report_failure();
    }

    /// Why the communicator has failed, if it has.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// As [`Self::failure`], for a caller that passes the failure on to the program.
    pub fn report_failure(&mut self) -> Option<Failure> {
        let failure = self.failure.clone()?;
        self.mailbox.diary.is_failure_known.store(true, SeqCst);
        Some(failure)
    }

    /// The failure, if the program has been told of it or caused it. A rank makes no communicator
    /// from this one after that, and says so to peers that wait for it there.
    pub fn known_failure(&self) -> Option<Failure> {
        self.mailbox.diary.known_failure()
    }

    /// Sets how long a call may go without progress, for the calls under way too.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.context.comm.timeout = timeout;
    }

    /// Lets go of all links and of the courier, without troubling the other ranks.
    pub fn close(&mut self) {
        if self.failure.is_none() {
            self.leave_last_calls();
            let rank = self.context.comm.rank;
            let text = format!("rank {rank} destroyed the communicator");
            self.stop(Failure { kind: ErrorKind::Aborted, rank, text });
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

    /// What the engine was made from.
    pub fn setup(&self) -> &CommInfo {
        &self.context.comm
    }

    /// What plans its collectives.
    pub fn planner(&self) -> &Planner {
        &self.collectives.planner
    }

    /// Makes later calls of one collective use `choice`, or with none the chooser's, so that it
    /// can be measured. All ranks must do so between the same two calls, with none under way.
    pub fn impose(&mut self, choice: Option<(oxccl_abi::Collective, oxccl_select::Choice)>) {
        self.collectives.impose(choice);
    }

    /// Fails, and tells the other ranks why.
    #[cold]
    fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            let failure = failure.abridged();
            self.context.oob.announce(encode(&failure));
            self.mailbox.diary.note_announced();
            self.stop(failure);
        }
    }

    fn stop(&mut self, failure: Failure) {
        self.connector.close();
        self.context.links.close();
        self.budget.take().inspect(|budget| budget.holders().remove(self.context.comm.id));
        self.tagged.close();
        self.doubt = None;
        self.mailbox.diary.note_failure(&failure);
        self.failure = Some(failure);
        self.stop_guest();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}
