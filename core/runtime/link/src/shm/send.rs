//! The sending half of a shared-memory link, which chooses how each payload travels.

use oxccl_abi::{BUFFERED_BYTES, MIN_DIRECT_READ_BYTES, Protocol};

use super::{
    MAX_RECYCLED, RecycledBuf, ShmLink, ZeroCopyDesc,
    copy_tuner::CopyTuner,
    payload_kind,
    segment::{SIDE_BYTES, SLICE, SLOT_PAYLOAD, SLOTS},
};
use crate::{
    Completion, LinkError, LinkResources, Outgoing, RawBuf, SendPattern, cpu,
    frame::{self, Header, MatchInfo, fit_granules},
    memory::{BLOCK, ByteRing, SLICES},
};

/// The smallest result that is sent zero-copy from a shared buffer in an exchange. A smaller result
/// would still be in the peer's cache when the next call writes it, which costs more than a copy.
const MIN_MAPPED_RESULT: usize = 4 << 20;

/// The most bytes in one zero-copy frame.
const MAX_ZERO_COPY: usize = 1 << 30;

/// The most slices of the pool that one link holds.
const SLICES_PER_LINK: usize = 16;

/// What a frame holds until the peer has consumed it.
#[derive(Clone, Copy, Default)]
struct SlotResources {
    side: u64,
    slice: Option<u16>,
}

pub(super) struct Sender {
    side: ByteRing,
    slices: usize,
    /// The slices of this rank's pool that it has dedicated to the link as recycled buffers.
    dedicated: Vec<u16>,
    slot_resources: [SlotResources; SLOTS],
    tuner: CopyTuner,
}

impl Sender {
    pub(super) fn new(initial_count: u64) -> Self {
        Self {
            side: ByteRing::new(SIDE_BYTES, initial_count),
            slices: 0,
            dedicated: Vec::with_capacity(MAX_RECYCLED),
            slot_resources: [SlotResources::default(); SLOTS],
            tuner: CopyTuner::default(),
        }
    }
}

impl ShmLink {
    /// Frees what consumed frames held. This reads a cache line that the peer writes, so it is
    /// called only when something has run out.
    pub(crate) fn reclaim(&mut self, resources: &mut LinkResources) {
        let sender = &mut self.sender;
        for frame in self.ring.poll_consumed() {
            let slot_resources = sender.slot_resources[frame as usize % SLOTS];
            sender.side.release(slot_resources.side);
            sender.slices -= usize::from(slot_resources.slice.is_some());
            resources.pool.0.extend(slot_resources.slice);
        }
    }

    /// Returns the link's slices to the pool, and clears its ring for a later link. Both ranks must
    /// have consumed every frame, and must send no more.
    pub(crate) fn release(mut self, resources: &mut LinkResources) {
        self.reclaim(resources);
        resources.pool.0.append(&mut self.sender.dedicated);
        // SAFETY: the peer has nothing left to write in the ring, and the link ends here.
        unsafe { self.inbound.ring().cast_mut().write_bytes(0, 1) };
    }

    pub(crate) fn is_complete(
        &mut self,
        resources: &mut LinkResources,
        completion: Completion,
    ) -> bool {
        if self.ring.peer_consumed() < completion.peer_consumed {
            self.reclaim(resources);
        }
        self.ring.peer_consumed() >= completion.peer_consumed
    }

    #[inline]
    fn has_room(&mut self, resources: &mut LinkResources) -> bool {
        if !self.ring.has_room() {
            self.reclaim(resources);
        }
        self.ring.has_room()
    }

    /// # Safety
    /// As for [`Link::send`](crate::Link::send).
    #[inline(always)]
    pub(crate) unsafe fn send(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
        completion: &mut Completion,
    ) -> Result<Option<usize>, LinkError> {
        if !self.has_room(resources) {
            return Ok(None);
        }
        let Outgoing { bytes, granule, .. } = *outgoing;
        let len = bytes.size();
        if len > BUFFERED_BYTES {
            resources.devices.require_host(bytes, &self.plugin)?;
        }
        let len = match outgoing.protocol {
            Protocol::LL => fit_granules(len, SLOT_PAYLOAD, granule),
            Protocol::LL128 => fit_granules(len, BUFFERED_BYTES, granule),
            _ => len,
        };

        // A payload of up to 96 bytes goes in the slot, with no other memory involved.
        if len <= SLOT_PAYLOAD {
            // SAFETY: the slot is free, and the caller guarantees a valid source.
            unsafe { self.ring.next_slot().payload().copy_from(bytes.first(len)) };
            self.traffic.staged += len as u64;
            return Ok(Some(self.publish(resources, outgoing, payload_kind::SLOT, len, None)));
        }

        // A large payload stays in the sender's buffer if the peer can reach it there.
        if len > BUFFERED_BYTES
            && !matches!(outgoing.pattern, SendPattern::MustCopy { .. })
            && let Some(len) = self.send_zero_copy(resources, outgoing)?
        {
            completion.peer_consumed = self.ring.sent();
            return Ok(Some(len));
        }
        // Anything else is copied through shared memory.
        //
        // SAFETY: the caller guarantees a valid source.
        Ok(unsafe {
            self.send_copied(resources, &Outgoing { bytes: bytes.first(len), ..*outgoing })
        })
    }

