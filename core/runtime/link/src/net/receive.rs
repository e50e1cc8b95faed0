//! The receiving half of a network link. It handles one batch at a time, and delivers only whole
//! frames.

use std::{collections::VecDeque, mem};

use bytemuck::Zeroable;
use oxccl_abi::{MemoryKind, NetBuffer};

use super::{
    ConnSet, Direction, HEAD_AT, NetLink, NetResult,
    format::{MAX_HEADER_MSG, NetHeader, WANTS_ACK},
    host_buffer,
};
use crate::{AlignedBuf, FrameInfo, LinkError, LinkResources, RawBuf};

/// How many payloads are posted at once straight into the target, on a connection that gains by it.
const AHEAD_INTO_TARGET: usize = 8;
/// The same, for payloads that go into bounce blocks.
const AHEAD_INTO_BLOCKS: usize = 4;

/// A frame whose payload has been given a destination.
struct PlacedFrame {
    /// The bytes that are not yet consumed.
    bytes: RawBuf,
    /// Holds a payload that is to be viewed.
    block: Option<AlignedBuf>,
}

pub(super) struct Receiver {
    /// How many frames have wholly arrived.
    pub(super) received: u64,
    /// The header of the latest batch.
    head: NetHeader,
    /// The batch's frames that have destinations, of which the first `arrived` are complete.
    frames: VecDeque<PlacedFrame>,
    arrived: usize,
    /// Bytes of the batch that wait until a step says where they should go.
    unplaced: usize,
    /// Whether a receive is posted for the next header.
    is_header_posted: bool,
    /// Whether the connections gain by having several payloads' receives posted at once.
    posts_ahead: bool,
    /// Whether a call has waited for a frame on these connections, and none has arrived.
    has_waited_in_vain: bool,
    received_at_resume: u64,
}

impl Receiver {
    pub(super) fn new(initial_count: u64) -> Self {
        Self {
            received: initial_count,
            head: NetHeader::zeroed(),
            frames: VecDeque::with_capacity(1),
            arrived: 0,
            unplaced: 0,
            is_header_posted: false,
            posts_ahead: false,
            has_waited_in_vain: false,
            received_at_resume: initial_count,
        }
    }

    fn has_batch(&self) -> bool {
        !self.frames.is_empty() || self.unplaced > 0
    }

    /// Whether the receiver is waiting for the network, and not for a step.
    pub(super) fn awaits_network(&self) -> bool {
        self.arrived == 0 && (self.unplaced == 0 || !self.frames.is_empty())
    }

    /// With the connection gone, a frame that was in flight will be sent again from its start.
    pub(super) fn rewind(&mut self, resources: &mut LinkResources) {
        self.unplaced = 0;
        self.is_header_posted = false;
        self.frames.drain(self.arrived..).for_each(|frame| resources.blocks.give_back(frame.block));
    }

    /// Starts on new connections. Returns whether the last ones failed to deliver one of the `sent`
    /// frames.
    pub(super) fn resume(&mut self, posts_ahead: bool, sent: u64) -> bool {
        self.posts_ahead = posts_ahead;
        self.frames.reserve(if posts_ahead { AHEAD_INTO_TARGET } else { 0 });
        let is_stuck = mem::replace(&mut self.received_at_resume, self.received) == self.received;
        mem::take(&mut self.has_waited_in_vain) && is_stuck && self.received < sent
    }

    /// Bytes of the batch that have destinations and are not yet consumed.
    fn placed(&self) -> usize {
        self.frames.iter().map(|frame| frame.bytes.size()).sum()
    }

    /// The destination of the next payload, if it is time to post a receive for it. `target` is the
    /// destination of the batch's first unconsumed byte.
    fn place(
        &mut self,
        resources: &mut LinkResources,
        target: Option<RawBuf>,
    ) -> Result<Option<PlacedFrame>, LinkError> {
        let depth = match target {
            _ if !self.posts_ahead => 1,
            Some(_) => AHEAD_INTO_TARGET,
            None => AHEAD_INTO_BLOCKS,
        };
        if self.unplaced == 0 || self.frames.len() >= depth {
            return Ok(None);
        }
        let len = self.unplaced.min(self.head.header.len as usize);
        let (bytes, block) = match target {
            Some(target) => (target.part(self.placed(), len), None),
            None => {
                let block = match self.frames.is_empty() {
                    true => Some(resources.blocks.take()?),
                    false => resources.blocks.take_if_below_limit()?,
                };
                let Some(block) = block else { return Ok(None) };
                (block.all().first(len), Some(block))
            }
        };
        self.unplaced -= len;
        Ok(Some(PlacedFrame { bytes, block }))
    }
}

