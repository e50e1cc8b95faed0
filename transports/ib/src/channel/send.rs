//! The sending half of a channel. Messages start in order, each once the one before is all posted.

use std::{collections::VecDeque, slice, sync::Arc};

use oxccl_sdk::{MemoryKind, NET_QUEUE, NetBuffer, Result};

use super::{Channel, Kind, OFFERED, Offer, SMALL, Ticket, pieces, too_large};
use crate::queues::{Access, Action, Queues, Region, Span};

struct Outgoing {
    buffer: NetBuffer,
    /// Set unless the message is copied.
    region: Option<Arc<Region>>,
    /// How many of the sender's tickets are for it.
    tickets: usize,
}

pub(super) struct Sender {
    queue: VecDeque<Outgoing>,
    /// How many of them are all posted.
    started: usize,
    /// The number of the next, and how many of its bytes are posted.
    number: u32,
    offset: usize,
    offers: VecDeque<Offer>,
    /// What the messages wait for, in their order.
    tickets: VecDeque<Ticket>,
}

impl Sender {
    pub(super) fn new() -> Self {
        Self {
            queue: VecDeque::with_capacity(NET_QUEUE),
            started: 0,
            number: 0,
            offset: 0,
            offers: VecDeque::with_capacity(OFFERED),
            tickets: VecDeque::with_capacity(NET_QUEUE),
        }
    }

    /// Keeps an offer, unless its message has already gone as a small one.
    pub(super) fn take_offer(&mut self, offer: Offer) {
        if offer.number.wrapping_sub(self.number).cast_signed() >= 0 {
            self.offers.push_back(offer);
        }
    }

    fn wait_for(&mut self, ticket: Ticket) {
        self.tickets.push_back(ticket);
        self.queue[self.started].tickets += 1;
    }
}

impl<Q: Queues> Channel<Q> {
    /// # Safety
    /// The buffer must stay valid and unchanged until the send completes or the channel is dropped.
    pub(crate) unsafe fn post_send(&mut self, buffer: NetBuffer) -> Result<()> {
        let is_copied = buffer.size == 0 || buffer.size <= SMALL && buffer.kind == MemoryKind::HOST;
        // Pinning now overlaps the wait for an offer.
        let pin = || self.registry.region(&self.lanes.queues, &buffer, Access::Source);
        let region = (!is_copied).then(pin).transpose()?;
        self.sender.queue.push_back(Outgoing { buffer, region, tickets: 0 });
        self.advance()
    }

    /// Whether the oldest send has completed, and if so forgets it.
    pub(crate) fn poll_send(&mut self) -> Result<bool> {
        if !self.has_sent() {
            self.progress()?;
        }
        if self.has_sent()
            && let Some(oldest) = self.sender.queue.pop_front()
        {
            self.sender.tickets.drain(..oldest.tickets);
            self.sender.started -= 1;
            return Ok(true);
        }
        if self.sender.queue.is_empty() { Ok(false) } else { self.keep_waiting().map(|()| false) }
    }

    pub(super) fn has_sent(&self) -> bool {
        let Sender { queue, started, tickets, .. } = &self.sender;
        *started > 0 && tickets.range(..queue[0].tickets).all(|&ticket| self.lanes.is_done(ticket))
    }

    pub(super) fn start_sends(&mut self) -> Result<()> {
        while let Some(Outgoing { buffer, region, .. }) = self.sender.queue.get(self.sender.started)
        {
            let (buffer, key) = (*buffer, region.as_ref().map(|region| region.local_key));
            let is_posted = match key {
                Some(key) if buffer.size > SMALL => self.write_large(buffer, key)?,
                _ => self.send_small(buffer, key)?,
            };
            if !is_posted {
                break;
            }
            let sender = &mut self.sender;
            sender.offers.pop_front_if(|offer| offer.number == sender.number);
            sender.started += 1;
            (sender.number, sender.offset) = (sender.number.wrapping_add(1), 0);
        }
        Ok(())
    }

    /// Sends from a device's memory if there is a `key`, and otherwise a copy.
    fn send_small(&mut self, buffer: NetBuffer, key: Option<u32>) -> Result<bool> {
        if !(self.small_credits.allow() && self.lanes.has_room(0)) {
            return Ok(false);
        }
        self.small_credits.spend();
        if let Some(key) = key {
            let local = Span { address: buffer.address as u64, size: buffer.size as u32, key };
            // SAFETY: the buffer is lent until the ticket is done.
            let ticket = unsafe { self.tell_from(Kind::Small, local, false, true) }?;
            self.sender.wait_for(ticket);
        } else if buffer.size == 0 {
            self.tell(Kind::Small, &[], false)?;
        } else {
            // SAFETY: the buffer is in host memory, and lent.
            let bytes = unsafe { slice::from_raw_parts(buffer.address, buffer.size) };
            self.tell(Kind::Small, bytes, false)?;
        }
        Ok(true)
    }

    /// Posts as much as there is room for, once the peer has offered a buffer.
    fn write_large(&mut self, buffer: NetBuffer, key: u32) -> Result<bool> {
        let number = self.sender.number;
        let Some(&offer) = self.sender.offers.front().filter(|offer| offer.number == number) else {
            return Ok(false);
        };
        if buffer.size as u64 > offer.size {
            return Err(too_large(buffer.size, offer.size as usize));
        }
        while self.sender.offset < buffer.size {
            let (offset, limits) = (self.sender.offset, self.lanes.limits);
            let piece = pieces::piece(buffer.size, offset, limits.lanes, limits.largest);
            if !self.lanes.has_room(piece.lane) {
                return Ok(false);
            }
            let span = |start: u64, key| Span {
                address: start.wrapping_add(offset as u64),
                size: piece.size as u32,
                key,
            };
            // `Written` follows the first lane's share. Nothing orders the others.
            let note = (piece.ends_share && piece.lane > 0).then_some(number);
            let write = Action::Write { to: span(offer.address, offer.key), note };
            let local = span(buffer.address as u64, key);
            // SAFETY: the buffer is lent until the last ticket on each of its lanes is done.
            let ticket = unsafe { self.lanes.post(piece.lane, write, local, note.is_some()) }?;
            if note.is_some() {
                self.sender.wait_for(ticket);
            }
            self.sender.offset += piece.size;
        }
        if !self.lanes.has_room(0) {
            return Ok(false);
        }
        let ticket = self.tell(Kind::Written, bytemuck::bytes_of(&(buffer.size as u64)), true)?;
        self.sender.wait_for(ticket);
        Ok(true)
    }
}
