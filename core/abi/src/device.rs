//! Accelerators: their memory, and ordered work on their streams.
//!
//! Exporting and mapping device memory are here and not under [`P2p`](crate::P2p), whose regions
//! the host reads: a mapping belongs to one device, and only that device's kernels may touch it.

use abi_stable::{
    StableAbi, sabi_trait,
    std_types::{RArc, RBox, ROption, RSlice, RString, RVec},
};

use crate::{DeviceOp, Handle, KernelPlan, Outcome};

/// One accelerator.
#[repr(C)]
#[derive(Clone, Debug, PartialEq, Eq, StableAbi)]
pub struct DeviceProperties {
    /// The name of the device's model.
    pub name: RString,
    /// The device's directory under `/sys/devices`, or empty.
    pub pci_path: RString,
    /// The same in every process that sees this device, and different for any other on the host.
    pub uuid: [u8; 16],
}

/// A reference-counted token that a captured graph holds while it can run. Any thread may drop it.
#[repr(transparent)]
#[derive(Clone, Debug, StableAbi)]
pub struct Keepsake(#[doc(hidden)] pub RArc<u8>);

/// A whole allocation of the program's, which other processes can map.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct ExportedBuffer {
    /// What [`Device::map`] takes in another process. The mapping's address is that of `base`.
    pub handle: Handle,
    /// The device address of the allocation's first byte.
    pub base: u64,
    /// The allocation's size in bytes.
    pub size: u64,
    /// Differs from the id of any other allocation of this process, even of an earlier one at the
    /// same address.
    pub id: u64,
}

/// The accelerators of one vendor.
#[sabi_trait]
pub trait Device: Send + Sync {
    /// The devices, by their numbers.
    fn devices(&self) -> Outcome<RVec<DeviceProperties>>;

    /// The calling thread's current device.
    fn current(&self) -> Outcome<usize>;

    /// The device whose memory contains `address`, if any.
    fn recognise(&self, address: u64) -> Outcome<ROption<usize>>;

    /// Allocates device memory.
    fn allocate(&self, device: usize, size: usize) -> Outcome<DeviceMemoryBox>;

    /// Lets a device read and write host memory.
    ///
    /// # Safety
    /// The memory must stay valid until the result is dropped.
    unsafe fn pin(&self, device: usize, address: *mut u8, size: usize) -> Outcome<DeviceMemoryBox>;

    /// Maps an allocation of another process.
    fn map(&self, device: usize, handle: &Handle) -> Outcome<DeviceMemoryBox>;

    /// Enables peer access, so that `device` can read what this process allocates on `peer`.
    fn reach(&self, device: usize, peer: usize) -> Outcome<()>;

    /// Creates a queue. With `yields`, its waits must let other work run on the device.
    ///
    /// # Safety
    /// `status` must be the device's address of a pinned [`DeviceStatus`](crate::DeviceStatus),
    /// for as long as the queue's work runs.
    unsafe fn queue(&self, device: usize, status: u64, yields: bool) -> Outcome<DeviceQueueBox>;

    /// Creates a stream.
    #[sabi(last_prefix_field)]
    fn stream(&self, device: usize) -> Outcome<DeviceStreamBox>;

    /// The address on `device` of the pinned or managed memory at `address`, if it is either.
    fn locate(&self, device: usize, address: u64) -> Outcome<ROption<u64>> {
        let _ = (device, address);
        Outcome::ROk(ROption::RNone)
    }

    /// Exports the allocation on `device` that contains `address`, if that can be exported.
    fn export_buffer(&self, device: usize, address: u64) -> Outcome<ROption<ExportedBuffer>> {
        let _ = (device, address);
        Outcome::ROk(ROption::RNone)
    }
}

/// A [`Device`] from any plugin.
pub type DeviceBox = Device_TO<'static, RBox<()>>;

/// Memory that a device can address until this is dropped.
#[sabi_trait]
pub trait DeviceMemory: Send + Sync {
    /// The first byte, as the device sees it.
    fn address(&self) -> u64;

