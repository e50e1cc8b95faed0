//! One rank of one communicator.

mod doubt;
mod guest;
mod news;
mod pieces;
mod tend;

use std::{os::fd::RawFd, sync::Arc, time::Instant};

pub use self::guest::{Awaited, Guest, Identity, Parcel, Passage, Ports, Stalled};
use self::{doubt::Doubt, guest::Lodger, pieces::Pieces};
use crate::{
    Courier, Doorbell, Failure, FailureKind, Job, LinkReport, Mailbox, Planner, Setup, Transfer,
    collectives::Collectives,
    connect::{Connector, Context},
    link::Links,
    mail::encode,
    observer::{Observed, Observer},
    tagged::Tagged,
    watch::{Stall, Watch},
};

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

/// What a caller with nothing to do can sleep on. Neither covers everything, so it must wake in
/// time to poll again.
pub struct Rest {
    /// Rung by peers in shared memory.
    pub doorbell: Option<Doorbell>,
    /// Some of the networks' descriptors, each with whether it is awaited for writing.
    pub descriptors: [Option<(RawFd, bool)>; 16],
}

/// One rank of one communicator. No method waits.
pub struct Engine {
    context: Context,
    mailbox: Arc<Mailbox>,
    connector: Connector,
    collectives: Collectives,
    tagged: Tagged,
    watch: Watch,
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

/// The courier of an engine that has closed.
struct Nobody;

impl Courier for Nobody {
    fn send(&self, _: usize, _: Vec<u8>) {}

    fn announce(&self, _: Vec<u8>) {}

    fn name(&self, rank: usize) -> String {
        format!("rank {rank}")
    }
}

impl Engine {
    /// An engine whose `courier` brings its news to `mailbox`. It has no links until calls need
    /// them.
    pub fn new(setup: Setup, courier: Box<dyn Courier>, mailbox: Arc<Mailbox>) -> Self {
        let links = Links::new(setup.id as u32, setup.hosts.len(), setup.parts.clone());
        Self {
            context: Context { setup, courier, links },
            mailbox,
            connector: Connector::default(),
            collectives: Collectives::new(),
            tagged: Tagged::default(),
            watch: Watch::default(),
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

    /// An engine that touches nothing and fails every call, as after [`Self::abort`], to stand in
    /// for one that must not be used.
    pub fn stand_in(setup: Setup, why: &str) -> Self {
        let mut engine = Self::new(setup, Box::new(Nobody), Arc::default());
        engine.abort(why);
        engine
    }

    /// Has `observer` follow the collectives, none of which may have been submitted yet.
    pub fn observe(&mut self, observer: Box<dyn Observer>) {
        self.observed = Some(Box::new(Observed::new(observer)));
    }

    /// Has a new engine count calls, frames and bytes from `origin`, so that tests reach large
    /// counts. All ranks must do the same, and the next multiple of 2^32 be over 64 away if any
    /// share memory.
    #[doc(hidden)]
    pub fn count_from(&mut self, origin: u64) {
        self.context.links.commons.origin = origin;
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
            Claim::Transfer { slot, link } if link < self.context.links.routes.len() => {
                if let Some(outcome) = self.tagged.collect(slot) {
                    self.watch.end_wait(Some(link), &self.mailbox.diary);
                    return Some(outcome.map_err(|clash| self.clash(&clash)));
                }
            }
            Claim::Pieces(number) if self.pieces.is_some() => return self.pieces_outcome(number),
            _ => {}
        }
        self.failure.clone().map(Err)
    }

    /// Moves data as far as it goes without waiting, and says whether any moved.
    #[inline]
    pub fn poll(&mut self) -> bool {
        if self.observed.is_some() {
            return self.poll_observed();
        }
        let before = self.context.links.commons.moves;
        if self.mailbox.has_news() {
            self.read_news();
        }
        if self.collectives.is_busy() && self.is_sound() {
            let before = self.context.links.commons.moves;
            let result = self.collectives.poll(
                &self.context.setup,
                &self.mailbox.diary.history,
                &mut self.context.links,
            );
            self.collective_moves += self.context.links.commons.moves - before;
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
            self.fault(self.context.links.routes[link].peer, fault);
        }
        if self.context.links.announced < self.context.links.routes.len() {
            self.start_links();
        }
        self.context.links.commons.moves != before
    }

    #[cold]
    #[inline(never)]
    fn poll_observed(&mut self) -> bool {
        let mut observed = self.observed.take().expect("the engine is observed");
        let (before, was_busy) = (observed.observer.now(), self.collectives.is_busy());
        let moved = self.poll();
        if let Some((run, program)) = self.collectives.latest().filter(|_| was_busy) {
            let algorithm = self.context.setup.parts.chooser.name(&program.choice);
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
        let upkeep = self.context.links.commons.unsettled || self.connector.is_dialling();
        self.mailbox.has_news()
            || self.failure.is_none() && (calls || upkeep || self.doubt.is_some())
            || self.lodger.is_some() && self.guest_has_work()
    }

    /// What to sleep on, just after [`Self::tend`].
    pub fn rest(&mut self) -> Rest {
        let mut descriptors = [None; _];
        let links = self.context.links.routes.iter_mut().filter_map(|route| route.link.as_net());
        for (slot, found) in descriptors.iter_mut().zip(links.flat_map(|link| link.descriptors())) {
            *slot = Some(found);
        }
        Rest { doorbell: self.connector.segment().cloned().map(Doorbell), descriptors }
    }

    /// Fails every call, now and later, here and on the other ranks. When it returns, no buffer
    /// is in use. `why` ends the sentence "rank so-and-so ...".
    pub fn abort(&mut self, why: &str) {
        let rank = self.context.setup.rank;
        let text = format!("{} {why}", self.context.courier.name(rank));
        self.fail(Failure { kind: FailureKind::Aborted, rank, text });
    }

    /// Why the communicator has failed, if it has.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// Lets go of all links and of the courier, without troubling the other ranks.
    pub fn close(&mut self) {
        if self.failure.is_none() {
            self.leave_last_calls();
        }
        self.context.courier = Box::new(Nobody);
        self.abort("destroyed the communicator");
    }

    /// How this rank is linked to each peer that it has talked to.
    pub fn links(&self) -> Vec<LinkReport> {
        self.context.links.report()
    }

    /// The name of the algorithm of the latest collective.
    pub fn latest_algorithm(&self) -> Option<&str> {
        Some(self.context.setup.parts.chooser.name(self.collectives.latest_choice()?))
    }

    /// What the engine was made from.
    pub fn setup(&self) -> &Setup {
        &self.context.setup
    }

    /// Makes later calls of one collective use `choice`, or with none the chooser's, so that it
    /// can be measured. All ranks must do so between the same two calls, with none under way.
    pub fn impose(&mut self, choice: Option<(oxccl_abi::Collective, oxccl_plan::Choice)>) {
        self.collectives.impose(choice);
    }

    /// Has `planner` plan every collective, none of which may have been submitted yet.
    pub fn plan_by(&mut self, planner: Planner) {
        self.collectives.plan_by(planner);
    }

    /// Fails, and tells the other ranks why.
    #[cold]
    fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            let failure = failure.abridged();
            self.context.courier.announce(encode(&failure));
            self.stop(failure);
        }
    }

    fn stop(&mut self, failure: Failure) {
        self.connector.close();
        self.context.links.close();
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
