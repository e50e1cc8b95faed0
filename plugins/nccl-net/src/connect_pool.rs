//! The threads that set up connections.
//!
//! `connect` and `accept` should not block, but in some plugins they do, so they never run on a
//! caller's thread. One worker polls the tasks in turn, as NCCL's proxy thread does. If it gets
//! stuck in a task, a supervisor thread starts more workers for the rest. All threads exit when no
//! task is left.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use oxccl_sdk::{PerProcess, Result, lock};

/// How long tasks wait for a worker before more workers are started.
const STUCK_AFTER: Duration = Duration::from_millis(10);

/// How long a worker sleeps after polling every task once.
const POLL_INTERVAL: Duration = Duration::from_micros(250);

/// Runs one step of a task, and returns whether the task has finished.
type ConnectTask = Box<dyn FnMut() -> bool + Send>;

#[derive(Default)]
struct ConnectPool {
    tasks: VecDeque<ConnectTask>,
    workers: usize,
    has_supervisor: bool,
    /// When a worker last took a task, or was started.
    active: Option<Instant>,
}

static POOL: PerProcess<Mutex<ConnectPool>> = PerProcess::new();

/// Tells the supervisor that a task was added or a worker exited.
static CHANGED: PerProcess<Condvar> = PerProcess::new();

fn spawn(body: fn()) -> Result<()> {
    thread::Builder::new().name("oxccl-nccl-net".into()).spawn(body)?;
    Ok(())
}

/// Calls `task` on the pool until it returns true.
pub(crate) fn run(task: impl FnMut() -> bool + Send + 'static) -> Result<()> {
    let mut pool = lock(POOL.get());
    if !pool.has_supervisor {
        spawn(supervise)?;
        pool.has_supervisor = true;
    }
    pool.tasks.push_back(Box::new(task));
    CHANGED.get().notify_one();
    Ok(())
}

fn supervise() {
    let mut pool = lock(POOL.get());
    while pool.workers > 0 || !pool.tasks.is_empty() {
        if pool.workers == 0 || pool.active.is_none_or(|active| active.elapsed() >= STUCK_AFTER) {
            // Doubling the workers keeps the wait short even if every task blocks.
            let wanted = pool.workers.max(1).min(pool.tasks.len());
            pool.workers += (0..wanted).filter(|_| spawn(work).is_ok()).count();
            pool.active = Some(Instant::now());
        }
        pool =
            CHANGED.get().wait_timeout(pool, STUCK_AFTER).unwrap_or_else(PoisonError::into_inner).0;
    }
    pool.has_supervisor = false;
}

fn work() {
    let mut pool = lock(POOL.get());
    let mut turns = 0;
    while let Some(mut task) = pool.tasks.pop_front() {
        pool.active = Some(Instant::now());
        turns = if turns > pool.tasks.len() { 0 } else { turns } + 1;
        let ends_round = turns > pool.tasks.len();
        drop(pool);
        // Dropping a task also calls the plugin, so do it without the lock.
        let unfinished = (!task()).then_some(task);
        if ends_round && unfinished.is_some() {
            thread::sleep(POLL_INTERVAL);
        }
        pool = lock(POOL.get());
        pool.tasks.extend(unfinished);
    }
    pool.workers -= 1;
    CHANGED.get().notify_one();
}

/// The result of a task on the pool. Dropping this cancels the task before its next step.
pub(crate) struct PendingResult<T>(Arc<Mutex<Option<Result<T>>>>);

impl<T: Send + 'static> PendingResult<T> {
    /// Calls `step` on the pool until it returns a value or fails.
    pub(crate) fn spawn_task(
        mut step: impl FnMut() -> Result<Option<T>> + Send + 'static,
    ) -> Result<Self> {
        let pending = Self(Arc::default());
        let place = Arc::downgrade(&pending.0);
        run(move || {
            if place.strong_count() == 0 {
                return true;
            }
            let Some(outcome) = step().transpose() else { return false };
            if let Some(place) = place.upgrade() {
                *lock(&place) = Some(outcome);
            }
            true
        })?;
        Ok(pending)
    }

    /// Takes the result, if it is ready.
    pub(crate) fn take(&self) -> Result<Option<T>> {
        lock(&self.0).take().transpose()
    }
}
