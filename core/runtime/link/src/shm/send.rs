//! The sending half of a shared-memory link, which chooses how each payload travels.

use oxccl_abi::{BUFFERED_BYTES, MIN_DIRECT_READ_BYTES, Protocol};

use super::{
    RecycledBuf, ShmLink, ZeroCopyDesc, numa, payload_kind,
    recycled::MAX_RECYCLED,
    segment::{SIDE_BYTES, SLICE, SLOT_PAYLOAD, SLOTS},
};
use crate::{
    Completion, CopyTuner, LinkError, LinkResources, Outgoing, RawBuf, SendPattern,
    allocations::Allocation,
    cpu,
    frame::{self, Header, MatchInfo, fit_granules},
    memory::{BLOCK, ByteRing},
    pool::{SLICES, SliceRun},
};

/// The smallest result that is sent zero-copy from a shared buffer in an exchange. A smaller result
/// would still be in the peer's cache when the next call writes it, which costs more than a copy.
const MIN_MAPPED_RESULT: usize = 4 << 20;

/// The most bytes in one zero-copy frame.
const MAX_ZERO_COPY: usize = 1 << 30;

/// The slices in a frame that the rank's workers copy together. One slice is too little to share.
const WIDE_RUN: usize = 16;

/// The most slices of the pool that one link holds, in single slices and in wide runs.
const SLICES_PER_LINK: usize = 16;
const WIDE_SLICES_PER_LINK: usize = 3 * WIDE_RUN;

/// What a frame holds until the peer has consumed it.
#[derive(Clone, Copy, Default)]
struct SlotResources {
    side: u64,
    run: Option<SliceRun>,
}

pub(super) struct Sender {
    side: ByteRing,
    slices: usize,
    /// The slices of this rank's pool that it has dedicated to the link as recycled buffers.
    dedicated: Vec<SliceRun>,
    slot_resources: [SlotResources; SLOTS],
    /// For copies to recycled buffers, to slices that go one way, and to any other slices. Their
    /// targets are in different caches.
    recycled_tuner: CopyTuner,
    one_way_tuner: CopyTuner,
    pub(super) pool_tuner: CopyTuner,
}

impl Sender {
    pub(super) fn new(initial_count: u64) -> Self {
        Self {
            side: ByteRing::new(SIDE_BYTES, initial_count),
            slices: 0,
            dedicated: Vec::with_capacity(MAX_RECYCLED),
            slot_resources: [SlotResources::default(); SLOTS],
            recycled_tuner: CopyTuner::default(),
            one_way_tuner: CopyTuner::bypassing_cache(),
            pool_tuner: CopyTuner::default(),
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
            if let Some(run) = slot_resources.run {
                sender.slices -= usize::from(run.len);
                resources.pool.release(run);
            }
        }
    }

    /// Returns the link's slices to the pool, and clears its ring for a later link. Both ranks must
    /// have consumed every frame, and must send no more.
    pub(crate) fn release(mut self, resources: &mut LinkResources) {
        self.reclaim(resources);
        self.sender.dedicated.drain(..).for_each(|run| resources.pool.release(run));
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
    pub(super) fn has_room(&mut self, resources: &mut LinkResources) -> bool {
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
    pub(super) fn send_zero_copy(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
    ) -> Result<Option<usize>, LinkError> {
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
        let bytes = outgoing.bytes.first(len);
        let address = bytes.start().expose_provenance();
        let (payload_kind, descriptor) = if maps
            && let Some(allocation) = self.mappable_allocation(resources, bytes)
        {
            self.traffic.mapped += len as u64;
            (payload_kind::MAPPED, ZeroCopyDesc::of(allocation, address))
        } else if self.access.read
            && reads
            && let Some(p2p) = &resources.transports.p2p
        {
            self.traffic.read += len as u64;
            let handle = p2p.inner.export(address, len).into_result().map_err(LinkError::new)?;
            (payload_kind::PRIVATE, ZeroCopyDesc { offset: 0, handle: handle.0, size: len })
        } else {
            return Ok(None);
        };
        self.write_descriptor(descriptor);
        Ok(Some(self.publish(resources, outgoing, payload_kind, len, None)))
    }

    /// The shared buffer that holds all the `bytes`, if there is one and the peer can map it.
    pub(super) fn mappable_allocation<'r>(
        &self,
        resources: &'r mut LinkResources,
        bytes: RawBuf,
    ) -> Option<&'r Allocation> {
        let p2p = resources.transports.p2p.as_ref().filter(|_| self.access.map)?;
        let (address, all) = (bytes.start().addr(), resources.transports.allocations);
        resources.allocations.find(all, &p2p.name, address, bytes.size())
    }

