//! The pinned memory that small messages pass through.

use std::{io, ptr, sync::Arc};

use oxccl_sdk::{BUFFERED_BYTES, MemoryKind, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::SLOTS;
use crate::{
    advice,
    queues::{Access, Memory, Queues, Region, Span},
};

/// The largest small message: room for what the runtime buffers, and its header.
pub(super) const SMALL: usize = BUFFERED_BYTES + 128;

/// Slots that receive, slots that send, and a line that flushes read into.
const SIZE: usize = 2 * SLOTS * SMALL + 64;

/// Pages of their own, because an old kernel keeps pinned pages from a forked child.
struct Pages(*mut u8);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `Slots::new` made.
        let _ = unsafe { mm::munmap(self.0.cast(), SIZE) };
    }
}

pub(super) struct Slots {
    region: Arc<Region>,
    pages: Pages,
}

impl Slots {
    pub(super) fn new(queues: &impl Queues) -> Result<Self> {
        let (protection, kind) = (ProtFlags::READ | ProtFlags::WRITE, MemoryKind::HOST);
        // SAFETY: the kernel chooses where the new pages go.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), SIZE, protection, MapFlags::PRIVATE) };
        let start = start.map_err(|e| advice::unpinned("map memory", kind, &io::Error::from(e)))?;
        let pages = Pages(start.cast());
        let memory = Memory { address: start.addr(), size: SIZE, kind, dma_buf: None };
        Ok(Self { region: queues.pin(&memory, Access::Local)?, pages })
    }

    fn at(&self, slot: usize, size: usize) -> (*mut u8, Span) {
        let start = self.pages.0.wrapping_add(slot * SMALL);
        (start, Span { address: start as u64, size: size as u32, key: self.region.local_key })
    }

    pub(super) fn incoming(&self, slot: usize, size: usize) -> (*mut u8, Span) {
        self.at(slot, size)
    }

    /// The slot for the `count`th send. It is free because no more sends than there are slots can
    /// be on their way to the peer.
    pub(super) fn outgoing(&self, count: usize, size: usize) -> (*mut u8, Span) {
        self.at(SLOTS + count % SLOTS, size)
    }

    pub(super) fn spare_byte(&self) -> Span {
        self.at(2 * SLOTS, 1).1
    }
}
