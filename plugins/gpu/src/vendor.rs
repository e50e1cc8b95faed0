//! What differs between the two drivers.

use std::ffi::c_int;
use std::fmt::Display;

use oxccl_sdk::{Error, Result};

use crate::{Extensions, Object, Status};

/// What a driver says is at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Pageable host memory, or nothing that the driver knows.
    Unknown,
    /// Pinned host memory, with its address on the device that is entered, or else 0.
    Pinned(u64),
    /// Memory of this device: allocated, from a pool, or mapped by the program.
    Device(c_int),
    /// Managed memory, which this device allocated and any may use.
    Managed(c_int),
}

/// One vendor's side of a [`Driver`](crate::Driver). A method that takes no device is called with
/// one [entered](Self::enter).
pub trait Vendor: Send + Sync {
    /// The name of the driver, for messages.
    fn name(&self) -> &'static str;

    /// The driver's words for a failure. The calling thread is left with no trace of it.
    fn explain(&self, status: Status) -> String;

    /// The code of the attribute that counts a device's multiprocessors.
    fn multiprocessor_attribute(&self) -> u32;

    /// The calling thread's device, or 0 if it has none.
    fn current(&self) -> Result<c_int>;

    /// Makes `device` the calling thread's. Returns what [`Self::leave`] needs to undo that.
    fn enter(&self, device: c_int) -> Result<Object>;

    /// Undoes the latest [`Self::enter`].
    fn leave(&self, previous: Object);

    /// What is at `address`, which is not null. It needs no device entered.
    fn recognise(&self, address: u64) -> Result<Memory>;

    /// Allocates memory in which peers see writes while a kernel still runs.
    fn allocate(&self, address: &mut u64, size: usize) -> Status;

    /// Lets the device read and write the memory of `peer`.
    fn enable_peer(&self, peer: c_int) -> Result<Status>;

    /// A new dma-buf descriptor for whole pages of an allocation.
    fn dma_buf(&self, address: u64, size: usize) -> Result<c_int>;

    /// The extensions, if `device` has them.
    fn extensions(&self, device: c_int) -> Option<&Extensions>;

    /// An error that reads "DRIVER cannot ACTION: WHY", unless `status` is success.
    fn check(&self, status: Status, action: &dyn Display) -> Result<()> {
        if status == Status::SUCCESS {
            return Ok(());
        }
        let mut why = self.explain(status);
        match status {
            Status::OUT_OF_MEMORY => why = "out of memory".into(),
            Status::NO_DEVICE => why = "it finds no GPU".into(),
            _ => {}
        }
        Err(Error::new(format!("{} cannot {action}: {why} (error {})", self.name(), status.0)))
    }
}