impl NetLink {
    /// Whether a frame has begun to arrive, and is not yet consumed.
    pub(crate) fn has_batch(&self) -> bool {
        self.receiver.has_batch()
    }

    /// Whether the next frame has wholly arrived.
    pub fn has_whole_frame(&self) -> bool {
        self.receiver.arrived > 0
    }

    /// Posts a receive for the next header, once that is the next message and its buffer is free.
    pub(super) fn expect_header(&mut self, conns: &mut ConnSet) -> NetResult<()> {
        let receiver = &mut self.receiver;
        let holds_payload = !receiver.frames.is_empty() && !receiver.head.is_separate();
        if receiver.unplaced > 0
            || holds_payload
            || mem::replace(&mut receiver.is_header_posted, true)
        {
            return Ok(());
        }
        let buffer = host_buffer(self.own_memory(HEAD_AT, MAX_HEADER_MSG));
        // SAFETY: only the posted header uses these bytes of the link's own memory, and the link
        // drops its connections before that memory.
        unsafe { conns.frames(Direction::In).post(buffer, Direction::In) }
    }

    /// Handles the next header, if the last batch is finished and the header has arrived.
    pub(super) fn poll_header(&mut self, resources: &mut LinkResources) -> Result<(), LinkError> {
        if self.receiver.has_batch() {
            return Ok(());
        }
        let arrived =
            self.with_conns(resources, |_, conns, _| conns.frames(Direction::In).poll_receive());
        let Some(size) = arrived.flatten() else { return Ok(()) };
        let message = self.own_memory(HEAD_AT, size.min(MAX_HEADER_MSG));
        // SAFETY: the receive has completed, and the bytes are the link's own.
        let bytes = unsafe { message.as_slice() };
        let head = NetHeader::parse(bytes, resources.communicator, self.receiver.received)
            .ok_or_else(|| {
                LinkError::new(format!(
                    "network {} delivered a frame with a damaged header. Check the adapters and \
                     cables, or set OXCCL_CHECKSUM=1 to check payloads too",
                    self.plugin
                ))
            })?;
        self.receiver.head = head;
        self.receiver.is_header_posted = false;
        resources.progress_count += 1;
        // With checksums on, nothing in a header is acted on until they have been compared.
        if !resources.transports.checksum {
            self.acknowledge(resources, head.received);
        }

        // A large payload follows in separate messages. A small payload is in this message.
        if head.is_separate() {
            self.receiver.unplaced = head.batch_len();
            return Ok(());
        }
        let bytes = message.part(size_of::<NetHeader>(), head.batch_len());
        self.receiver.frames.push_back(PlacedFrame { bytes, block: None });
        self.finish_frame(resources, bytes.size())
    }

    /// Counts the next frame as complete, now that `size` bytes have arrived for it.
    fn finish_frame(
        &mut self,
        resources: &mut LinkResources,
        size: usize,
    ) -> Result<(), LinkError> {
        let head = self.receiver.head;
        let frame = &self.receiver.frames[self.receiver.arrived];
        if size != frame.bytes.size() {
            return Err(LinkError::new(format!(
                "network {} delivered {size} bytes of a {}-byte payload",
                self.plugin,
                frame.bytes.size()
            )));
        }
        if resources.transports.checksum {
            // SAFETY: the payload has come, and with checksums on no link takes device memory.
            let payload = unsafe { frame.bytes.as_slice() };
            if head.checksum != head.checksum_with(payload) {
                return Err(LinkError::corrupted(&self.plugin, frame.bytes.size()));
            }
            self.acknowledge(resources, head.received);
        }
        let receiver = &mut self.receiver;
        receiver.arrived += 1;
        receiver.received += 1;
        resources.progress_count += 1;
        let is_last = receiver.unplaced == 0 && receiver.arrived == receiver.frames.len();
        if is_last && head.header.payload_kind & WANTS_ACK != 0 {
            self.acks.is_owed = true;
            self.with_acks(resources, Self::send_ack);
        }
        Ok(())
    }

