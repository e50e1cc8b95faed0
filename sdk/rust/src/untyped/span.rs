//! The buffers of untyped calls.

use std::{any::Any, fmt};

use oxccl_abi::DataType;

/// A buffer argument: elements in device or host memory, whose type is checked at run time.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) data_type: DataType,
    pub(crate) element_size: usize,
    /// The owner that keeps the memory allocated, or `None` for a raw span.
    pub(crate) owner: Option<&'a (dyn Any + Send + Sync)>,
}

impl Span<'_> {
    /// A span of `len` elements at `address`, which may have any alignment.
    ///
    /// # Safety
    /// The elements must be memory that the call's device [can
    /// access](crate::device::Device::address_of), or host memory for
    /// [`Call::on_host`](super::Call::on_host). They must stay allocated until every call that uses
    /// them has ended on its stream. For a call in a graph, that means for as long as the graph may
    /// be launched. If the span is [registered](crate::device::DeviceCommunicator::register), they
    /// must also outlast the registration.
    #[inline]
    pub unsafe fn from_raw(address: u64, len: usize, data_type: DataType) -> Self {
        // The engine builds slices from buffers, and even an empty slice must not start at null.
        let address = if (address, len) == (0, 0) { align_of::<u128>() as u64 } else { address };
        Self { address, len, data_type, element_size: data_type.size().unwrap_or(0), owner: None }
    }

    /// The span's byte range, or `None` if it extends past the end of the address space.
    #[inline]
    pub(crate) fn bytes(&self) -> Option<std::ops::Range<u64>> {
        let size = isize::try_from(self.len.checked_mul(self.element_size)?).ok()?;
        Some(self.address..self.address.checked_add(size as u64)?)
    }
}

impl fmt::Debug for Span<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} elements of {} at {:#x}", self.len, self.data_type, self.address)
    }
}
