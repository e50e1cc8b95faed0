//! The posted receives from one peer, and its unexpected messages.

use std::collections::VecDeque;

use oxccl_link::{Completion, FrameInfo, Link, LinkError, LinkResources, RawBuf, StableRange};
use oxccl_os::Limit;

use super::{
    EAGER_CREDIT, EAGER_OVERHEAD, Outcomes, PendingTransfer, TransferMismatch,
    frames::{TaggedFrame, unexpected_frame},
    set_capacity,
};
use crate::Envelope;

/// A message that arrived before its receive was posted.
struct Unexpected {
    envelope: Envelope,
    number: u64,
    /// Whether the message was eager, so that its bytes are in `unexpected_bytes`.
    is_buffered: bool,
}

pub(super) struct RecvQueue {
    peer: usize,
    unmatched: VecDeque<PendingTransfer>,
    accepted: VecDeque<PendingTransfer>,
    /// Keeps the buffer of the first accepted receive registered, while its body arrives.
    range: Option<StableRange>,
    unexpected: VecDeque<Unexpected>,
    unexpected_bytes: Vec<u8>,
    replies: VecDeque<TaggedFrame<'static>>,
    credit_freed: u64,
    credit_reported: u64,
}

impl RecvQueue {
    /// A queue that counts credit from `initial_count`.
    pub(super) fn new(peer: usize, initial_count: u64) -> Self {
        Self {
            peer,
            unmatched: VecDeque::new(),
            accepted: VecDeque::new(),
            range: None,
            unexpected: VecDeque::new(),
            unexpected_bytes: Vec::new(),
            replies: VecDeque::new(),
            credit_freed: initial_count,
            credit_reported: initial_count,
        }
    }

    pub(super) fn set_capacity(&mut self, in_use: bool) {
        set_capacity(&mut self.unmatched, in_use);
        set_capacity(&mut self.accepted, in_use);
        set_capacity(&mut self.unexpected, in_use);
        set_capacity(&mut self.replies, in_use);
        match in_use {
            true => self
                .unexpected_bytes
                .reserve_exact(EAGER_CREDIT as usize - self.unexpected_bytes.len()),
            false => self.unexpected_bytes.shrink_to_fit(),
        }
    }

    pub(super) fn oldest(&self) -> Option<&PendingTransfer> {
        self.accepted.front().or(self.unmatched.front())
    }

    /// Whether a message with this tag has arrived before its receive.
    pub(super) fn holds(&self, tag: u64) -> bool {
        self.unexpected.iter().any(|unexpected| unexpected.envelope.tag() == tag)
    }

    pub(super) fn owes_reply(&self) -> bool {
        !self.replies.is_empty()
    }

    pub(super) fn push(&mut self, receive: PendingTransfer, outcomes: &mut Outcomes) {
        let position =
            self.unexpected.iter().position(|unexpected| receive.matches(unexpected.envelope));
        let Some(position) = position else {
            return self.unmatched.push_back(receive);
        };
        let is_buffered = |unexpected: &Unexpected| {
            if unexpected.is_buffered { unexpected.envelope.bytes } else { 0 }
        };
        let start: usize = self.unexpected.range(..position).map(is_buffered).sum();
        let Some(unexpected) = self.unexpected.remove(position) else { return };
        let range = start..start + is_buffered(&unexpected);
        let bytes = unexpected.is_buffered.then(|| self.unexpected_bytes[range.clone()].into());
        self.complete_match(receive, (unexpected.number, unexpected.envelope), bytes, outcomes);
        self.unexpected_bytes.drain(range);
    }

    /// Handles a message: the `bytes` of an eager one, or else its RTS.
    pub(super) fn on_message(
        &mut self,
        (number, envelope): (u64, Envelope),
        bytes: Option<&[u8]>,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        let position = self.unmatched.iter().position(|receive| receive.matches(envelope));
        if let Some(receive) = position.and_then(|position| self.unmatched.remove(position)) {
            self.complete_match(receive, (number, envelope), bytes.map(RawBuf::from), outcomes);
        } else if self.unexpected_bytes.len() + bytes.map_or(0, <[u8]>::len) > EAGER_CREDIT as usize
        {
            return Err(LinkError::new(
                "more eager messages arrived than the sender had credit for",
            ));
        } else {
            // A peer may send any number of RTS frames.
            let exhausted =
                |_| LinkError::exhausted("keep a peer's unexpected messages", Limit::Memory);
            self.unexpected.try_reserve(1).map_err(exhausted)?;
            self.unexpected_bytes.extend_from_slice(bytes.unwrap_or_default());
            self.unexpected.push_back(Unexpected {
                envelope,
                number,
                is_buffered: bytes.is_some(),
            });
        }
        Ok(())
    }

    /// Gives a receive the message that it matched.
    fn complete_match(
        &mut self,
        receive: PendingTransfer,
        (number, sent): (u64, Envelope),
        bytes: Option<RawBuf>,
        outcomes: &mut Outcomes,
    ) {
        let expected = receive.envelope;
        match bytes {
            Some(_) => self.credit_freed += (sent.bytes + EAGER_OVERHEAD) as u64,
            None if sent == expected => self.replies.push_back(TaggedFrame::Cts(number)),
            None => self.replies.push_back(TaggedFrame::Reject(number, expected)),
        }
        outcomes.slots[receive.slot] = match bytes {
            _ if sent != expected => Some(Err(Box::new(TransferMismatch {
                peer: self.peer,
                sends: false,
                sent,
                expected,
            }))),
            Some(bytes) => {
                // SAFETY: the caller holds the message, and a receive's buffer is valid until it
                // ends.
                unsafe { receive.rest.copy_from(bytes) };
                Some(Ok(()))
            }
            None => return self.accepted.push_back(PendingTransfer { number, ..receive }),
        };
    }

    /// Reads part of the body at the `head` of the link. Returns false if none has arrived.
    pub(super) fn read_body(
        &mut self,
        head: FrameInfo,
        link: &mut Link,
        resources: &mut LinkResources,
        outcomes: &mut Outcomes,
    ) -> Result<bool, LinkError> {
        let fits = |r: &&mut PendingTransfer| {
            r.number == head.match_info.sequence && head.len <= r.rest.size()
        };
        let receive = self.accepted.front_mut().filter(fits).ok_or_else(unexpected_frame)?;
        if self.range.is_none() && link.may_register(resources) {
            // SAFETY: the buffer is valid until the receive ends, which drops the range.
            self.range = unsafe { StableRange::of_call(receive.rest) };
        }
        // SAFETY: a receive's buffer is valid until the receive ends.
        let read = unsafe { link.read(resources, receive.rest) }?;
        let Some(read) = read else { return Ok(false) };
        receive.rest = receive.rest.skip(read);
        if let Some(receive) = self.accepted.pop_front_if(|receive| receive.rest.size() == 0) {
            self.range = None;
            outcomes.slots[receive.slot] = Some(Ok(()));
        }
        Ok(true)
    }

    /// Sends the CTS and reject frames that are owed, and returns credit.
    pub(super) fn reply(
        &mut self,
        link: &mut Link,
        resources: &mut LinkResources,
    ) -> Result<(), LinkError> {
        let completion = &mut Completion::default();
        while let Some(reply) = self.replies.front()
            && reply.send(link, resources, completion)?
        {
            self.replies.pop_front();
        }
        if self.credit_freed - self.credit_reported >= EAGER_CREDIT / 2
            && TaggedFrame::Credit(self.credit_freed).send(link, resources, completion)?
        {
            self.credit_reported = self.credit_freed;
        }
        Ok(())
    }
}
