//! Sends and receives with tags. Messages between two ranks that have one tag match in order.

mod conversation;
mod frames;
mod inbox;
mod outbox;

use std::collections::VecDeque;

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{Completion, LinkClass, LinkEntry, LinkError, Links, RawBuf};

use self::conversation::Conversation;
use crate::{Envelope, Transfer, watch::Stall};

#[cfg(any(fuzzing, test))]
pub use self::frames::fuzz_tagged_frame;

/// The room that a small message takes beyond its bytes.
const OVERHEAD: usize = 64;
/// The room for small messages that no receive has asked for yet.
const ROOM: u64 = 2 * (BUFFERED_BYTES + OVERHEAD) as u64;

/// A send and a receive that were paired and differ. No data passes between them.
#[derive(Debug)]
pub(crate) struct Clash {
    pub(crate) peer: usize,
    /// Whether this rank is the sender.
    pub(crate) sends: bool,
    pub(crate) sent: Envelope,
    pub(crate) expected: Envelope,
}

/// A transfer of this rank's that has not ended.
#[derive(Clone, Copy)]
struct Pending {
    slot: usize,
    envelope: Envelope,
    /// The bytes that have yet to move.
    rest: RawBuf,
    /// The message's number, once it has one.
    number: u64,

    due: Completion,
    /// Whether a receive is paired with the next message, whatever its tag.
    in_order: bool,
}

impl Pending {
    fn pairs_with(&self, sent: Envelope) -> bool {
        self.in_order || self.envelope.tag() == sent.tag()
    }
}

/// Gives a queue room enough that, as a rule, timing does not decide whether a call allocates. If
/// it is not `in_use`, the queue gives up its spare room instead.
fn set_room<T>(queue: &mut VecDeque<T>, in_use: bool) {
    if in_use { queue.reserve(4) } else { queue.shrink_to_fit() }
}

/// How each transfer that has not been collected ended, if it has.
#[derive(Default)]
struct Outcomes {
    slots: Vec<Option<Result<(), Box<Clash>>>>,
    free: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Tagged {
    /// By the index of their link.
    conversations: Vec<Option<Box<Conversation>>>,
    /// The links whose conversations have work.
    active: Vec<usize>,
    outcomes: Outcomes,
    /// Marks the ranks whose messages are paired in order, and not by their tags.
    pub(crate) in_order: Vec<bool>,
}

fn conversation<'a>(
    all: &'a mut Vec<Option<Box<Conversation>>>,
    link: usize,
    links: &mut Links,
) -> &'a mut Conversation {
    if all.len() <= link {
        all.resize_with(link + 1, || None);
    }
    let conversation = all[link].get_or_insert_with(|| Box::new(Conversation::new(link, links)));
    if !conversation.has_room {
        conversation.set_room(true);
        links.resources.needs_slow_path = true;
    }
    conversation
}

impl Tagged {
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
        let conversation = conversation(&mut self.conversations, link, links);
        conversation.submit(slot, transfer, in_order, outcomes);
        (slot, link)
    }

    /// Starts the deadline of a transfer, unless it has begun.
    pub(crate) fn await_transfer(&mut self, slot: usize, link: usize) {
        if let (None, Some(Some(conversation))) =
            (&self.outcomes.slots[slot], self.conversations.get_mut(link))
            && !conversation.awaited.contains(&slot)
        {
            conversation.awaited.push(slot);
            conversation.stall = Stall::default();
        }
    }

    /// Takes in whatever `peer` has sent, so that it need not wait to hear that it arrived.
    pub(crate) fn drain(&mut self, peer: usize, links: &mut Links) -> Result<(), LinkError> {
        let Some(link) = links.find(peer, LinkClass::Tagged) else { return Ok(()) };
        conversation(&mut self.conversations, link, links).drain(links, &mut self.outcomes)
    }

    /// The peers from which a message with this tag has come before its receive, in order.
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
            let conversation = conversation(&mut self.conversations, link, links);
            conversation.drain(links, &mut self.outcomes).map_err(|fault| (peer, fault))?;
            senders.extend(conversation.inbox.holds(tag).then_some(peer));
        }
        senders.sort_unstable();
        Ok(senders)
    }

    /// The outcome in `slot`, which is freed, if there is one.
    pub(crate) fn collect(&mut self, slot: usize) -> Option<Result<(), Box<Clash>>> {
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
            let Some(conversation) = &mut self.conversations[link] else { return false };
            if let Err(fault) = conversation.poll(links, &mut self.outcomes) {
                result = Err((link, fault));
            }
            conversation.is_busy()
        });
        result
    }

    /// The conversations that have work.
    pub(crate) fn active(&mut self) -> impl Iterator<Item = &mut Conversation> {
        let all = self.conversations.iter_mut().flatten().map(Box::as_mut);
        all.filter(|conversation| conversation.is_busy())
    }

    /// About how much memory [`Self::trim`] would free.
    pub(crate) fn spare_bytes(&self) -> usize {
        let in_use = self.conversations.iter().flatten().filter(|it| it.has_room).count();
        in_use * (ROOM as usize + 24 * size_of::<Pending>())
    }

    /// Frees the room that is kept for messages and transfers to come.
    pub(crate) fn trim(&mut self) {
        self.conversations.iter_mut().flatten().for_each(|it| it.set_room(false));
    }

    /// Forgets every transfer that has not ended.
    pub(crate) fn close(&mut self) {
        self.conversations.clear();
        self.active.clear();
    }
}
