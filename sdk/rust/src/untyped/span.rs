//! The buffers of untyped calls.

use std::{any::Any, fmt};

use oxccl_abi::DataType;

/// Elements in a device's or the host's memory, as a call takes them. Their type is checked at run time.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) data_type: DataType,
    pub(crate) element_size: usize,
    /// What keeps the memory allocated, unless the span is raw.
    pub(crate) owner: Option<&'a (dyn Any + Send + Sync)>,
}

impl Span<'_> {
    /// `len` elements at `address`, which may have any alignment.
    ///
    /// # Safety
    /// They must be memory that the call's device [reaches](crate::device::Device::address_of), or the host's for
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
