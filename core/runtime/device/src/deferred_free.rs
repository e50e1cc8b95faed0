//! Frees the device memory of dropped communicators, when that is safe.
//!
//! A driver frees, unpins and unmaps only once every kernel on the device has ended, and may block
//! other threads' launches meanwhile. If a kernel waits for one of those launches, that is a
//! deadlock. So nothing is freed while any rank of the process may have a call on a device, and
//! never by the progress thread.

use std::sync::{
    Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak, atomic::Ordering::Acquire,
};

use oxccl_abi::DeviceMemoryBox;
use oxccl_os::lock;

use crate::{hold_monitor, resources::DeviceResources, shutdown::ShutdownStage};

/// Launches share this lock, and it is held exclusively while memory is freed.
static FREE_LOCK: RwLock<()> = RwLock::new(());
static LIVE: Mutex<Vec<Weak<DeviceResources>>> = Mutex::new(Vec::new());
static DROPPED: Mutex<Vec<Arc<DeviceResources>>> = Mutex::new(Vec::new());
/// A program's own buffers and streams, which it dropped while a stream was held.
static DEFERRED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

/// Drops `owner` once no call is on a device.
pub fn free_later(owner: impl Send + 'static) {
    lock(&DEFERRED).push(Box::new(owner));
}

/// A program's device memory. Dropping it does not wait for a held stream, as freeing it would.
pub struct DeviceAllocation {
    address: u64,
    memory: Option<DeviceMemoryBox>,
}

impl DeviceAllocation {
    /// Takes ownership of `memory`.
    pub fn new(memory: DeviceMemoryBox) -> Self {
        Self { address: memory.address(), memory: Some(memory) }
    }

    /// The first byte, as the device sees it.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceAllocation {
    fn drop(&mut self) {
        if hold_monitor::any_is_held() {
            free_later(self.memory.take());
        }
    }
}

/// Keeps memory from being freed until the result is dropped.
pub(crate) fn block_frees() -> RwLockReadGuard<'static, ()> {
    FREE_LOCK.read().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn register(resources: &Arc<DeviceResources>) {
    let mut living = lock(&LIVE);
    living.retain(|resources| resources.strong_count() > 0);
    living.push(Arc::downgrade(resources));
}

pub(crate) fn defer(resources: Arc<DeviceResources>) {
    lock(&DROPPED).push(resources);
}

/// Drops `items` unless a call that is not in a graph may be on a device, and returns whether they
/// are gone. It is for the mappings of registered buffers, which must not outlast those buffers for
/// as long as other graphs exist.
pub(crate) fn try_drop(items: &mut Vec<Box<dyn Send>>) -> bool {
    if items.is_empty() {
        return true;
    }
    let Ok(_no_frees) = FREE_LOCK.try_write() else { return false };
    let is_running = lock(&LIVE).iter().filter_map(Weak::upgrade).any(|it| it.is_running());
    if is_running || hold_monitor::any_is_held() {
        return false;
    }
    items.clear();
    true
}

/// Frees what can be freed, and returns whether trying again soon might free more.
pub(crate) fn collect() -> bool {
    let Ok(_no_frees) = FREE_LOCK.try_write() else { return true };
    let may_wait =
        |it: Arc<DeviceResources>| it.is_running() || it.is_in_graphs() && !it.is_aborted();
    if lock(&LIVE).iter().filter_map(Weak::upgrade).any(may_wait) || hold_monitor::any_is_held() {
        return false;
    }
    hold_monitor::prune();
    // Dropping these may defer more, so release the lock first.
    let deferred = std::mem::take(&mut *lock(&DEFERRED));
    drop(deferred);

    // First unmap the peers' memory, and tell them. A mapping thread hands over its mappings as it
    // ends.
    let mut dropped = lock(&DROPPED);
    for resources in dropped.iter().filter(|it| !it.has_mapping_thread.load(Acquire)) {
        lock(&resources.memory).mapped.clear();
        resources.local_peers.values().for_each(|peer| peer.announce(ShutdownStage::Unmapped));
    }
    // Then free our own, once no living peer maps it. Drivers leave an earlier free undefined.
    let awaited = |resources: &DeviceResources| {
        let peers = resources.local_peers.iter();
        let users = peers.filter(|user| user.1.stage() < ShutdownStage::Unmapped);
        let users = users.filter(|user| user.1.is_in_process || !(resources.is_dead)(*user.0));
        users.map(|user| user.1.is_in_process).max()
    };
    // A proxy that still holds a reference would be the one to free the memory.
    dropped.retain(|it| Arc::strong_count(it) > 1 || it.is_in_graphs() || awaited(it).is_some());
    dropped.iter().any(|resources| !resources.is_in_graphs() && awaited(resources) != Some(true))
}
