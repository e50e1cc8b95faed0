//! The sends to one peer.

use std::collections::VecDeque;

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{Link, LinkError, LinkResources, StableRange};

use super::{
    EAGER_CREDIT, EAGER_OVERHEAD, Outcomes, PendingTransfer, TransferMismatch,
    frames::{TaggedFrame, body, unexpected_frame},
    set_capacity,
};
use crate::Envelope;

/// A send passes through the four queues in order. An eager send goes from the first to the last.
pub(super) struct SendQueue {
    unsent: VecDeque<PendingTransfer>,
    awaiting_cts: VecDeque<PendingTransfer>,
    cleared: VecDeque<PendingTransfer>,
    /// Sends whose last frame is out, and whose buffers are not yet free.
    completing: VecDeque<PendingTransfer>,
    /// Keeps the buffers of the sends whose bodies have begun registered. Each has its slot.
    ranges: Vec<(usize, StableRange)>,
    started: u64,
    credit_used: u64,
    credit_returned: u64,
}

impl SendQueue {
    /// A queue that counts messages and credit from `initial_count`.
    pub(super) fn new(initial_count: u64) -> Self {
        Self {
            unsent: VecDeque::new(),
            awaiting_cts: VecDeque::new(),
            cleared: VecDeque::new(),
            completing: VecDeque::new(),
            ranges: Vec::new(),
            started: initial_count,
            credit_used: initial_count,
            credit_returned: initial_count,
        }
    }

    pub(super) fn set_capacity(&mut self, in_use: bool) {
        for queue in
            [&mut self.unsent, &mut self.awaiting_cts, &mut self.cleared, &mut self.completing]
        {
            set_capacity(queue, in_use);
        }
    }

    pub(super) fn push(&mut self, send: PendingTransfer) {
        self.unsent.push_back(send);
    }

    pub(super) fn oldest(&self) -> Option<&PendingTransfer> {
        let queues = [&self.completing, &self.cleared, &self.awaiting_cts, &self.unsent];
        queues.into_iter().find_map(VecDeque::front)
    }

    /// Whether the peer's frames must be received: its answers, or else the frames of a peer that
    /// is itself blocked in a send, and so frees no room.
    pub(super) fn awaits_frames(&self) -> bool {
        !(self.unsent.is_empty() && self.awaiting_cts.is_empty() && self.cleared.is_empty())
    }

    /// The total credit that would have been used if a message went eagerly, unless it is too
    /// large.
    fn credit_with(&self, envelope: Envelope) -> Option<u64> {
        (envelope.bytes <= BUFFERED_BYTES)
            .then(|| self.credit_used + (envelope.bytes + EAGER_OVERHEAD) as u64)
    }

    fn has_credit(&self, used: u64) -> bool {
        used.saturating_sub(EAGER_CREDIT) <= self.credit_returned
    }

    /// Whether the next message would go eagerly if more credit had arrived.
    pub(super) fn lacks_credit(&self) -> bool {
        let used = self.unsent.front().and_then(|send| self.credit_with(send.envelope));
        used.is_some_and(|used| !self.has_credit(used))
    }

    pub(super) fn credit(&mut self, returned: u64) {
        self.credit_returned = returned;
    }

    /// Sends the next message eagerly, or else its RTS. Returns false if there is none, or no room
    /// on the link.
    pub(super) fn start_next(
        &mut self,
        link: &mut Link,
        resources: &mut LinkResources,
    ) -> Result<bool, LinkError> {
        let Some(&send) = self.unsent.front() else { return Ok(false) };
        let mut send = PendingTransfer { number: self.started, ..send };
        let used = self.credit_with(send.envelope).filter(|&used| self.has_credit(used));
        let frame = match used {
            Some(_) => {
                // SAFETY: a send's buffer is valid until it ends.
                TaggedFrame::Eager(send.number, send.envelope, unsafe { send.rest.as_slice() })
            }
            None => TaggedFrame::Rts(send.number, send.envelope),
        };
        if !frame.send(link, resources, &mut send.completion)? {
            return Ok(false);
        }
        self.unsent.pop_front();
        self.started += 1;
        self.credit_used = used.unwrap_or(self.credit_used);
        if used.is_some() { &mut self.completing } else { &mut self.awaiting_cts }.push_back(send);
        Ok(true)
    }

    fn take_awaiting_cts(&mut self, number: u64) -> Result<PendingTransfer, LinkError> {
        let position = self.awaiting_cts.iter().position(|send| send.number == number);
        position
            .and_then(|position| self.awaiting_cts.remove(position))
            .ok_or_else(unexpected_frame)
    }

    pub(super) fn on_cts(&mut self, number: u64) -> Result<(), LinkError> {
        self.take_awaiting_cts(number).map(|send| self.cleared.push_back(send))
    }

    pub(super) fn on_reject(
        &mut self,
        (peer, number): (usize, u64),
        expected: Envelope,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        let PendingTransfer { slot, envelope: sent, .. } = self.take_awaiting_cts(number)?;
        outcomes.slots[slot] =
            Some(Err(Box::new(TransferMismatch { peer, sends: true, sent, expected })));
        Ok(())
    }

    /// Sends the bodies of cleared messages, in the order that they were cleared, and completes the
    /// sends whose buffers are free.
    pub(super) fn send_bodies(
        &mut self,
        link: &mut Link,
        resources: &mut LinkResources,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        while let Some(send) = self.cleared.front_mut() {
            let has_range = self.ranges.last().is_some_and(|range| range.0 == send.slot);
            if !has_range && link.may_register(resources) {
                // SAFETY: the buffer is valid until the send ends, which drops the range.
                let range = unsafe { StableRange::of_call(send.rest) };
                self.ranges.extend(range.map(|range| (send.slot, range)));
            }
            let body = body(send.number, send.envelope, send.rest);
            // SAFETY: a send's buffer is valid until the send ends, which waits for its completion.
            let Some(sent) = unsafe { link.send(resources, &body, &mut send.completion) }? else {
                break;
            };
            send.rest = send.rest.skip(sent);
            self.completing.extend(self.cleared.pop_front_if(|send| send.rest.size() == 0));
        }
        self.completing.retain(|send| {
            let is_complete = link.is_complete(resources, send.completion);
            outcomes.slots[send.slot] = is_complete.then_some(Ok(()));
            !is_complete
        });
        self.ranges.retain(|range| outcomes.slots[range.0].is_none());
        Ok(())
    }
}
