//! The receiving half of a channel. The nth message to arrive belongs to the nth receive.

use std::{collections::VecDeque, ptr, sync::Arc};

use oxccl_sdk::{MemoryKind, NET_QUEUE, NetBuffer, Result};

use super::{
    Channel, Kind, OFFERED, Offer, SLOTS, SMALL, Ticket, garbled, pieces::lanes_used, too_large,
};
use crate::queues::{Access, Action, Queues, Region, Span};

struct Incoming {
    buffer: NetBuffer,
    /// Set once it has been offered.
    region: Option<Arc<Region>>,
    /// How many shares have ended on lanes other than the first.
    shares: usize,
}

#[derive(Clone, Copy)]
enum Arrival {
    /// It waits in a slot. The adapter may have been told to `copy` it from there to a device.
    Small {
        slot: usize,
        size: usize,
        copy: Option<Ticket>,
    },
    Written {
        size: usize,
    },
}

pub(super) struct Receiver {
    queue: VecDeque<Incoming>,
    /// The number of the oldest receive.
    number: u32,
    /// How many receives have been offered, or need no offer.
    considered: usize,
    arrivals: VecDeque<Arrival>,
    /// The reads that are flushing a device's memory, by its address.
    flushes: Vec<(usize, Ticket)>,
}

impl Receiver {
    pub(super) fn new() -> Self {
        Self {
            queue: VecDeque::with_capacity(NET_QUEUE),
            number: 0,
            considered: 0,
            arrivals: VecDeque::with_capacity(SLOTS),
            flushes: Vec::new(),
        }
    }

    pub(super) fn arrive_small(&mut self, slot: usize, size: usize) {
        self.arrivals.push_back(Arrival::Small { slot, size, copy: None });
    }

    pub(super) fn arrive_written(&mut self, size: usize) -> Result<()> {
        let room = self.offered(self.arrivals.len())?.buffer.size;
        self.arrivals.push_back(Arrival::Written { size });
        if (1..=room).contains(&size) { Ok(()) } else { Err(garbled()) }
    }

    pub(super) fn end_share(&mut self, number: u32) -> Result<()> {
        self.offered(number.wrapping_sub(self.number) as usize)?.shares += 1;
        Ok(())
    }

    fn offered(&mut self, index: usize) -> Result<&mut Incoming> {
        self.queue.get_mut(index).filter(|incoming| incoming.region.is_some()).ok_or_else(garbled)
    }
}

impl<Q: Queues> Channel<Q> {
    /// # Safety
    /// The buffer must stay valid and unused until the receive completes or the channel is dropped.
    pub(crate) unsafe fn post_receive(&mut self, buffer: NetBuffer) -> Result<()> {
        self.receiver.queue.push_back(Incoming { buffer, region: None, shares: 0 });
        self.advance()
    }

    /// Offers the oldest buffers that a large message may come for.
    pub(super) fn make_offers(&mut self) -> Result<()> {
        while self.receiver.considered < self.receiver.queue.len().min(OFFERED) {
            let index = self.receiver.considered;
            let buffer = self.receiver.queue[index].buffer;
            if buffer.size > SMALL && index >= self.receiver.arrivals.len() {
                if !(self.offer_credits.allow() && self.lanes.has_room(0)) {
                    break;
                }
                let region = self.registry.region(&self.lanes.queues, &buffer, Access::Target)?;
                let offer = Offer {
                    number: self.receiver.number.wrapping_add(index as u32),
                    key: region.remote_key,
                    address: buffer.address as u64,
                    size: buffer.size as u64,
                };
                self.receiver.queue[index].region = Some(region);
                self.offer_credits.spend();
                self.tell(Kind::Offer, bytemuck::bytes_of(&offer), false)?;
            }
            self.receiver.considered += 1;
        }
        Ok(())
    }

