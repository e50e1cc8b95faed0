//! The thread that drives engines which have work and no caller: non-blocking calls, and links
//! that a peer wants made or mended. It starts on first need.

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

/// How long after the last progress the worker keeps polling. It then sleeps and never yields: it
/// may share a core with a caller that computes, and only a sleeper is let back on promptly.
const EAGER: Duration = Duration::from_micros(50);

/// What the worker drives: a communicator's engine, or a rank's shared links. No method waits.
pub trait Task: Send + Sync {
    /// Whether the worker has it on its list.
    fn enlisted(&self) -> &AtomicBool;

    /// Does what it can, and says whether anything moved.
    fn advance(&self, now: Instant) -> bool;

    /// Whether it needs the worker. Once it has said no, new work must enlist it again.
    fn has_work(&self) -> bool;

    /// As [`Engine::wake_sources`](oxccl_engine::Engine::wake_sources).
    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> Option<Duration>;

    /// Fails its calls, after one of its methods has panicked.
    fn abort_after_panic(&self);
}

static NEWCOMERS: PerProcess<Mutex<Vec<Arc<dyn Task>>>> = PerProcess::new();
/// Wakes the thread. It is `None` if the thread could not be started.
static WAKER: PerProcess<OnceLock<Option<Arc<Waker>>>> = PerProcess::new();

/// Has the worker drive a task until it has no work, or a caller does.
#[cold]
pub(crate) fn enlist(task: &Arc<impl Task + 'static>) {
    fence(SeqCst);
    let Some(waker) = WAKER.get().get_or_init(start) else { return };
    if !task.enlisted().swap(true, SeqCst) {
        lock(NEWCOMERS.get()).push(task.clone());
    }
    waker.wake();
}

/// Enlists `task` at each call, for as long as the task lives.
pub fn waker(task: &Arc<impl Task + 'static>) -> Box<dyn Fn() + Send + Sync> {
    let task = Arc::downgrade(task);
    Box::new(move || task.upgrade().iter().for_each(enlist))
}

fn start() -> Option<Arc<Waker>> {
    let waker = Arc::new(Waker::new());
    let own = waker.clone();
    let started = thread::Builder::new().name("oxccl-worker".into()).spawn(|| work(own));
    let failed = |e: &_| warn(&format!("calls progress only while they are awaited: {e}"));
    started.inspect_err(failed).ok().map(|_| waker)
}

fn work(waker: Arc<Waker>) {
    let mut sleeper = Sleeper::new(waker);
    let mut tasks = Vec::<Arc<dyn Task>>::new();
    let mut last_moved = Instant::now();
    loop {
        sleeper.begin_pass();
        let had_none = tasks.is_empty();
        tasks.append(&mut lock(NEWCOMERS.get()));
        let now = Instant::now();
        let mut moved = had_none && !tasks.is_empty();
        tasks.retain(|task| {
            let stays = || {
                moved |= task.advance(now);
                task.has_work() || is_enlisted_again(&**task)
            };
            // A task that panicked stays for one more pass, to complete its calls.
            guarded(&**task, stays).unwrap_or(true)
        });
        if moved {
            last_moved = Instant::now();
            sleeper.note_progress();
        }
        let idle = now.saturating_duration_since(last_moved);
        if tasks.is_empty() || idle > EAGER {
            sleeper.sleep(idle, |found| {
                let limit = |task: &Arc<dyn Task>| guarded(&**task, || task.wake_sources(found))?;
                // `None` is less than any limit.
                tasks.iter().map(limit).min().unwrap_or(Some(Duration::MAX))
            });
        }
    }
}

/// Takes a task off the list, unless work has come from a thread that saw it as still enlisted.
fn is_enlisted_again(task: &dyn Task) -> bool {
    task.enlisted().store(false, SeqCst);
    fence(SeqCst);
    task.has_work() && !task.enlisted().swap(true, SeqCst)
}

/// Does `work` on a task. A panic fails that task alone, and the worker goes on with the others.
fn guarded<T>(task: &dyn Task, work: impl FnOnce() -> T) -> Option<T> {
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
        enlisted: AtomicBool,
        is_done: AtomicBool,
        is_faulty: bool,
        events: mpsc::Sender<&'static str>,
    }

    impl Task for Once {
        fn enlisted(&self) -> &AtomicBool {
            &self.enlisted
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
            let (enlisted, is_done) = Default::default();
            enlist(&Arc::new(Once { enlisted, is_done, is_faulty, events: events.clone() }));
            assert_eq!(heard.recv_timeout(Duration::from_secs(60)), Ok(expected));
        }
    }
}