    /// Copies some of the bytes to a recycled buffer, or else to the pool. If they are few, or the
    /// pool is empty, it copies them to the side buffer.
    ///
    /// # Safety
    /// The bytes must be valid.
    pub(super) unsafe fn send_copied(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
    ) -> Option<usize> {
        let len = outgoing.bytes.size();
        let granule = outgoing.granule;
        cpu::prefetch_for_write(self.ring.next_slot());
        let mut run = None;
        let is_large = len > BUFFERED_BYTES && self.mine.has_pool();
        let slices = if is_large { self.slices_for(resources, len) } else { 1 };
        let may_recycle = self.mine.has_pool() && slices == 1;
        let recycled = if may_recycle { self.take_recycled(resources, len) } else { None };
        if is_large && recycled.is_none() {
            if !self.may_hold(resources, slices) {
                return None;
            }
            run = self.take_run(resources, slices, self.remote_node);
        }
        let (payload_kind, descriptor, room) = if let Some(recycled) = recycled {
            (payload_kind::RECYCLED, recycled.to_peer_index().0, self.recycled_slice(recycled)?)
        } else if let Some(run) = run {
            (payload_kind::POOL, run.first.into(), self.mine.run(run))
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
        let tuner = match outgoing.pattern {
            _ if recycled.is_some() => &mut self.sender.recycled_tuner,
            SendPattern::OneWay => &mut self.sender.one_way_tuner,
            _ => &mut self.sender.pool_tuner,
        };
        // SAFETY: the room was just reserved, and the caller guarantees a valid source.
        unsafe { resources.copy(room, source, false, tuner) };
        self.write_descriptor::<usize>(descriptor);
        self.traffic.staged += len as u64;
        Some(self.publish(resources, outgoing, payload_kind, len, run))
    }

    /// How many slices the next frame should have, of a payload of `len` bytes.
    pub(super) fn slices_for(&self, resources: &LinkResources, len: usize) -> usize {
        // With checksums, a frame must fit in a block.
        if resources.workers().gain_on(2 * len) && !self.has_checksums { WIDE_RUN } else { 1 }
    }

    /// Whether the link may hold a frame of that many more `slices`, once it has freed what it can.
    pub(super) fn may_hold(&mut self, resources: &mut LinkResources, slices: usize) -> bool {
        self.reclaim(resources);
        self.sender.slices + slices
            <= if slices > 1 { WIDE_SLICES_PER_LINK } else { SLICES_PER_LINK }
    }

    /// Takes that many `slices`, or else one, for a reader on another NUMA `node` or on this
    /// rank's.
    pub(super) fn take_run(
        &self,
        resources: &mut LinkResources,
        slices: usize,
        node: Option<u16>,
    ) -> Option<SliceRun> {
        let place =
            |run| node.into_iter().for_each(|node| numa::prefer_node(self.mine.run(run), node));
        let pool = &mut resources.pool;
        pool.take(slices, node, place).or_else(|| pool.take(1, node, place))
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
        // A checksum is of the source, so that it covers the copy too. Workers need a wide frame.
        let is_wide = self.slices_for(resources, len) > 1;
        if self.has_checksums || is_wide || !self.mine.has_pool() || !self.has_room(resources) {
            return None;
        }
        let viewed = if overwrites_input { self.take_viewed_recycled(len) } else { None };
        let recycled = viewed.or_else(|| self.take_recycled(resources, len))?;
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

    /// A recycled buffer to send `len` bytes in: one that was received, or a new one if the pool
    /// has plenty.
    fn take_recycled(&mut self, resources: &mut LinkResources, len: usize) -> Option<RecycledBuf> {
        self.recycled_bufs.take(len.min(SLICE)).or_else(|| {
            let can_spare = self.sender.dedicated.len() < MAX_RECYCLED
                && resources.pool.free_slices() > SLICES / 2;
            let run = can_spare.then(|| self.take_run(resources, 1, None))??;
            self.sender.dedicated.push(run);
            Some(RecycledBuf(run.first.into()))
        })
    }

    /// Writes in the next slot where its payload is.
    #[inline]
    pub(super) fn write_descriptor<T: bytemuck::Pod>(&mut self, descriptor: T) {
        // SAFETY: every caller has checked `has_room`, so the peer is not reading the slot.
        unsafe { self.ring.next_slot().payload().write(descriptor) }
    }

    #[inline(always)]
    pub(super) fn publish(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
        payload_kind: u8,
        len: usize,
        run: Option<SliceRun>,
    ) -> usize {
        let sent = self.ring.sent();
        let mut header =
            Header::new(resources.communicator, sent, outgoing.match_info, payload_kind, len);
        if outgoing.is_granting {
            header.payload_kind |= payload_kind::GRANTING;
        }
        if self.has_checksums {
            header.payload_kind |= payload_kind::CHECKED;
            self.write_checksum(header, outgoing.bytes.first(len));
        }
        self.publish_header(resources, &header, run);
        len
    }

    #[inline(always)]
    pub(super) fn publish_header(
        &mut self,
        resources: &mut LinkResources,
        header: &Header,
        run: Option<SliceRun>,
    ) {
        let sent = self.ring.sent();
        // SAFETY: only this link writes the ring, and every caller has checked `has_room`.
        unsafe { self.ring.next_slot().set_header(header) };
        self.ring.publish();
        self.sender.slot_resources[sent as usize % SLOTS] =
            SlotResources { side: self.sender.side.mark(), run };
        self.sender.slices += run.map_or(0, |run| run.len.into());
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