    fn note_waiting(&mut self) {
        self.is_awaited = true;
        self.receiver.has_waited_in_vain |= self.conns.is_some() || self.broken.is_some();
    }

    pub(crate) fn peek(
        &mut self,
        resources: &mut LinkResources,
    ) -> Result<Option<FrameInfo>, LinkError> {
        self.poll_header(resources)?;
        if !self.receiver.has_batch() {
            self.note_waiting();
            return Ok(None);
        }
        // A damaged header would look like another call's, so it is shown only after the checksum.
        if resources.transports.checksum && self.view(resources)?.is_none() {
            return Ok(None);
        }
        let receiver = &self.receiver;
        let len = receiver.placed() + receiver.unplaced;
        Ok(Some(FrameInfo { match_info: receiver.head.header.match_info(), len }))
    }

    /// Progresses the batch's payloads, into `target` or else into blocks. Returns what is left of
    /// the first frame, once that is complete.
    ///
    /// # Safety
    /// As for [`Link::read`](crate::Link::read), if there is a target.
    unsafe fn receive_payloads(
        &mut self,
        resources: &mut LinkResources,
        target: Option<RawBuf>,
    ) -> Result<Option<RawBuf>, LinkError> {
        if self.receiver.unplaced > 0 {
            let kind = target.map_or(MemoryKind::HOST, |target| resources.devices.kind_at(target));
            self.check_device(kind != MemoryKind::HOST)?;
            // Post receives for as many payloads as have destinations. A lack of blocks is this
            // rank's error, which new connections would not repair.
            let placed = self.with_conns(resources, |link, conns, resources| {
                loop {
                    let frame = match link.receiver.place(resources, target) {
                        Ok(Some(frame)) => frame,
                        Ok(None) => return link.expect_header(conns).map(Ok),
                        Err(error) => return Ok(Err(error)),
                    };
                    let buffer = NetBuffer { kind, ..host_buffer(frame.bytes) };
                    link.receiver.frames.push_back(frame);
                    // SAFETY: the buffer is the caller's valid target, or a block that the frame
                    // keeps.
                    unsafe { conns.frames(Direction::In).post(buffer, Direction::In) }?;
                }
            });
            placed.transpose()?;
        }

        // Poll for the oldest payload.
        if self.receiver.arrived == 0 && !self.receiver.frames.is_empty() {
            let size = self
                .with_conns(resources, |_, conns, _| conns.frames(Direction::In).poll_receive());
            size.flatten().map_or(Ok(()), |size| self.finish_frame(resources, size))?;
        }
        if self.receiver.arrived == 0 {
            self.note_waiting();
            return Ok(None);
        }
        Ok(self.receiver.frames.front().map(|frame| frame.bytes))
    }

    pub(crate) fn view(
        &mut self,
        resources: &mut LinkResources,
    ) -> Result<Option<RawBuf>, LinkError> {
        // SAFETY: there is no target.
        unsafe { self.receive_payloads(resources, None) }
    }

    /// # Safety
    /// As for [`Link::read`](crate::Link::read).
    pub(crate) unsafe fn read(
        &mut self,
        resources: &mut LinkResources,
        target: RawBuf,
    ) -> Result<Option<usize>, LinkError> {
        // SAFETY: the caller keeps the target valid until it is consumed.
        let Some(source) = unsafe { self.receive_payloads(resources, Some(target)) }? else {
            return Ok(None);
        };

        // A frame that was not received straight into the target is copied there.
        if source.start() != target.start() {
            resources.devices.require_host(target, &self.plugin)?;
            // SAFETY: the frame is the link's own, and the caller promises that the target is
            // valid.
            unsafe { target.copy_from(source) };
        }
        self.consume(resources, source.size());
        Ok(Some(source.size()))
    }

    pub(crate) fn consume(&mut self, resources: &mut LinkResources, len: usize) {
        let receiver = &mut self.receiver;
        let Some(frame) = receiver.frames.front_mut() else { return };
        frame.bytes = frame.bytes.skip(len);
        resources.progress_count += 1;
        if let Some(consumed) = receiver.frames.pop_front_if(|frame| frame.bytes.size() == 0) {
            receiver.arrived -= 1;
            resources.blocks.give_back(consumed.block);
            self.with_conns(resources, |link, conns, _| link.expect_header(conns));
        }
    }
}
