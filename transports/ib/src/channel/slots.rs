//! The pinned memory that small messages pass through.

use std::{io, ptr, sync::Arc};

use oxccl_sdk::{BUFFERED_BYTES, MemoryKind, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::SLOTS;
use crate::{
    advice,
    queues::{Access, MemoryRange, MemoryRegion, Queues, Sge},
};

/// The largest small message: the runtime's largest buffered message, with its header.
pub(super) const SMALL: usize = BUFFERED_BYTES + 128;

/// The receive slots, the send slots, and a cache line for flushes to read into.
const SIZE: usize = 2 * SLOTS * SMALL + 64;

/// Separate pages, because an old kernel does not copy pinned pages to a forked child.
struct SlotPages(*mut u8);

impl Drop for SlotPages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `Slots::new` made.
        let _ = unsafe { mm::munmap(self.0.cast(), SIZE) };
    }
}

pub(super) struct Slots {
    region: Arc<MemoryRegion>,
    pages: SlotPages,
}

impl Slots {
    pub(super) fn new(queues: &impl Queues) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let kind = MemoryKind::HOST;
        // SAFETY: the kernel chooses where the new pages go.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), SIZE, protection, MapFlags::PRIVATE) };
        let start =
            start.map_err(|e| advice::pin_error("map memory", kind, &io::Error::from(e)))?;
        let pages = SlotPages(start.cast());
        let memory = MemoryRange { address: start.addr(), size: SIZE, kind, dma_buf: None };
        Ok(Self { region: queues.pin(&memory, Access::Local)?, pages })
    }

    fn at(&self, slot: usize, size: usize) -> (*mut u8, Sge) {
        let start = self.pages.0.wrapping_add(slot * SMALL);
        (start, Sge { address: start as u64, size: size as u32, key: self.region.local_key })
    }

    pub(super) fn incoming(&self, slot: usize, size: usize) -> (*mut u8, Sge) {
        self.at(slot, size)
    }

    /// The slot for send number `count`. It is free, because credits keep the sends in flight below
    /// the number of slots.
    pub(super) fn outgoing(&self, count: usize, size: usize) -> (*mut u8, Sge) {
        self.at(SLOTS + count % SLOTS, size)
    }

    pub(super) fn spare_byte(&self) -> Sge {
        self.at(2 * SLOTS, 1).1
    }
}
