//! What lies at each device address.
//!
//! A device address is in a range that the host may not touch, and is never used twice. The bytes
//! are elsewhere: in a file in memory, which other processes can map, or in pinned pages.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::param::page_size;

use crate::machine::{self, Gpu, MACHINE};
use crate::status::*;
use crate::stream::Stream;
use crate::{capture, stream};

static REGIONS: Mutex<BTreeMap<u64, Arc<Region>>> = Mutex::new(BTreeMap::new());

pub(crate) struct Region {
    pub(crate) address: u64,
    pub(crate) size: usize,
    /// Where the bytes are.
    pub(crate) host: usize,
    pub(crate) gpu: &'static Gpu,
    pub(crate) kind: Kind,
}

pub(crate) enum Kind {
    /// Memory from a pool can be neither exported nor reached by peers.
    Allocated {
        file: File,
        pooled: bool,
    },
    /// Another process's allocation, on the GPU with this number.
    Mapped {
        owner: c_int,
    },
    Pinned {
        portable: bool,
    },
    /// The host and every GPU have it at one address.
    Managed,
}

impl Region {
    /// Gives the bytes at `host` a device address.
    fn publish(gpu: &'static Gpu, host: usize, size: usize, kind: Kind) -> Result<Arc<Self>> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the place. The extra page keeps regions apart.
        let range = unsafe {
            mmap_anonymous(ptr::null_mut(), size + 2 * page_size(), ProtFlags::empty(), flags)
        };
        let address = (range.or(Err(OUT_OF_MEMORY))?.addr() + host % page_size()) as u64;
        Ok(Arc::new(Self { address, size, host, gpu, kind }).enter())
    }

    /// Makes its addresses valid.
    pub(crate) fn enter(self: Arc<Self>) -> Arc<Self> {
        REGIONS.lock().unwrap().insert(self.address, self.clone());
        self
    }

    pub(crate) fn of_file(
        gpu: &'static Gpu,
        file: File,
        size: usize,
        kind: impl FnOnce(File) -> Kind,
    ) -> Result<Arc<Self>> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the place.
        let host = unsafe { mmap(ptr::null_mut(), size, access, MapFlags::SHARED, &file, 0) };
        Self::publish(gpu, host.or(Err(OUT_OF_MEMORY))? as usize, size, kind(file))
    }

    /// Makes its addresses invalid.
    pub(crate) fn withdraw(&self) {
        REGIONS.lock().unwrap().remove(&self.address);
    }

    pub(crate) fn is_reached_by(&self, gpu: &Gpu) -> bool {
        self.gpu.number == gpu.number
            || match self.kind {
                Kind::Allocated { pooled, .. } => {
                    !pooled && gpu.peers.lock().unwrap().contains(&self.gpu.number)
                }
                Kind::Mapped { .. } => false,
                Kind::Pinned { portable } => portable,
                Kind::Managed => true,
            }
    }

    /// Where the bytes are that a kernel on `gpu` finds in it.
    pub(crate) fn bytes_seen_by(&self, gpu: &Gpu) -> usize {
        let owner = match self.kind {
            Kind::Allocated { .. } => self.gpu.number,
            Kind::Mapped { owner } => owner,
            Kind::Pinned { .. } | Kind::Managed => gpu.number,
        };
        if MACHINE.broken_peer_access && owner != gpu.number {
            // Untouched, so that it takes no memory, and leaked, since a kernel may go on reading it.
            return vec![0_u8; self.size].leak().as_mut_ptr() as usize;
        }
        self.host
    }

    /// Where the byte at the device address `address` is.
    pub(crate) fn locate(&self, address: u64) -> *mut u8 {
        (self.host + (address - self.address) as usize) as *mut u8
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Kind::Allocated { .. } = self.kind {
            self.gpu.allocated.fetch_sub(self.size as u64, SeqCst);
        }
        if !matches!(self.kind, Kind::Pinned { .. }) {
            // SAFETY: its maker mapped it, and whoever uses it holds the region.
            unsafe { munmap(self.host as *mut _, self.size) }.expect("the range is mapped");
        }
    }
}

/// The region that has all `size` bytes from the device address `address`.
pub(crate) fn find(address: u64, size: usize) -> Option<Arc<Region>> {
    let region = REGIONS.lock().unwrap().range(..=address).next_back()?.1.clone();
    (address.checked_add(size as u64)? <= region.address + region.size as u64).then_some(region)
}

/// The region that starts at `address`.
pub(crate) fn starting_at(address: u64) -> Result<Arc<Region>> {
    REGIONS.lock().unwrap().get(&address).cloned().ok_or(INVALID_VALUE)
}

