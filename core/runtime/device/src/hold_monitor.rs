//! The thread that serves the devices of failed and destroyed communicators.
//!
//! Their engines have stopped, but their streams may be held and their graphs may still be
//! launched. The thread runs only while there are such communicators. It makes no call to a driver,
//! so a held stream cannot block it.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Acquire},
    thread,
    time::{Duration, Instant},
};

use oxccl_os::{PerProcess, lock};

use crate::resources::DeviceResources;

/// The time between checks: normally, and while some stream is being released, which may take one
/// check for each call.
const INTERVAL: Duration = Duration::from_millis(50);
const INTERVAL_IN_RELEASE: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Watched {
    all_resources: Vec<Arc<DeviceResources>>,
    has_thread: bool,
}

static WATCHED: PerProcess<Mutex<Watched>> = PerProcess::new();

/// Serves the device of a communicator that has just failed or been destroyed.
pub(crate) fn watch(resources: Arc<DeviceResources>) {
    let mut watched = lock(WATCHED.get());
    if !is_needed(&resources) {
        return;
    }
    watched.all_resources.push(resources);
    if !watched.has_thread {
        match thread::Builder::new().name("oxccl-watchdog".into()).spawn(run) {
            Ok(_) => watched.has_thread = true,
            Err(e) => {
                oxccl_log::warn!(None, "a held stream has no deadline, for lack of a thread: {e}")
            }
        }
    }
}

/// Drops the communicators that no call can reach any more, so that they can be freed.
pub(crate) fn prune() {
    lock(WATCHED.get()).all_resources.retain(|resources| is_needed(resources));
}

/// Whether any stream of the process is held. Freeing device memory would wait for it.
pub(crate) fn any_is_held() -> bool {
    lock(WATCHED.get()).all_resources.iter().any(|resources| resources.hold_cause().is_some())
}

/// Whether a stream is held for a communicator other than `own`.
pub(crate) fn another_is_held(own: &Arc<DeviceResources>) -> bool {
    let is_held = |resources: &Arc<DeviceResources>| {
        !Arc::ptr_eq(resources, own) && resources.hold_cause().is_some()
    };
    lock(WATCHED.get()).all_resources.iter().any(is_held)
}

fn is_needed(resources: &DeviceResources) -> bool {
    !resources.is_drained.load(Acquire)
        || resources.is_in_graphs()
        || resources.hold.is_release_pending()
}

fn run() {
    loop {
        prune();
        let mut watched = lock(WATCHED.get());
        if watched.all_resources.is_empty() {
            watched.has_thread = false;
            return;
        }
        let mut is_releasing = false;
        for resources in &watched.all_resources {
            resources.end_waits();
            is_releasing |= resources.hold.check(Instant::now());
        }
        drop(watched);
        thread::sleep(if is_releasing { INTERVAL_IN_RELEASE } else { INTERVAL });
    }
}
