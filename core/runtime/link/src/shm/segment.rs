//! The layout of a rank's shared-memory segment.
//!
//! A segment holds a header, a *peer area* for each class and each rank on the host, and the slice
//! pool. A peer area has a ring, a side buffer, and room for a [grant](super::grant). Only that
//! peer writes it, and only the segment's owner polls it.

use std::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

use bytemuck::Zeroable;
use oxccl_abi::RegionBox;

use super::{
    grant::GrantDesc,
    numa,
    ring::{self, Padded, ValidFlag, WriteFlag},
};
use crate::{
    AlignedBuf, LinkClass, LinkError, RawBuf,
    frame::Header,
    pool::{SLICES, SliceRun},
};

/// Frames that may be in a ring at once.
pub(super) const SLOTS: usize = 64;
/// Bytes of payload that fit in a slot, behind the header.
pub(super) const SLOT_PAYLOAD: usize = 128 - size_of::<Header>();
const _: () = assert!(SLOT_PAYLOAD == oxccl_abi::INLINE_BYTES);
/// Bytes of a side buffer, for payloads that fit no slot and are too small for the pool.
pub(super) const SIDE_BYTES: usize = 16 << 10;
/// Bytes in a slice of the pool. Smaller slices need more frames: 16 KiB measured 5% slower, and
/// 8 KiB 14% slower.
pub(super) const SLICE: usize = 32 << 10;

#[repr(C)]
struct SegmentHeader {
    /// The [handshake](crate::RegionHandle) uses this.
    _token: AtomicU64,
    buffers_valid: ValidFlag,
    /// The owner's NUMA node plus 1, or 0 if it is not on one of several.
    numa_node: AtomicU32,
    /// The owner's [`Doorbell`](super::Doorbell).
    doorbell: Padded<AtomicU32>,
}

/// Bytes of a header that are its number, which the ring keeps.
const NUMBER_BYTES: usize = size_of::<u32>();

/// What follows the number in a slot.
#[repr(C)]
pub(super) struct SlotBody {
    header: UnsafeCell<[u8; size_of::<Header>() - NUMBER_BYTES]>,
    payload: UnsafeCell<[u8; SLOT_PAYLOAD]>,
}

impl SlotBody {
    #[inline]
    pub(super) fn payload(&self) -> RawBuf {
        RawBuf::new(self.payload.get().cast(), SLOT_PAYLOAD)
    }

    /// The header, with 0 for its number.
    ///
    /// # Safety
    /// The frame must be published, and not consumed.
    #[inline]
    pub(super) unsafe fn header(&self) -> Header {
        let mut header = Header::zeroed();
        // SAFETY: the caller guarantees that the frame is published, so nothing writes the slot.
        bytemuck::bytes_of_mut(&mut header)[NUMBER_BYTES..]
            .copy_from_slice(unsafe { &*self.header.get() });
        header
    }

    /// # Safety
    /// The slot must be vacant, and the caller its ring's only writer.
    #[inline]
    pub(super) unsafe fn set_header(&self, header: &Header) {
        // SAFETY: the caller guarantees that the slot is free, and that nothing else writes it.
        unsafe { &mut *self.header.get() }
            .copy_from_slice(&bytemuck::bytes_of(header)[NUMBER_BYTES..]);
    }
}

#[repr(C)]
struct PeerAreaLayout {
    ring: ring::RingMemory<SlotBody, SLOTS>,
    write_flag: Padded<WriteFlag>,
    grant: Padded<GrantDesc>,
    side: [u8; SIDE_BYTES],
    checksums: [u32; SLOTS],
}

enum Backing {
    Shared {
        _region: RegionBox,
    },
    /// For a rank's link to itself.
    Private {
        _bytes: AlignedBuf,
    },
}

/// A rank's segment, mapped by itself or by a peer.
pub(crate) struct Segment {
    base: *mut u8,
    ranks: usize,
    /// Empty if the segment has no pool.
    pool: RawBuf,
    _backing: Backing,
}

// SAFETY: `base` points into the backing, which is `Send + Sync`. Shared words are atomics, and the
// ring's protocol gives every other byte one user at a time.
unsafe impl Send for Segment {}
// SAFETY: shared words are atomics, and the ring's protocol guards every other byte.
unsafe impl Sync for Segment {}

impl Segment {
    /// Bytes in the segment of one of `ranks` ranks on a host.
    pub(crate) fn size(ranks: usize, has_pool: bool) -> usize {
        let areas =
            size_of::<SegmentHeader>() + ranks * LinkClass::ALL.len() * size_of::<PeerAreaLayout>();
        if has_pool { areas.next_multiple_of(SLICE) + SLICES * SLICE } else { areas }
    }

    /// The segment in `region`, unless that is too small or misaligned.
    pub(crate) fn new(region: RegionBox, ranks: usize, has_pool: bool) -> Option<Self> {
        let base = region.address();
        let fits = region.size() >= Self::size(ranks, has_pool)
            && base.cast::<SegmentHeader>().is_aligned();
        fits.then(|| Self::at(base, ranks, has_pool, Backing::Shared { _region: region }))
    }

