//! The private memory of links and plans: aligned buffers, the block pool and a byte ring.

use std::{
    alloc::{self, Layout},
    ptr::NonNull,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use oxccl_abi::BUFFERED_BYTES;
use oxccl_os::{Limit, check_descriptors, check_memory};
use rustix::param::page_size;

use crate::{LinkError, RawBuf, StableRange};

/// Whether this process has started a network that registers memory.
static EXPECTS_REGISTRATION: AtomicBool = AtomicBool::new(false);

/// Zeroed bytes at a fixed address, aligned to a pair of cache lines. They are reached only through
/// [`RawBuf`]s, because plugins hold pointers into them while transfers are in flight.
#[derive(Debug)]
pub struct AlignedBuf {
    allocation: NonNull<u8>,
    size: usize,
    /// The bytes start at a multiple of this, and the allocation has the rest of their last unit.
    unit: usize,
    stable_range: Option<StableRange>,
}

// SAFETY: the bytes are owned, and this type never reads or writes them.
unsafe impl Send for AlignedBuf {}
// SAFETY: a shared reference gives only a `RawBuf`, whose accesses are unsafe.
unsafe impl Sync for AlignedBuf {}

impl AlignedBuf {
    const ALIGN: usize = 128;

    /// Aligning by hand lets the allocator hand out untouched pages instead of clearing them. It
    /// takes one more unit, which only a large buffer can afford.
    fn layout(size: usize, unit: usize) -> Layout {
        let layout = match size.next_multiple_of(unit) {
            whole if whole >= 16 * unit => Layout::array::<u8>(whole + unit),
            whole => Layout::from_size_align(whole, unit),
        };
        layout.expect("sizes are bounded by the plan's limits")
    }

    /// No bytes, and no allocation.
    pub fn empty() -> Self {
        Self { allocation: NonNull::dangling(), size: 0, unit: Self::ALIGN, stable_range: None }
    }

    /// Allocates `size` bytes, unless they are not available or would leave the process with no
    /// memory to spare. The error says that they were for `purpose`.
    pub(crate) fn new(size: usize, purpose: &str) -> Result<Self, LinkError> {
        Self::in_units_of(Self::ALIGN, size, purpose)
    }

    /// Allocates bytes that share no page with other memory. A forked child may lack the pages that
    /// a network has registered, and must not lose its own objects with them.
    pub(crate) fn in_own_pages(size: usize, purpose: &str) -> Result<Self, LinkError> {
        Self::in_units_of(page_size(), size, purpose)
    }

    fn in_units_of(unit: usize, size: usize, purpose: &str) -> Result<Self, LinkError> {
        if size == 0 {
            return Ok(Self::empty());
        }
        // SAFETY: the layout is not empty.
        let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(Self::layout(size, unit)) });
        let buffer =
            allocation.map(|allocation| Self { allocation, size, unit, stable_range: None });
        // Free the bytes before formatting the error, which takes memory too.
        let buffer = buffer.ok_or(Limit::Memory).and_then(|it| check_memory(0).map(|()| it));
        buffer.map_err(|limit| {
            LinkError::exhausted(format!("allocate {size} bytes {purpose}"), limit)
        })
    }

    /// Gives [stable](Self::stable) bytes pages of their own from now on. A rank calls this when it
    /// starts a network that registers memory, before it has links. Other processes save the room.
    pub fn expect_registration() {
        EXPECTS_REGISTRATION.store(true, Relaxed);
    }

    pub(crate) fn expects_registration() -> bool {
        EXPECTS_REGISTRATION.load(Relaxed)
    }

    /// Allocates bytes that networks may keep registered.
    pub fn stable(size: usize, purpose: &str) -> Result<Self, LinkError> {
        let unit = if Self::expects_registration() { page_size() } else { Self::ALIGN };
        let mut buffer = Self::in_units_of(unit, size, purpose)?;
        let whole = size.next_multiple_of(unit);
        // SAFETY: the bytes never move, and dropping them ends the stable range first.
        buffer.stable_range = Some(unsafe { StableRange::new(buffer.all().start(), whole) });
        Ok(buffer)
    }

    /// Allocates bytes for a frame. A network receives straight into them, unless they are few.
    pub(crate) fn for_frame(size: usize) -> Result<Self, LinkError> {
        const PURPOSE: &str = "for a frame";
        if size > BUFFERED_BYTES { Self::stable(size, PURPOSE) } else { Self::new(size, PURPOSE) }
    }

    /// All the bytes.
    #[inline]
    pub fn all(&self) -> RawBuf {
        let mask = self.unit - 1;
        RawBuf::new(self.allocation.as_ptr().map_addr(|start| (start + mask) & !mask), self.size)
    }
}

