//! The [`Vendor`] trait: what differs between CUDA and HIP.

use std::ffi::c_int;
use std::fmt::Display;

use oxccl_sdk::{Error, Result};

use crate::{DriverHandle, DriverStatus, Extensions};

/// The kind of memory at an address, according to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointerKind {
    /// Pageable host memory, or nothing that the driver knows.
    Unknown,
    /// Pinned host memory, with its address on the current device, or 0.
    Pinned(u64),
    /// Memory of this device: allocated, from a pool, or mapped by the program.
    Device(c_int),
    /// Managed memory, which this device allocated and any may use.
    Managed(c_int),
}

/// The vendor-specific part of a [`GpuDriver`](crate::GpuDriver). A method without a device
/// parameter is called after [`Self::enter`].
pub trait Vendor: Send + Sync {
    /// The name of the driver, for messages.
    fn name(&self) -> &'static str;

    /// The driver's message for a failure. Also clears any error state in the calling thread.
    fn explain(&self, status: DriverStatus) -> String;

    /// The code of the attribute that counts a device's multiprocessors.
    fn multiprocessor_attribute(&self) -> u32;

    /// The calling thread's device, or 0 if it has none.
    fn current(&self) -> Result<c_int>;

    /// Makes `device` the calling thread's current device. Returns what [`Self::leave`] needs.
    fn enter(&self, device: c_int) -> Result<DriverHandle>;

    /// Undoes the latest [`Self::enter`].
    fn leave(&self, previous: DriverHandle);

    /// The kind of memory at `address`, which is not null. It needs no current device.
    fn recognise(&self, address: u64) -> Result<PointerKind>;

    /// Allocates memory in which peers see writes while a kernel still runs.
    fn allocate(&self, address: &mut u64, size: usize) -> DriverStatus;

    /// Lets the device read and write the memory of `peer`.
    fn enable_peer(&self, peer: c_int) -> Result<DriverStatus>;

    /// A new dma-buf descriptor for whole pages of an allocation.
    fn dma_buf(&self, address: u64, size: usize) -> Result<c_int>;

    /// The extensions, if `device` has them.
    fn extensions(&self, device: c_int) -> Option<&Extensions>;

    /// An error that reads "DRIVER cannot ACTION: WHY", unless `status` is success.
    fn check(&self, status: DriverStatus, action: &dyn Display) -> Result<()> {
        if status == DriverStatus::SUCCESS {
            return Ok(());
        }
        let mut why = self.explain(status);
        match status {
            DriverStatus::OUT_OF_MEMORY => why = "out of memory".into(),
            DriverStatus::NO_DEVICE => why = "it finds no GPU".into(),
            _ => {}
        }
        Err(Error::new(format!("{} cannot {action}: {why} (error {})", self.name(), status.0)))
    }
}
