//! The traits for accelerators.

use std::os::fd::OwnedFd;

use crate::{DeviceOp, Error, ExportedBuffer, Handle, Keepsake, KernelPlan, Result};

/// One accelerator.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceProperties {
    /// The name of its model.
    pub name: String,
    /// The device's directory under `/sys/devices`, or empty if that is unknown.
    pub pci_path: String,
    /// The same in every process that sees this device, and different for any other on the host.
    pub uuid: [u8; 16],
}

/// The accelerators of one vendor, with the vendor's device numbers.
///
/// Any thread may call any method, on this trait or on the objects that it returns, and may drop
/// them. No call may change the thread's current device, or invalidate a stream capture. Only
/// [`Self::allocate`], [`Self::pin`], [`Self::map`], [`Self::reach`], [`Self::queue`] and the
/// dropping of their results may wait for the whole device.
///
/// # Safety
/// The runtime builds safe buffers and streams on these methods and on the objects that they
/// return, so all of them must do as documented. In particular, a [`DeviceMemory`] is valid for
/// its whole size until it is dropped, no two allocations overlap, queued work touches only the
/// ranges that it names, and that work is over when a `synchronize` returns `Ok`.
///
/// ```compile_fail,E0200
/// # use oxccl_sdk::*;
/// # struct Mine;
/// impl Device for Mine { // needs `unsafe impl`
/// #   fn devices(&self) -> Result<Vec<DeviceProperties>> { todo!() }
/// #   fn current(&self) -> Result<usize> { todo!() }
/// #   fn recognise(&self, _: u64) -> Result<Option<usize>> { todo!() }
/// #   fn allocate(&self, _: usize, _: usize) -> Result<Box<dyn DeviceMemory>> { todo!() }
/// #   unsafe fn pin(&self, _: usize, _: usize, _: usize) -> Result<Box<dyn DeviceMemory>> { todo!() }
/// #   fn map(&self, _: usize, _: &Handle) -> Result<Box<dyn DeviceMemory>> { todo!() }
/// #   fn reach(&self, _: usize, _: usize) -> Result<()> { todo!() }
/// #   unsafe fn queue(&self, _: usize, _: u64, _: bool) -> Result<Box<dyn DeviceQueue>> { todo!() }
/// #   fn stream(&self, _: usize) -> Result<Box<dyn DeviceStream>> { todo!() }
/// }
/// ```
pub unsafe trait Device: Send + Sync {
    /// The devices, by their numbers. There is at least one: a plugin that has none does not start.
    fn devices(&self) -> Result<Vec<DeviceProperties>>;

    /// The calling thread's current device, or 0 if the thread has not chosen one.
    fn current(&self) -> Result<usize>;

    /// The device that holds `address`, or `None` for host memory, whether pinned or not.
    fn recognise(&self, address: u64) -> Result<Option<usize>>;

    /// The address at which `device` can access `address`, if that is pinned host memory or managed
    /// memory. If this always returns `None`, calls accept only the device's own memory.
    fn locate(&self, device: usize, address: u64) -> Result<Option<u64>> {
        let _ = (device, address);
        Ok(None)
    }

    /// Allocates `size` bytes, at least 1, with unspecified contents, aligned to 256 bytes. If the
    /// device is full, the error's text must contain "out of memory".
    fn allocate(&self, device: usize, size: usize) -> Result<Box<dyn DeviceMemory>>;

    /// Lets `device` read and write whole pages of host memory, coherently with the host and with
    /// other devices. The pages may be a shared mapping, and may outlive the result.
    ///
    /// # Safety
    /// The pages must stay mapped, readable and writable until the result is dropped.
    ///
    /// ```compile_fail,E0133
    /// # fn call(vendor: &dyn oxccl_sdk::Device) {
    /// vendor.pin(0, 4096, 4096); // needs `unsafe`
    /// # }
    /// ```
    unsafe fn pin(
        &self,
        device: usize,
        address: usize,
        size: usize,
    ) -> Result<Box<dyn DeviceMemory>>;

    /// Lets `device` read an allocation that another process [exported](DeviceMemory::export), from
    /// the same device or another. Several devices of a process may map one allocation. After an
    /// error the runtime uses another route.
    fn map(&self, device: usize, handle: &Handle) -> Result<Box<dyn DeviceMemory>>;

    /// Enables peer access: lets `device` read what this process allocates on the device `peer`. It
    /// may be called repeatedly. After an error the runtime uses another route.
    fn reach(&self, device: usize, peer: usize) -> Result<()>;

