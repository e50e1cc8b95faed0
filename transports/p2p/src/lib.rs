//! The `p2p` plugin: direct access to the host memory of a peer on the same host. Peers map shared
//! buffers, and read any other buffer with cross-memory attach (`process_vm_readv`).

use std::io;

use bytemuck::{Pod, Zeroable};
use oxccl_sdk::{Error, Handle, P2p, Plugin, Region, Result, SharedPages};

/// The contents of an exported buffer's handle.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ExportedBuffer {
    process: usize,
    address: usize,
    size: usize,
}

/// Pages that are freed when their owner drops them, even though peers keep them mapped.
struct SharedAllocation(SharedPages);

// SAFETY: every method forwards to `SharedPages`, whose mapping stays valid after a discard.
unsafe impl Region for SharedAllocation {
    fn address(&self) -> *mut u8 {
        self.0.address()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn handle(&self) -> Handle {
        self.0.handle()
    }
}

impl Drop for SharedAllocation {
    fn drop(&mut self) {
        // If this fails, the memory is freed when the last mapping is.
        let _ = self.0.discard();
    }
}

struct HostAccess {
    process: u32,
}

// SAFETY: each allocation is a new memfd, and `open` checks the random token in its handle. An
// allocation is discarded only when its region is dropped, and exported buffers are only read.
unsafe impl P2p for HostAccess {
    fn allocate(&self, size: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(SharedAllocation(SharedPages::create(size)?)))
    }

    fn map(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        Ok(Box::new(SharedPages::open(handle)?))
    }

    fn export(&self, address: usize, size: usize) -> Result<Handle> {
        let exported = ExportedBuffer { process: self.process as usize, address, size };
        let mut handle = Handle([0; _]);
        handle.0[..size_of::<ExportedBuffer>()].copy_from_slice(bytemuck::bytes_of(&exported));
        Ok(handle)
    }

    fn read(&self, handle: &Handle, mut offset: usize, mut target: &mut [u8]) -> Result<()> {
        let ExportedBuffer { process, address, size } =
            bytemuck::pod_read_unaligned(&handle.0[..size_of::<ExportedBuffer>()]);
        if offset.checked_add(target.len()).is_none_or(|end| end > size) {
            return Err(Error::new("a read reaches past the end of the exported buffer"));
        }
        // The kernel transfers at most 2 GiB per call.
        while !target.is_empty() {
            let iov_len = target.len();
            let local = libc::iovec { iov_base: target.as_mut_ptr().cast(), iov_len };
            let remote = libc::iovec { iov_base: address.wrapping_add(offset) as *mut _, iov_len };
            // SAFETY: `local` is a live, exclusive slice, and the kernel checks `remote`.
            let read = unsafe { libc::process_vm_readv(process as _, &local, 1, &remote, 1, 0) };
            let Ok(read @ 1..) = usize::try_from(read) else {
                let cause = io::Error::last_os_error();
                return Err(Error::new(format!("cannot read process {process}'s memory: {cause}")));
            };
            offset += read;
            target = &mut target[read..];
        }
        Ok(())
    }

    unsafe fn unshare(&self, address: usize, size: usize) -> Result<()> {
        // SAFETY: every allocation is `SharedPages`, and the caller guarantees the rest.
        unsafe { SharedPages::unshare(address, size) }
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("p2p").p2p(|_| Ok(Box::new(HostAccess { process: std::process::id() })))
}

// This copy is linked into programs, so it does not export its entry point.
oxccl_sdk::plugin!(plugin(), export_if = any());

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_stays_inside_what_was_exported() {
        let access = HostAccess { process: std::process::id() };
        let bytes = [1_u8, 2, 3, 4, 5, 6];
        let handle = access.export(bytes[1..].as_ptr().expose_provenance(), 4).unwrap();
        for offset in (0..6).chain(usize::MAX - 6..=usize::MAX) {
            for len in 0..6 {
                let mut target = vec![0; len];
                let read = access.read(&handle, offset, &mut target).map(|()| &target[..]);
                assert_eq!(read.ok(), bytes[1..5].get(offset..offset.saturating_add(len)));
            }
        }
    }
}
