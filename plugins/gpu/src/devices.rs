//! A driver as the runtime sees it.

use oxccl_sdk::{
    Device, DeviceMemory, DeviceProperties, DeviceQueue, DeviceStream, Error, Handle, Result,
};

use crate::driver::Gpu;
use crate::memory::{Allocation, Export, Mapping, Pinned};
use crate::{Driver, Memory, Status, queue::Queue, stream::Stream};

struct Devices(&'static Driver);

impl Driver {
    /// What a plugin hands to the runtime.
    pub fn devices(&'static self) -> Box<dyn Device> {
        Box::new(Devices(self))
    }
}

impl Devices {
    fn memory_at(&self, address: u64) -> Result<Memory> {
        // A driver may refuse to be asked about null.
        if address == 0 { Ok(Memory::Unknown) } else { self.0.vendor.recognise(address) }
    }
}

// SAFETY: memory, streams and waits are the driver's own, and the kernels touch only the ranges
// that an operation names.
unsafe impl Device for Devices {
    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        Ok(self.0.gpus.iter().map(|gpu| gpu.properties.clone()).collect())
    }

    fn current(&self) -> Result<usize> {
        Ok(self.0.vendor.current()?.try_into()?)
    }

    fn recognise(&self, address: u64) -> Result<Option<usize>> {
        Ok(match self.memory_at(address)? {
            Memory::Device(device) | Memory::Managed(device) => Some(device.try_into()?),
            Memory::Pinned(_) | Memory::Unknown => None,
        })
    }

    fn locate(&self, device: usize, address: u64) -> Result<Option<u64>> {
        let mut memory = self.memory_at(address)?;
        if let Memory::Pinned(_) = memory {
            let _entered = self.0.gpu(device)?.enter()?;
            memory = self.memory_at(address)?;
        }
        Ok(match memory {
            Memory::Pinned(found @ 1..) => Some(found),
            Memory::Managed(_) => Some(address),
            _ => None,
        })
    }

    fn allocate(&self, device: usize, size: usize) -> Result<Box<dyn DeviceMemory>> {
        Ok(Box::new(Allocation::new(self.0.gpu(device)?, size)?))
    }

    unsafe fn pin(
        &self,
        device: usize,
        address: usize,
        size: usize,
    ) -> Result<Box<dyn DeviceMemory>> {
        Ok(Box::new(Pinned::new(self.0.gpu(device)?, address, size)?))
    }

    fn map(&self, device: usize, handle: &Handle) -> Result<Box<dyn DeviceMemory>> {
        let (gpu, export) = (self.0.gpu(device)?, Export::from(handle));
        // Only the driver can judge an owner that is hidden from this process.
        let owner = self.0.gpus.iter().position(|gpu| gpu.properties.uuid == export.owner);
        if let Some(owner) = owner.filter(|&owner| owner != device) {
            require_path(gpu, self.0.gpu(owner)?)?;
        }
        Ok(Box::new(Mapping::new(gpu, export.handle)?))
    }

    fn reach(&self, device: usize, peer: usize) -> Result<()> {
        let (gpu, peer) = (self.0.gpu(device)?, self.0.gpu(peer)?);
        require_path(gpu, peer)?;
        let _entered = gpu.enter()?;
        let status = self.0.vendor.enable_peer(peer.number)?;
        let enabled = gpu.check(status, format_args!("enable access to GPU {}", peer.number));
        if status == Status::PEER_ACCESS_ALREADY_ENABLED { Ok(()) } else { enabled }
    }

    unsafe fn queue(
        &self,
        device: usize,
        status: u64,
        yields: bool,
    ) -> Result<Box<dyn DeviceQueue>> {
        Ok(Box::new(Queue::new(self.0.gpu(device)?, status, yields)?))
    }

    fn stream(&self, device: usize) -> Result<Box<dyn DeviceStream>> {
        Ok(Box::new(Stream::new(self.0.gpu(device)?)?))
    }
}

fn require_path(gpu: Gpu, peer: Gpu) -> Result<()> {
    let (mut can, from, to) = (0, gpu.number, peer.number);
    // SAFETY: it writes one integer.
    let status = unsafe { (gpu.api.can_access_peer)(&mut can, from, to) };
    gpu.check(status, format_args!("ask about access to GPU {to}"))?;
    if can == 0 {
        return Err(Error::new(format!("GPU {from} has no peer access to GPU {to}")));
    }
    Ok(())
}
