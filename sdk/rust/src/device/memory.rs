//! Buffers in a device's memory.

use std::{
    alloc::Layout,
    fmt,
    marker::PhantomData,
    ops::{Bound, RangeBounds},
    sync::Arc,
};

use bytemuck::Pod;
use oxccl_device::DeviceAllocation;

use super::Device;
use crate::{Error, Result, element::data_type, untyped::Span};

pub(super) struct Allocation {
    pub(super) memory: DeviceAllocation,
    pub(super) device: Device,
}

/// Elements in a device's memory, for a program that does not use the vendor's allocator.
///
/// The host never accesses the elements directly, so Rust's borrow rules do not apply to them:
/// concurrent work on different streams gives unspecified values. A [`Stream`](super::Stream) or a
/// [`Graph`](super::Graph) keeps the buffers of its calls alive. Freeing a buffer waits for every
/// kernel on the device, including kernels that are waiting for a peer.
pub struct Buffer<T> {
    pub(super) allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<fn(T) -> T>,
}

impl Device {
    /// Allocates `len` elements with unspecified values.
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let too_large = |_| Error::invalid(format!("a buffer of {len} elements is too large"));
        let size = Layout::array::<T>(len).map_err(too_large)?.size();
        let memory = self.0.plugin.allocate(self.0.number, size.max(1));
        let memory = self.check(format_args!("allocate {size} bytes"), memory)?;
        let allocation =
            Arc::new(Allocation { memory: DeviceAllocation::new(memory), device: self.clone() });
        Ok(Buffer { allocation, len, element: PhantomData })
    }
}

impl<T: Pod> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the buffer has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.allocation.memory.address()
    }

    /// Some of the elements.
    ///
    /// # Panics
    /// If the range is not within the buffer.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Span<'_> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        assert!(start <= end && end <= self.len, "{start}..{end} is not within 0..{}", self.len);
        Span {
            address: self.address() + (start * size_of::<T>()) as u64,
            len: end - start,
            data_type: data_type::<T>(),
            element_size: size_of::<T>(),
            owner: Some(&self.allocation),
        }
    }
}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.slice(..).fmt(f)
    }
}

impl<'a> Span<'a> {
    /// The allocation that contains the span, if the span is from a [`Buffer`].
    pub(super) fn allocation(&self) -> Option<&'a Arc<Allocation>> {
        self.owner?.downcast_ref()
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for Span<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.slice(..)
    }
}
