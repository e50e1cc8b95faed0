//! The SDK's [`Device`] trait over a driver.

use oxccl_sdk::{
    Device, DeviceMemory, DeviceProperties, DeviceQueue, DeviceStream, Error, ExportedBuffer,
    Handle, Result,
};

use crate::driver::Gpu;
use crate::memory::{self, ExportedHandle, GpuAllocation, IpcMapping, PinnedMemory};
use crate::{DriverStatus, GpuDriver, PointerKind, queue::GpuQueue, stream::GpuStream};

struct GpuDevices(&'static GpuDriver);

impl GpuDriver {
    /// The [`Device`] that a plugin returns to the runtime.
    pub fn devices(&'static self) -> Box<dyn Device> {
        Box::new(GpuDevices(self))
    }
}

impl GpuDevices {
    fn memory_at(&self, address: u64) -> Result<PointerKind> {
        // A driver may reject a query for null.
        if address == 0 { Ok(PointerKind::Unknown) } else { self.0.vendor.recognise(address) }
    }
}

// SAFETY: memory, streams and waits come from the driver, and the kernels access only the ranges
// that an operation names.
unsafe impl Device for GpuDevices {
    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        Ok(self.0.gpus.iter().map(|gpu| gpu.properties.clone()).collect())
    }

    fn current(&self) -> Result<usize> {
        Ok(self.0.vendor.current()?.try_into()?)
    }

    fn recognise(&self, address: u64) -> Result<Option<usize>> {
        Ok(match self.memory_at(address)? {
            PointerKind::Device(device) | PointerKind::Managed(device) => Some(device.try_into()?),
            PointerKind::Pinned | PointerKind::Unknown => None,
        })
    }

    fn locate(&self, device: usize, address: u64) -> Result<Option<u64>> {
        Ok(match self.memory_at(address)? {
            PointerKind::Pinned => {
                let _guard = self.0.gpu(device)?.enter()?;
                Some(self.0.vendor.pinned_address(address)?).filter(|&found| found != 0)
            }
            PointerKind::Managed(_) => Some(address),
            _ => None,
        })
    }

    fn allocate(&self, device: usize, size: usize) -> Result<Box<dyn DeviceMemory>> {
        Ok(Box::new(GpuAllocation::new(self.0.gpu(device)?, size)?))
    }

    unsafe fn pin(
        &self,
        device: usize,
        address: usize,
        size: usize,
    ) -> Result<Box<dyn DeviceMemory>> {
        Ok(Box::new(PinnedMemory::new(self.0.gpu(device)?, address, size)?))
    }

    fn map(&self, device: usize, handle: &Handle) -> Result<Box<dyn DeviceMemory>> {
        let gpu = self.0.gpu(device)?;
        let export = ExportedHandle::from(handle);
        // If the owning GPU is hidden from this process, leave the check to the driver.
        let owner = self.0.gpus.iter().position(|gpu| gpu.properties.uuid == export.owner);
        if let Some(owner) = owner.filter(|&owner| owner != device) {
            require_peer_access(gpu, self.0.gpu(owner)?)?;
        }
        Ok(Box::new(IpcMapping::new(gpu, export.handle)?))
    }

    fn reach(&self, device: usize, peer: usize) -> Result<()> {
        let gpu = self.0.gpu(device)?;
        let peer = self.0.gpu(peer)?;
        require_peer_access(gpu, peer)?;
        let _guard = gpu.enter()?;
        let status = self.0.vendor.enable_peer(peer.number)?;
        let enabled = gpu.check(status, format_args!("enable access to GPU {}", peer.number));
        if status == DriverStatus::PEER_ACCESS_ALREADY_ENABLED { Ok(()) } else { enabled }
    }

    unsafe fn queue(
        &self,
        device: usize,
        status: u64,
        yields: bool,
    ) -> Result<Box<dyn DeviceQueue>> {
        Ok(Box::new(GpuQueue::new(self.0.gpu(device)?, status, yields)?))
    }

    fn stream(&self, device: usize) -> Result<Box<dyn DeviceStream>> {
        Ok(Box::new(GpuStream::new(self.0.gpu(device)?)?))
    }

    fn export_buffer(&self, device: usize, address: u64) -> Result<Option<ExportedBuffer>> {
        let gpu = self.0.gpu(device)?;
        let is_own = self.memory_at(address)? == PointerKind::Device(gpu.number);
        if is_own { memory::export_containing(gpu, address) } else { Ok(None) }
    }
}

fn require_peer_access(gpu: Gpu, peer: Gpu) -> Result<()> {
    let mut can = 0;
    let from = gpu.number;
    let to = peer.number;
    // SAFETY: the function writes only `can`.
    let status = unsafe { (gpu.api.can_access_peer)(&mut can, from, to) };
    gpu.check(status, format_args!("ask about access to GPU {to}"))?;
    if can == 0 {
        return Err(Error::new(format!("GPU {from} has no peer access to GPU {to}")));
    }
    Ok(())
}
