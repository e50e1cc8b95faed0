//! The receiving half of a shared-memory link, which finds each payload wherever the sender put it.

use oxccl_abi::{Handle, P2pBox, RegionBox};
use oxccl_os::check_memory;

use super::{RecycledBuf, ShmLink, ZeroCopyDesc, payload_kind, segment::SLOT_PAYLOAD};
use crate::{
    AlignedBuf, CopyTuner, FrameInfo, LinkError, LinkResources, RawBuf,
    frame::{self, Header, MatchInfo},
    memory::{BLOCK, check_mapping},
};

/// The most of a peer's allocations that stay mapped.
const MAX_MAPPINGS: usize = 128;

/// The most that is copied at a time, so that one poll stays short.
const MAX_COPY: usize = 1 << 20;

/// The most of a private buffer that is fetched at a time for a reduction, to stay in the cache.
const MAX_FETCH: usize = 64 << 10;

/// The frame that is being consumed.
#[derive(Clone, Copy)]
struct CurrentFrame {
    match_info: MatchInfo,
    payload_kind: u8,
    is_granting: bool,
    /// Bytes not yet consumed.
    left: usize,
    /// The next of those bytes, where they can be read. Only a private payload has fewer readable
    /// than `left`.
    readable: RawBuf,
}

#[derive(Default)]
pub(super) struct Receiver {
    current: Option<CurrentFrame>,
    /// For a private payload: its handle, and the offset of what is not yet fetched.
    private: Option<(Handle, usize)>,
    fetched: Option<AlignedBuf>,
    /// The recycled buffer that holds the frame, if any, and the frame's length.
    recycled: Option<(RecycledBuf, usize)>,
    /// Most recently used last.
    mappings: Vec<(Handle, RegionBox)>,
    tuner: CopyTuner,
}

impl Receiver {
    /// The block that a private payload is fetched into.
    fn block(&mut self, resources: &mut LinkResources) -> Result<RawBuf, LinkError> {
        let block = self.fetched.take().map_or_else(|| resources.blocks.take(), Ok)?;
        Ok(self.fetched.insert(block).all())
    }
}

/// Maps a peer's allocation, which its frame says has `size` bytes.
#[cold]
fn map(resources: &LinkResources, handle: &Handle, size: usize) -> Result<RegionBox, LinkError> {
    let exhausted = |limit| LinkError::exhausted("map a peer's shared buffer", limit);
    let region = p2p(resources)?.map(handle).into_result();
    let region = region
        .map_err(|why| check_mapping(size).map_or_else(exhausted, |()| LinkError::new(why)))?;
    check_memory(0).map(|()| region).map_err(exhausted)
}

fn p2p(resources: &LinkResources) -> Result<&P2pBox, LinkError> {
    let p2p = resources.transports.p2p.as_ref().map(|p2p| &p2p.inner);
    p2p.ok_or_else(|| {
        LinkError::new(
            "the peer sent a zero-copy frame, but peer access is off on this rank. Set \
             NCCL_P2P_DISABLE alike on both",
        )
    })
}

impl ShmLink {
    #[inline(always)]
    pub(crate) fn peek(
        &mut self,
        resources: &mut LinkResources,
    ) -> Result<Option<FrameInfo>, LinkError> {
        if let Some(current) = &self.receiver.current {
            return Ok(Some(FrameInfo { match_info: current.match_info, len: current.left }));
        }
        let Some(body) = self.ring.peek() else {
            self.pattern.note_empty();
            return Ok(None);
        };
        // SAFETY: the frame is published.
        let header = unsafe { body.header() };
        let payload = body.payload();
        let match_info = header.match_info();
        let len = header.len as usize;

        // A small payload is in the slot itself. That is the fast path.
        let in_slot = header.payload_kind == payload_kind::SLOT && len <= SLOT_PAYLOAD;
        let readable = if in_slot && header.is_from(resources.communicator) {
            payload.first(len)
        } else if self.has_checksums {
            self.verify(resources, header, payload)?
        } else {
            self.locate(resources, &header, payload)?
        };
        let payload_kind = header.payload_kind & !(payload_kind::CHECKED | payload_kind::GRANTING);
        let is_granting = header.payload_kind & payload_kind::GRANTING != 0;
        let current = CurrentFrame { match_info, payload_kind, is_granting, left: len, readable };
        self.receiver.current = Some(current);
        Ok(Some(FrameInfo { match_info, len }))
    }

