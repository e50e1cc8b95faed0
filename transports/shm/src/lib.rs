//! Shared-memory segments for oxccl, made of anonymous files.

use oxccl_sdk::{Handle, Plugin, Region, Result, SharedPages, Shm};

struct Segments;

impl Shm for Segments {
    fn create(&self, size: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(SharedPages::create(size)?))
    }

    fn attach(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        Ok(Box::new(SharedPages::open(handle)?))
    }
}

oxccl_sdk::plugin!(
    Plugin::new("shm").shm(|_| Ok(Box::new(Segments))),
    export_if = feature = "export"
);
