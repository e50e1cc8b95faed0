//! Private memory that links and plans work in.

use std::{
    alloc::{self, Layout},
    ptr::NonNull,
};

/// Zeroed bytes at a fixed address, aligned to a pair of cache lines, and reached only through
/// raw pointers because plugins hold some while they are in use.
#[derive(Debug)]
pub(crate) struct Bytes {
    allocation: NonNull<u8>,
    size: usize,
}

// SAFETY: the bytes are owned, and this type never reads or writes them.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

impl Bytes {
    const ALIGN: usize = 128;

    /// Aligning by hand lets the allocator hand out untouched pages instead of clearing them.
    fn layout(size: usize) -> Layout {
        Layout::array::<u8>(size + Self::ALIGN).expect("sizes are bounded by the plan's limits")
    }

    pub(crate) fn new(size: usize) -> Self {
        // SAFETY: the layout is never empty.
        let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(Self::layout(size)) });
        let allocation =
            allocation.unwrap_or_else(|| alloc::handle_alloc_error(Self::layout(size)));
        Self { allocation, size }
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        debug_assert!(offset <= self.size);
        self.allocation.as_ptr().map_addr(|start| start.next_multiple_of(Self::ALIGN) + offset)
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        // SAFETY: this is the allocation and layout of `new`.
        unsafe { alloc::dealloc(self.allocation.as_ptr(), Self::layout(self.size)) }
    }
}

/// The size of a block, and so the most that a frame on a network holds.
pub(crate) const BLOCK: usize = 256 << 10;

/// Blocks that all of an engine's links share, for frames that wait to be reduced or replayed.
#[derive(Debug, Default)]
pub(crate) struct Blocks {
    free: Vec<Bytes>,
    lent: usize,
}

impl Blocks {
    /// Beyond this many, blocks go only to frames that cannot do without.
    const PLENTY: usize = 32;

    /// A block for a frame that a step is reducing. A plan's fan-in bounds these.
    pub(crate) fn take(&mut self) -> Bytes {
        // Making plenty at once, untouched, keeps timing from deciding which call allocates.
        if self.free.is_empty() && self.lent == 0 {
            self.free.resize_with(Self::PLENTY, || Bytes::new(BLOCK));
        }
        self.lent += 1;
        self.free.pop().unwrap_or_else(|| {
            self.free.reserve(self.lent);
            Bytes::new(BLOCK)
        })
    }

    pub(crate) fn take_if_plenty(&mut self) -> Option<Bytes> {
        (self.lent < Self::PLENTY).then(|| self.take())
    }

    pub(crate) fn give_back(&mut self, block: Option<Bytes>) {
        self.lent -= usize::from(block.is_some());
        self.free.extend(block);
    }
}

/// Hands out contiguous stretches of a circular buffer, which come back in the same order.
#[derive(Debug, Default)]
pub(crate) struct ByteRing<const CAPACITY: usize> {
    head: u64,
    tail: u64,
}

impl<const CAPACITY: usize> ByteRing<CAPACITY> {
    /// The offset of `len` free bytes, which start a cache line.
    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) -> Option<usize> {
        let (len, offset) = (len.next_multiple_of(64), (self.head % CAPACITY as u64) as usize);
        let (skipped, offset) =
            if offset + len > CAPACITY { (CAPACITY - offset, 0) } else { (0, offset) };
        (self.used() + skipped + len <= CAPACITY).then(|| {
            self.head += (skipped + len) as u64;
            offset
        })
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
