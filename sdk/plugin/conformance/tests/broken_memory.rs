//! Shared memory and peer access, with faults.

mod common;

use std::{mem, slice, sync::Mutex};

use oxccl_sdk::{Error, Handle, Host, P2p, Plugin, Region, Result, SharedPages, Shm};

use crate::common::{choose_fault, faults, has};

faults! {
    dirty_segments: "shm.create", "not all zeros";
    private_segments: "shm.share", "lacks its owner's bytes";
    eager_segments: "shm.lazy", "pages are in memory";
    discarded_segments: "shm.keep", "when its creator dropped it";
    undying_segments: "shm.cleanup", "can still be mapped";
    leaked_segments: "shm.leaks", "behind";

    short_allocations: "p2p.allocate", "a region of 70001 bytes has only 4096";
    private_allocations: "p2p.share", "lacks its owner's bytes";
    reused_allocations: "p2p.freed", "neither its own nor zeros";
    keeps_sharing: "p2p.unshare", "unshared pages have changed";
    ignores_offsets: "p2p.read", "a read of bytes 1..4095 gave others";
    ignores_bounds: "p2p.bounds", "101 bytes were read";
    reads_the_dead: "p2p.dead-peer", "it succeeded";
    undying_allocations: "p2p.cleanup", "can still be mapped";
    leaked_allocations: "p2p.leaks", "behind";
}

oxccl_sdk::plugin!(
    Plugin::new("broken")
        .shm(|host| Ok(FaultyMemory::start(host)))
        .p2p(|host| Ok(FaultyMemory::start(host))),
    export_if = any()
);

/// Both components. A buffer is exported as a copy, which any machine lets a peer read.
struct FaultyMemory {
    exported: Mutex<Vec<SharedPages>>,
}

/// Pages that were dropped, for the fault that uses them again.
static POOL: Mutex<Vec<SharedPages>> = Mutex::new(Vec::new());

fn bytes(pages: &mut SharedPages) -> &mut [u8] {
    // SAFETY: the pages are mapped, and the check has its sides take turns with them.
    unsafe { slice::from_raw_parts_mut(pages.address(), pages.size()) }
}

impl FaultyMemory {
    fn start(host: &Host) -> Box<Self> {
        choose_fault(host);
        Box::new(Self { exported: Mutex::default() })
    }
}

// SAFETY: each segment is pages of its own, but for a fault. Only the check uses it, and holds no
// reference into a region while it calls the plugin.
unsafe impl Shm for FaultyMemory {
    fn create(&self, size: usize) -> Result<Box<dyn Region>> {
        let size = if has("short_allocations") { size.min(4096) } else { size };
        let mut pages = POOL.lock()?.pop().map_or_else(|| SharedPages::create(size), Ok)?;
        if has("dirty_segments") {
            bytes(&mut pages)[size - 1] = 1;
        } else if has("eager_segments") || has("reused_allocations") {
            bytes(&mut pages).fill(0);
        }
        Ok(Box::new(OwnedPages(Some(pages))))
    }

    fn attach(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        Ok(Box::new(match SharedPages::open(handle) {
            Ok(pages) if has("private_segments") || has("private_allocations") => {
                SharedPages::create(pages.size())?
            }
            Err(_) if has("undying_segments") || has("undying_allocations") => {
                SharedPages::create(4096)?
            }
            found => found?,
        }))
    }
}

// SAFETY: as for `Shm`.
unsafe impl P2p for FaultyMemory {
    fn allocate(&self, size: usize) -> Result<Box<dyn Region>> {
        self.create(size)
    }

    fn map(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        self.attach(handle)
    }

    unsafe fn unshare(&self, address: usize, size: usize) -> Result<()> {
        // SAFETY: every allocation is `SharedPages`, and the caller guarantees the rest.
        unsafe { SharedPages::unshare(address, if has("keeps_sharing") { 0 } else { size }) }
    }

    fn export(&self, address: usize, size: usize) -> Result<Handle> {
        let mut copy = SharedPages::create(size)?;
        // SAFETY: the check exports only a buffer that it owns.
        bytes(&mut copy).copy_from_slice(unsafe { slice::from_raw_parts(address as _, size) });
        let handle = copy.handle();
        self.exported.lock()?.push(copy);
        Ok(handle)
    }

    fn read(&self, handle: &Handle, offset: usize, target: &mut [u8]) -> Result<()> {
        let mut copy = match SharedPages::open(handle) {
            Err(_) if has("reads_the_dead") => return Ok(()),
            found => found?,
        };
        let offset = if has("ignores_offsets") { 0 } else { offset };
        match bytes(&mut copy).get(offset..offset.saturating_add(target.len())) {
            Some(source) => target.copy_from_slice(source),
            None if has("ignores_bounds") => {}
            None => return Err(Error::new("that is past the end")),
        }
        Ok(())
    }
}

/// Pages that this process made. They are none only while they are dropped.
struct OwnedPages(Option<SharedPages>);

// SAFETY: every answer is that of the pages, which stay until the drop.
unsafe impl Region for OwnedPages {
    fn address(&self) -> *mut u8 {
        self.0.as_ref().unwrap().address()
    }

    fn size(&self) -> usize {
        self.0.as_ref().unwrap().size()
    }

    fn handle(&self) -> Handle {
        self.0.as_ref().unwrap().handle()
    }
}

impl Drop for OwnedPages {
    fn drop(&mut self) {
        let mut pages = self.0.take().unwrap();
        if has("discarded_segments") {
            pages.discard().unwrap();
        } else if has("reused_allocations") {
            POOL.lock().unwrap().push(pages);
        } else if has("leaked_segments") || has("leaked_allocations") {
            mem::forget(pages);
        }
    }
}
