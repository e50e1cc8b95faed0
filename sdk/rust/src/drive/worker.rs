//! The thread that drives engines which have work and no caller: non-blocking calls, and links
//! that a peer wants made or mended. It starts on first need.

use std::{
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{Ordering, fence},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use oxccl_fork::PerProcess;

use super::Driver;
use crate::error::warn;

/// How long after the last progress the worker keeps polling. It then naps and never yields: it
/// may share a core with a caller that computes, and only a sleeper is let back on promptly.
const EAGER: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);

static NEWCOMERS: PerProcess<Mutex<Vec<Arc<Driver>>>> = PerProcess::new();
/// The thread, or `None` if it could not be started.
static THREAD: PerProcess<OnceLock<Option<Thread>>> = PerProcess::new();

/// Has the worker drive an engine until it has no work, or a caller does.
#[cold]
pub(crate) fn enlist(driver: &Arc<Driver>) {
    fence(Ordering::SeqCst);
    let start = || {
        let started = thread::Builder::new().name("oxccl-worker".into()).spawn(work);
        let failed = |e: &_| warn(&format!("calls progress only while they are awaited: {e}"));
        started.inspect_err(failed).ok().map(|handle| handle.thread().clone())
    };
    let Some(thread) = THREAD.get().get_or_init(start) else { return };
    if !driver.enlisted.swap(true, Ordering::SeqCst) {
        NEWCOMERS.get().lock().unwrap_or_else(PoisonError::into_inner).push(driver.clone());
    }
    thread.unpark();
}

fn work() {
    let (mut drivers, mut last_moved) = (Vec::<Arc<Driver>>::new(), Instant::now());
    loop {
        let known = drivers.len();
        drivers.append(&mut NEWCOMERS.get().lock().unwrap_or_else(PoisonError::into_inner));
        let (now, mut moved) = (Instant::now(), drivers.len() > known);
        drivers.retain(|driver| {
            let mut state = driver.state.take();
            if state.callers == 0 {
                moved |= state.engine.poll() | state.engine.tend(now);
                if state.engine.has_work() {
                    return true;
                }
            }
            driver.enlisted.store(false, Ordering::SeqCst);
            fence(Ordering::SeqCst);
            // News may have come from a thread that saw the engine as still enlisted.
            state.callers == 0
                && state.engine.has_work()
                && !driver.enlisted.swap(true, Ordering::SeqCst)
        });
        if moved {
            last_moved = Instant::now();
        }
        let idle = now.saturating_duration_since(last_moved);
        if drivers.is_empty() {
            thread::park();
        } else if idle > EAGER {
            thread::park_timeout((idle / 8).min(LONGEST_NAP));
        }
    }
}
