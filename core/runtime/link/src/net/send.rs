//! The sending half of a network link. It keeps each batch until the peer acknowledges it.

use std::collections::VecDeque;

use oxccl_abi::{BUFFERED_BYTES, MemoryKind, NetBuffer, Protocol};

use super::{
    ConnSet, Direction, NetLink, NetResult, SEND_RING_AT,
    format::{MAX_BATCH, MAX_HEADER_MSG, NetHeader, SEPARATE, WANTS_ACK},
    host_buffer,
    rail::MAX_POSTED,
};
use crate::{
    AlignedBuf, Completion, LinkError, LinkResources, Outgoing, RawBuf, SendPattern,
    frame::{Header, MAX_COPIED, fit_granules},
    memory::{BLOCK, ByteRing},
};

/// The most batches, and the most blocks, that are kept for retransmission. A long link keeps more
/// batches.
///
/// The sender requests an acknowledgement at half of either limit or of the send ring, and
/// whenever the batches since its last request would leave no room for a small frame. So it never
/// waits for an acknowledgement that is not coming.
const MAX_UNACKED_BATCHES: usize = 32;
const MAX_UNACKED_BLOCKS: usize = 8;
/// About as many headers as the send ring holds.
const MAX_UNACKED_BATCHES_ON_LONG_LINK: usize = 256;

/// The size from which a batch is large. Such a batch gains by several connections.
const BULK_BYTES: usize = 64 << 10;

/// What has been sent since the last request for an acknowledgement.
#[derive(Clone, Copy, Debug, Default)]
struct SinceAckRequest {
    ring_bytes: usize,
    batches: usize,
    blocks: usize,
}

struct Batch {
    /// How many frames came before this batch.
    first: u64,
    /// Where the send ring's contents ended with this batch's header in it.
    mark: u64,
    /// The offset of the header in the link's own memory, and the size of that message.
    head_at: u16,
    head_size: u16,
    /// The separate payloads. `frame_len` is the size of each but the last.
    payloads: RawBuf,
    frame_len: u32,
    is_on_device: bool,
    /// Whether the payloads were copied into the oldest block that no earlier batch has.
    is_copied: bool,
}

impl Batch {
    fn payloads(&self) -> usize {
        self.payloads.size().div_ceil(self.frame_len.max(1) as usize)
    }

    /// How many frames come before the next batch.
    fn end(&self) -> u64 {
        self.first + self.payloads().max(1) as u64
    }

    fn payload(&self, index: usize) -> NetBuffer {
        let len = self.frame_len as usize;
        let start = index * self.frame_len as usize;
        let kind = if self.is_on_device { MemoryKind::DEVICE } else { MemoryKind::HOST };
        let rest = self.payloads.skip(start);
        NetBuffer { kind, ..host_buffer(rest.first(len.min(rest.size()))) }
    }
}

/// A position among the kept messages: a batch, and 0 for its header or else a payload counted from
/// 1.
#[derive(Clone, Copy, Default)]
struct Cursor {
    batch: usize,
    message: usize,
}

impl Cursor {
    fn advance(&mut self, unacked: &VecDeque<Batch>) {
        *self = match self.message < unacked[self.batch].payloads() {
            true => Self { message: self.message + 1, ..*self },
            false => Self { batch: self.batch + 1, message: 0 },
        };
    }
}

pub(super) struct Sender {
    frames: u64,
    pub(super) acknowledged: u64,
    /// The number of frames up to the last for which an acknowledgement was requested.
    ack_requested: u64,
    /// The number of frames up to the last whose send completes only on its acknowledgement.
    ack_awaited: u64,
    /// Whether new sends wait, because the connections are about to change.
    is_paused: bool,
    /// The batches that are not yet both complete and acknowledged. `blocks` has their copies.
    unacked: VecDeque<Batch>,
    blocks: VecDeque<AlignedBuf>,
    max_unacked: usize,
    /// On the present connections: the next message to post, the next to complete, and how many lie
    /// between.
    posted: Cursor,
    completed: Cursor,
    outstanding: usize,
    /// The send ring: allocates room for headers and small payloads in the link's own memory.
    ring: ByteRing,
    since_request: SinceAckRequest,
    pub(super) bytes: u64,
    pub(super) bulk_bytes: u64,
    pub(super) device_bytes: u64,
}

