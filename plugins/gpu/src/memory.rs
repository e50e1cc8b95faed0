//! The three kinds of memory that a GPU accesses: its own, another process's and the host's.

use std::array;
use std::os::fd::{FromRawFd, OwnedFd};

use oxccl_sdk::{DeviceMemory, ExportedBuffer, Handle, Result};

use crate::api::{HOST_REGISTER_PORTABLE_MAPPED, IPC_LAZY_ENABLE_PEER_ACCESS};
use crate::driver::Gpu;
use crate::{DriverStatus, IpcHandle};

/// The contents of a [`Handle`].
pub(crate) struct ExportedHandle {
    pub(crate) handle: IpcHandle,
    /// The UUID of the GPU that has the memory.
    pub(crate) owner: [u8; 16],
}

impl From<&Handle> for ExportedHandle {
    fn from(Handle(bytes): &Handle) -> Self {
        let handle = IpcHandle(array::from_fn(|at| bytes[at]));
        Self { handle, owner: array::from_fn(|at| bytes[size_of::<IpcHandle>() + at]) }
    }
}

impl From<ExportedHandle> for Handle {
    fn from(ExportedHandle { handle, owner }: ExportedHandle) -> Self {
        let mut bytes = handle.0.into_iter().chain(owner);
        Self(array::from_fn(|_| bytes.next().unwrap_or(0)))
    }
}

/// The handle of the allocation that starts at `base`, which is valid if the status is success.
/// The GPU must be current.
fn export(gpu: Gpu, base: u64) -> (DriverStatus, Handle) {
    let mut handle = IpcHandle([0; 64]);
    // SAFETY: the function writes only `handle`.
    let status = unsafe { (gpu.api.ipc_get)(&mut handle, base) };
    (status, ExportedHandle { handle, owner: gpu.info.properties.uuid }.into())
}

/// Exports the allocation that contains `address`, which is memory of `gpu`.
pub(crate) fn export_containing(gpu: Gpu, address: u64) -> Result<Option<ExportedBuffer>> {
    let _guard = gpu.enter()?;
    let Some(id) = gpu.driver.vendor.exportable_id(address)? else { return Ok(None) };
    let mut base = 0;
    let mut size = 0;
    // SAFETY: the function writes only `base` and `size`.
    let status = unsafe { (gpu.api.address_range)(&mut base, &mut size, address) };
    gpu.check(status, format_args!("find the allocation at {address:#x}"))?;
    let (status, handle) = export(gpu, base);
    // Check even a refusal, to clear the thread's last error.
    let exported = gpu.check(status, format_args!("export the allocation at {base:#x}"));
    match status {
        // HIP shows only here that memory has no handle, and so does a machine without IPC.
        DriverStatus::INVALID_VALUE | DriverStatus::NOT_SUPPORTED => Ok(None),
        _ => exported.map(|()| Some(ExportedBuffer { handle, base, size: size as u64, id })),
    }
}

pub(crate) struct GpuAllocation {
    gpu: Gpu,
    address: u64,
    size: usize,
}

impl GpuAllocation {
    pub(crate) fn new(gpu: Gpu, size: usize) -> Result<Self> {
        let mut address = 0;
        let allocate = || gpu.driver.vendor.allocate(&mut address, size);
        gpu.call(format_args!("allocate {size} bytes"), allocate)?;
        Ok(Self { gpu, address, size })
    }
}

impl DeviceMemory for GpuAllocation {
    fn address(&self) -> u64 {
        self.address
    }

    fn export(&self) -> Result<Handle> {
        let _guard = self.gpu.enter()?;
        let (status, handle) = export(self.gpu, self.address);
        self.gpu.check(status, "export memory").map(|()| handle)
    }

    fn dma_buf(&self) -> Result<OwnedFd> {
        let _guard = self.gpu.enter()?;
        let descriptor = self.gpu.driver.vendor.dma_buf(self.address, self.size)?;
        // SAFETY: the driver just created the descriptor, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }
}

impl Drop for GpuAllocation {
    fn drop(&mut self) {
        // SAFETY: this value owns the allocation, and the runtime drops it only when no work uses
        // it.
        self.gpu.release(|| unsafe { (self.gpu.api.free)(self.address) });
    }
}

/// Another process's allocation.
pub(crate) struct IpcMapping {
    gpu: Gpu,
    address: u64,
}

impl IpcMapping {
    pub(crate) fn new(gpu: Gpu, handle: IpcHandle) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the function writes only `address`.
        let open =
            || unsafe { (gpu.api.ipc_open)(&mut address, handle, IPC_LAZY_ENABLE_PEER_ACCESS) };
        gpu.call("map another process's memory", open)?;
        Ok(Self { gpu, address })
    }
}

impl DeviceMemory for IpcMapping {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for IpcMapping {
    fn drop(&mut self) {
        // SAFETY: this value holds one of the mapping's references.
        self.gpu.release(|| unsafe { (self.gpu.api.ipc_close)(self.address) });
    }
}

/// Host memory.
pub(crate) struct PinnedMemory {
    gpu: Gpu,
    host: usize,
    address: u64,
}

impl PinnedMemory {
    pub(crate) fn new(gpu: Gpu, host: usize, size: usize) -> Result<Self> {
        let action = format_args!("pin {size} bytes");
        // SAFETY: the runtime keeps the pages until the result is dropped.
        let register =
            || unsafe { (gpu.api.host_register)(host, size, HOST_REGISTER_PORTABLE_MAPPED) };
        gpu.call(action, register)?;
        let mut pinned = Self { gpu, host, address: 0 };
        // SAFETY: the function writes only `pinned.address`.
        gpu.call(action, || unsafe {
            (gpu.api.host_device_pointer)(&mut pinned.address, host, 0)
        })?;
        Ok(pinned)
    }
}

impl DeviceMemory for PinnedMemory {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: this value registered the range, and the runtime drops it only when no work uses
        // it.
        self.gpu.release(|| unsafe { (self.gpu.api.host_unregister)(self.host) });
    }
}
