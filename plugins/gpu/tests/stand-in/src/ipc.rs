//! Memory that leaves the process: by handle, or as a dma-buf.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::MetadataExt;
use std::process;
use std::sync::Mutex;

use rustix::param::page_size;

use crate::capture;
use crate::machine::{self, MACHINE};
use crate::memory::{self, Kind, Region};
use crate::status::*;

/// The 64 bytes of a handle.
#[repr(C, packed)]
#[derive(Clone, Copy)]
pub(crate) struct Handle {
    vendor: u64,
    process: u32,
    descriptor: c_int,
    inode: u64,
    gpu: c_int,
    _unused: [u8; 36],
}

/// The address and the references of each mapping, by its GPU and its file's inode.
static OPEN: Mutex<BTreeMap<(c_int, u64), (u64, usize)>> = Mutex::new(BTreeMap::new());

fn exportable(region: &Region) -> Result<&File> {
    match &region.kind {
        Kind::Allocated { file, pooled: false } => Ok(file),
        _ => Err(INVALID_VALUE),
    }
}

pub(crate) fn get(address: u64) -> Result<Handle> {
    machine::current()?;
    require(MACHINE.ipc, NOT_SUPPORTED)?;
    let region = memory::starting_at(address)?;
    let file = exportable(&region)?;
    Ok(Handle {
        vendor: 1 + machine::vendor() as u64,
        process: process::id(),
        descriptor: file.as_raw_fd(),
        inode: file.metadata().or(Err(MAP_FAILED))?.ino(),
        gpu: region.gpu.number,
        _unused: [0; 36],
    })
}

pub(crate) fn open(handle: Handle, flags: u32) -> Result<u64> {
    let Handle { vendor, process, descriptor, inode, gpu: owner, .. } = handle;
    let gpu = machine::current()?;
    capture::forbid()?;
    require(MACHINE.ipc, NOT_SUPPORTED)?;
    require(flags == 1, INVALID_VALUE)?;
    require(vendor == 1 + machine::vendor() as u64, INVALID_HANDLE)?;
    require(process != process::id(), INVALID_CONTEXT)?;
    require(owner == gpu.number || gpu.can_reach(owner), PEER_ACCESS_UNSUPPORTED)?;
    let mut open = OPEN.lock().unwrap();
    if let Some((address, references)) = open.get_mut(&(gpu.number, inode)) {
        *references += 1;
        return Ok(*address);
    }
    let path = format!("/proc/{process}/fd/{descriptor}");
    let same = |file: &std::fs::Metadata| file.ino() == inode;
    let found = std::fs::metadata(&path).ok().filter(same).ok_or(INVALID_HANDLE)?;
    let file = File::options().read(true).write(true).open(path).or(Err(MAP_FAILED))?;
    let region = Region::of_file(gpu, file, found.len() as usize, |_| Kind::Mapped { owner })?;
    open.insert((gpu.number, inode), (region.address, 1));
    Ok(region.address)
}

pub(crate) fn close(address: u64) -> Result {
    let mut open = OPEN.lock().unwrap();
    let (&key, (_, references)) =
        open.iter_mut().find(|(_, mapping)| mapping.0 == address).ok_or(INVALID_VALUE)?;
    *references -= 1;
    if *references > 0 {
        return Ok(());
    }
    open.remove(&key);
    drop(open);
    memory::retire(&*memory::starting_at(address)?)
}

/// A descriptor that can be mapped, as an adapter would a dma-buf.
pub(crate) fn dma_buf(address: u64, size: usize, kind: u32, flags: u64) -> Result<c_int> {
    machine::current()?;
    let region = memory::starting_at(address)?;
    let whole_pages = size > 0 && size <= region.size && size.is_multiple_of(page_size());
    require(whole_pages && (kind, flags) == (1, 0), INVALID_VALUE)?;
    Ok(exportable(&region)?.try_clone().or(Err(OUT_OF_MEMORY))?.into_raw_fd())
}