impl Sender {
    pub(super) fn new(ring_bytes: usize, in_flight_bytes: usize, initial_count: u64) -> Self {
        let max_unacked = (in_flight_bytes / BULK_BYTES)
            .clamp(MAX_UNACKED_BATCHES, MAX_UNACKED_BATCHES_ON_LONG_LINK);
        Self {
            frames: initial_count,
            acknowledged: initial_count,
            ack_requested: initial_count,
            ack_awaited: initial_count,
            is_paused: false,
            unacked: VecDeque::with_capacity(max_unacked),
            max_unacked,
            blocks: VecDeque::with_capacity(MAX_UNACKED_BLOCKS),
            posted: Cursor::default(),
            completed: Cursor::default(),
            outstanding: 0,
            ring: ByteRing::new(ring_bytes, initial_count),
            since_request: SinceAckRequest::default(),
            bytes: 0,
            bulk_bytes: 0,
            device_bytes: 0,
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.completed.batch == self.unacked.len()
    }

    /// Whether the sender awaits an acknowledgement of frames that the peer says it has `received`.
    pub(super) fn awaits_ack_of(&self, received: u64) -> bool {
        self.frames_before(0) < self.ack_requested && self.ack_requested <= received
    }

    /// Whether a batch is being sent, and the oldest such batch ends within the first `frames`.
    pub(super) fn is_sending_only_up_to(&self, frames: u64) -> bool {
        self.unacked.get(self.completed.batch).is_some_and(|batch| batch.end() <= frames)
    }

    /// With the connection gone, everything that is kept must be sent again.
    pub(super) fn rewind(&mut self, resources: &mut LinkResources) {
        (self.posted, self.completed, self.outstanding) = Default::default();
        self.drop_acknowledged(resources);
    }

    /// Drops the acknowledged batches that no connection is still sending.
    fn drop_acknowledged(&mut self, resources: &mut LinkResources) {
        // No connection is using the oldest batch if it is fully sent, or if nothing is posted.
        while (self.completed.batch > 0 || self.posted.batch + self.posted.message == 0)
            && let Some(batch) = self.unacked.pop_front_if(|front| front.end() <= self.acknowledged)
        {
            self.posted.batch = self.posted.batch.saturating_sub(1);
            self.completed.batch = self.completed.batch.saturating_sub(1);
            self.ring.release(batch.mark);
            resources.blocks.give_back(self.blocks.pop_front_if(|_| batch.is_copied));
        }
    }

    /// How many frames come before the `index`th kept batch.
    fn frames_before(&self, index: usize) -> u64 {
        self.unacked.get(index).map_or(self.frames, |batch| batch.first)
    }

    /// Reserves room in the send ring for a header's message. Returns its offset, and the bytes
    /// that it takes up.
    fn reserve(&mut self, size: usize) -> Option<(usize, usize)> {
        self.ring.restart_if_empty();
        let before = self.ring.used();
        let offset = (self.unacked.len() < self.max_unacked).then(|| self.ring.reserve(size))??;
        Some((SEND_RING_AT + offset, self.ring.used() - before))
    }

    /// Counts a new batch, and returns whether to request an acknowledgement with it.
    fn requests_ack(&mut self, added: SinceAckRequest, must: bool) -> bool {
        let since_request = &mut self.since_request;
        since_request.ring_bytes =
            (since_request.ring_bytes + added.ring_bytes).min(self.ring.used());
        since_request.batches = since_request.batches.min(self.unacked.len()) + added.batches;
        since_request.blocks = (since_request.blocks + added.blocks).min(self.blocks.len());
        let requests_ack = must
            || 2 * since_request.ring_bytes >= self.ring.capacity()
            || !self.ring.would_fit(MAX_HEADER_MSG, since_request.ring_bytes)
            || 2 * since_request.batches >= self.max_unacked
            || 2 * since_request.blocks >= MAX_UNACKED_BLOCKS;
        if requests_ack {
            *since_request = SinceAckRequest::default();
        }
        requests_ack
    }
}

/// How many of the bytes the next batch takes. It never leaves a tail so short that it would travel
/// inside a header's message, from where the receiver could not put it on a device.
fn batch_len(outgoing: &Outgoing, checksum: bool) -> usize {
    let total = outgoing.bytes.size();
    let granule = outgoing.granule;
    if outgoing.protocol != Protocol::SIMPLE {
        return fit_granules(total, BUFFERED_BYTES, granule);
    }
    // A header has room for the checksum of one frame.
    let room = if checksum { BLOCK } else { MAX_BATCH };
    let is_just_over = total > room && total < room + MAX_COPIED;
    fit_granules(total, if is_just_over { room / 2 } else { room }, granule)
}

impl NetLink {
    pub(crate) fn frames_sent(&self) -> u64 {
        self.sender.frames
    }

