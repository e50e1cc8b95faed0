//! Which of this process's buffers a peer can map.

use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU64, Ordering},
};

use oxccl_abi::{Handle, P2pBox, RegionBox};
use oxccl_os::lock;

#[derive(Clone, Debug)]
pub(crate) struct Allocation {
    pub(crate) start: usize,
    pub(crate) size: usize,
    pub(crate) handle: Handle,
    /// Whether the plugin can replace some of the pages, which peers may then be let to write.
    pub(crate) can_unshare: bool,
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

    /// Records a region that the `plugin` with this `name` allocated.
    pub fn insert(&self, name: &str, plugin: &P2pBox, region: &RegionBox) {
        let start = region.address().addr();
        let size = region.size();
        let handle = region.handle();
        // SAFETY: a range of no bytes changes nothing.
        let can_unshare = unsafe { plugin.unshare(start, 0) }.is_ok();
        let mut live = self.change();
        let position = live.partition_point(|other| other.start < start);
        live.insert(position, Allocation { start, size, handle, can_unshare, plugin: name.into() });
    }

    /// Forgets a region, which must be done before it is dropped.
    pub fn remove(&self, region: &RegionBox) {
        self.remove_at(region.address().addr());
    }

    /// Forgets the allocation that holds `address`, so that it counts as private memory.
    pub(crate) fn remove_at(&self, address: usize) {
        self.change().retain(|it| !(it.start..it.start + it.size).contains(&address));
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
    /// The allocation that holds a buffer.
    pub(crate) fn find(
        &mut self,
        source: &Allocations,
        plugin: &str,
        address: usize,
        size: usize,
    ) -> Option<&Allocation> {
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
        (address - found.start + size <= found.size).then_some(found)
    }
}
