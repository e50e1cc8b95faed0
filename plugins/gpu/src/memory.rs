//! The three kinds of memory that a GPU accesses: its own, another process's and the host's.

use std::array;
use std::os::fd::{FromRawFd, OwnedFd};

use oxccl_sdk::{DeviceMemory, Handle, Result};

use crate::IpcHandle;
use crate::api::{HOST_REGISTER_PORTABLE_MAPPED, IPC_LAZY_ENABLE_PEER_ACCESS};
use crate::driver::Gpu;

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
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: the function writes only `handle`.
        let get = || unsafe { (self.gpu.api.ipc_get)(&mut handle, self.address) };
        self.gpu.call("export memory", get)?;
        Ok(ExportedHandle { handle, owner: self.gpu.info.properties.uuid }.into())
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