    /// Creates a queue, and loads every kernel that the queue will need. `status` is the device
    /// address of a pinned, zeroed [`DeviceStatus`](crate::DeviceStatus).
    ///
    /// If `yields` is true, another process shares the device, so a wait should give the device
    /// up and not spin.
    ///
    /// # Safety
    /// The status must stay pinned for as long as any of the queue's work can run, and the host
    /// may use it only through atomics.
    ///
    /// ```compile_fail,E0133
    /// # fn call(vendor: &dyn oxccl_sdk::Device) {
    /// vendor.queue(0, 8, false); // needs `unsafe`
    /// # }
    /// ```
    unsafe fn queue(
        &self,
        device: usize,
        status: u64,
        yields: bool,
    ) -> Result<Box<dyn DeviceQueue>>;

    /// Creates a stream that does not synchronise with the default stream.
    fn stream(&self, device: usize) -> Result<Box<dyn DeviceStream>>;

    /// Exports the whole allocation that contains `address`, whoever allocated it on `device`.
    /// Returns `None` for memory that cannot be exported, such as that of a pool or of virtual
    /// memory management, managed or pinned memory, and another device's.
    ///
    /// It may be called repeatedly, and there is nothing to release. The allocation must not be
    /// freed while another process [maps](Self::map) it.
    fn export_buffer(&self, device: usize, address: u64) -> Result<Option<ExportedBuffer>> {
        let _ = (device, address);
        Ok(None)
    }
}

/// Memory that a device can address. Dropping it frees, unpins or unmaps the memory. The runtime
/// drops it only when no work uses the memory.
pub trait DeviceMemory: Send + Sync {
    /// The device address of the first byte.
    fn address(&self) -> u64;

    /// The handle with which other processes [map](Device::map) the allocation.
    fn export(&self) -> Result<Handle> {
        Err(Error::new("this memory cannot be exported"))
    }

    /// A dma-buf for the whole allocation, whose size is a whole number of pages.
    fn dma_buf(&self) -> Result<OwnedFd> {
        Err(Error::new("this memory has no dma-buf"))
    }
}

/// Runs one rank's batches of operations. It keeps the rank's call counter, and whether the queue
/// has stopped, on the device.
///
/// A `stream` is the vendor's handle for a stream on the queue's device. 0 is the default stream.
pub trait DeviceQueue: Send {
    /// Returns whether `stream` is being captured. If it is, keeps `keepsake` until the graph and
    /// all graphs made from it are destroyed and have finished, or for ever if the driver cannot
    /// tell.
    ///
    /// # Safety
    /// `stream` must be 0, or a live stream of the vendor's on the queue's device.
    ///
    /// ```compile_fail,E0133
    /// # fn call(queue: &mut dyn oxccl_sdk::DeviceQueue, keepsake: oxccl_sdk::Keepsake) {
    /// queue.retain(8, keepsake); // needs `unsafe`
    /// # }
    /// ```
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Result<bool>;