    /// Sends only a descriptor of the bytes, if the peer can reach them and that is faster than
    /// copying.
    fn send_zero_copy(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
    ) -> Result<Option<usize>, LinkError> {
        let Some(p2p) = &resources.transports.p2p else { return Ok(None) };
        let address = outgoing.bytes.start().expose_provenance();
        // With checksums, a frame is checked whole before any of it is used, so it must fit in a
        // block.
        let len = fit_granules(
            outgoing.bytes.size(),
            if self.has_checksums { BLOCK } else { MAX_ZERO_COPY },
            outgoing.granule,
        );
        let Outgoing { total_bytes, pattern, is_result, .. } = *outgoing;

        // Reading private memory takes a system call, so it pays only for a large message from a
        // busy sender. Mapping a shared buffer pays for anything but a small result.
        let reads = pattern == SendPattern::SenderBusy && total_bytes >= MIN_DIRECT_READ_BYTES
            || !self.mine.has_pool();
        let min_result = if pattern == SendPattern::Exchange {
            MIN_MAPPED_RESULT
        } else {
            MIN_DIRECT_READ_BYTES
        };
        let maps = reads || !is_result || total_bytes >= min_result;
        let (payload_kind, (handle, offset, size)) = if self.access.map
            && maps
            && let Some(found) = resources.allocations.find(
                resources.transports.allocations,
                &p2p.name,
                address,
                len,
            ) {
            self.traffic.mapped += len as u64;
            (payload_kind::MAPPED, found)
        } else if self.access.read && reads {
            self.traffic.read += len as u64;
            (
                payload_kind::PRIVATE,
                (p2p.inner.export(address, len).into_result().map_err(LinkError::new)?, 0, len),
            )
        } else {
            return Ok(None);
        };
        self.write_descriptor(ZeroCopyDesc { offset, handle: handle.0, size });
        Ok(Some(self.publish(resources, outgoing, payload_kind, len, None)))
    }

    /// Copies some of the bytes to a recycled buffer, or else to a slice of the pool. If they are
    /// few, or the pool is empty, it copies them to the side buffer.
    ///
    /// # Safety
    /// The bytes must be valid.
    unsafe fn send_copied(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
    ) -> Option<usize> {
        let len = outgoing.bytes.size();
        let granule = outgoing.granule;
        cpu::prefetch_for_write(self.ring.next_slot());
        let mut slice = None;
        let is_large = len > BUFFERED_BYTES && self.mine.has_pool();
        let recycled = if self.mine.has_pool() { self.take_recycled(resources) } else { None };
        if is_large && recycled.is_none() {
            self.reclaim(resources);
            if self.sender.slices == SLICES_PER_LINK {
                return None;
            }
            slice = resources.pool.0.pop();
        }
        let (payload_kind, descriptor, room) = if let Some(recycled) = recycled {
            (payload_kind::RECYCLED, recycled.to_peer_index().0, self.recycled_slice(recycled)?)
        } else if let Some(slice) = slice {
            self.sender.slices += 1;
            (payload_kind::POOL, slice.into(), self.mine.slice(slice.into())?)
        } else {
            let len = fit_granules(len, BUFFERED_BYTES, granule);
            let offset = self.sender.side.reserve(len).or_else(|| {
                self.reclaim(resources);
                self.sender.side.reserve(len)
            })?;
            (payload_kind::SIDE, offset, self.outbound.side().part(offset, len))
        };
        let len = fit_granules(len, room.size(), granule);
        let source = outgoing.bytes.first(len);
        // SAFETY: the room was just reserved, and the caller guarantees a valid source.
        unsafe {
            match slice.is_some() && outgoing.pattern == SendPattern::OneWay {
                true => self.sender.tuner.copy(room, source),
                false => room.copy_from(source),
            }
        }
        self.write_descriptor::<usize>(descriptor);
        self.traffic.staged += len as u64;
        Some(self.publish(resources, outgoing, payload_kind, len, slice))
    }

