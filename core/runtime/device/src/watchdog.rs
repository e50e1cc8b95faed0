//! The thread that serves the devices of failed and destroyed communicators.
//!
//! Their engines have stopped, but their streams may be held and their graphs may still be launched.
//! The thread runs only while there are such communicators. It makes no call to a driver, so a held
//! stream cannot hold it up.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Acquire},
    thread,
    time::{Duration, Instant},
};

use oxccl_os::{PerProcess, lock};

use crate::estate::Estate;

/// The time between checks, and while some stream is being released, which may take a check a call.
const INTERVAL: Duration = Duration::from_millis(50);
const INTERVAL_IN_RELEASE: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Watched {
    estates: Vec<Arc<Estate>>,
    has_thread: bool,
}

static WATCHED: PerProcess<Mutex<Watched>> = PerProcess::new();

/// Serves the device of a communicator that has just failed or been destroyed.
pub(crate) fn watch(estate: Arc<Estate>) {
    let mut watched = lock(WATCHED.get());
    if !is_needed(&estate) {
        return;
    }
    watched.estates.push(estate);
    if !watched.has_thread {
        match thread::Builder::new().name("oxccl-watchdog".into()).spawn(run) {
            Ok(_) => watched.has_thread = true,
            Err(e) => {
                oxccl_log::warn!(None, "a held stream has no deadline, for lack of a thread: {e}")
            }
        }
    }
}

/// Lets go of the communicators that no call can reach any more, so that they can be freed.
pub(crate) fn prune() {
    lock(WATCHED.get()).estates.retain(|estate| is_needed(estate));
}

/// Whether any stream of the process is held. Freeing device memory would wait for it.
pub(crate) fn any_is_held() -> bool {
    lock(WATCHED.get()).estates.iter().any(|estate| estate.hold_cause().is_some())
}

/// Whether a stream is held for a communicator other than `own`.
pub(crate) fn another_is_held(own: &Arc<Estate>) -> bool {
    let is_held = |estate: &Arc<Estate>| !Arc::ptr_eq(estate, own) && estate.hold_cause().is_some();
    lock(WATCHED.get()).estates.iter().any(is_held)
}

fn is_needed(estate: &Estate) -> bool {
    !estate.is_settled.load(Acquire) || estate.is_in_graphs() || estate.hold.is_release_pending()
}

fn run() {
    loop {
        prune();
        let mut watched = lock(WATCHED.get());
        if watched.estates.is_empty() {
            watched.has_thread = false;
            return;
        }
        let mut is_releasing = false;
        for estate in &watched.estates {
            estate.end_waits();
            is_releasing |= estate.hold.check(Instant::now());
        }
        drop(watched);
        thread::sleep(if is_releasing { INTERVAL_IN_RELEASE } else { INTERVAL });
    }
}
