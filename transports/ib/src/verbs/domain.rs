//! A protection domain, and the memory that is pinned in it.

use std::{ffi::c_int, io, os::fd::AsRawFd, path::Path, ptr, sync::Arc};

use oxccl_sdk::{Error, MemoryKind, Result};
use rdma_sys::*;

use super::{Adapter, Verbs, VerbsObject};
use crate::{
    advice,
    queues::{Access, MemoryRange, MemoryRegion},
    regions::RegionCache,
};

/// Paths that exist once a GPU's driver lets adapters access its memory by pointer.
const PEER_MEMORY: [&str; 4] = [
    "/sys/module/nvidia_peermem",
    "/sys/kernel/mm/memory_peers/nv_mem",
    "/sys/kernel/mm/memory_peers/nv_mem_nc",
    "/sys/kernel/mm/memory_peers/amdkfd",
];

/// One rank's protection domain on an adapter. Its keys are invalid on other domains' connections.
pub(crate) struct Domain {
    regions: RegionCache,
    pub(super) protection: VerbsObject<ibv_pd>,
    pub(crate) adapter: Adapter,
}

fn flags(access: Access, kind: MemoryKind) -> ibv_access_flags {
    use ibv_access_flags as Flags;
    let written = Flags::IBV_ACCESS_LOCAL_WRITE
        | Flags::IBV_ACCESS_REMOTE_WRITE
        | Flags::IBV_ACCESS_RELAXED_ORDERING;
    match access {
        Access::Source => Flags::IBV_ACCESS_RELAXED_ORDERING,
        Access::Local => Flags::IBV_ACCESS_LOCAL_WRITE,
        Access::Target if kind == MemoryKind::HOST => written,
        // A flush reads device memory, through the only queue pair that allows reads.
        Access::Target => written | Flags::IBV_ACCESS_REMOTE_READ,
    }
}

impl Domain {
    pub(crate) fn open(verbs: &Verbs, name: &str) -> Result<Self> {
        let adapter = Adapter::open(verbs, name)?;
        let context = adapter.context.raw();
        // SAFETY: the context is open, and is dropped later.
        let protection =
            unsafe { VerbsObject::new((verbs.ibv_alloc_pd)(context), verbs.ibv_dealloc_pd) }
                .map_err(|error| Error::new(format!("cannot make a protection domain: {error}")))?;
        Ok(Self { regions: RegionCache::default(), protection, adapter })
    }

    /// The kinds of memory that the adapter can pin.
    pub(crate) fn memory_kinds(&self) -> Vec<MemoryKind> {
        // SAFETY: with an invalid descriptor the call can only fail, and the error shows whether
        // dma-bufs are supported.
        unsafe { (self.adapter.verbs.ibv_reg_dmabuf_mr)(self.protection.raw(), 0, 0, 0, -1, 0) };
        let failure = io::Error::last_os_error().raw_os_error();
        let takes_dma_buf = !matches!(failure, Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT));
        let takes_pointers = PEER_MEMORY.iter().any(|path| Path::new(path).exists());
        let others = [(takes_pointers, MemoryKind::DEVICE), (takes_dma_buf, MemoryKind::DMA_BUF)];
        let others = others.into_iter().filter_map(|(takes, kind)| takes.then_some(kind));
        [MemoryKind::HOST].into_iter().chain(others).collect()
    }

    pub(super) fn pin(
        self: &Arc<Self>,
        memory: &MemoryRange,
        access: Access,
    ) -> Result<Arc<MemoryRegion>> {
        let &MemoryRange { address, size, kind, .. } = memory;
        let verbs = &self.adapter.verbs;
        let domain = self.protection.raw();
        let start = address as u64;
        let flags = flags(access, kind).0;
        // SAFETY: the kernel validates the range, and the region keeps the domain alive.
        self.regions.get_or_pin(memory, access, || unsafe {
            let region = match &memory.dma_buf {
                Some((file, offset)) => (verbs.ibv_reg_dmabuf_mr)(
                    domain,
                    *offset,
                    size,
                    start,
                    file.as_raw_fd(),
                    flags as c_int,
                ),
                None => {
                    let pointer = ptr::without_provenance_mut(address);
                    (verbs.ibv_reg_mr_iova2)(domain, pointer, size, start, flags)
                }
            };
            let pin = VerbsObject::new(region, verbs.ibv_dereg_mr).map_err(|error| {
                advice::pin_error(&format!("register {size} bytes of {kind} memory"), kind, &error)
            })?;
            let local_key = (*region).lkey;
            let remote_key = (*region).rkey;
            Ok(MemoryRegion { access, local_key, remote_key, _pin: Box::new((pin, self.clone())) })
        })
    }
}
