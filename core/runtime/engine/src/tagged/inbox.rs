//! The receives of a conversation, and the messages that came before theirs.

use std::collections::VecDeque;

use oxccl_link::{Completion, FrameInfo, Link, LinkError, LinkResources, RawBuf};
use oxccl_os::Limit;

use super::{
    Clash, OVERHEAD, Outcomes, Pending, ROOM,
    frames::{Frame, nonsense},
    set_room,
};
use crate::Envelope;

/// A message that came before its receive.
struct Early {
    envelope: Envelope,
    number: u64,
    /// Whether its bytes are in the stash.
    stashed: bool,
}

pub(super) struct Inbox {
    peer: usize,
    unmatched: VecDeque<Pending>,
    accepted: VecDeque<Pending>,
    early: VecDeque<Early>,
    stash: Vec<u8>,
    replies: VecDeque<Frame<'static>>,
    room_freed: u64,
    room_reported: u64,
}

impl Inbox {
    /// It counts room from `origin`.
    pub(super) fn new(peer: usize, origin: u64) -> Self {
        Self {
            peer,
            unmatched: VecDeque::new(),
            accepted: VecDeque::new(),
            early: VecDeque::new(),
            stash: Vec::new(),
            replies: VecDeque::new(),
            room_freed: origin,
            room_reported: origin,
        }
    }

    pub(super) fn set_room(&mut self, in_use: bool) {
        set_room(&mut self.unmatched, in_use);
        set_room(&mut self.accepted, in_use);
        set_room(&mut self.early, in_use);
        set_room(&mut self.replies, in_use);
        match in_use {
            true => self.stash.reserve_exact(ROOM as usize - self.stash.len()),
            false => self.stash.shrink_to_fit(),
        }
    }

    pub(super) fn oldest(&self) -> Option<&Pending> {
        self.accepted.front().or(self.unmatched.front())
    }

    /// Whether a message with this tag has come before its receive.
    pub(super) fn holds(&self, tag: u64) -> bool {
        self.early.iter().any(|early| early.envelope.tag() == tag)
    }

    pub(super) fn owes_reply(&self) -> bool {
        !self.replies.is_empty()
    }

    pub(super) fn push(&mut self, receive: Pending, outcomes: &mut Outcomes) {
        let position = self.early.iter().position(|early| receive.pairs_with(early.envelope));
        let Some(position) = position else {
            return self.unmatched.push_back(receive);
        };
        let stashed = |early: &Early| if early.stashed { early.envelope.bytes } else { 0 };
        let start: usize = self.early.range(..position).map(stashed).sum();
        let Some(early) = self.early.remove(position) else { return };
        let range = start..start + stashed(&early);
        let bytes = early.stashed.then(|| self.stash[range.clone()].into());
        self.pair(receive, (early.number, early.envelope), bytes, outcomes);
        self.stash.drain(range);
    }

    /// Takes in a message: the `bytes` of a small one, or else its offer.
    pub(super) fn arrive(
        &mut self,
        (number, envelope): (u64, Envelope),
        bytes: Option<&[u8]>,
        outcomes: &mut Outcomes,
    ) -> Result<(), LinkError> {
        let position = self.unmatched.iter().position(|receive| receive.pairs_with(envelope));
        if let Some(receive) = position.and_then(|position| self.unmatched.remove(position)) {
            self.pair(receive, (number, envelope), bytes.map(RawBuf::from), outcomes);
        } else if self.stash.len() + bytes.map_or(0, <[u8]>::len) > ROOM as usize {
            return Err(LinkError::new("more small messages came than there was credit for"));
        } else {
            // A peer may offer any number of messages.
            let exhausted = |_| LinkError::exhausted("keep a peer's early messages", Limit::Memory);
            self.early.try_reserve(1).map_err(exhausted)?;
            self.stash.extend_from_slice(bytes.unwrap_or_default());
            self.early.push_back(Early { envelope, number, stashed: bytes.is_some() });
        }
        Ok(())
    }

    /// Gives a receive the message that it is paired with.
    fn pair(
        &mut self,
        receive: Pending,
        (number, sent): (u64, Envelope),
        bytes: Option<RawBuf>,
        outcomes: &mut Outcomes,
    ) {
        let expected = receive.envelope;
        match bytes {
            Some(_) => self.room_freed += (sent.bytes + OVERHEAD) as u64,
            None if sent == expected => self.replies.push_back(Frame::Accept(number)),
            None => self.replies.push_back(Frame::Reject(number, expected)),
        }
        outcomes.slots[receive.slot] = match bytes {
            _ if sent != expected => {
                Some(Err(Box::new(Clash { peer: self.peer, sends: false, sent, expected })))
            }
            Some(bytes) => {
                // SAFETY: the caller holds the message, and a receive's buffer is valid until it
                // ends.
                unsafe { receive.rest.copy_from(bytes) };
                Some(Ok(()))
            }
            None => return self.accepted.push_back(Pending { number, ..receive }),
        };
    }

    /// Reads some of the body at the `head` of the link. False if none has come.
    pub(super) fn read_body(
        &mut self,
        head: FrameInfo,
        link: &mut Link,
        commons: &mut LinkResources,
        outcomes: &mut Outcomes,
    ) -> Result<bool, LinkError> {
        let fits =
            |r: &&mut Pending| r.number == head.match_info.sequence && head.len <= r.rest.size();
        let receive = self.accepted.front_mut().filter(fits).ok_or_else(nonsense)?;
        // SAFETY: the buffer is valid until it is full.
        let read = unsafe { link.read(commons, receive.rest) }?;
        let Some(read) = read else { return Ok(false) };
        receive.rest = receive.rest.skip(read);
        if let Some(receive) = self.accepted.pop_front_if(|receive| receive.rest.size() == 0) {
            outcomes.slots[receive.slot] = Some(Ok(()));
        }
        Ok(true)
    }

    /// Answers offers, and grants credit.
    pub(super) fn reply(
        &mut self,
        link: &mut Link,
        commons: &mut LinkResources,
    ) -> Result<(), LinkError> {
        let due = &mut Completion::default();
        while let Some(reply) = self.replies.front()
            && reply.send(link, commons, due)?
        {
            self.replies.pop_front();
        }
        if self.room_freed - self.room_reported >= ROOM / 2
            && Frame::Credit(self.room_freed).send(link, commons, due)?
        {
            self.room_reported = self.room_freed;
        }
        Ok(())
    }
}
