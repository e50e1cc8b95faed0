//! Sends and receives with tags. Messages between two ranks that have one tag match in order.

mod frames;
mod match_queue;
mod recv_queue;
mod send_queue;

use std::collections::VecDeque;

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{Completion, LinkClass, LinkEntry, LinkError, Links, RawBuf};

use self::match_queue::MatchQueue;
use crate::{Envelope, Transfer, watchdog::Stall};

#[cfg(any(fuzzing, test))]
pub use self::frames::fuzz_tagged_frame;

/// The credit that an eager message takes beyond its bytes.
const EAGER_OVERHEAD: usize = 64;
/// The credit for eager messages that no receive has matched yet.
const EAGER_CREDIT: u64 = 2 * (BUFFERED_BYTES + EAGER_OVERHEAD) as u64;

/// A send and a receive that were matched by tag, and differ. No data passes between them.
#[derive(Debug)]
pub(crate) struct TransferMismatch {
    pub(crate) peer: usize,
    /// Whether this rank is the sender.
    pub(crate) sends: bool,
    pub(crate) sent: Envelope,
    pub(crate) expected: Envelope,
}

/// A transfer of this rank's that has not ended.
#[derive(Clone, Copy)]
struct PendingTransfer {
    slot: usize,
    envelope: Envelope,
    /// The bytes that have yet to move.
    rest: RawBuf,
    /// The message's number, once it has one.
    number: u64,

    completion: Completion,
    /// Whether a receive matches the next message, whatever its tag.
    in_order: bool,
}

impl PendingTransfer {
    fn matches(&self, sent: Envelope) -> bool {
        self.in_order || self.envelope.tag() == sent.tag()
    }
}

/// Gives a queue enough capacity that, as a rule, timing does not decide whether a call allocates.
/// If it is not `in_use`, the queue gives up its spare capacity instead.
fn set_capacity<T>(queue: &mut VecDeque<T>, in_use: bool) {
    if in_use { queue.reserve(4) } else { queue.shrink_to_fit() }
}

/// How each transfer that has not been collected ended, if it has.
#[derive(Default)]
struct Outcomes {
    slots: Vec<Option<Result<(), Box<TransferMismatch>>>>,
    free: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct TagMatcher {
    /// One queue for each peer, by the index of its link.
    match_queues: Vec<Option<Box<MatchQueue>>>,
    /// The links whose queues have work.
    active: Vec<usize>,
    outcomes: Outcomes,
    /// Marks the ranks whose messages are matched in order, and not by their tags.
    pub(crate) in_order: Vec<bool>,
}

fn match_queue<'a>(
    all: &'a mut Vec<Option<Box<MatchQueue>>>,
    link: usize,
    links: &mut Links,
) -> &'a mut MatchQueue {
    if all.len() <= link {
        all.resize_with(link + 1, || None);
    }
    let match_queue = all[link].get_or_insert_with(|| Box::new(MatchQueue::new(link, links)));
    if !match_queue.has_capacity {
        match_queue.set_capacity(true);
        links.resources.needs_slow_path = true;
    }
    match_queue
}

impl TagMatcher {
    /// Queues a transfer, and returns the slot in which its outcome will be, and its link.
    pub(crate) fn submit(&mut self, transfer: &Transfer, links: &mut Links) -> (usize, usize) {
        let outcomes = &mut self.outcomes;
        let slot = outcomes.free.pop().unwrap_or_else(|| {
            outcomes.slots.push(None);
            outcomes.free.reserve(outcomes.slots.len());
            outcomes.slots.len() - 1
        });
        let link = links.get_or_add(transfer.peer, LinkClass::Tagged);
        if !self.active.contains(&link) {
            self.active.push(link);
        }
        let in_order = self.in_order.get(transfer.peer) == Some(&true);
        let match_queue = match_queue(&mut self.match_queues, link, links);
        match_queue.submit(slot, transfer, in_order, outcomes);
        (slot, link)
    }

    /// Starts the deadline of a transfer, unless it has begun.
    pub(crate) fn await_transfer(&mut self, slot: usize, link: usize) {
        if let (None, Some(Some(match_queue))) =
            (&self.outcomes.slots[slot], self.match_queues.get_mut(link))
            && !match_queue.awaited.contains(&slot)
        {
            match_queue.awaited.push(slot);
            match_queue.stall = Stall::default();
        }
    }

    /// Receives whatever `peer` has sent, so that it need not wait to hear that it arrived.
    pub(crate) fn drain(&mut self, peer: usize, links: &mut Links) -> Result<(), LinkError> {
        let Some(link) = links.find(peer, LinkClass::Tagged) else { return Ok(()) };
        match_queue(&mut self.match_queues, link, links).drain(links, &mut self.outcomes)
    }

    /// The peers from which a message with this tag has arrived before its receive, in order.
    pub(crate) fn senders(
        &mut self,
        tag: u64,
        links: &mut Links,
    ) -> Result<Vec<usize>, (usize, LinkError)> {
        let mut senders = Vec::new();
        for link in 0..links.entries.len() {
            let LinkEntry { peer, class: LinkClass::Tagged, .. } = links.entries[link] else {
                continue;
            };
            let match_queue = match_queue(&mut self.match_queues, link, links);
            match_queue.drain(links, &mut self.outcomes).map_err(|error| (peer, error))?;
            senders.extend(match_queue.receives.holds(tag).then_some(peer));
        }
        senders.sort_unstable();
        Ok(senders)
    }

    pub(crate) fn has_outcome(&self, slot: usize) -> bool {
        self.outcomes.slots[slot].is_some()
    }

    /// The outcome in `slot`, which is freed, if there is one.
    pub(crate) fn collect(&mut self, slot: usize) -> Option<Result<(), Box<TransferMismatch>>> {
        let outcome = self.outcomes.slots[slot].take()?;
        self.outcomes.free.push(slot);
        Some(outcome)
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        !self.active.is_empty()
    }

    #[inline(never)]
    pub(crate) fn poll(&mut self, links: &mut Links) -> Result<(), (usize, LinkError)> {
        let mut result = Ok(());
        self.active.retain(|&link| {
            let Some(match_queue) = &mut self.match_queues[link] else { return false };
            if let Err(error) = match_queue.poll(links, &mut self.outcomes) {
                result = Err((link, error));
            }
            match_queue.is_busy()
        });
        result
    }

    /// The queues that have work.
    pub(crate) fn active(&mut self) -> impl Iterator<Item = &mut MatchQueue> {
        let all = self.match_queues.iter_mut().flatten().map(Box::as_mut);
        all.filter(|match_queue| match_queue.is_busy())
    }

    /// About how much memory [`Self::trim`] would free.
    pub(crate) fn spare_bytes(&self) -> usize {
        let in_use = self.match_queues.iter().flatten().filter(|it| it.has_capacity).count();
        in_use * (EAGER_CREDIT as usize + 24 * size_of::<PendingTransfer>())
    }

    /// Frees the capacity that is kept for future messages and transfers.
    pub(crate) fn trim(&mut self) {
        self.match_queues.iter_mut().flatten().for_each(|it| it.set_capacity(false));
    }

    /// Forgets every transfer that has not ended.
    pub(crate) fn close(&mut self) {
        self.match_queues.clear();
        self.active.clear();
    }
}
