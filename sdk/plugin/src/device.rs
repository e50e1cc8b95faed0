//! The trait for accelerators.

use crate::{DeviceOp, Result};

/// The accelerators of one vendor. Devices are numbered by their position in
/// [`Self::pci_paths`], and addresses are as the device sees them.
pub trait Device: Send + Sync {
    /// Each device's folder under `/sys/devices`, or an empty string where that is unknown.
    fn pci_paths(&self) -> Result<Vec<String>>;

    /// The device that holds `address`, if any does.
    fn recognise(&self, address: u64) -> Result<Option<usize>>;

    /// Allocates device memory.
    fn allocate(&self, device: usize, size: usize) -> Result<u64>;

    /// Frees what [`Self::allocate`] returned. No work still uses it.
    fn free(&self, device: usize, address: u64) -> Result<()>;

    /// Pins host memory, which stays valid until it is unpinned, and returns its device address.
    fn pin(&self, device: usize, address: usize, size: usize) -> Result<u64>;

    /// Unpins host memory. No work still uses it.
    fn unpin(&self, device: usize, address: usize) -> Result<()>;

    /// Queues `batch`, in order, on the vendor's `stream`, and returns without waiting.
    /// Neighbouring operations may be fused.
    fn enqueue(&self, device: usize, stream: usize, batch: &[DeviceOp<'_>]) -> Result<()>;
}
