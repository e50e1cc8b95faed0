//! Sends and receives with tags. Messages between two ranks that have one tag match in order.

mod conversation;

use oxccl_abi::DataType;

use self::conversation::Conversation;
pub(crate) use self::conversation::{Clash, Envelope};
use crate::{
    link::{Fault, Lane, Links},
    watch::Stall,
};

/// Tags have this many bits.
pub const TAG_BITS: u32 = 40;

/// A send or a receive. Its buffer's lifetime is erased: see
/// [`Engine::transfer`](crate::Engine::transfer).
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Whether it is a send.
    pub sends: bool,
    /// The other rank, which may be this one.
    pub peer: usize,
    /// The tag.
    pub tag: u64,
    /// The type of an element.
    pub data_type: DataType,
    /// Bytes in an element.
    pub element_size: usize,
    /// The buffer, which a send only reads.
    pub address: *mut u8,
    /// Bytes in the buffer.
    pub bytes: usize,
}

// SAFETY: the submitter lends the buffer to whichever thread polls.
unsafe impl Send for Transfer {}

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
}

fn conversation(
    all: &mut Vec<Option<Box<Conversation>>>,
    link: usize,
    peer: usize,
) -> &mut Conversation {
    if all.len() <= link {
        all.resize_with(link + 1, || None);
    }
    all[link].get_or_insert_with(|| Box::new(Conversation::new(link, peer)))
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
        let link = links.want(transfer.peer, Lane::Tagged);
        if !self.active.contains(&link) {
            self.active.push(link);
        }
        conversation(&mut self.conversations, link, transfer.peer).submit(slot, transfer, outcomes);
        (slot, link)
    }

    /// Starts the deadline of a transfer.
    pub(crate) fn await_transfer(&mut self, slot: usize, link: usize) {
        if let (None, Some(Some(conversation))) =
            (&self.outcomes.slots[slot], self.conversations.get_mut(link))
        {
            conversation.awaited.push(slot);
            conversation.stall = Stall::default();
        }
    }

    /// Takes in whatever `peer` has sent, so that it need not wait to hear that it arrived.
    pub(crate) fn drain(&mut self, peer: usize, links: &mut Links) -> Result<(), Fault> {
        let Some(link) = links.find(peer, Lane::Tagged) else { return Ok(()) };
        conversation(&mut self.conversations, link, peer).drain(links, &mut self.outcomes)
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

    pub(crate) fn poll(&mut self, links: &mut Links) -> Result<(), (usize, Fault)> {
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

    /// Forgets every transfer that has not ended.
    pub(crate) fn close(&mut self) {
        self.conversations.clear();
        self.active.clear();
    }
}
