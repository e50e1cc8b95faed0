//! The receiving half of a channel. The nth message to arrive matches the nth receive.

use std::{collections::VecDeque, ptr, sync::Arc};

use oxccl_sdk::{MemoryKind, NET_QUEUE, NetBuffer, Result};

use super::{
    ClearToSend, MAX_ADVERTISED, MessageKind, RdmaChannel, SLOTS, SMALL, WorkId, pieces::qps_used,
    protocol_error, too_large,
};
use crate::queues::{Access, MemoryRegion, Opcode, Queues, Sge};

struct Incoming {
    buffer: NetBuffer,
    /// Set once the buffer has been pinned and advertised.
    region: Option<Arc<MemoryRegion>>,
    /// The number of stripes that have ended on queue pairs other than the first.
    stripes: usize,
}

#[derive(Clone, Copy)]
enum Arrival {
    /// A small message or a fragment is in a slot. `copy` is the adapter's copy from there to a
    /// device, if posted.
    InSlot {
        slot: usize,
        size: usize,
        ends_message: bool,
        copy: Option<WorkId>,
    },
    Written {
        size: usize,
    },
}

pub(super) struct ReceiveState {
    queue: VecDeque<Incoming>,
    /// The number of the oldest receive.
    number: u32,
    /// How many receives have been advertised, or do not need to be.
    considered: usize,
    arrivals: VecDeque<Arrival>,
    /// How many messages end in `arrivals`.
    arrived: usize,
    /// The bytes that fragments have put in the oldest receive's buffer.
    filled: usize,
    /// The reads that are flushing device memory, by address.
    flushes: Vec<(usize, WorkId)>,
}

impl ReceiveState {
    pub(super) fn new() -> Self {
        Self {
            queue: VecDeque::with_capacity(NET_QUEUE),
            number: 0,
            considered: 0,
            arrivals: VecDeque::with_capacity(SLOTS),
            arrived: 0,
            filled: 0,
            flushes: Vec::new(),
        }
    }

    pub(super) fn arrive_in_slot(&mut self, slot: usize, size: usize, ends_message: bool) {
        self.arrivals.push_back(Arrival::InSlot { slot, size, ends_message, copy: None });
        self.arrived += usize::from(ends_message);
    }

    pub(super) fn arrive_written(&mut self, size: usize) -> Result<()> {
        let room = self.advertised(self.arrived)?.buffer.size;
        self.arrivals.push_back(Arrival::Written { size });
        self.arrived += 1;
        if (1..=room).contains(&size) { Ok(()) } else { Err(protocol_error()) }
    }

    pub(super) fn end_stripe(&mut self, number: u32) -> Result<()> {
        self.advertised(number.wrapping_sub(self.number) as usize)?.stripes += 1;
        Ok(())
    }

    fn advertised(&mut self, index: usize) -> Result<&mut Incoming> {
        self.queue
            .get_mut(index)
            .filter(|incoming| incoming.region.is_some())
            .ok_or_else(protocol_error)
    }
}

impl<Q: Queues> RdmaChannel<Q> {
    /// # Safety
    /// The buffer must stay valid and unused until the receive completes or the channel is dropped.
    pub(crate) unsafe fn post_receive(&mut self, buffer: NetBuffer) -> Result<()> {
        self.receiver.queue.push_back(Incoming { buffer, region: None, stripes: 0 });
        self.advance()
    }

    /// Advertises the oldest buffers that could receive a large message.
    pub(super) fn send_cts(&mut self) -> Result<()> {
        while self.receiver.considered < self.receiver.queue.len().min(MAX_ADVERTISED) {
            let index = self.receiver.considered;
            let buffer = self.receiver.queue[index].buffer;
            if buffer.size > SMALL && index >= self.receiver.arrived {
                if !(self.cts_credits.has_credit() && self.qps.has_room(0)) {
                    break;
                }
                let region = self.registrations.region_if_pinnable(
                    &self.qps.queues,
                    &buffer,
                    Access::Target,
                )?;
                let cts = ClearToSend {
                    number: self.receiver.number.wrapping_add(index as u32),
                    key: region.as_ref().map_or(0, |region| region.remote_key),
                    address: if region.is_some() { buffer.address as u64 } else { 0 },
                    size: buffer.size as u64,
                };
                self.receiver.queue[index].region = region;
                self.cts_credits.spend();
                self.post_copy(MessageKind::ClearToSend, bytemuck::bytes_of(&cts), false)?;
            }
            self.receiver.considered += 1;
        }
        Ok(())
    }