    /// How many frames the peer is known to have received.
    pub(crate) fn acknowledged(&self) -> u64 {
        self.sender.acknowledged
    }

    pub(crate) fn is_acknowledged(&self) -> bool {
        self.sender.acknowledged == self.sender.frames
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.sender.is_paused
    }

    pub(crate) fn pause_sends(&mut self, is_paused: bool) {
        self.sender.is_paused = is_paused;
    }

    /// How many frames the peer must have before the connections can be closed safely. It needs
    /// none if a call waits for the last frame's acknowledgement, since that call will resend them.
    pub(crate) fn frames_needed_before_closing(&self) -> u64 {
        let Sender { frames, ack_awaited, .. } = self.sender;
        if ack_awaited == frames { 0 } else { frames }
    }

    /// Records that the peer has received that many frames.
    pub(crate) fn acknowledge(&mut self, resources: &mut LinkResources, received: u64) {
        let sender = &mut self.sender;
        sender.acknowledged = received.clamp(sender.acknowledged, sender.frames);
        sender.drop_acknowledged(resources);
    }

    /// With nothing posted, makes the oldest batch start at the first frame that the peer lacks.
    pub(super) fn skip_acknowledged(&mut self) {
        let Some(batch) = self.sender.unacked.front_mut() else { return };
        let skipped = (self.sender.acknowledged - batch.first) as u32 * batch.frame_len;
        if skipped > 0 {
            batch.first = self.sender.acknowledged;
            batch.payloads = batch.payloads.skip(skipped as usize);
            let place = self.memory.all().skip(batch.head_at.into());
            let len = batch.payloads.size() as u32;
            // SAFETY: the header is in the link's own memory, which no connection is using.
            unsafe {
                let mut head: NetHeader = place.read();
                head.header.number = Header::number_after(batch.first);
                head.header.len = len.min(batch.frame_len);
                head.following = len - head.header.len;
                place.write(head);
            }
        }
    }

