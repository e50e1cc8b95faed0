//! Direct access to a peer's host memory: allocations that peers map, and cross-memory attach
//! for any other buffer.

use std::io;

use bytemuck::{Pod, Zeroable};
use oxccl_sdk::{Error, Handle, P2p, Plugin, Region, Result, SharedPages};

/// A buffer in some process.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Exported {
    process: usize,
    address: usize,
    size: usize,
}

/// Pages that are freed when their owner drops them, although peers keep them mapped.
struct Allocation(SharedPages);

// SAFETY: every answer is that of `SharedPages`, which discarding leaves mapped.
unsafe impl Region for Allocation {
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

impl Drop for Allocation {
    fn drop(&mut self) {
        // If this fails, the memory is freed with the last mapping instead.
        let _ = self.0.discard();
    }
}

struct HostAccess {
    process: u32,
}

// SAFETY: each allocation is a new file, whose handle has a random token that `open` checks. It is
// emptied only when its region is dropped, and exported buffers are only read.
unsafe impl P2p for HostAccess {
    fn allocate(&self, size: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(Allocation(SharedPages::create(size)?)))
    }

    fn map(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        Ok(Box::new(SharedPages::open(handle)?))
    }

    fn export(&self, address: usize, size: usize) -> Result<Handle> {
        let exported = Exported { process: self.process as usize, address, size };
        let mut handle = Handle([0; _]);
        handle.0[..size_of::<Exported>()].copy_from_slice(bytemuck::bytes_of(&exported));
        Ok(handle)
    }

    fn read(&self, handle: &Handle, mut offset: usize, mut target: &mut [u8]) -> Result<()> {
        let Exported { process, address, size } =
            bytemuck::pod_read_unaligned(&handle.0[..size_of::<Exported>()]);
        if offset.checked_add(target.len()).is_none_or(|end| end > size) {
            return Err(Error::new("a read reaches past the end of the exported buffer"));
        }
        // The kernel moves at most 2 GiB a call.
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
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("p2p").p2p(|_| Ok(Box::new(HostAccess { process: std::process::id() })))
}

// Programs link this copy in, so it exports no entry.
oxccl_sdk::plugin!(plugin(), export_if = any());

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_stays_inside_what_was_exported() {
        let (access, bytes) = (HostAccess { process: std::process::id() }, [1_u8, 2, 3, 4, 5, 6]);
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
