//! Sends and receives a short message as one whole frame, with no state between the calls. Whatever
//! these methods decline is left untouched for the general ones.

use oxccl_abi::BUFFERED_BYTES;

use super::{RecycledBuf, ShmLink, payload_kind, segment::SLOT_PAYLOAD};
use crate::{LinkResources, MatchInfo, Outgoing, RawBuf, SendPattern, frame::Header};

/// How often one poll looks at the ring, so that it lasts about as long as a poll of the engine.
const PEEKS: usize = 8;

/// What is next on a link, for a step that expects a short message.
#[derive(Clone, Copy)]
pub enum ShortPoll {
    /// Nothing has arrived.
    Empty,
    /// The message has arrived, and these are its bytes.
    Ready(RawBuf),
    /// Some other frame has arrived.
    Declined,
}

impl ShmLink {
    /// Sends all the `bytes` or none, and returns which. They must be [buffered](BUFFERED_BYTES).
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
        debug_assert!(len <= BUFFERED_BYTES);
        if self.has_checksums || !self.has_room(resources) {
            return false;
        } else if len > SLOT_PAYLOAD {
            let outgoing = Outgoing::new(match_info, bytes, SendPattern::Exchange);
            // SAFETY: the caller guarantees a valid source.
            return unsafe { self.send_copied(resources, &outgoing) }.is_some();
        }
        // SAFETY: the slot is free, and the caller guarantees a valid source.
        unsafe { self.ring.next_slot().payload().copy_from(bytes) };
        let sent = self.ring.sent();
        let header = Header::new(resources.communicator, sent, match_info, payload_kind::SLOT, len);
        self.publish_header(resources, &header, None);
        self.traffic.staged += len as u64;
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
        let descriptor = || unsafe { body.payload().read::<usize>() };
        let payload = match header.payload_kind {
            _ if !is_expected => None,
            payload_kind::SLOT => body.payload().get(0, len),
            payload_kind::RECYCLED => {
                self.recycled_slice(RecycledBuf(descriptor())).and_then(|slice| slice.get(0, len))
            }
            payload_kind::SIDE => self.inbound.side().get(descriptor(), len),
            _ => None,
        };
        payload.map_or(ShortPoll::Declined, ShortPoll::Ready)
    }

    /// Consumes the frame that [`Self::poll_short`] has just found ready.
    #[inline(always)]
    pub fn consume_short(&mut self) {
        let body = self.ring.peek().expect("the frame was ready");
        // SAFETY: the frame is published, so its slot stays as it is.
        let (header, descriptor) = unsafe { (body.header(), body.payload().read::<usize>()) };
        if header.payload_kind == payload_kind::RECYCLED {
            self.recycled_bufs.keep(RecycledBuf(descriptor), header.len as usize);
        }
        self.release_slot(header.payload_kind == payload_kind::SLOT);
    }
}
