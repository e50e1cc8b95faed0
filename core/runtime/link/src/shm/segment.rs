//! The layout of a rank's shared segment.
//!
//! A segment holds a header, a port for each lane of each rank on the host, and the pool. A rank
//! polls only its own ports; each has one writer, the peer that it is for.

use std::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU32, AtomicU64},
};

use bytemuck::Zeroable;
use oxccl_abi::RegionBox;

use super::ring::{self, Epoch, Padded};
use crate::{Bytes, Fault, Lane, RawBuf, frame::Header, memory::SLICES};

/// Frames that may be in a ring at once.
pub(super) const SLOTS: usize = 64;
/// Bytes of payload that fit in a slot, behind the header.
pub(super) const SLOT_PAYLOAD: usize = 128 - size_of::<Header>();
const _: () = assert!(SLOT_PAYLOAD == oxccl_abi::INLINE_BYTES);
/// Bytes of a port for payloads that fit no slot and are too small for the pool.
pub(super) const SIDE_BYTES: usize = 16 << 10;
/// Bytes in a slice of the pool.
pub(super) const SLICE: usize = 32 << 10;

#[repr(C)]
struct Front {
    /// The [handshake](crate::RegionOffer) uses this.
    _token: AtomicU64,
    epoch: Epoch,
    /// The owner's [`Doorbell`](super::Doorbell).
    doorbell: Padded<AtomicU32>,
}

/// Bytes of a header that are its number, which the ring keeps.
const NUMBER: usize = size_of::<u32>();

/// What follows the number in a slot.
#[repr(C)]
pub(super) struct Body {
    header: UnsafeCell<[u8; size_of::<Header>() - NUMBER]>,
    payload: UnsafeCell<[u8; SLOT_PAYLOAD]>,
}

impl Body {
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
        // SAFETY: by the caller's promise, nothing writes the slot.
        bytemuck::bytes_of_mut(&mut header)[NUMBER..]
            .copy_from_slice(unsafe { &*self.header.get() });
        header
    }

    /// # Safety
    /// The slot must be vacant, and the caller its port's only writer.
    #[inline]
    pub(super) unsafe fn set_header(&self, header: &Header) {
        // SAFETY: by the caller's promise, nothing else uses the slot.
        unsafe { &mut *self.header.get() }.copy_from_slice(&bytemuck::bytes_of(header)[NUMBER..]);
    }
}

#[repr(C)]
struct PortLayout {
    ring: ring::Port<Body, SLOTS>,
    side: [u8; SIDE_BYTES],
    checksums: [u32; SLOTS],
}

enum Backing {
    Shared {
        _region: RegionBox,
    },
    /// For a rank's link to itself.
    Private {
        _bytes: Bytes,
    },
}

/// A rank's segment, mapped by itself or by a peer.
pub(crate) struct Segment {
    base: *mut u8,
    ranks: usize,
    has_pool: bool,
    _backing: Backing,
}

// SAFETY: `base` points into the backing, which is `Send + Sync`. Shared words are atomics, and
// the rest is reached through ports, whose protocol gives each byte one user at a time.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// Bytes in the segment of one of `ranks` ranks on a host.
    pub(crate) fn size(ranks: usize, has_pool: bool) -> usize {
        let ports = size_of::<Front>() + ranks * Lane::ALL.len() * size_of::<PortLayout>();
        if has_pool { ports.next_multiple_of(SLICE) + SLICES * SLICE } else { ports }
    }

    /// The segment in `region`, unless that is too small or misaligned.
    pub(crate) fn new(region: RegionBox, ranks: usize, has_pool: bool) -> Option<Self> {
        let base = region.address();
        let fits =
            region.size() >= Self::size(ranks, has_pool) && base.cast::<Front>().is_aligned();
        fits.then_some(Self {
            base,
            ranks,
            has_pool,
            _backing: Backing::Shared { _region: region },
        })
    }

    pub(super) fn private(has_pool: bool) -> Result<Self, Fault> {
        let bytes = Bytes::new(Self::size(1, has_pool), "for its link to itself")?;
        let base = bytes.all().start();
        Ok(Self { base, ranks: 1, has_pool, _backing: Backing::Private { _bytes: bytes } })
    }

    #[inline]
    fn front(&self) -> &Front {
        // SAFETY: every segment starts with an aligned `Front`, which is all atomics.
        unsafe { &*self.base.cast() }
    }

    /// Marks the owner's segment as live.
    pub(crate) fn open(&self) {
        self.front().epoch.open();
    }

    /// Tells peers that buffers which the owner lent them may have changed.
    pub(crate) fn revoke(&self) {
        self.front().epoch.revoke();
    }

    /// Whether what was just read from the owner's buffers was still on loan.
    pub(super) fn still_lends(&self) -> bool {
        self.front().epoch.still_lends()
    }

    #[inline]
    pub(super) fn doorbell_word(&self) -> &AtomicU32 {
        &self.front().doorbell.0
    }

    /// The port for the host's `index`th rank.
    pub(super) fn port(&self, index: usize, lane: Lane) -> Port {
        assert!(index < self.ranks);
        let ports = self.base.wrapping_add(size_of::<Front>()).cast::<PortLayout>();
        Port(ports.wrapping_add(index * Lane::ALL.len() + lane as usize))
    }

    #[inline]
    pub(super) fn has_pool(&self) -> bool {
        self.has_pool
    }

    /// A slice of the pool, if there is such a slice.
    #[inline]
    pub(super) fn slice(&self, index: usize) -> Option<RawBuf> {
        let pool = Self::size(self.ranks, false).next_multiple_of(SLICE);
        (self.has_pool && index < SLICES)
            .then(|| RawBuf::new(self.base.wrapping_add(pool + index * SLICE), SLICE))
    }
}

/// One direction of a link. It must not outlive its segment.
#[derive(Clone, Copy)]
pub(super) struct Port(*mut PortLayout);

impl Port {
    pub(super) fn ring(self) -> *const ring::Port<Body, SLOTS> {
        // SAFETY: the port lies inside a live segment.
        unsafe { &raw const (*self.0).ring }
    }

    #[inline]
    pub(super) fn side(self) -> RawBuf {
        // SAFETY: the port lies inside a live segment.
        RawBuf::new(unsafe { &raw mut (*self.0).side }.cast(), SIDE_BYTES)
    }

    /// Where the checksum is of the frame that follows `earlier` others. It belongs to the slot.
    pub(super) fn checksum(self, earlier: u64) -> RawBuf {
        // SAFETY: the port lies inside a live segment.
        let word = unsafe { &raw mut (*self.0).checksums[earlier as usize % SLOTS] };
        RawBuf::new(word.cast(), size_of::<u32>())
    }
}
