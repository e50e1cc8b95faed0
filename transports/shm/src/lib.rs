//! Shared-memory segments for oxccl, made of anonymous files.

use oxccl_sdk::{Handle, Plugin, Region, Result, SharedPages, Shm};

struct Segments;

// SAFETY: each segment is a new file, whose handle has a random token that `open` checks.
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

// Programs link this copy in, so it exports no entry.
oxccl_sdk::plugin!(plugin(), export_if = any());