    /// Reserves a buffer in which the caller itself writes the next frame, with as many of `len`
    /// bytes as fit. The caller must then call [`Self::commit_send`] before it sends anything else.
    ///
    /// With `overwrites_input`, the caller computes the frame byte for byte from the next `len`
    /// bytes that it views on this link. The buffer may then be those same bytes, whose lines are
    /// about to be in the nearest cache anyway.
    pub fn reserve_send(
        &mut self,
        resources: &mut LinkResources,
        len: usize,
        granule: usize,
        overwrites_input: bool,
    ) -> Option<RawBuf> {
        // A checksum is of the source, so that it covers the copy too.
        if self.has_checksums || !self.mine.has_pool() || !self.has_room(resources) {
            return None;
        }
        let viewed = if overwrites_input { self.take_viewed_recycled(len) } else { None };
        let recycled = viewed.or_else(|| self.take_recycled(resources))?;
        self.write_descriptor::<usize>(recycled.to_peer_index().0);
        Some(self.recycled_slice(recycled)?.first(fit_granules(len, SLICE, granule)))
    }

    /// Sends the `len` bytes that were written to the buffer from [`Self::reserve_send`].
    pub fn commit_send(
        &mut self,
        resources: &mut LinkResources,
        match_info: MatchInfo,
        len: usize,
    ) {
        self.traffic.staged += len as u64;
        let header = Header::new(
            resources.communicator,
            self.ring.sent(),
            match_info,
            payload_kind::RECYCLED,
            len,
        );
        self.publish_header(resources, &header, None);
    }

    /// A recycled buffer to send in: the last that was received, or a new one if the pool has
    /// plenty.
    fn take_recycled(&mut self, resources: &mut LinkResources) -> Option<RecycledBuf> {
        self.recycled_bufs.pop().or_else(|| {
            let can_spare =
                self.sender.dedicated.len() < MAX_RECYCLED && resources.pool.0.len() > SLICES / 2;
            let slice = resources.pool.0.pop_if(|_| can_spare)?;
            self.sender.dedicated.push(slice);
            Some(RecycledBuf(slice.into()))
        })
    }

    /// Writes in the next slot where its payload is.
    #[inline]
    fn write_descriptor<T: bytemuck::Pod>(&mut self, descriptor: T) {
        // SAFETY: every caller has checked `has_room`, so the peer is not reading the slot.
        unsafe { self.ring.next_slot().payload().write(descriptor) }
    }

    #[inline(always)]
    fn publish(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
        payload_kind: u8,
        len: usize,
        slice: Option<u16>,
    ) -> usize {
        let sent = self.ring.sent();
        let mut header =
            Header::new(resources.communicator, sent, outgoing.match_info, payload_kind, len);
        if self.has_checksums {
            header.payload_kind |= payload_kind::CHECKED;
            self.write_checksum(header, outgoing.bytes.first(len));
        }
        self.publish_header(resources, &header, slice);
        len
    }

    #[inline(always)]
    fn publish_header(
        &mut self,
        resources: &mut LinkResources,
        header: &Header,
        slice: Option<u16>,
    ) {
        let sent = self.ring.sent();
        // SAFETY: only this link writes the ring, and every caller has checked `has_room`.
        unsafe { self.ring.next_slot().set_header(header) };
        self.ring.publish();
        self.sender.slot_resources[sent as usize % SLOTS] =
            SlotResources { side: self.sender.side.mark(), slice };
        resources.progress_count += 1;
        self.pattern.note_sent(&self.ring);
        self.theirs.wake();
    }

    /// Writes the next frame's checksum, from the payload's `source` and not from a copy.
    #[cold]
    fn write_checksum(&mut self, header: Header, source: RawBuf) {
        let header = Header { number: 0, ..header };
        // SAFETY: the caller of `send` guarantees a valid source, and `send` found the slot free.
        unsafe {
            let checksum = frame::checksum(bytemuck::bytes_of(&header), source.as_slice());
            self.outbound.checksum(self.ring.sent()).write(checksum);
        }
    }
}
