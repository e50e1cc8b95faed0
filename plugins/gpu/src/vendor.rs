//! The [`Vendor`] trait: what differs between CUDA and HIP.

use std::ffi::{c_int, c_void};
use std::fmt::Display;

use oxccl_sdk::{Error, Result};

use crate::{DriverHandle, DriverStatus, Extensions, StreamWait};

/// The kind of memory at an address, according to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointerKind {
    /// Pageable host memory, or nothing that the driver knows.
    Unknown,
    /// Pinned host memory.
    Pinned,
    /// Memory of this device: allocated, from a pool, or mapped by the program.
    Device(c_int),
    /// Managed memory, which this device allocated and any may use.
    Managed(c_int),
}

/// What only some GPUs can do.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuFeatures {
    /// Makes a stream wait for a value in memory, without occupying the GPU.
    pub stream_wait: Option<StreamWait>,
    /// Whether the GPU has several memory synchronisation domains. A fence then waits only for the
    /// writes of the kernels in its own domain.
    pub has_sync_domains: bool,
}

/// One launch of a kernel that has one parameter.
#[derive(Clone, Copy, Debug)]
pub struct KernelLaunch {
    /// The kernel.
    pub function: DriverHandle,
    /// The blocks in the grid.
    pub blocks: u32,
    /// The threads in each block.
    pub threads: u32,
    /// The stream.
    pub stream: DriverHandle,
    /// The address of the parameter, which the driver copies during the launch.
    pub parameter: *const c_void,
    /// Whether the kernel runs in the memory synchronisation domain for communication, so that its
    /// fences and those of the program's kernels do not wait for each other's writes.
    pub in_remote_domain: bool,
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

    /// The address at which the device accesses the pinned memory at `address`, or 0.
    fn pinned_address(&self, address: u64) -> Result<u64>;

    /// The unique id of the allocation that contains the device memory at `address`, or `None` if
    /// the driver says that the allocation has no IPC handle.
    fn exportable_id(&self, address: u64) -> Result<Option<u64>>;

    /// Allocates memory in which peers see writes while a kernel still runs.
    fn allocate(&self, address: &mut u64, size: usize) -> DriverStatus;

    /// Lets the device read and write the memory of `peer`.
    fn enable_peer(&self, peer: c_int) -> Result<DriverStatus>;

    /// A new dma-buf descriptor for whole pages of an allocation.
    fn dma_buf(&self, address: u64, size: usize) -> Result<c_int>;

    /// What `device` can do. It needs no current device.
    fn features(&self, device: c_int) -> GpuFeatures;

    /// The extensions, if the driver has them.
    fn extensions(&self) -> Option<&Extensions>;

    /// Fails unless the kernels of `device` can be launched on `stream`. It is called before
    /// [`Self::enter`], because the caller's own context decides what a default stream means.
    ///
    /// # Safety
    /// `stream` must be a default stream, or a live stream of the vendor's.
    unsafe fn check_stream(&self, device: c_int, stream: DriverHandle) -> Result<()>;

    /// Launches a kernel.
    ///
    /// # Safety
    /// The function and the stream must be live, and the parameter valid for the kernel.
    unsafe fn launch(&self, launch: KernelLaunch) -> DriverStatus;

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
