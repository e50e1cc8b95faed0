//! An example device for oxccl, made of host memory and threads so that it runs anywhere.
//!
//! To adapt it, replace each part with calls to your driver: memory in this file, streams and
//! graphs in `stream.rs`, and the work of your kernels in `operations.rs`.

mod operations;
mod queue;
mod stream;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use oxccl_sdk::{
    Device, DeviceMemory, DeviceProperties, DeviceQueue, DeviceStream, Error, Handle, Host, Plugin,
    Region, Result, SharedPages,
};

use crate::{queue::Queue, stream::Streams};

const NAME: &str = "emulator";

/// How many devices there are.
const DEVICES: u8 = 2;

oxccl_sdk::plugin!(Plugin::new(NAME).device(start));

/// Starts the plugin. If there are no devices, this must fail and say why.
pub fn start(_host: &Host) -> Result<Box<dyn Device>> {
    Ok(Box::new(Vendor { streams: Streams::new()? }))
}

/// The address range and the device of each allocation, by start address. Like a driver's table, it
/// covers the whole process.
static ALLOCATIONS: Mutex<BTreeMap<u64, (Range<u64>, usize)>> = Mutex::new(BTreeMap::new());

struct Vendor {
    streams: Arc<Streams>,
}

// SAFETY: each allocation is separate pages, mapped until it is dropped. A stream's thread accesses
// only what its operations name, and `synchronize` waits for that thread.
unsafe impl Device for Vendor {
    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        let device = |number| DeviceProperties {
            name: NAME.into(),
            uuid: [number; 16],
            ..DeviceProperties::default()
        };
        Ok((1..=DEVICES).map(device).collect())
    }

    fn current(&self) -> Result<usize> {
        Ok(0)
    }

    fn recognise(&self, address: u64) -> Result<Option<usize>> {
        let allocations = ALLOCATIONS.lock()?;
        let nearest = allocations.range(..=address).next_back().map(|found| found.1);
        Ok(nearest.filter(|(range, _)| range.contains(&address)).map(|&(_, device)| device))
    }

    fn allocate(&self, device: usize, size: usize) -> Result<Box<dyn DeviceMemory>> {
        let pages =
            SharedPages::create(size).map_err(|e| Error::new(format!("out of memory: {e}")));
        Memory::on(device, pages?)
    }

    unsafe fn pin(
        &self,
        _device: usize,
        address: usize,
        _size: usize,
    ) -> Result<Box<dyn DeviceMemory>> {
        Ok(Box::new(Pinned(address as u64)))
    }

    fn map(&self, device: usize, handle: &Handle) -> Result<Box<dyn DeviceMemory>> {
        Memory::on(device, SharedPages::open(handle)?)
    }

    fn reach(&self, _device: usize, _peer: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn queue(
        &self,
        _device: usize,
        status: u64,
        _yields: bool,
    ) -> Result<Box<dyn DeviceQueue>> {
        Ok(Box::new(Queue::new(self.streams.clone(), status)))
    }

    fn stream(&self, _device: usize) -> Result<Box<dyn DeviceStream>> {
        Ok(Box::new(self.streams.open()?))
    }
}

/// An allocation of this process, or a mapping of another process's allocation.
struct Memory(SharedPages);

impl Memory {
    fn on(device: usize, pages: SharedPages) -> Result<Box<dyn DeviceMemory>> {
        let start = pages.address() as u64;
        ALLOCATIONS.lock()?.insert(start, (start..start + pages.size() as u64, device));
        Ok(Box::new(Self(pages)))
    }
}

impl DeviceMemory for Memory {
    fn address(&self) -> u64 {
        self.0.address() as u64
    }

    fn export(&self) -> Result<Handle> {
        Ok(self.0.handle())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Ok(mut allocations) = ALLOCATIONS.lock() {
            allocations.remove(&self.address());
        }
    }
}

struct Pinned(u64);

impl DeviceMemory for Pinned {
    fn address(&self) -> u64 {
        self.0
    }
}

#[test]
fn it_passes_the_conformance_check() {
    oxccl_sdk::check::Check::linked(&ENTRY).assert();
}
