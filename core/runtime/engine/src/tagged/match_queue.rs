//! Matches the tagged messages between this rank and one peer.
//!
//! A small message is sent *eagerly* if the receiver has granted credit to keep it. Any other uses
//! a rendezvous: the sender sends a request to send (RTS), and the body follows once a receive
//! answers clear to send (CTS). So every frame can be consumed as it arrives, and a message that is
//! not wanted yet never blocks a message that is.

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{Completion, FrameInfo, Link, LinkError, LinkResources, Links};

use super::{
    Outcomes, PendingTransfer, Transfer,
    frames::{BODY, TaggedFrame, unexpected_frame},
    recv_queue::RecvQueue,
    send_queue::SendQueue,
};
use crate::watchdog::Stall;

/// The most frames, or parts of a frame, that one poll receives, so that it stays short.
const MAX_FRAMES_PER_POLL: usize = 8;

pub(crate) struct MatchQueue {
    pub(crate) link: usize,
    pub(crate) peer: usize,
    pub(crate) stall: Stall,
    /// Counts this queue's own progress, which decides whether it has stalled.
    pub(crate) progress_count: u64,
    /// The slots of the transfers that a caller has waited for. Only those have a deadline.
    pub(crate) awaited: Vec<usize>,
    /// Whether the queues have spare capacity, as they do from their first use until they are
    /// trimmed.
    pub(super) has_capacity: bool,
    sends: SendQueue,
    pub(super) receives: RecvQueue,
}

impl MatchQueue {
    pub(super) fn new(link: usize, links: &Links) -> Self {
        let peer = links.entries[link].peer;
        let initial_count = links.resources.initial_count;
        Self {
            link,
            peer,
            stall: Stall::default(),
            progress_count: 0,
            awaited: Vec::with_capacity(4),
            has_capacity: false,
            sends: SendQueue::new(initial_count),
            receives: RecvQueue::new(peer, initial_count),
        }
    }

    pub(super) fn set_capacity(&mut self, in_use: bool) {
        self.has_capacity = in_use;
        self.sends.set_capacity(in_use);
        self.receives.set_capacity(in_use);
    }

    pub(super) fn is_busy(&self) -> bool {
        self.receives.owes_reply() || self.oldest().is_some()
    }

    /// The tag of a transfer that is waiting, and whether it is a send.
    pub(crate) fn oldest(&self) -> Option<(u64, bool)> {
        let receive = self.receives.oldest().map(|pending| (pending.envelope.tag(), false));
        receive.or_else(|| self.sends.oldest().map(|pending| (pending.envelope.tag(), true)))
    }

    pub(super) fn submit(
        &mut self,
        slot: usize,
        transfer: &Transfer,
        in_order: bool,
        outcomes: &mut Outcomes,
    ) {
        let envelope = transfer.envelope();
        let rest = transfer.buffer;
        let pending = PendingTransfer {
            slot,
            envelope,
            rest,
            number: 0,
            completion: Completion::default(),
            in_order,
        };
        if self.oldest().is_none() {
            self.stall = Stall::default();
        }
        if transfer.sends {
            self.sends.push(pending)
        } else {
            self.receives.push(pending, outcomes)
        }
    }

    pub(super) fn poll(
        &mut self,
        links: &mut Links,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        links.replenish_pool();
        let (link, resources) = links.get(self.link);
        let before = resources.progress_count;

        // Start the sends, eagerly or with an RTS. Receive first if credit is all that a send
        // lacks.
        loop {
            while self.sends.lacks_credit() && self.receive(link, resources, outcomes)? {}
            if !self.sends.start_next(link, resources)? {
                break;
            }
        }

        // Receive only while something is awaited, so that unwanted messages stay on the link.
        for _ in 0..MAX_FRAMES_PER_POLL {
            let is_awaited = self.sends.awaits_frames() || self.receives.oldest().is_some();
            if !(is_awaited && self.receive(link, resources, outcomes)?) {
                break;
            }
        }

        // Answer the peer's requests, and send the bodies that the peer has cleared.
        self.receives.reply(link, resources)?;
        self.sends.send_bodies(link, resources, outcomes)?;
        self.awaited.retain(|&slot| outcomes.slots[slot].is_none());
        self.progress_count += resources.progress_count - before;
        Ok(())
    }

    /// Receives every frame that has arrived, wanted or not.
    pub(super) fn drain(
        &mut self,
        links: &mut Links,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        let (link, resources) = links.get(self.link);
        while self.receive(link, resources, outcomes)? {}
        self.awaited.retain(|&slot| outcomes.slots[slot].is_none());
        Ok(())
    }

    /// Receives the next frame, or part of it. Returns false if there is none.
    fn receive(
        &mut self,
        link: &mut Link,
        resources: &mut LinkResources,
        outcomes: &mut Outcomes,
    ) -> Result<bool, LinkError> {
        let Some(head @ FrameInfo { match_info, len }) = link.peek(resources)? else {
            return Ok(false);
        };
        if match_info.kind == BODY {
            return self.receives.read_body(head, link, resources, outcomes);
        }
        let whole =
            link.view(resources, 1)?.filter(|view| view.size() == len && len <= BUFFERED_BYTES);
        // SAFETY: the link keeps viewed bytes valid until they are consumed.
        let payload = unsafe { whole.ok_or_else(unexpected_frame)?.as_slice() };
        match TaggedFrame::parse(match_info, payload).ok_or_else(unexpected_frame)? {
            TaggedFrame::Eager(number, sent, bytes) => {
                self.receives.on_message((number, sent), Some(bytes), outcomes)?;
            }
            TaggedFrame::Rts(number, sent) => {
                self.receives.on_message((number, sent), None, outcomes)?
            }
            TaggedFrame::Cts(number) => self.sends.on_cts(number)?,
            TaggedFrame::Reject(number, expected) => {
                self.sends.on_reject((self.peer, number), expected, outcomes)?;
            }
            TaggedFrame::Credit(freed) => self.sends.credit(freed),
        }
        link.consume(resources, len)?;
        Ok(true)
    }
}
