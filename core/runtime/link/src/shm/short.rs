//! Sends and receives a short message as one whole frame, with no state between the calls. Whatever
//! these methods decline is left untouched for the general ones.

use oxccl_abi::BUFFERED_BYTES;

use super::{
    RecycledBuf, ShmLink, payload_kind,
    segment::{SLICE, SLOT_PAYLOAD},
};
use crate::{LinkResources, MatchInfo, Outgoing, RawBuf, SendPattern, cpu, frame::Header};

/// The most bytes in a short message.
pub const MAX_SHORT_BYTES: usize = SLICE;

/// How often one poll looks at the ring, so that it lasts about as long as a poll of the engine.
const PEEKS: usize = 8;

/// What is next on a link, for a step that expects a short message.
#[derive(Clone, Copy)]
pub enum ShortPoll {
    /// Nothing has arrived.
    Empty,
    /// The message has arrived.
    Ready(ShortFrame),
    /// Some other frame has arrived.
    Declined,
}

/// A short message that has arrived, and is not yet consumed.
#[derive(Clone, Copy)]
pub struct ShortFrame {
    /// The payload.
    pub bytes: RawBuf,
    payload_kind: u8,
    descriptor: usize,
}

impl ShmLink {
    /// Sends all the `bytes` or none, and returns which. There are at most [`MAX_SHORT_BYTES`].
    ///
    /// # Safety
    /// The bytes must be valid host memory.
    #[inline(always)]
    pub unsafe fn send_short(
        &mut self,
        resources: &mut LinkResources,
        match_info: MatchInfo,
        bytes: RawBuf,
    ) -> bool {
        let len = bytes.size();
        debug_assert!(len <= MAX_SHORT_BYTES);
        if self.has_checksums || !self.has_room(resources) {
            return false;
        }
        let payload_kind = if len <= SLOT_PAYLOAD {
            // SAFETY: the slot is free, and the caller guarantees a valid source.
            unsafe { self.ring.next_slot().payload().copy_from(bytes) };
            payload_kind::SLOT
        } else if len > BUFFERED_BYTES {
            // SAFETY: the caller guarantees a valid source.
            return unsafe { self.send_slice(resources, match_info, bytes) };
        } else if self.mine.has_pool()
            && let Some(buffer) = self.recycled_bufs.take_latest(len)
            && let Some(slice) = self.recycled_slice(buffer)
        {
            cpu::prefetch_for_write(self.ring.next_slot());
            // SAFETY: this rank holds the buffer, and the caller guarantees a valid source.
            unsafe { slice.copy_from(bytes) };
            self.write_descriptor::<usize>(buffer.to_peer_index().0);
            payload_kind::RECYCLED
        } else {
            let outgoing = Outgoing::new(match_info, bytes, SendPattern::Exchange);
            // SAFETY: the caller guarantees a valid source.
            return unsafe { self.send_copied(resources, &outgoing) }.is_some();
        };
        let sent = self.ring.sent();
        let header = Header::new(resources.communicator, sent, match_info, payload_kind, len);
        self.publish_header(resources, &header, None);
        self.traffic.staged += len as u64;
        true
    }

    /// As [`Self::send_short`], for more bytes than the side buffer takes in one frame.
    #[inline(never)]
    unsafe fn send_slice(
        &mut self,
        resources: &mut LinkResources,
        match_info: MatchInfo,
        bytes: RawBuf,
    ) -> bool {
        // The peer may map a shared buffer, which is faster than any copy.
        if self.mappable_allocation(resources, bytes).is_some() {
            return false;
        }
        cpu::prefetch_for_write(self.ring.next_slot());
        let Some(room) = self.reserve_send(resources, bytes.size(), 1, false) else { return false };
        // SAFETY: the room was just reserved, and the caller guarantees a valid source.
        unsafe { room.copy_from(bytes) };
        self.commit_send(resources, match_info, bytes.size());
        true
    }

    /// Looks for a message of `len` bytes in one frame that has exactly `match_info`.
    #[inline(always)]
    pub fn poll_short(
        &mut self,
        resources: &LinkResources,
        match_info: MatchInfo,
        len: usize,
    ) -> ShortPoll {
        let Some(body) = (0..PEEKS).find_map(|_| self.ring.peek()) else {
            self.pattern.note_empty();
            return ShortPoll::Empty;
        };
        // SAFETY: the frame is published.
        let header = unsafe { body.header() };
        let is_expected = header.is_from(resources.communicator)
            && header.match_info() == match_info
            && header.len as usize == len
            && !self.has_current_frame();
        // SAFETY: the frame is published, so its slot stays as it is.
        let descriptor = unsafe { body.payload().read::<usize>() };
        let payload_kind = header.payload_kind;
        let payload = match payload_kind {
            _ if !is_expected => None,
            payload_kind::SLOT => body.payload().get(0, len),
            payload_kind::RECYCLED => {
                self.recycled_slice(RecycledBuf(descriptor)).and_then(|slice| slice.get(0, len))
            }
            payload_kind::SIDE => self.inbound.side().get(descriptor, len),
            payload_kind::POOL => self.theirs.pool_from(descriptor).and_then(|it| it.get(0, len)),
            _ => None,
        };
        payload.map_or(ShortPoll::Declined, |bytes| {
            ShortPoll::Ready(ShortFrame { bytes, payload_kind, descriptor })
        })
    }

    /// The bytes of the `frame` that has just arrived, if they may be overwritten and then
    /// [sent back](Self::return_short).
    #[inline]
    pub fn returnable(
        &mut self,
        resources: &mut LinkResources,
        frame: ShortFrame,
    ) -> Option<RawBuf> {
        let is_recycled = frame.payload_kind == payload_kind::RECYCLED && !self.has_checksums;
        (is_recycled && self.has_room(resources)).then_some(frame.bytes)
    }

    /// Consumes a [returnable](Self::returnable) `frame`, and sends its bytes as they are now.
    #[inline]
    pub fn return_short(
        &mut self,
        resources: &mut LinkResources,
        match_info: MatchInfo,
        frame: ShortFrame,
    ) {
        self.write_descriptor::<usize>(RecycledBuf(frame.descriptor).to_peer_index().0);
        self.commit_send(resources, match_info, frame.bytes.size());
        self.release_slot(false);
    }

    /// Consumes the `frame` that [`Self::poll_short`] has just found ready on this link.
    #[inline(always)]
    pub fn consume_short(&mut self, frame: ShortFrame) {
        if frame.payload_kind == payload_kind::RECYCLED {
            self.recycled_bufs.keep(RecycledBuf(frame.descriptor), frame.bytes.size());
        }
        self.release_slot(frame.payload_kind == payload_kind::SLOT);
    }
}