    /// # Safety
    /// As for [`Link::send`](crate::Link::send).
    pub(crate) unsafe fn send(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
        completion: &mut Completion,
    ) -> Result<Option<usize>, LinkError> {
        if self.conns.is_none() || self.sender.is_paused {
            return Ok(None);
        }

        // Decide the batch's size, and whether its payload follows the header or is inside its
        // message.
        let Outgoing { match_info, granule, .. } = *outgoing;
        let len = batch_len(outgoing, resources.transports.checksum);
        let total = outgoing.bytes.size();
        let source = outgoing.bytes.first(len);
        let is_on_device = len > 0 && resources.devices.kind_at(source) != MemoryKind::HOST;
        self.check_device(is_on_device)?;
        let separate = len > BUFFERED_BYTES || is_on_device;
        let size = size_of::<NetHeader>() + if separate { 0 } else { len };
        debug_assert!(
            !matches!(outgoing.pattern, SendPattern::MustCopy { .. }) || len <= MAX_COPIED
        );
        let needs_block = separate && matches!(outgoing.pattern, SendPattern::MustCopy { .. });

        // Reserve room for the header. If there is none, poll for acknowledgements that free some.
        let reserve = |sender: &mut Sender| {
            (!needs_block || sender.blocks.len() < MAX_UNACKED_BLOCKS)
                .then(|| sender.reserve(size))?
        };
        let Some((head_at, ring_bytes)) = reserve(&mut self.sender).or_else(|| {
            self.is_awaited = true;
            self.with_conns(resources, Self::flush);
            self.with_acks(resources, Self::read_acks);
            reserve(&mut self.sender)
        }) else {
            return Ok(None);
        };

        // A small payload is copied behind the header and a medium one into a block, so that the
        // send need not wait for an acknowledgement. A large payload is sent zero-copy from the
        // caller's buffer.
        let message = self.own_memory(head_at, size);
        let sender = &mut self.sender;
        let copies = separate && !is_on_device && len <= MAX_COPIED;
        let wants_block = copies && sender.blocks.len() < MAX_UNACKED_BLOCKS;
        let is_scarce = !resources.blocks.is_below_limit();
        let block = (needs_block || wants_block && !is_scarce).then(|| resources.blocks.take());
        let block = block.transpose()?;
        let is_copied = block.is_some();
        let is_zero_copy = separate && block.is_none();
        let payload = match &block {
            _ if is_zero_copy => source,
            Some(block) => block.all().first(len),
            None => message.skip(size_of::<NetHeader>()),
        };
        sender.blocks.extend(block);

        // Request an acknowledgement for a zero-copy batch, unless another zero-copy batch of this
        // send follows and will request it. Also request one to get a scarce block back soon.
        let must_request = is_zero_copy && total - len <= MAX_COPIED || is_copied && is_scarce;
        let requests_ack = sender.requests_ack(
            SinceAckRequest { ring_bytes, batches: 1, blocks: is_copied.into() },
            must_request,
        );
        let payload_kind =
            if separate { SEPARATE } else { 0 } | if requests_ack { WANTS_ACK } else { 0 };
        let frame_len = fit_granules(len, BLOCK, granule);
        let mut head = NetHeader {
            header: Header::new(
                resources.communicator,
                sender.frames,
                match_info,
                payload_kind,
                frame_len,
            ),
            received: self.receiver.received,
            following: (len - frame_len) as u32,
            checksum: 0,
        };
        // SAFETY: the send ring's bytes were just reserved, and a block is the link's own. The
        // caller guarantees a valid source, which is read only if it is not on a device.
        unsafe {
            if resources.transports.checksum {
                head.checksum = head.checksum_with(source.as_slice());
            }
            message.write(head);
            if !is_zero_copy {
                payload.copy_from(source);
            }
        }

        // Keep the batch until it is acknowledged.
        let batch = Batch {
            first: sender.frames,
            mark: sender.ring.mark(),
            head_at: head_at as u16,
            head_size: size as u16,
            payloads: if separate { payload } else { RawBuf::EMPTY },
            frame_len: frame_len as u32,
            is_on_device,
            is_copied,
        };
        sender.frames = batch.end();
        sender.unacked.push_back(batch);
        sender.bytes += len as u64;
        sender.bulk_bytes += if len >= BULK_BYTES { len as u64 } else { 0 };
        sender.device_bytes += if is_on_device { len as u64 } else { 0 };
        if requests_ack {
            sender.ack_requested = sender.frames;
        }
        resources.progress_count += 1;

        // Flush only after the last batch of a send, so that all leave in one system call.
        if len == total && outgoing.pattern != (SendPattern::MustCopy { more_follows: true }) {
            self.with_conns(resources, Self::flush);
        }

        // The caller's buffer may be needed for a retransmission until the peer has it all.
        if is_zero_copy {
            completion.peer_consumed = self.sender.frames;
            self.sender.ack_awaited = self.sender.frames;
        }
        if !self.sender.is_flushed() {
            completion.flushed = self.sender.frames;
        }
        Ok(Some(len))
    }

    pub(crate) fn is_complete(
        &mut self,
        resources: &mut LinkResources,
        completion: Completion,
    ) -> bool {
        self.with_conns(resources, Self::flush);
        let is_flushed =
            self.sender.frames_before(self.sender.completed.batch) >= completion.flushed;
        if is_flushed && self.sender.frames_before(0) < completion.peer_consumed {
            self.with_acks(resources, Self::read_acks);
        }
        let is_complete = is_flushed && self.sender.frames_before(0) >= completion.peer_consumed;
        self.is_awaited |= !is_complete;
        is_complete
    }

    /// Posts what is waiting, and collects what has completed.
    pub(super) fn flush(
        &mut self,
        conns: &mut ConnSet,
        resources: &mut LinkResources,
    ) -> NetResult<()> {
        let sender = &mut self.sender;
        let conn = conns.frames(Direction::Out);
        if sender.is_flushed() {
            return Ok(());
        }
        while sender.outstanding < MAX_POSTED
            && let Some(batch) = sender.unacked.get(sender.posted.batch)
        {
            let buffer = match sender.posted.message.checked_sub(1) {
                Some(index) => batch.payload(index),
                None => host_buffer(
                    self.memory.all().part(batch.head_at.into(), batch.head_size.into()),
                ),
            };
            // SAFETY: a kept batch's memory stays valid and unchanged until it has completed. It is
            // the link's own, a block of the sender's, or the caller's until `completion` is
            // complete.
            unsafe { conn.post(buffer, Direction::Out) }?;
            sender.posted.advance(&sender.unacked);
            sender.outstanding += 1;
        }
        for _ in 0..conn.poll_send()?.min(sender.outstanding) {
            sender.completed.advance(&sender.unacked);
            sender.outstanding -= 1;
            resources.progress_count += 1;
        }
        sender.drop_acknowledged(resources);
        resources.needs_service |= !sender.is_flushed();
        Ok(())
    }
}