    /// Returns the whole payload, once it has matched its checksum.
    #[cold]
    fn verify(
        &mut self,
        resources: &mut LinkResources,
        header: Header,
        slot: RawBuf,
    ) -> Result<RawBuf, LinkError> {
        let len = header.len as usize;
        let plain = Header { payload_kind: header.payload_kind ^ payload_kind::CHECKED, ..header };
        let mut payload = self.locate(resources, &plain, slot)?;
        if payload.size() < len {
            payload = self.receiver.block(resources)?.first(len.min(BLOCK));
            // SAFETY: the block is the link's own.
            unsafe { self.fetch(resources, payload) }?;
        }
        // SAFETY: the frame is published, so its payload and its checksum stay as they are.
        let (bytes, expected) = unsafe {
            (payload.as_slice(), self.inbound.checksum(self.ring.consumed()).read::<u32>())
        };
        if len <= BLOCK && frame::checksum(bytemuck::bytes_of(&header), bytes) == expected {
            return Ok(payload);
        }
        if plain.payload_kind >= payload_kind::PRIVATE {
            self.check_sender_live()?;
        }
        Err(LinkError::corrupted(&self.plugin, len))
    }

    /// Fails if the sender has aborted. A rank that was stopped may wake long after the sender gave
    /// up and reused its buffer.
    fn check_sender_live(&self) -> Result<(), LinkError> {
        let aborted =
            || LinkError::new("the sender aborted the call while its buffer was being read");
        self.theirs.are_buffers_valid().then_some(()).ok_or_else(aborted)
    }