    /// The size of the oldest receive's message, once the whole message is in the buffer.
    pub(crate) fn poll_receive(&mut self) -> Result<Option<usize>> {
        if !self.has_received() {
            self.progress()?;
        }
        let Some(buffer) = self.receiver.queue.front().map(|oldest| oldest.buffer) else {
            return Ok(None);
        };
        let size = loop {
            match self.receiver.arrivals.front() {
                Some(&Arrival::Written { size }) if self.has_received() => break size,
                Some(&Arrival::InSlot { slot, size, ends_message, .. }) => {
                    if !(self.has_received() && self.copy_out(buffer)?) {
                        return Ok(None);
                    }
                    self.post_slot(slot)?;
                    self.small_credits.owe();
                    self.receiver.filled += size;
                    if ends_message {
                        break self.receiver.filled;
                    }
                    // Return the credits, which the sender needs for the next fragments.
                    self.receiver.arrivals.pop_front();
                    self.advance()?;
                }
                _ => return self.check_peer_open().map(|()| None),
            }
        };
        let receiver = &mut self.receiver;
        receiver.queue.pop_front();
        receiver.arrivals.pop_front();
        receiver.arrived -= 1;
        receiver.filled = 0;
        receiver.number = receiver.number.wrapping_add(1);
        receiver.considered = receiver.considered.saturating_sub(1);
        self.advance().map(|()| Some(size))
    }

    /// Whether the oldest receive can advance with no further completion.
    pub(super) fn has_received(&self) -> bool {
        let ReceiveState { queue, arrivals, .. } = &self.receiver;
        queue.front().zip(arrivals.front()).is_some_and(|(oldest, arrival)| match *arrival {
            Arrival::InSlot { copy, .. } => copy.is_none_or(|copy| self.qps.is_done(copy)),
            Arrival::Written { size } => oldest.stripes + 1 >= qps_used(size, self.qps.limits.qps),
        })
    }

    /// Copies the oldest arrival from its slot to its place in the `whole` buffer. Returns whether
    /// the copy has finished.
    fn copy_out(&mut self, whole: NetBuffer) -> Result<bool> {
        let Arrival::InSlot { slot, size: size @ 1.., ends_message, copy: None } =
            self.receiver.arrivals[0]
        else {
            return Ok(true);
        };
        let filled = self.receiver.filled;
        if filled + size > whole.size {
            return Err(too_large(filled + size, whole.size));
        }
        let buffer = NetBuffer { address: whole.address.wrapping_add(filled), size, ..whole };
        let (start, local) = self.slots.incoming(slot, size);
        if buffer.kind == MemoryKind::HOST {
            // SAFETY: the slot holds `size` bytes, the buffer is posted, and its size was checked
            // above.
            unsafe { ptr::copy_nonoverlapping(start, buffer.address, size) };
            return Ok(true);
        }
        let to = self.remote_sge(&buffer, size)?;
        let copy = self.loop_back(Opcode::Write { to, imm: None }, local)?;
        self.receiver.arrivals[0] = Arrival::InSlot { slot, size, ends_message, copy };
        Ok(false)
    }

    /// Whether data that was received into a buffer is visible to its device. A completion can
    /// overtake writes that are crossing PCI, but a read cannot, so this posts a read.
    pub(crate) fn flush(&mut self, buffer: NetBuffer) -> Result<bool> {
        if buffer.kind == MemoryKind::HOST || buffer.size == 0 {
            return Ok(true);
        }
        self.progress()?;
        let address = buffer.address.addr();
        let flushes = &mut self.receiver.flushes;
        if let Some(index) = flushes.iter().position(|flush| flush.0 == address) {
            let is_done = self.qps.is_done(flushes[index].1);
            return Ok(is_done.then(|| flushes.swap_remove(index)).is_some());
        }
        let from = self.remote_sge(&buffer, 1)?;
        let read = self.loop_back(Opcode::Read { from }, self.slots.spare_byte())?;
        self.receiver.flushes.extend(read.map(|work_id| (address, work_id)));
        Ok(false)
    }

    fn remote_sge(&mut self, buffer: &NetBuffer, size: usize) -> Result<Sge> {
        let key = self.registrations.region(&self.qps.queues, buffer, Access::Target)?.remote_key;
        Ok(Sge { address: buffer.address as u64, size: size as u32, key })
    }

    /// Posts a transfer between the slots and device memory on the loopback queue pair, if it has
    /// room.
    fn loop_back(&mut self, opcode: Opcode, slot: Sge) -> Result<Option<WorkId>> {
        let qp = self.qps.loopback()?;
        if !self.qps.has_room(qp) {
            return self.progress().map(|()| None);
        }
        // SAFETY: the slots outlive the queues, and the adapter checks the other side's key.
        unsafe { self.qps.post(qp, opcode, slot, true) }.map(Some)
    }
}
