//! The traits for accelerators.

use std::os::fd::OwnedFd;

use crate::{DeviceOp, Error, Handle, Keepsake, Result};

/// One accelerator.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceProperties {
    /// The name of its model.
    pub name: String,
    /// Its folder under `/sys/devices`, or empty where that is unknown.
    pub pci_path: String,
    /// The same in every process that sees this device, and different for any other on the host.
    pub uuid: [u8; 16],
}

/// The accelerators of one vendor, numbered as the vendor numbers them.
///
/// Any thread may call any method, here and on what it returns, or drop anything. None of that may
/// change the thread's current device, or spoil a capture that some stream is in. Only
/// [`Self::allocate`], [`Self::pin`], [`Self::map`], [`Self::reach`], [`Self::queue`] and the
/// dropping of their results may wait for the whole device.
pub trait Device: Send + Sync {
    /// The devices, by their numbers. There is at least one: a plugin that has none does not start.
    fn devices(&self) -> Result<Vec<DeviceProperties>>;

    /// The calling thread's current device, or 0 if it has chosen none.
    fn current(&self) -> Result<usize>;

    /// The device that holds `address`, or none for host memory, pinned or not.
    fn recognise(&self, address: u64) -> Result<Option<usize>>;

    /// The address at which `device` reads and writes `address`, if that is pinned host memory,
    /// or managed memory of any device. With none, calls take only the device's own memory.
    fn locate(&self, device: usize, address: u64) -> Result<Option<u64>> {
        let _ = (device, address);
        Ok(None)
    }

    /// Allocates `size` bytes, at least 1, of any contents, aligned to 256 bytes. Running out is
    /// an error whose text has "out of memory".
    fn allocate(&self, device: usize, size: usize) -> Result<Box<dyn DeviceMemory>>;

    /// Lets `device` read and write whole pages of host memory, coherently with the host and with
    /// other devices. They may be a shared mapping, and outlast the result.
    fn pin(&self, device: usize, address: usize, size: usize) -> Result<Box<dyn DeviceMemory>>;

    /// Lets `device` read an allocation that another process [exported](DeviceMemory::export),
    /// on the same device or another. Several devices of a process may map one allocation. An
    /// error makes the runtime take another route.
    fn map(&self, device: usize, handle: &Handle) -> Result<Box<dyn DeviceMemory>>;

    /// Lets `device` read what this process allocates on `peer`, another device. It may be
    /// repeated. An error makes the runtime take another route.
    fn reach(&self, device: usize, peer: usize) -> Result<()>;

    /// Makes a queue, and loads every kernel that it will need. `status` is the device's address
    /// of a pinned, zeroed [`DeviceStatus`](crate::DeviceStatus).
    ///
    /// With `yields`, another process takes turns on the device, so a wait should give the device
    /// up and not spin.
    fn queue(&self, device: usize, status: u64, yields: bool) -> Result<Box<dyn DeviceQueue>>;

    /// Makes a stream that does not synchronise with the default one.
    fn stream(&self, device: usize) -> Result<Box<dyn DeviceStream>>;
}

/// Memory that a device can address. Dropping it frees, unpins or unmaps it, and no work then
/// uses it.
pub trait DeviceMemory: Send + Sync {
    /// The first byte, as the device sees it.
    fn address(&self) -> u64;

    /// The name under which other processes [map](Device::map) an allocation.
    fn export(&self) -> Result<Handle> {
        Err(Error::new("this memory cannot be exported"))
    }

    /// A dma-buf of all of an allocation, whose size is a whole number of pages.
    fn dma_buf(&self) -> Result<OwnedFd> {
        Err(Error::new("this memory has no dma-buf"))
    }
}

/// Runs one rank's batches, and keeps on the device its counter and whether it has stopped.
///
/// A `stream` is the vendor's handle, on the queue's device; 0 is the default stream.
pub trait DeviceQueue: Send {
    /// Whether `stream` is being captured. If so, `keepsake` is held until the graph and all that
    /// is made from it are destroyed and have finished, or for ever if the driver cannot tell.
    fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Result<bool>;

    /// Queues `batch`, in order, on `stream`, which may be being captured. It neither waits nor
    /// allocates, and may fuse operations: a few dozen on a few kilobytes should be one launch.
    /// Work that waits must leave most of the device free for other streams.
    ///
    /// Whatever its stream, a batch runs after the one before it if neither is captured, or if
    /// both are in one capture. Where the driver allows, so does each launch of a captured one.
    fn enqueue(&mut self, stream: usize, batch: &[DeviceOp<'_>]) -> Result<()>;

    /// Waits for every batch that was not captured. Their streams may have been destroyed.
    fn synchronize(&mut self) -> Result<()>;
}

/// A stream, for a program that has no binding to the vendor's library. Dropping it lets its work
/// finish.
pub trait DeviceStream: Send + Sync {
    /// The vendor's handle.
    fn handle(&self) -> usize;

    /// Queues a copy of `source`, which is not empty, to `target`, and waits for the stream.
    fn write(&self, target: u64, source: &[u8]) -> Result<()>;

    /// Queues a copy of `source` to `target`, which is not empty, and waits for the stream.
    fn read(&self, source: u64, target: &mut [u8]) -> Result<()>;

    /// Waits for all work on the stream.
    fn synchronize(&self) -> Result<()>;

    /// Starts to capture, in a mode that restricts only the calling thread.
    fn begin_capture(&self) -> Result<()>;

    /// Ends the capture, on the thread that began it.
    fn end_capture(&self) -> Result<Box<dyn DeviceGraph>>;
}

/// Captured work, ready to run. Dropping it lets its launches finish.
pub trait DeviceGraph: Send {
    /// Queues the work on `stream`.
    fn launch(&mut self, stream: usize) -> Result<()>;
}
