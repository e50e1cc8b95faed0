//! The `shm` plugin: shared-memory segments backed by memfds.
//!
//! This crate only creates and maps memory, with [`SharedPages`]. The message rings inside the
//! segments belong to the runtime, in `core/runtime/link/src/shm`.

use oxccl_sdk::{Handle, Plugin, Region, Result, SharedPages, Shm};

struct Segments;

// SAFETY: each segment is a new memfd, and `open` checks the random token in its handle.
unsafe impl Shm for Segments {
    fn create(&self, size: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(SharedPages::create(size)?))
    }

    fn attach(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        Ok(Box::new(SharedPages::open(handle)?))
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("shm").shm(|_| Ok(Box::new(Segments)))
}

// This copy is linked into programs, so it does not export its entry point.
oxccl_sdk::plugin!(plugin(), export_if = any());
