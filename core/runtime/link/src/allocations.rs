//! Which of this process's buffers a peer can map.

use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU64, Ordering},
};

use oxccl_abi::{Handle, RegionBox};
use oxccl_os::lock;

#[derive(Clone, Debug)]
struct Allocation {
    start: usize,
    size: usize,
    handle: Handle,
    plugin: String,
}

/// The live allocations that a `P2p` plugin made for users.
#[derive(Debug, Default)]
pub struct Allocations {
    /// Counts changes, so that an engine can keep a copy and take no lock.
    version: AtomicU64,
    /// In order of address.
    live: Mutex<Vec<Allocation>>,
}

impl Allocations {
    /// An empty list.
    pub const fn new() -> Self {
        Self { version: AtomicU64::new(0), live: Mutex::new(Vec::new()) }
    }

    /// Records a region that `plugin` allocated.
    pub fn insert(&self, plugin: &str, region: &RegionBox) {
        let start = region.address().addr();
        let size = region.size();
        let handle = region.handle();
        let mut live = self.change();
        let position = live.partition_point(|other| other.start < start);
        live.insert(position, Allocation { start, size, handle, plugin: plugin.into() });
    }

    /// Forgets a region, which must be done before it is dropped.
    pub fn remove(&self, region: &RegionBox) {
        self.change().retain(|allocation| allocation.start != region.address().addr());
    }

    fn change(&self) -> MutexGuard<'_, Vec<Allocation>> {
        let live = lock(&self.live);
        self.version.fetch_add(1, Ordering::Release);
        live
    }
}

/// An engine's copy of the allocations that its own plugin made.
#[derive(Debug, Default)]
pub(crate) struct AllocationCache {
    version: u64,
    live: Vec<Allocation>,
}

impl AllocationCache {
    /// The handle of the allocation that holds a buffer, the buffer's offset in it, and the
    /// allocation's size.
    pub(crate) fn find(
        &mut self,
        source: &Allocations,
        plugin: &str,
        address: usize,
        size: usize,
    ) -> Option<(Handle, usize, usize)> {
        let version = source.version.load(Ordering::Acquire);
        if version != self.version {
            let live = lock(&source.live);
            self.live =
                live.iter().filter(|allocation| allocation.plugin == plugin).cloned().collect();
            self.version = version;
        }
        let found = self.live
            [..self.live.partition_point(|allocation| allocation.start <= address)]
            .last()?;
        let offset = address - found.start;
        (offset + size <= found.size).then_some((found.handle, offset, found.size))
    }
}