    /// The size of the oldest receive's message, once all of it is in the buffer.
    pub(crate) fn poll_receive(&mut self) -> Result<Option<usize>> {
        if !self.has_received() {
            self.progress()?;
        }
        let Some(buffer) = self.receiver.queue.front().map(|oldest| oldest.buffer) else {
            return Ok(None);
        };
        let size = match self.receiver.arrivals.front() {
            Some(&Arrival::Written { size }) if self.has_received() => size,
            Some(&Arrival::Small { slot, size, .. }) => {
                if !(self.has_received() && self.copy_out(buffer)?) {
                    return Ok(None);
                }
                self.expect_send(slot)?;
                self.small_credits.owe();
                size
            }
            _ => return self.keep_waiting().map(|()| None),
        };
        let receiver = &mut self.receiver;
        receiver.queue.pop_front();
        receiver.arrivals.pop_front();
        receiver.number = receiver.number.wrapping_add(1);
        receiver.considered = receiver.considered.saturating_sub(1);
        self.advance().map(|()| Some(size))
    }

    /// Whether the oldest receive waits for no completion.
    pub(super) fn has_received(&self) -> bool {
        let Receiver { queue, arrivals, .. } = &self.receiver;
        queue.front().zip(arrivals.front()).is_some_and(|(oldest, arrival)| match *arrival {
            Arrival::Small { copy, .. } => copy.is_none_or(|copy| self.lanes.is_done(copy)),
            Arrival::Written { size } => {
                oldest.shares + 1 >= lanes_used(size, self.lanes.limits.lanes)
            }
        })
    }

    /// Moves the oldest message from its slot to `buffer`, and says whether it is there.
    fn copy_out(&mut self, buffer: NetBuffer) -> Result<bool> {
        let Arrival::Small { slot, size: size @ 1.., copy: None } = self.receiver.arrivals[0]
        else {
            return Ok(true);
        };
        if size > buffer.size {
            return Err(too_large(size, buffer.size));
        }
        let (start, local) = self.slots.incoming(slot, size);
        if buffer.kind == MemoryKind::HOST {
            // SAFETY: the slot holds the message, and the buffer is lent and large enough.
            unsafe { ptr::copy_nonoverlapping(start, buffer.address, size) };
            return Ok(true);
        }
        let to = self.as_peers_see(&buffer, size)?;
        let copy = self.loop_back(Action::Write { to, note: None }, local)?;
        self.receiver.arrivals[0] = Arrival::Small { slot, size, copy };
        Ok(false)
    }

    /// Whether what was received into a buffer is visible to its device. A completion may overtake
    /// writes on their way across PCI, but a read may not.
    pub(crate) fn flush(&mut self, buffer: NetBuffer) -> Result<bool> {
        if buffer.kind == MemoryKind::HOST || buffer.size == 0 {
            return Ok(true);
        }
        self.progress()?;
        let (address, flushes) = (buffer.address.addr(), &mut self.receiver.flushes);
        if let Some(index) = flushes.iter().position(|flush| flush.0 == address) {
            let is_done = self.lanes.is_done(flushes[index].1);
            return Ok(is_done.then(|| flushes.swap_remove(index)).is_some());
        }
        let from = self.as_peers_see(&buffer, 1)?;
        let read = self.loop_back(Action::Read { from }, self.slots.spare_byte())?;
        self.receiver.flushes.extend(read.map(|ticket| (address, ticket)));
        Ok(false)
    }

    fn as_peers_see(&mut self, buffer: &NetBuffer, size: usize) -> Result<Span> {
        let key = self.registry.region(&self.lanes.queues, buffer, Access::Target)?.remote_key;
        Ok(Span { address: buffer.address as u64, size: size as u32, key })
    }

    /// Has the adapter work between the slots and a device's memory, if it has room to.
    fn loop_back(&mut self, action: Action, slot: Span) -> Result<Option<Ticket>> {
        let lane = self.lanes.loopback()?;
        if !self.lanes.has_room(lane) {
            return self.progress().map(|()| None);
        }
        // SAFETY: the slots outlive the queues, and the adapter checks the other side's key.
        unsafe { self.lanes.post(lane, action, slot, true) }.map(Some)
    }
}