impl Drop for AlignedBuf {
    fn drop(&mut self) {
        self.stable_range = None;
        if self.size > 0 {
            // SAFETY: this is the allocation and layout of `in_units_of`.
            unsafe { alloc::dealloc(self.allocation.as_ptr(), Self::layout(self.size, self.unit)) }
        }
    }
}

/// After a plugin has failed to make or map `size` bytes of shared memory: fails if this process is
/// at a limit that explains it.
pub(crate) fn check_mapping(size: usize) -> Result<(), Limit> {
    // One descriptor finds a peer's file, and another opens it.
    check_descriptors(2).and_then(|()| check_memory(size))
}

/// The size of a block, and so the most that a frame on a network holds.
pub(crate) const BLOCK: usize = 256 << 10;

/// Blocks that all of an engine's links share, for frames that wait to be reduced or retransmitted.
#[derive(Debug, Default)]
pub(crate) struct BlockPool {
    free: Vec<AlignedBuf>,
    in_use: usize,
}

impl BlockPool {
    /// Beyond this many blocks in use, only frames that cannot do without a block get one.
    const SOFT_LIMIT: usize = 32;

    /// Takes a block, even beyond the soft limit. A plan's fan-in bounds the blocks that receivers
    /// hold, and each sender has its own limit.
    pub(crate) fn take(&mut self) -> Result<AlignedBuf, LinkError> {
        if self.free.is_empty() {
            self.allocate()?;
        }
        self.in_use += 1;
        Ok(self.free.pop().expect("a block is free"))
    }

    pub(crate) fn is_below_limit(&self) -> bool {
        self.in_use < Self::SOFT_LIMIT
    }

    pub(crate) fn take_if_below_limit(&mut self) -> Result<Option<AlignedBuf>, LinkError> {
        self.is_below_limit().then(|| self.take()).transpose()
    }

    #[cold]
    fn allocate(&mut self) -> Result<(), LinkError> {
        // Allocate many at once, untouched, so that timing does not decide which call allocates.
        let count = if self.in_use == 0 { Self::SOFT_LIMIT } else { 1 };
        let blocks = (0..count).map(|_| AlignedBuf::stable(BLOCK, "for a frame").ok());
        let blocks: Vec<_> = blocks.collect::<Option<_>>().ok_or_else(|| {
            let action = format!("allocate {} bytes for the frames of its links", count * BLOCK);
            LinkError::exhausted(action, Limit::Memory)
        })?;
        self.free.reserve(self.in_use + count);
        self.free.extend(blocks);
        Ok(())
    }

    pub(crate) fn give_back(&mut self, block: Option<AlignedBuf>) {
        self.in_use -= usize::from(block.is_some());
        self.free.extend(block);
    }
}

/// Allocates contiguous ranges of a circular buffer, which are freed in the same order.
#[derive(Debug)]
pub(crate) struct ByteRing {
    capacity: usize,
    /// Where the last range ended.
    offset: usize,
    /// Bytes ever reserved or skipped, and ever released.
    head: u64,
    tail: u64,
}

impl ByteRing {
    /// A ring that counts its bytes from `initial_count`.
    pub(crate) fn new(capacity: usize, initial_count: u64) -> Self {
        Self { capacity, offset: 0, head: initial_count, tail: initial_count }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Where `len` bytes would go, and how much of the ring that would take.
    #[inline]
    fn place(&self, len: usize) -> (usize, usize) {
        let len = len.next_multiple_of(64);
        let left = self.capacity - self.offset;
        if len > left { (0, left + len) } else { (self.offset, len) }
    }

    /// Whether `len` bytes could be reserved if only the last `used` were.
    #[inline]
    pub(crate) fn would_fit(&self, len: usize, used: usize) -> bool {
        used + self.place(len).1 <= self.capacity
    }

    /// The offset of `len` free bytes, which start a cache line.
    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) -> Option<usize> {
        self.would_fit(len, self.used()).then(|| {
            let (offset, taken) = self.place(len);
            self.offset = offset + len.next_multiple_of(64);
            self.head += taken as u64;
            offset
        })
    }

    /// Restarts an empty ring at its front, where the most fits.
    #[inline]
    pub(crate) fn restart_if_empty(&mut self) {
        if self.used() == 0 {
            self.offset = 0;
        }
    }

    #[inline]
    pub(crate) fn used(&self) -> usize {
        (self.head - self.tail) as usize
    }

    /// What to give [`Self::release`] to free everything reserved so far.
    #[inline]
    pub(crate) fn mark(&self) -> u64 {
        self.head
    }

    #[inline]
    pub(crate) fn release(&mut self, mark: u64) {
        self.tail = mark;
    }
}
