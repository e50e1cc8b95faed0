//! The threads that set connections up.
//!
//! `connect` and `accept` should not block, but in some plugins they do, so no caller's thread
//! runs them. One worker takes the jobs in turn, as NCCL's proxy thread does. If it is stuck in
//! one, an overseer starts more workers for the rest. All end when no job is left.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use oxccl_sdk::{PerProcess, Result, lock};

/// How long jobs wait for a worker before they get more.
const STUCK: Duration = Duration::from_millis(10);

/// A worker's rest after it has given every job a turn.
const NAP: Duration = Duration::from_micros(250);

/// Takes a step, and says whether that was its last.
type Job = Box<dyn FnMut() -> bool + Send>;

#[derive(Default)]
struct Crew {
    jobs: VecDeque<Job>,
    workers: usize,
    has_overseer: bool,
    /// When a worker last took a job, or was started.
    active: Option<Instant>,
}

static CREW: PerProcess<Mutex<Crew>> = PerProcess::new();

/// Tells the overseer that a job has come or a worker has gone.
static CHANGED: PerProcess<Condvar> = PerProcess::new();

fn spawn(body: fn()) -> Result<()> {
    thread::Builder::new().name("oxccl-nccl-net".into()).spawn(body)?;
    Ok(())
}

/// Has `job` called until it returns true.
pub(crate) fn run(job: impl FnMut() -> bool + Send + 'static) -> Result<()> {
    let mut crew = lock(CREW.get());
    if !crew.has_overseer {
        spawn(oversee)?;
        crew.has_overseer = true;
    }
    crew.jobs.push_back(Box::new(job));
    CHANGED.get().notify_one();
    Ok(())
}

fn oversee() {
    let mut crew = lock(CREW.get());
    while crew.workers > 0 || !crew.jobs.is_empty() {
        if crew.workers == 0 || crew.active.is_none_or(|active| active.elapsed() >= STUCK) {
            // Doubling keeps the wait short even where every job blocks.
            let wanted = crew.workers.max(1).min(crew.jobs.len());
            crew.workers += (0..wanted).filter(|_| spawn(work).is_ok()).count();
            crew.active = Some(Instant::now());
        }
        crew = CHANGED.get().wait_timeout(crew, STUCK).unwrap_or_else(PoisonError::into_inner).0;
    }
    crew.has_overseer = false;
}

fn work() {
    let (mut crew, mut turns) = (lock(CREW.get()), 0);
    while let Some(mut job) = crew.jobs.pop_front() {
        crew.active = Some(Instant::now());
        turns = if turns > crew.jobs.len() { 0 } else { turns } + 1;
        let ends_round = turns > crew.jobs.len();
        drop(crew);
        // Dropping a job calls the plugin too, so that is done without the lock.
        let unfinished = (!job()).then_some(job);
        if ends_round && unfinished.is_some() {
            thread::sleep(NAP);
        }
        crew = lock(CREW.get());
        crew.jobs.extend(unfinished);
    }
    crew.workers -= 1;
    CHANGED.get().notify_one();
}

/// What a job will make. Dropping this ends the job before its next step.
pub(crate) struct Promise<T>(Arc<Mutex<Option<Result<T>>>>);

impl<T: Send + 'static> Promise<T> {
    /// Has `step` called until it gives a value or fails.
    pub(crate) fn of(mut step: impl FnMut() -> Result<Option<T>> + Send + 'static) -> Result<Self> {
        let promise = Self(Arc::default());
        let place = Arc::downgrade(&promise.0);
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
        Ok(promise)
    }

    /// What the job made, once.
    pub(crate) fn take(&self) -> Result<Option<T>> {
        lock(&self.0).take().transpose()
    }
}
