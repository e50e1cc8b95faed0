//! The thread that polls engines that have work and no caller: non-blocking calls, and links that a
//! peer wants made or repaired. There is one in each process, and it starts on first need.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst, fence},
    },
    thread,
    time::{Duration, Instant},
};

use oxccl_link::WakeSource;
use oxccl_log::warn;
use oxccl_os::{PerProcess, lock};

use crate::sleep::{Sleeper, Waker};

/// How long after the last progress the thread keeps polling. It then sleeps, and does not yield:
/// it may share a core with a caller that computes, and the scheduler favours a thread that slept.
const SPIN_AFTER_PROGRESS: Duration = Duration::from_micros(50);

/// What the progress thread polls: a communicator's engine, or a rank's shared links. No method
/// blocks.
pub trait ProgressTask: Send + Sync {
    /// Whether the task is on the thread's list.
    fn is_queued(&self) -> &AtomicBool;

    /// Does what the task can do now, and returns whether anything moved.
    fn advance(&self, now: Instant) -> bool;

    /// Whether the task needs the thread. Once this has returned false, new work must enqueue the
    /// task again.
    fn has_work(&self) -> bool;

    /// As [`Engine::must_spin`](oxccl_engine::Engine::must_spin).
    fn must_spin(&self) -> bool {
        false
    }

    /// As [`Engine::wake_sources`](oxccl_engine::Engine::wake_sources).
    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> Option<Duration>;

    /// Fails the task's calls, after one of its methods has panicked.
    fn abort_after_panic(&self);
}

static READY_QUEUE: PerProcess<Mutex<Vec<Arc<dyn ProgressTask>>>> = PerProcess::new();
/// Wakes the thread. It is `None` if the thread could not be started.
static WAKER: PerProcess<OnceLock<Option<Arc<Waker>>>> = PerProcess::new();

/// Makes the thread poll a task until the task has no work, or a caller takes over.
#[cold]
pub(crate) fn enqueue(task: &Arc<impl ProgressTask + 'static>) {
    // Pairs with the fence in `is_requeued`: either that sees the new work, or this sees the flag
    // clear.
    fence(SeqCst);
    let Some(waker) = WAKER.get().get_or_init(start) else { return };
    if !task.is_queued().swap(true, SeqCst) {
        lock(READY_QUEUE.get()).push(task.clone());
    }
    waker.wake();
}

/// A function that enqueues `task` at each call, for as long as the task lives.
pub fn waker(task: &Arc<impl ProgressTask + 'static>) -> Box<dyn Fn() + Send + Sync> {
    let task = Arc::downgrade(task);
    Box::new(move || task.upgrade().iter().for_each(enqueue))
}

fn start() -> Option<Arc<Waker>> {
    let waker = Arc::new(Waker::new());
    let own = waker.clone();
    let started = thread::Builder::new().name("oxccl-progress".into()).spawn(|| work(own));
    let failed = |e: &_| {
        warn(&format!(
            "the progress thread could not be started, so calls progress only while they are \
             awaited: {e}"
        ))
    };
    started.inspect_err(failed).ok().map(|_| waker)
}

fn work(waker: Arc<Waker>) {
    oxccl_workers::mark_background_thread();
    let mut sleeper = Sleeper::new(waker);
    let mut tasks = Vec::<Arc<dyn ProgressTask>>::new();
    let mut last_moved = Instant::now();
    loop {
        sleeper.begin_pass();
        let had_none = tasks.is_empty();
        tasks.append(&mut lock(READY_QUEUE.get()));
        let now = Instant::now();
        let mut moved = had_none && !tasks.is_empty();
        tasks.retain(|task| {
            let stays = || {
                moved |= task.advance(now);
                task.has_work() || is_requeued(&**task)
            };
            // A task that panicked stays for one more pass, to complete its calls.
            catching_panics(&**task, stays).unwrap_or(true)
        });
        if moved {
            last_moved = Instant::now();
            sleeper.note_progress();
        }
        let idle = now.saturating_duration_since(last_moved);
        if idle > SPIN_AFTER_PROGRESS && tasks.iter().any(|task| task.must_spin()) {
            // The caller computes on its device, so it seldom needs this core.
            thread::yield_now();
        } else if tasks.is_empty() || idle > SPIN_AFTER_PROGRESS {
            sleeper.sleep(idle, |found| {
                let limit = |task: &Arc<dyn ProgressTask>| {
                    catching_panics(&**task, || task.wake_sources(found))?
                };
                // `None` is less than any limit.
                tasks.iter().map(limit).min().unwrap_or(Some(Duration::MAX))
            });
        }
    }
}

/// Takes a task off the list, unless work has come from a thread that saw it as still queued.
fn is_requeued(task: &dyn ProgressTask) -> bool {
    task.is_queued().store(false, SeqCst);
    fence(SeqCst);
    task.has_work() && !task.is_queued().swap(true, SeqCst)
}

/// Runs `work` on a task. A panic fails that task alone, and the thread continues with the others.
fn catching_panics<T>(task: &dyn ProgressTask, work: impl FnOnce() -> T) -> Option<T> {
    let answer = catch_unwind(AssertUnwindSafe(work)).ok();
    if answer.is_none() {
        drop(catch_unwind(AssertUnwindSafe(|| task.abort_after_panic())));
    }
    answer
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    /// Has work until it has been advanced once, which panics if it `is_faulty`.
    struct Once {
        is_queued: AtomicBool,
        is_done: AtomicBool,
        is_faulty: bool,
        events: mpsc::Sender<&'static str>,
    }

    impl ProgressTask for Once {
        fn is_queued(&self) -> &AtomicBool {
            &self.is_queued
        }

        fn advance(&self, _: Instant) -> bool {
            if !self.is_done.swap(true, SeqCst) {
                assert!(!self.is_faulty, "the task is faulty");
                self.events.send("advanced").unwrap();
            }
            false
        }

        fn has_work(&self) -> bool {
            !self.is_done.load(SeqCst)
        }

        fn wake_sources(&self, _: &mut dyn FnMut(WakeSource)) -> Option<Duration> {
            None
        }

        fn abort_after_panic(&self) {
            self.events.send("aborted").unwrap();
        }
    }

    #[test]
    fn a_task_that_panics_is_aborted_and_later_tasks_still_run() {
        let (events, heard) = mpsc::channel();
        for (is_faulty, expected) in [(true, "aborted"), (false, "advanced")] {
            enqueue(&Arc::new(Once {
                is_queued: AtomicBool::new(false),
                is_done: AtomicBool::new(false),
                is_faulty,
                events: events.clone(),
            }));
            assert_eq!(heard.recv_timeout(Duration::from_secs(60)), Ok(expected));
        }
    }
}
