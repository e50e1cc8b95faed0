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
use oxccl_os::{PerProcess, lock};

use crate::{hold_monitor, resources::DeviceResources, shutdown::ShutdownStage};

/// Launches share this lock, and it is held exclusively while memory is freed.
static FREE_LOCK: RwLock<()> = RwLock::new(());
static LIVE: PerProcess<Mutex<Vec<Weak<DeviceResources>>>> = PerProcess::new();
static DROPPED: Mutex<Vec<Arc<DeviceResources>>> = Mutex::new(Vec::new());
/// A program's own buffers and streams, which it dropped while a stream was held.
static DEFERRED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

/// Drops `owner` once no call is on a device.
pub fn free_later(owner: impl Send + 'static) {
    lock(&DEFERRED).push(Box::new(owner));
}

/// A program's device memory. Dropping it does not wait for a held stream, as freeing it would. If
/// it is registered, it is freed only once it is not, and no peer maps it.
pub struct DeviceAllocation {
    address: u64,
    memory: Arc<FreeUnlessHeld>,
}

struct FreeUnlessHeld(Option<DeviceMemoryBox>);

impl DeviceAllocation {
    /// Takes ownership of `memory`.
    pub fn new(memory: DeviceMemoryBox) -> Self {
        Self { address: memory.address(), memory: Arc::new(FreeUnlessHeld(Some(memory))) }
    }

    /// The first byte, as the device sees it.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceAllocation {
    fn drop(&mut self) {
        for resources in live() {
            resources.registry.keep(self.address, self.memory.clone());
        }
    }
}

impl Drop for FreeUnlessHeld {
    fn drop(&mut self) {
        if hold_monitor::any_is_held() {
            free_later(self.0.take());
        }
    }
}

/// The ranks of this process whose memory has not been freed.
fn live() -> Vec<Arc<DeviceResources>> {
    lock(LIVE.get()).iter().filter_map(Weak::upgrade).collect()
}

/// Keeps memory from being freed until the result is dropped.
pub(crate) fn block_frees() -> RwLockReadGuard<'static, ()> {
    FREE_LOCK.read().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn register(resources: &Arc<DeviceResources>) {
    let mut living = lock(LIVE.get());
    living.retain(|resources| resources.strong_count() > 0);
    living.push(Arc::downgrade(resources));
}

pub(crate) fn defer(resources: Arc<DeviceResources>) {
    lock(&DROPPED).push(resources);
}

/// Drops `items` unless a kernel may be waiting for a launch of this process, and returns whether
/// they are gone. It is for the mappings of registered buffers, which must not outlast those
/// buffers for as long as other graphs exist.
pub(crate) fn try_drop<T>(items: &mut Vec<T>) -> bool {
    if items.is_empty() {
        return true;
    }
    let Ok(_no_frees) = FREE_LOCK.try_write() else { return false };
    // A graph's kernel may be waiting too, but only for a peer in this process does that matter.
    let may_wait = |it: Arc<DeviceResources>| {
        let has_peer_here = it.local_peers.values().any(|peer| peer.is_in_process);
        it.is_running() || has_peer_here && it.is_in_graphs() && !it.is_aborted()
    };
    if live().into_iter().any(may_wait) || hold_monitor::any_is_held() {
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
    if live().into_iter().any(may_wait) || hold_monitor::any_is_held() {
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