    /// The IPC handle with which other processes map this allocation.
    fn export(&self) -> Outcome<Handle>;

    /// A new dma-buf descriptor for all of an allocation, which the caller closes.
    #[sabi(last_prefix_field)]
    fn dma_buf(&self) -> Outcome<i32>;
}

/// A [`DeviceMemory`] from any plugin.
pub type DeviceMemoryBox = DeviceMemory_TO<'static, RBox<()>>;

/// Runs one rank's batches, one after another, on whatever streams it is given.
#[sabi_trait]
pub trait DeviceQueue: Send {
    /// Whether `stream` is being captured. If so, the graph holds `keepsake` while it can run.
    ///
    /// # Safety
    /// `stream` must be one of the vendor's, on the queue's device.
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Outcome<bool>;

    /// Queues `batch` on `stream`, and returns without waiting.
    ///
    /// # Safety
    /// As for `retain`, and every address in the batch must be valid whenever the work runs.
    unsafe fn enqueue(&mut self, stream: usize, batch: RSlice<'_, DeviceOp<'_>>) -> Outcome<()>;

    /// Waits for every batch that was not captured.
    #[sabi(last_prefix_field)]
    fn synchronize(&mut self) -> Outcome<()>;

    /// Makes a stopped queue block each batch's stream on the [`DeviceFlag`](crate::DeviceFlag) at
    /// `flag`. Returns false if the queue does not support that.
    ///
    /// # Safety
    /// `flag` must be pinned for as long as the queue's work runs, and the queue have had no batch.
    unsafe fn hold_when_stopped(&mut self, flag: u64) -> Outcome<bool> {
        let _ = flag;
        Outcome::ROk(false)
    }

    /// Whether `synchronize` also waits for the launches of captured batches.
    fn waits_for_graphs(&self) -> bool {
        false
    }

    /// Whether the queue has `run`.
    fn runs_kernel_plans(&self) -> bool {
        false
    }

    /// Queues `kernel_plans` on `stream`, in order, and returns without waiting.
    ///
    /// # Safety
    /// As for `enqueue`.
    unsafe fn run(&mut self, stream: usize, plans: RSlice<'_, KernelPlan<'_>>) -> Outcome<()> {
        let _ = (stream, plans);
        Outcome::RErr("this queue does not run kernel plans".into())
    }
}

/// A [`DeviceQueue`] from any plugin.
pub type DeviceQueueBox = DeviceQueue_TO<'static, RBox<()>>;

/// A stream, for a program that has no binding to the vendor's library.
#[sabi_trait]
pub trait DeviceStream: Send + Sync {
    /// The vendor's handle.
    fn handle(&self) -> usize;

    /// Queues a copy between host and device, and waits for the stream.
    ///
    /// # Safety
    /// Both ranges must be valid.
    unsafe fn copy(&self, device: u64, host: *mut u8, size: usize, to_host: bool) -> Outcome<()>;

    /// Waits for all work on the stream.
    fn synchronize(&self) -> Outcome<()>;

    /// Starts to capture.
    fn begin_capture(&self) -> Outcome<()>;

    /// Ends the capture.
    #[sabi(last_prefix_field)]
    fn end_capture(&self) -> Outcome<DeviceGraphBox>;
}

/// A [`DeviceStream`] from any plugin.
pub type DeviceStreamBox = DeviceStream_TO<'static, RBox<()>>;

/// An instantiated graph of captured work.
#[sabi_trait]
pub trait DeviceGraph: Send {
    /// Queues the work on `stream`.
    ///
    /// # Safety
    /// `stream` must be one of the vendor's, and all that the work uses must still be valid.
    #[sabi(last_prefix_field)]
    unsafe fn launch(&mut self, stream: usize) -> Outcome<()>;
}

/// A [`DeviceGraph`] from any plugin.
pub type DeviceGraphBox = DeviceGraph_TO<'static, RBox<()>>;