    fn at(base: *mut u8, ranks: usize, has_pool: bool, _backing: Backing) -> Self {
        let pool_start = base.wrapping_add(Self::size(ranks, false).next_multiple_of(SLICE));
        let pool = if has_pool { RawBuf::new(pool_start, SLICES * SLICE) } else { RawBuf::EMPTY };
        Self { base, ranks, pool, _backing }
    }

    pub(super) fn private(has_pool: bool) -> Result<Self, LinkError> {
        let bytes = AlignedBuf::new(Self::size(1, has_pool), "for its link to itself")?;
        let base = bytes.all().start();
        Ok(Self::at(base, 1, has_pool, Backing::Private { _bytes: bytes }))
    }

    #[inline]
    fn header(&self) -> &SegmentHeader {
        // SAFETY: every segment starts with an aligned `SegmentHeader`, which is all atomics.
        unsafe { &*self.base.cast() }
    }

    /// Marks the owner's segment as live.
    pub(crate) fn set_buffers_valid(&self) {
        self.header().buffers_valid.set_valid();
    }

    /// Tells peers that the owner's zero-copy buffers may have changed.
    pub(crate) fn invalidate_buffers(&self) {
        self.header().buffers_valid.invalidate();
    }

    /// Whether the owner's buffers were still valid during the reads just before this call.
    pub(super) fn are_buffers_valid(&self) -> bool {
        self.header().buffers_valid.is_valid()
    }

    #[inline]
    pub(super) fn valid_flag(&self) -> &ValidFlag {
        &self.header().buffers_valid
    }

    /// Puts the peer areas on the owner's NUMA node, before any peer knows of the segment.
    pub(crate) fn place_on(&self, node: u16) {
        self.header().numa_node.store(u32::from(node) + 1, Relaxed);
        numa::prefer_node(RawBuf::new(self.base, Self::size(self.ranks, false)), node);
    }

    pub(super) fn numa_node(&self) -> Option<u16> {
        self.header().numa_node.load(Relaxed).checked_sub(1).map(|node| node as u16)
    }

    #[inline]
    pub(super) fn doorbell_word(&self) -> &AtomicU32 {
        &self.header().doorbell.0
    }

    /// The area of the host's `index`th rank.
    pub(super) fn peer_area(&self, index: usize, class: LinkClass) -> PeerArea {
        assert!(index < self.ranks);
        let areas = self.base.wrapping_add(size_of::<SegmentHeader>()).cast::<PeerAreaLayout>();
        PeerArea(areas.wrapping_add(index * LinkClass::ALL.len() + class as usize))
    }

    #[inline]
    pub(super) fn has_pool(&self) -> bool {
        self.pool.size() > 0
    }

    /// The pool from slice `index` to its end, if there is such a slice.
    #[inline]
    pub(super) fn pool_from(&self, index: usize) -> Option<RawBuf> {
        (index < self.pool.size() / SLICE).then(|| self.pool.skip(index * SLICE))
    }

    /// The memory of a run that was taken from this segment's pool.
    #[inline]
    pub(super) fn run(&self, run: SliceRun) -> RawBuf {
        let rest = self.pool_from(run.first.into()).expect("the run is from the pool");
        rest.first(usize::from(run.len) * SLICE)
    }
}

/// One direction of a link. It must not outlive its segment.
#[derive(Clone, Copy)]
pub(super) struct PeerArea(*mut PeerAreaLayout);

impl PeerArea {
    pub(super) fn ring(self) -> *const ring::RingMemory<SlotBody, SLOTS> {
        // SAFETY: the `ShmLink` that holds this area also holds the segment.
        unsafe { &raw const (*self.0).ring }
    }

    #[inline]
    pub(super) fn side(self) -> RawBuf {
        // SAFETY: the `ShmLink` that holds this area also holds the segment.
        RawBuf::new(unsafe { &raw mut (*self.0).side }.cast(), SIDE_BYTES)
    }

    #[inline]
    pub(super) fn write_flag(&self) -> &WriteFlag {
        // SAFETY: the `ShmLink` that holds this area also holds the segment, and the flag is
        // atomic.
        unsafe { &(*self.0).write_flag.0 }
    }

    #[inline]
    pub(super) fn grant(self) -> RawBuf {
        // SAFETY: the `ShmLink` that holds this area also holds the segment.
        RawBuf::new(unsafe { &raw mut (*self.0).grant }.cast(), size_of::<GrantDesc>())
    }

    /// The checksum word of the frame that follows `earlier` others. There is one for each slot.
    pub(super) fn checksum(self, earlier: u64) -> RawBuf {
        // SAFETY: the `ShmLink` that holds this area also holds the segment.
        let word = unsafe { &raw mut (*self.0).checksums[earlier as usize % SLOTS] };
        RawBuf::new(word.cast(), size_of::<u32>())
    }
}
