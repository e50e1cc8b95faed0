//! A protection domain, and the memory that is pinned in it.

use std::{
    ffi::c_int,
    io,
    os::fd::AsRawFd,
    path::Path,
    ptr,
    sync::{Arc, Once},
};

use oxccl_sdk::{Error, Host, LogLevel, MemoryKind, Result};
use rdma_sys::*;

use super::{Adapter, Verbs, VerbsObject, async_events::AsyncEvents};
use crate::{
    advice,
    pin_budget::PinnedBytes,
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
    host: Host,
    regions: RegionCache,
    events: AsyncEvents,
    pub(super) protection: VerbsObject<ibv_pd>,
    pub(crate) adapter: Adapter,
}

fn flags(access: Access, kind: MemoryKind, relaxed_ordering: bool) -> ibv_access_flags {
    use ibv_access_flags as Flags;
    let read =
        if relaxed_ordering { Flags::IBV_ACCESS_RELAXED_ORDERING } else { ibv_access_flags(0) };
    let written = read | Flags::IBV_ACCESS_LOCAL_WRITE | Flags::IBV_ACCESS_REMOTE_WRITE;
    match access {
        Access::Source => read,
        Access::Local => Flags::IBV_ACCESS_LOCAL_WRITE,
        Access::Target if kind == MemoryKind::HOST => written,
        // A flush reads device memory, through the only queue pair that allows reads.
        Access::Target => written | Flags::IBV_ACCESS_REMOTE_READ,
    }
}

impl Domain {
    pub(crate) fn open(host: &Host, verbs: &Verbs, name: &str) -> Result<Self> {
        let adapter = Adapter::open(verbs, name)?;
        let context = adapter.context.raw();
        // SAFETY: the context is open, and is dropped later.
        let protection =
            unsafe { VerbsObject::new((verbs.ibv_alloc_pd)(context), verbs.ibv_dealloc_pd) }
                .map_err(|error| Error::new(format!("cannot make a protection domain: {error}")))?;
        let events = AsyncEvents::new(host);
        Ok(Self {
            host: host.clone(),
            regions: RegionCache::default(),
            events,
            protection,
            adapter,
        })
    }

    /// Reads the adapter's asynchronous events, and fails if it or its `port` is dead.
    pub(crate) fn check_events(&self, port: u8) -> Result<()> {
        self.events.check(&self.adapter, port)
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
        relaxed_ordering: bool,
    ) -> Result<Arc<MemoryRegion>> {
        let &MemoryRange { address, size, kind, .. } = memory;
        let verbs = &self.adapter.verbs;
        let domain = self.protection.raw();
        let start = address as u64;
        let flags = flags(access, kind, relaxed_ordering).0;
        let can_be_copied = kind == MemoryKind::HOST && access != Access::Local;
        let failed = |error: io::Error| {
            static WARNING: Once = Once::new();
            let what = format!("register {size} bytes of {kind} memory");
            let error = advice::pin_error(&what, kind, &error);
            if can_be_copied {
                let text =
                    format!("buffers that cannot be pinned are copied, which is slower: {error}");
                WARNING.call_once(|| self.host.log(LogLevel::WARN, &text));
            }
            error
        };
        // SAFETY: the kernel validates the range, and the region keeps the domain alive.
        self.regions.get_or_pin(memory, access, || unsafe {
            let counted = can_be_copied.then(|| PinnedBytes::reserve(size)).transpose();
            let counted = counted.map_err(failed)?;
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
            let pin = VerbsObject::new(region, verbs.ibv_dereg_mr).map_err(failed)?;
            let local_key = (*region).lkey;
            let remote_key = (*region).rkey;
            Ok(MemoryRegion {
                access,
                local_key,
                remote_key,
                _pin: Box::new((pin, counted, self.clone())),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relaxed_ordering_is_asked_for_buffers_unless_it_is_turned_off() {
        let relaxed = ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
        for kind in [MemoryKind::HOST, MemoryKind::DEVICE] {
            for access in [Access::Source, Access::Local, Access::Target] {
                let [off, on] = [false, true].map(|is_on| flags(access, kind, is_on).0);
                assert_eq!(off, on & !relaxed);
                assert_eq!(on & relaxed != 0, access != Access::Local);
            }
        }
    }
}
