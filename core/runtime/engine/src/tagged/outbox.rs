//! The sends of a conversation.

use std::collections::VecDeque;

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{Link, LinkError, LinkResources};

use super::{
    Clash, OVERHEAD, Outcomes, Pending, ROOM,
    frames::{Frame, body, nonsense},
    set_room,
};
use crate::Envelope;

/// A send passes through the queues in order, or if it is small, from the first to the last.
pub(super) struct Outbox {
    unsent: VecDeque<Pending>,
    offered: VecDeque<Pending>,
    streaming: VecDeque<Pending>,
    /// Sends whose last frame is out, and whose buffers are not yet free.
    settling: VecDeque<Pending>,
    announced: u64,
    room_used: u64,
    room_returned: u64,
}

impl Outbox {
    /// It counts messages and room from `origin`.
    pub(super) fn new(origin: u64) -> Self {
        Self {
            unsent: VecDeque::new(),
            offered: VecDeque::new(),
            streaming: VecDeque::new(),
            settling: VecDeque::new(),
            announced: origin,
            room_used: origin,
            room_returned: origin,
        }
    }

    pub(super) fn set_room(&mut self, in_use: bool) {
        for queue in [&mut self.unsent, &mut self.offered, &mut self.streaming, &mut self.settling]
        {
            set_room(queue, in_use);
        }
    }

    pub(super) fn push(&mut self, send: Pending) {
        self.unsent.push_back(send);
    }

    pub(super) fn oldest(&self) -> Option<&Pending> {
        let queues = [&self.settling, &self.streaming, &self.offered, &self.unsent];
        queues.into_iter().find_map(VecDeque::front)
    }

    /// Whether it needs the peer's frames taken in: answers, or else those of a peer that is itself
    /// stuck sending, and so makes no room.
    pub(super) fn awaits_frames(&self) -> bool {
        !(self.unsent.is_empty() && self.offered.is_empty() && self.streaming.is_empty())
    }

    /// The room that would have been used in all if a message went whole, unless it is too large.
    fn room_with(&self, envelope: Envelope) -> Option<u64> {
        (envelope.bytes <= BUFFERED_BYTES)
            .then(|| self.room_used + (envelope.bytes + OVERHEAD) as u64)
    }

    fn has_room(&self, used: u64) -> bool {
        used.saturating_sub(ROOM) <= self.room_returned
    }

    /// Whether the next message would go whole if more credit had come.
    pub(super) fn lacks_credit(&self) -> bool {
        let used = self.unsent.front().and_then(|send| self.room_with(send.envelope));
        used.is_some_and(|used| !self.has_room(used))
    }

    pub(super) fn credit(&mut self, returned: u64) {
        self.room_returned = returned;
    }

    /// Sends or offers the next message. False if there is none, or no room on the link.
    pub(super) fn announce(
        &mut self,
        link: &mut Link,
        commons: &mut LinkResources,
    ) -> Result<bool, LinkError> {
        let Some(&send) = self.unsent.front() else { return Ok(false) };
        let mut send = Pending { number: self.announced, ..send };
        let used = self.room_with(send.envelope).filter(|&used| self.has_room(used));
        let frame = match used {
            // SAFETY: a send's buffer is valid until it ends.
            Some(_) => Frame::Eager(send.number, send.envelope, unsafe { send.rest.as_slice() }),
            None => Frame::Offer(send.number, send.envelope),
        };
        if !frame.send(link, commons, &mut send.due)? {
            return Ok(false);
        }
        self.unsent.pop_front();
        self.announced += 1;
        self.room_used = used.unwrap_or(self.room_used);
        if used.is_some() { &mut self.settling } else { &mut self.offered }.push_back(send);
        Ok(true)
    }

    fn take_offered(&mut self, number: u64) -> Result<Pending, LinkError> {
        let position = self.offered.iter().position(|send| send.number == number);
        position.and_then(|position| self.offered.remove(position)).ok_or_else(nonsense)
    }

    pub(super) fn accepted(&mut self, number: u64) -> Result<(), LinkError> {
        self.take_offered(number).map(|send| self.streaming.push_back(send))
    }

    pub(super) fn rejected(
        &mut self,
        (peer, number): (usize, u64),
        expected: Envelope,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        let Pending { slot, envelope: sent, .. } = self.take_offered(number)?;
        outcomes.slots[slot] = Some(Err(Box::new(Clash { peer, sends: true, sent, expected })));
        Ok(())
    }

    /// Sends the bodies of accepted messages, in the order that they were accepted, and ends the
    /// sends whose buffers are free.
    pub(super) fn stream(
        &mut self,
        link: &mut Link,
        commons: &mut LinkResources,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        while let Some(send) = self.streaming.front_mut() {
            let body = body(send.number, send.envelope, send.rest);
            // SAFETY: a send's buffer is valid until it ends, which waits for `due`.
            let Some(sent) = unsafe { link.send(commons, &body, &mut send.due) }? else { break };
            send.rest = send.rest.skip(sent);
            self.settling.extend(self.streaming.pop_front_if(|send| send.rest.size() == 0));
        }
        self.settling.retain(|send| {
            let met = link.is_complete(commons, send.due);
            outcomes.slots[send.slot] = met.then_some(Ok(()));
            !met
        });
        Ok(())
    }
}
