//! Frees what dropped communicators held, when that is safe.
//!
//! A driver frees, unpins and unmaps only once every kernel on the device has ended, and may hold
//! up other threads' launches meanwhile. With a kernel waiting for one of those, that is a
//! deadlock. So nothing is freed while any rank of the process may have a call on a device, and
//! never by the worker.

use std::sync::{
    Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak, atomic::Ordering::Acquire,
};

use oxccl_abi::DeviceMemoryBox;
use oxccl_os::lock;

use crate::{estate::Estate, stage::Stage, watchdog};

/// Shared by launches, and held alone while memory is freed.
static QUIET: RwLock<()> = RwLock::new(());
static LIVING: Mutex<Vec<Weak<Estate>>> = Mutex::new(Vec::new());
static BURIED: Mutex<Vec<Arc<Estate>>> = Mutex::new(Vec::new());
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
    /// Takes charge of `memory`.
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
        if watchdog::any_is_held() {
            free_later(self.memory.take());
        }
    }
}

/// Keeps memory from being freed until the result is dropped.
pub(crate) fn forbid() -> RwLockReadGuard<'static, ()> {
    QUIET.read().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn register(estate: &Arc<Estate>) {
    let mut living = lock(&LIVING);
    living.retain(|estate| estate.strong_count() > 0);
    living.push(Arc::downgrade(estate));
}

pub(crate) fn bury(estate: Arc<Estate>) {
    lock(&BURIED).push(estate);
}

/// Frees what can be freed, and says whether trying again soon might free more.
pub(crate) fn sweep() -> bool {
    let Ok(_quiet) = QUIET.try_write() else { return true };
    let may_wait = |it: Arc<Estate>| it.is_running() || it.is_in_graphs() && !it.is_aborted();
    if lock(&LIVING).iter().filter_map(Weak::upgrade).any(may_wait) || watchdog::any_is_held() {
        return false;
    }
    watchdog::prune();
    // Dropping these may defer more, so the lock is let go first.
    let deferred = std::mem::take(&mut *lock(&DEFERRED));
    drop(deferred);
    let mut buried = lock(&BURIED);
    for estate in buried.iter() {
        lock(&estate.holdings).mapped.clear();
        estate.neighbours.values().for_each(|neighbour| neighbour.announce(Stage::Unmapped));
    }
    // After a failure a peer may be dead. Drivers keep memory for a process that has it mapped.
    let awaited = |estate: &Estate| {
        let users = estate.neighbours.values().filter(|user| user.stage() < Stage::Unmapped);
        let users = users.filter(|user| user.is_in_process || !estate.has_failed.load(Acquire));
        users.map(|user| user.is_in_process).max()
    };
    // A watcher that still has its share would be the one to free it.
    buried.retain(|it| Arc::strong_count(it) > 1 || it.is_in_graphs() || awaited(it).is_some());
    buried.iter().any(|estate| !estate.is_in_graphs() && awaited(estate) != Some(true))
}
