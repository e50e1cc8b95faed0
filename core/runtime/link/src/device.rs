//! Device memory that links send from and receive into, and that the CPU must never touch.

use std::{ops::Range, os::fd::RawFd};

use oxccl_abi::{DmaBuf, MemoryKind};

use crate::{LinkError, RawBuf, StableRange};

/// A range of a device's memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceRange {
    /// The first byte.
    pub address: u64,
    /// The number of bytes.
    pub size: usize,
    /// A dma-buf that starts at the first byte.
    pub dma_buf: Option<RawFd>,
}

/// The ranges that are on a device.
#[derive(Debug, Default)]
pub struct DeviceRanges(Vec<(Range<usize>, StableRange)>);

impl DeviceRanges {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn kind_at(&self, bytes: RawBuf) -> MemoryKind {
        match self.0.iter().any(|range| range.0.contains(&bytes.start().addr())) {
            true => MemoryKind::DEVICE,
            false => MemoryKind::HOST,
        }
    }

    /// Fails unless the CPU can touch `bytes`, as a link over `plugin` is about to.
    #[inline]
    pub(crate) fn require_host(&self, bytes: RawBuf, plugin: &str) -> Result<(), LinkError> {
        if self.kind_at(bytes) == MemoryKind::HOST { Ok(()) } else { Err(unreachable_by(plugin)) }
    }
}

/// The error for a link over `plugin` that cannot carry device memory.
#[cold]
pub(crate) fn unreachable_by(plugin: &str) -> LinkError {
    LinkError::new(format!(
        "the link is over {plugin}, which cannot take device memory here. Set \
         NCCL_NET_GDR_LEVEL=LOC to go through host memory"
    ))
}

impl DeviceRanges {
    /// Makes links treat any payload or target inside `range` as device memory.
    ///
    /// # Safety
    /// The memory and its dma-buf must last until the links are closed.
    pub unsafe fn add(&mut self, range: DeviceRange) {
        let start = range.address as usize;
        let dma_buf = range.dma_buf.map(|descriptor| DmaBuf { descriptor, offset: 0 });
        // SAFETY: the caller keeps the memory until the links close, which drops the range.
        let stable_range = unsafe { StableRange::in_dma_buf(start, range.size, dma_buf) };
        self.0.push((start..start + range.size, stable_range));
    }
}
