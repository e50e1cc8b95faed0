//! The sending half of a channel. A message starts once the previous message is fully posted.

use std::{collections::VecDeque, slice, sync::Arc};

use oxccl_sdk::{MemoryKind, NET_QUEUE, NetBuffer, Result};

use super::{
    ClearToSend, MAX_ADVERTISED, MessageKind, RdmaChannel, SMALL, WorkId, pieces, too_large,
};
use crate::queues::{Access, MemoryRegion, Opcode, Queues, Sge};

struct Outgoing {
    buffer: NetBuffer,
    /// Set unless the message is copied.
    region: Option<Arc<MemoryRegion>>,
    /// How many entries of [`SendState::work_ids`] belong to this message.
    work_ids: usize,
}

pub(super) struct SendState {
    queue: VecDeque<Outgoing>,
    /// How many messages in `queue` are fully posted.
    started: usize,
    /// The number of the next message, and how many of its bytes are posted.
    number: u32,
    offset: usize,
    cts_queue: VecDeque<ClearToSend>,
    /// The work requests that the messages wait for, in message order.
    work_ids: VecDeque<WorkId>,
}

impl SendState {
    pub(super) fn new() -> Self {
        Self {
            queue: VecDeque::with_capacity(NET_QUEUE),
            started: 0,
            number: 0,
            offset: 0,
            cts_queue: VecDeque::with_capacity(MAX_ADVERTISED),
            work_ids: VecDeque::with_capacity(NET_QUEUE),
        }
    }

    /// Stores a clear-to-send, unless its message was already sent as a small message.
    pub(super) fn take_cts(&mut self, cts: ClearToSend) {
        if cts.number.wrapping_sub(self.number).cast_signed() >= 0 {
            self.cts_queue.push_back(cts);
        }
    }

    fn wait_for(&mut self, work_id: WorkId) {
        self.work_ids.push_back(work_id);
        self.queue[self.started].work_ids += 1;
    }
}

impl<Q: Queues> RdmaChannel<Q> {
    /// # Safety
    /// The buffer must stay valid and unchanged until the send completes or the channel is dropped.
    pub(crate) unsafe fn post_send(&mut self, buffer: NetBuffer) -> Result<()> {
        let is_copied = buffer.size == 0 || buffer.size <= SMALL && buffer.kind == MemoryKind::HOST;
        // Pin now, to overlap it with the wait for a clear-to-send.
        let pin =
            || self.registrations.region_if_pinnable(&self.qps.queues, &buffer, Access::Source);
        let region = (!is_copied).then(pin).transpose()?.flatten();
        self.sender.queue.push_back(Outgoing { buffer, region, work_ids: 0 });
        self.advance()
    }

    /// Whether the oldest send has completed. If it has, removes it.
    pub(crate) fn poll_send(&mut self) -> Result<bool> {
        if !self.has_sent() {
            self.progress()?;
        }
        if self.has_sent()
            && let Some(oldest) = self.sender.queue.pop_front()
        {
            self.sender.work_ids.drain(..oldest.work_ids);
            self.sender.started -= 1;
            return Ok(true);
        }
        if self.sender.queue.is_empty() {
            Ok(false)
        } else {
            self.check_peer_open().map(|()| false)
        }
    }

    pub(super) fn has_sent(&self) -> bool {
        let SendState { queue, started, work_ids, .. } = &self.sender;
        *started > 0
            && work_ids.range(..queue[0].work_ids).all(|&work_id| self.qps.is_done(work_id))
    }

    pub(super) fn start_sends(&mut self) -> Result<()> {
        while let Some(Outgoing { buffer, region, .. }) = self.sender.queue.get(self.sender.started)
        {
            let buffer = *buffer;
            let key = region.as_ref().map(|region| region.local_key);
            let cts = self.sender.cts_queue.front().filter(|cts| cts.number == self.sender.number);
            let is_posted = match (key.filter(|_| buffer.size > SMALL), cts.copied()) {
                (Some(_), None) => false,
                (Some(key), Some(cts)) if !cts.asks_for_fragments() => {
                    self.write_large(buffer, key, cts)?
                }
                _ => self.send_into_slots(buffer, key)?,
            };
            if !is_posted {
                break;
            }
            let sender = &mut self.sender;
            sender.cts_queue.pop_front_if(|cts| cts.number == sender.number);
            sender.started += 1;
            sender.number = sender.number.wrapping_add(1);
            sender.offset = 0;
        }
        Ok(())
    }

    /// Sends a small message, or as many fragments of a large message as there are credits for. It
    /// sends directly from pinned memory if there is a `key`, and otherwise sends copies.
    fn send_into_slots(&mut self, buffer: NetBuffer, key: Option<u32>) -> Result<bool> {
        while self.small_credits.has_credit() && self.qps.has_room(0) {
            self.small_credits.spend();
            let start = buffer.address.wrapping_add(self.sender.offset);
            let size = SMALL.min(buffer.size - self.sender.offset);
            self.sender.offset += size;
            let is_last = self.sender.offset == buffer.size;
            let kind = if is_last { MessageKind::Small } else { MessageKind::Fragment };
            if let Some(key) = key {
                let local = Sge { address: start as u64, size: size as u32, key };
                // SAFETY: the buffer stays posted until its last work request is done, and so are
                // the earlier requests by then.
                let work_id = unsafe { self.post_message(kind, local, false, is_last) }?;
                if is_last {
                    self.sender.wait_for(work_id);
                }
            } else if size == 0 {
                self.post_copy(kind, &[], false)?;
            } else {
                // SAFETY: the buffer is in host memory, and the caller of `post_send` keeps it
                // valid.
                self.post_copy(kind, unsafe { slice::from_raw_parts(start, size) }, false)?;
            }
            if is_last {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Posts as many writes as there is room for, into the buffer that the peer has advertised.
    fn write_large(&mut self, buffer: NetBuffer, key: u32, cts: ClearToSend) -> Result<bool> {
        let number = cts.number;
        if buffer.size as u64 > cts.size {
            return Err(too_large(buffer.size, cts.size as usize));
        }
        while self.sender.offset < buffer.size {
            let offset = self.sender.offset;
            let limits = self.qps.limits;
            let piece = pieces::piece(buffer.size, offset, limits.qps, limits.largest);
            if !self.qps.has_room(piece.qp) {
                return Ok(false);
            }
            let span = |start: u64, key| Sge {
                address: start.wrapping_add(offset as u64),
                size: piece.size as u32,
                key,
            };
            // `Written` is ordered after the first queue pair's stripe. Every other stripe must
            // signal its own end with immediate data.
            let imm = (piece.ends_stripe && piece.qp > 0).then_some(number);
            let write = Opcode::Write { to: span(cts.address, cts.key), imm };
            let local = span(buffer.address as u64, key);
            // SAFETY: the buffer stays posted until the last work request on each of its queue
            // pairs is done.
            let work_id = unsafe { self.qps.post(piece.qp, write, local, imm.is_some()) }?;
            if imm.is_some() {
                self.sender.wait_for(work_id);
            }
            self.sender.offset += piece.size;
        }
        if !self.qps.has_room(0) {
            return Ok(false);
        }
        let work_id =
            self.post_copy(MessageKind::Written, bytemuck::bytes_of(&(buffer.size as u64)), true)?;
        self.sender.wait_for(work_id);
        Ok(true)
    }
}