/// A pinned region that has any of `size` bytes from the host address `host`.
pub(crate) fn pinned(host: usize, size: usize) -> Option<Arc<Region>> {
    let overlaps = |region: &&Arc<Region>| {
        let is_pinned = matches!(region.kind, Kind::Pinned { .. });
        is_pinned && region.host < host.saturating_add(size) && host < region.host + region.size
    };
    REGIONS.lock().unwrap().values().find(overlaps).cloned()
}

/// What a driver says of an address.
pub(crate) struct Description {
    /// HIP's code: 0 for unknown, 1 for pinned, 2 for a device's and 3 for managed.
    pub(crate) kind: u32,
    pub(crate) gpu: c_int,
    /// Where the thread's GPU finds it, or 0.
    pub(crate) alias: u64,
}

pub(crate) fn describe(address: u64) -> Description {
    let on_host = || pinned(address as usize, 1).map(|region| (region.host as u64, region));
    let on_device = find(address, 1).map(|region| (region.address, region));
    let Some((start, region)) = on_device.or_else(on_host) else {
        return Description { kind: 0, gpu: -2, alias: 0 };
    };
    let kind = match region.kind {
        Kind::Pinned { .. } => 1,
        Kind::Allocated { .. } | Kind::Mapped { .. } => 2,
        Kind::Managed => 3,
    };
    let is_reached = machine::chosen().is_ok_and(|gpu| region.is_reached_by(gpu));
    let alias = if is_reached { region.address + (address - start) } else { 0 };
    Description { kind, gpu: region.gpu.number, alias }
}

pub(crate) fn allocate(size: usize, pooled: bool) -> Result<u64> {
    capture::forbid()?;
    Ok(take(size, pooled)?.address)
}

/// Allocates in a capture. The driver does not know the address until the graph has come that far.
pub(crate) fn allocate_in_graph(size: usize, stream: &Stream) -> Result<u64> {
    let region = take(size, true)?;
    region.withdraw();
    let address = region.address;
    stream.submit(move || drop(region.clone().enter())).map(|()| address)
}

pub(crate) fn allocate_managed(size: usize) -> Result<u64> {
    let (gpu, access) = (machine::current()?, ProtFlags::READ | ProtFlags::WRITE);
    capture::forbid()?;
    // SAFETY: the kernel picks the place.
    let host = unsafe { mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE) };
    let host = host.or(Err(INVALID_VALUE))? as usize;
    Ok(Arc::new(Region { address: host as u64, size, host, gpu, kind: Kind::Managed })
        .enter()
        .address)
}

fn take(size: usize, pooled: bool) -> Result<Arc<Region>> {
    let gpu = machine::current()?;
    require(size > 0, INVALID_VALUE)?;
    let file = File::from(memfd_create("stand-in", MemfdFlags::CLOEXEC).or(Err(OUT_OF_MEMORY))?);
    file.set_len(size as u64).or(Err(OUT_OF_MEMORY))?;
    let take = |used: u64| used.checked_add(size as u64).filter(|&sum| sum <= MACHINE.memory);
    gpu.allocated.fetch_update(SeqCst, SeqCst, take).or(Err(OUT_OF_MEMORY))?;
    let region = Region::of_file(gpu, file, size, |file| Kind::Allocated { file, pooled })?;
    // New memory is not zeroed. Spoiling all of it would take pages that may never be used.
    // SAFETY: the mapping is new and that large.
    unsafe { region.locate(region.address).write_bytes(0xa5, size.min(64 << 10)) };
    Ok(region)
}

/// Withdraws `region` once all work that is now on its GPU is done, however long that waits.
pub(crate) fn retire(region: &Region) -> Result {
    machine::chosen()?;
    capture::forbid()?;
    stream::drain(region.gpu);
    region.withdraw();
    Ok(())
}

pub(crate) fn free(address: u64) -> Result {
    let region = starting_at(address)?;
    require(matches!(region.kind, Kind::Allocated { .. } | Kind::Managed), INVALID_VALUE)?;
    retire(&region)
}

pub(crate) fn register(host: usize, size: usize, flags: u32) -> Result {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let gpu = machine::current()?;
    capture::forbid()?;
    require(host != 0 && size > 0 && flags < 16 && find(host as u64, 1).is_none(), INVALID_VALUE)?;
    let _alone = ONE_AT_A_TIME.lock().unwrap();
    require(pinned(host, size).is_none(), ALREADY_REGISTERED)?;
    Region::publish(gpu, host, size, Kind::Pinned { portable: flags & 1 != 0 }).map(drop)
}

pub(crate) fn unregister(host: usize) -> Result {
    retire(&*pinned(host, 1).filter(|region| region.host == host).ok_or(NOT_REGISTERED)?)
}

pub(crate) fn device_address(host: usize, flags: u32) -> Result<u64> {
    let gpu = machine::current()?;
    let region = pinned(host, 1).filter(|region| flags == 0 && region.is_reached_by(gpu));
    region.map(|region| region.address + (host - region.host) as u64).ok_or(INVALID_VALUE)
}