    /// Checks that the sender's buffer was still valid while the current frame was being read.
    pub fn confirm_viewed(&self) -> Result<(), LinkError> {
        match &self.receiver.current {
            Some(current) if current.payload_kind >= payload_kind::PRIVATE => {
                self.check_sender_live()
            }
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn finish_zero_copy(&mut self, resources: &mut LinkResources) -> Result<(), LinkError> {
        self.check_sender_live()?;
        resources.blocks.give_back(self.receiver.fetched.take());
        Ok(())
    }

    /// As much of a payload as can be read in place, given the contents of its `slot`.
    fn locate(
        &mut self,
        resources: &LinkResources,
        header: &Header,
        slot: RawBuf,
    ) -> Result<RawBuf, LinkError> {
        // SAFETY: the frame is published, so its slot stays as it is.
        let ZeroCopyDesc { offset, handle, size } = unsafe { slot.read() };
        let len = header.len as usize;
        let payload = match header.payload_kind & !payload_kind::GRANTING {
            _ if !header.is_from(resources.communicator) => None,
            payload_kind::SLOT => slot.get(0, len),
            payload_kind::SIDE => self.inbound.side().get(offset, len),
            payload_kind::POOL => self.theirs.pool_from(offset).and_then(|rest| rest.get(0, len)),
            payload_kind::WRITTEN => self.grants.written(offset, len),
            payload_kind::RECYCLED => {
                self.receiver.recycled = Some((RecycledBuf(offset), len));
                self.recycled_slice(RecycledBuf(offset)).and_then(|slice| slice.get(0, len))
            }
            payload_kind::MAPPED => self.mapping(resources, Handle(handle), size)?.get(offset, len),
            payload_kind::PRIVATE => {
                self.receiver.private = Some((Handle(handle), offset));
                Some(RawBuf::EMPTY)
            }
            _ => None,
        };
        payload.ok_or_else(|| LinkError::new("a frame in shared memory is malformed"))
    }

    /// The peer's allocation that has `handle`.
    pub(super) fn mapping(
        &mut self,
        resources: &LinkResources,
        handle: Handle,
        size: usize,
    ) -> Result<RawBuf, LinkError> {
        let mappings = &mut self.receiver.mappings;
        if let Some(known) = mappings.iter().rposition(|mapping| mapping.0 == handle) {
            mappings[known..].rotate_left(1);
        } else {
            let region = map(resources, &handle, size)?;
            if mappings.len() == MAX_MAPPINGS {
                mappings.remove(0);
            }
            mappings.push((handle, region));
        }
        let region = &mappings[mappings.len() - 1].1;
        Ok(RawBuf::new(region.address(), region.size()))
    }

    #[inline]
    pub(super) fn has_current_frame(&self) -> bool {
        self.receiver.current.is_some()
    }

    pub(super) fn is_frame_granting(&self) -> bool {
        self.receiver.current.is_some_and(|current| current.is_granting)
    }

    /// Takes the recycled buffer that holds the current frame, if that is all unconsumed and has
    /// `len` bytes.
    pub(super) fn take_viewed_recycled(&mut self, len: usize) -> Option<RecycledBuf> {
        let current = self.receiver.current?;
        let slice = self.recycled_slice(self.receiver.recycled?.0)?;
        self.receiver
            .recycled
            .take_if(|_| current.left == len && current.readable.start() == slice.start())
            .map(|(buffer, _)| buffer)
    }

    #[inline]
    fn current(&mut self) -> &mut CurrentFrame {
        self.receiver.current.as_mut().expect("a frame was peeked")
    }

    /// Fills `target` with the next bytes of a private payload.
    ///
    /// # Safety
    /// `target` must be valid, and otherwise unused.
    unsafe fn fetch(&mut self, resources: &LinkResources, target: RawBuf) -> Result<(), LinkError> {
        let (handle, offset) = self.receiver.private.as_mut().expect("the payload is private");
        // SAFETY: the caller promises that the target is valid.
        let read = unsafe { p2p(resources)?.read(handle, *offset, target.start(), target.size()) };
        read.into_result().map_err(LinkError::new)?;
        *offset += target.size();
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn view(
        &mut self,
        resources: &mut LinkResources,
        granule: usize,
    ) -> Result<RawBuf, LinkError> {
        let CurrentFrame { left, readable, .. } = *self.current();
        if readable.size() == 0 && left > 0 {
            let block =
                self.receiver.block(resources)?.first(left.min(MAX_FETCH - MAX_FETCH % granule));
            // SAFETY: the block is the link's own.
            unsafe { self.fetch(resources, block) }?;
            self.current().readable = block;
        }
        Ok(self.current().readable)
    }

    /// Copies the frame's next bytes to `target`, with non-temporal stores if `NON_TEMPORAL`.
    ///
    /// # Safety
    /// As for [`Link::read`](crate::Link::read).
    #[inline(always)]
    pub unsafe fn read<const NON_TEMPORAL: bool>(
        &mut self,
        resources: &mut LinkResources,
        target: RawBuf,
    ) -> Result<usize, LinkError> {
        resources.devices.require_host(target, &self.plugin)?;
        let CurrentFrame { left, readable, .. } = *self.current();
        let len = if readable.size() == 0 { left } else { readable.size() }.min(MAX_COPY);

        // A private payload is read straight from the sender's memory into the target. A payload
        // that was written under a grant is there already.
        if readable.size() < len {
            // SAFETY: the caller promises that the target is valid.
            unsafe { self.fetch(resources, target.first(len)) }?;
            self.current().readable = target.first(len);
        } else if readable.start() != target.start() {
            // SAFETY: the caller guarantees a valid target, and `peek` checked that the payload
            // lies in mapped memory.
            unsafe {
                resources.copy(target, readable.first(len), NON_TEMPORAL, &mut self.receiver.tuner)
            };
        }
        self.consume(resources, len)?;
        Ok(len)
    }

    #[inline(always)]
    pub(crate) fn consume(
        &mut self,
        resources: &mut LinkResources,
        len: usize,
    ) -> Result<(), LinkError> {
        let current = self.current();
        current.readable = current.readable.skip(len);
        current.left -= len;
        resources.progress_count += 1;
        if current.left > 0 {
            return Ok(());
        }

        // The frame is finished. Keep its buffer for our next send, or check that the sender's was
        // valid.
        let kind = current.payload_kind;
        if let Some((buffer, bytes_read)) = self.receiver.recycled.take() {
            self.recycled_bufs.keep(buffer, bytes_read);
        } else if kind >= payload_kind::PRIVATE {
            self.finish_zero_copy(resources)?;
        }
        self.receiver.current = None;
        self.release_slot(kind == payload_kind::SLOT);
        Ok(())
    }

    /// Gives the finished frame's slot back to the sender, which waits for nothing else that the
    /// frame holds if the payload `was_in_slot`.
    #[inline(always)]
    pub(super) fn release_slot(&mut self, was_in_slot: bool) {
        if was_in_slot {
            self.ring.consume_lazily()
        } else {
            self.ring.consume()
        }
        self.theirs.wake();
        self.pattern.note_consumed(&self.ring, was_in_slot);
    }
}
