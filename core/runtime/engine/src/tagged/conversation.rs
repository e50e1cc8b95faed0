//! The tagged messages between this rank and one other.
//!
//! A small message goes at once if the receiver has granted room to keep it. Any other is offered,
//! and its body follows once a receive accepts it. So every frame can be consumed as it arrives,
//! and a message that is not wanted yet never blocks one that is.

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{Completion, FrameInfo, Link, LinkError, LinkResources, Links};

use super::{
    Outcomes, Pending, Transfer,
    frames::{BODY, Frame, nonsense},
    inbox::Inbox,
    outbox::Outbox,
};
use crate::watch::Stall;

/// The most frames, or pieces of one, that a poll takes in, so that it stays short.
const FRAMES_A_POLL: usize = 8;

pub(crate) struct Conversation {
    pub(crate) link: usize,
    pub(crate) peer: usize,
    pub(crate) stall: Stall,
    /// Counts its frames, to tell its own progress from the engine's.
    pub(crate) moves: u64,
    /// The slots of the transfers that a caller has waited for. Only those have a deadline.
    pub(crate) awaited: Vec<usize>,
    /// Whether its queues have spare room, as they do from their use until they are trimmed.
    pub(super) has_room: bool,
    outbox: Outbox,
    pub(super) inbox: Inbox,
}

impl Conversation {
    pub(super) fn new(link: usize, links: &Links) -> Self {
        let (peer, origin) = (links.entries[link].peer, links.resources.initial_count);
        Self {
            link,
            peer,
            stall: Stall::default(),
            moves: 0,
            awaited: Vec::with_capacity(4),
            has_room: false,
            outbox: Outbox::new(origin),
            inbox: Inbox::new(peer, origin),
        }
    }

    pub(super) fn set_room(&mut self, in_use: bool) {
        self.has_room = in_use;
        self.outbox.set_room(in_use);
        self.inbox.set_room(in_use);
    }

    pub(super) fn is_busy(&self) -> bool {
        self.inbox.owes_reply() || self.oldest().is_some()
    }

    /// The tag of a transfer that is waiting, and whether it is a send.
    pub(crate) fn oldest(&self) -> Option<(u64, bool)> {
        let receive = self.inbox.oldest().map(|pending| (pending.envelope.tag(), false));
        receive.or_else(|| self.outbox.oldest().map(|pending| (pending.envelope.tag(), true)))
    }

    pub(super) fn submit(
        &mut self,
        slot: usize,
        transfer: &Transfer,
        in_order: bool,
        outcomes: &mut Outcomes,
    ) {
        let (envelope, rest) = (transfer.envelope(), transfer.buffer);
        let pending =
            Pending { slot, envelope, rest, number: 0, due: Completion::default(), in_order };
        if self.oldest().is_none() {
            self.stall = Stall::default();
        }
        if transfer.sends { self.outbox.push(pending) } else { self.inbox.push(pending, outcomes) }
    }

    pub(super) fn poll(
        &mut self,
        links: &mut Links,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        links.replenish_pool();
        let (link, commons) = links.get(self.link);
        let before = commons.progress_count;
        loop {
            while self.outbox.lacks_credit() && self.receive(link, commons, outcomes)? {}
            if !self.outbox.announce(link, commons)? {
                break;
            }
        }
        for _ in 0..FRAMES_A_POLL {
            let is_awaited = self.outbox.awaits_frames() || self.inbox.oldest().is_some();
            if !(is_awaited && self.receive(link, commons, outcomes)?) {
                break;
            }
        }
        self.inbox.reply(link, commons)?;
        self.outbox.stream(link, commons, outcomes)?;
        self.awaited.retain(|&slot| outcomes.slots[slot].is_none());
        self.moves += commons.progress_count - before;
        Ok(())
    }

    /// Takes in every frame that has come, wanted or not.
    pub(super) fn drain(
        &mut self,
        links: &mut Links,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        let (link, commons) = links.get(self.link);
        while self.receive(link, commons, outcomes)? {}
        self.awaited.retain(|&slot| outcomes.slots[slot].is_none());
        Ok(())
    }

    /// Takes in the next frame, or some of it. False if there is nothing to take.
    fn receive(
        &mut self,
        link: &mut Link,
        commons: &mut LinkResources,
        outcomes: &mut Outcomes,
    ) -> Result<bool, LinkError> {
        let Some(head @ FrameInfo { match_info: label, len }) = link.peek(commons)? else {
            return Ok(false);
        };
        if label.kind == BODY {
            return self.inbox.read_body(head, link, commons, outcomes);
        }
        let whole =
            link.view(commons, 1)?.filter(|view| view.size() == len && len <= BUFFERED_BYTES);
        // SAFETY: the link says that these bytes are there until they are consumed.
        let payload = unsafe { whole.ok_or_else(nonsense)?.as_slice() };
        match Frame::parse(label, payload).ok_or_else(nonsense)? {
            Frame::Eager(number, sent, bytes) => {
                self.inbox.arrive((number, sent), Some(bytes), outcomes)?;
            }
            Frame::Offer(number, sent) => self.inbox.arrive((number, sent), None, outcomes)?,
            Frame::Accept(number) => self.outbox.accepted(number)?,
            Frame::Reject(number, expected) => {
                self.outbox.rejected((self.peer, number), expected, outcomes)?;
            }
            Frame::Credit(freed) => self.outbox.credit(freed),
        }
        link.consume(commons, len)?;
        Ok(true)
    }
}
