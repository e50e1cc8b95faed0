//! A device's memory.

use std::{
    alloc::Layout,
    fmt,
    marker::PhantomData,
    ops::{Bound, RangeBounds},
    sync::Arc,
};

use bytemuck::Pod;
use oxccl_abi::DataType;
use oxccl_streams::DeviceAllocation;

use super::Device;
use crate::{Error, Result, element::data_type};

pub(super) struct Allocation {
    pub(super) memory: DeviceAllocation,
    pub(super) device: Device,
}

/// Elements in a device's memory, for a program that has no allocator of the vendor's.
///
/// The host never addresses them, so calls share a buffer as they share a file: work that overlaps
/// on different streams gives unspecified values. A [`Stream`](super::Stream) or a
/// [`Graph`](super::Graph) keeps the buffers of its calls alive. Freeing one waits for every
/// kernel on the device, including those that wait for a peer.
pub struct Buffer<T> {
    pub(super) allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<fn(T) -> T>,
}

impl Device {
    /// Allocates `len` elements, with any values.
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let too_large = |_| Error::invalid(format!("a buffer of {len} elements is too large"));
        let size = Layout::array::<T>(len).map_err(too_large)?.size();
        let memory = self.plugin.allocate(self.number, size.max(1));
        let memory = self.asked(format_args!("allocate {size} bytes"), memory)?;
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

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first element, as the device sees it.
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

/// Elements in a device's memory, as a call takes them. Their type is checked at run time.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) data_type: DataType,
    pub(super) element_size: usize,
    pub(super) owner: Option<&'a Arc<Allocation>>,
}

impl Span<'_> {
    /// `len` elements at `address`, which may have any alignment.
    ///
    /// # Safety
    /// They must be memory that the call's device [reaches](Device::address_of), or the host's for
    /// [`Call::on_host`](super::Call::on_host), and stay allocated until every
    /// call that is given them has ended on its stream: in a graph, for as long as it is launched.
    #[inline]
    pub unsafe fn from_raw(address: u64, len: usize, data_type: DataType) -> Self {
        // The engine makes slices of buffers, and not even an empty one may start at null.
        let address = if (address, len) == (0, 0) { align_of::<u128>() as u64 } else { address };
        Self { address, len, data_type, element_size: data_type.size().unwrap_or(0), owner: None }
    }

    /// Its bytes, unless they would pass the last address.
    #[inline]
    pub(super) fn bytes(&self) -> Option<std::ops::Range<u64>> {
        let size = isize::try_from(self.len.checked_mul(self.element_size)?).ok()?;
        Some(self.address..self.address.checked_add(size as u64)?)
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for Span<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.slice(..)
    }
}

impl fmt::Debug for Span<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} elements of {} at {:#x}", self.len, self.data_type, self.address)
    }
}