    /// Enqueues `batch`, in order, on `stream`, which may be capturing. It must not wait or
    /// allocate. It may fuse operations: a few dozen operations on a few kilobytes should be one
    /// launch. Work that waits must leave most of the device free for other streams.
    ///
    /// Whatever its stream, a batch runs after the one before it if neither is captured, or if
    /// both are in one capture. Where the driver allows, so does each launch of a captured one.
    ///
    /// # Safety
    /// `stream` must be as for [`Self::retain`]. Whenever the work runs, which for captured work is
    /// at each launch, every range and flag in the batch must be valid on the device, and nothing
    /// else may write a range that the work reads, or use a range that it writes.
    ///
    /// ```compile_fail,E0133
    /// # fn call(queue: &mut dyn oxccl_sdk::DeviceQueue) {
    /// queue.enqueue(0, &[oxccl_sdk::DeviceOp::Copy { target: 8, source: 16, bytes: 1 }]); // needs `unsafe`
    /// # }
    /// ```
    unsafe fn enqueue(&mut self, stream: usize, batch: &[DeviceOp<'_>]) -> Result<()>;

    /// Waits for every batch that was not captured. Their streams may already be destroyed.
    fn synchronize(&mut self) -> Result<()>;

    /// Makes the queue block its streams once it has stopped, so that a failed call does not look
    /// complete. Returns false if the queue cannot. oxccl then blocks the streams with a second
    /// queue, which costs a launch per call, and ends the process instead of stopping the device.
    ///
    /// The batch in which the queue stops, and each after it, waits at the
    /// [`DeviceFlag`](crate::DeviceFlag) at `flag`, storing 1 in its `turns` as it polls. It never
    /// changes the flag's value. At [`HOLD_RELEASE`](crate::HOLD_RELEASE) the batch ends. At
    /// [`HOLD_TRAP`](crate::HOLD_TRAP) the device's work ends in an error, which every wait for it
    /// returns.
    ///
    /// # Safety
    /// `flag` must be pinned for as long as the queue's work runs, and the queue have had no batch.
    unsafe fn hold_when_stopped(&mut self, flag: u64) -> Result<bool> {
        let _ = flag;
        Ok(false)
    }

    /// Whether [`Self::synchronize`] also waits for the launches of captured batches.
    fn waits_for_graphs(&self) -> bool {
        false
    }

    /// Whether the queue has [`Self::run`]. oxccl then gives it each call as a kernel plan, which
    /// is much faster than a batch. That takes two more things of the plugin:
    ///
    /// - The queue must offer [`Self::hold_when_stopped`].
    /// - A device must be able to write what it has [mapped](Device::map) or
    ///   [reached](Device::reach), and its owner must see those writes while a kernel runs.
    ///
    /// A kernel plan cannot give the device up as it waits, so a queue that `yields` should say no.
    fn runs_kernel_plans(&self) -> bool {
        false
    }

    /// Enqueues `kernel_plans` as [`Self::enqueue`] does a batch, each in one launch. Even if there
    /// are none, `stream` is ordered with the queue's other work.
    ///
    /// Kernel plans keep their counter, and whether the queue has stopped, in their
    /// [`KernelState`](crate::KernelState). A kernel plan that stops, or that finds the queue
    /// stopped, holds its stream as a batch does.
    ///
    /// # Safety
    /// As for [`Self::enqueue`], and also for the ranges and flags that the kernel plans' FIFOs
    /// name.
    unsafe fn run(&mut self, stream: usize, plans: &[KernelPlan<'_>]) -> Result<()> {
        let _ = (stream, plans);
        Err(Error::new("this queue does not run kernel plans"))
    }
}

/// A stream, for a program that has no binding to the vendor's library. Dropping the stream lets
/// its work finish.
pub trait DeviceStream: Send + Sync {
    /// The vendor's handle.
    fn handle(&self) -> usize;

    /// Queues a copy of `source`, which is not empty, to `target`, and waits for the stream.
    ///
    /// # Safety
    /// `target` must be the device's address of `source.len()` writable bytes, which nothing else
    /// uses during the copy.
    ///
    /// ```compile_fail,E0133
    /// # fn call(stream: &dyn oxccl_sdk::DeviceStream) {
    /// stream.write(8, &[1]); // needs `unsafe`
    /// # }
    /// ```
    unsafe fn write(&self, target: u64, source: &[u8]) -> Result<()>;

    /// Queues a copy of `source` to `target`, which is not empty, and waits for the stream.
    ///
    /// # Safety
    /// `source` must be the device's address of `target.len()` readable bytes, which nothing
    /// writes during the copy.
    ///
    /// ```compile_fail,E0133
    /// # fn call(stream: &dyn oxccl_sdk::DeviceStream) {
    /// stream.read(8, &mut [0]); // needs `unsafe`
    /// # }
    /// ```
    unsafe fn read(&self, source: u64, target: &mut [u8]) -> Result<()>;

    /// Waits for all work on the stream.
    fn synchronize(&self) -> Result<()>;

    /// Starts to capture, in a mode that restricts only the calling thread.
    fn begin_capture(&self) -> Result<()>;

    /// Ends the capture, on the thread that began it.
    fn end_capture(&self) -> Result<Box<dyn DeviceGraph>>;
}

/// Captured work, ready to launch. Dropping the graph lets its launches finish.
pub trait DeviceGraph: Send {
    /// Queues the work on `stream`.
    ///
    /// # Safety
    /// `stream` must be 0, or a live stream of the vendor's. All that was captured must meet the
    /// conditions of [`DeviceQueue::enqueue`] until this launch has finished.
    ///
    /// ```compile_fail,E0133
    /// # fn call(graph: &mut dyn oxccl_sdk::DeviceGraph) {
    /// graph.launch(0); // needs `unsafe`
    /// # }
    /// ```
    unsafe fn launch(&mut self, stream: usize) -> Result<()>;
}
