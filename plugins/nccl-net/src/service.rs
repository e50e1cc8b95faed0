//! The service thread, which makes and closes connections and registers memory.
//!
//! A plugin may keep its endpoint in a thread-local variable, so one thread makes all such calls.
//! `connect` and `accept` should not block, but in some plugins they do. Since ranks connect in no
//! agreed order, one thread could then deadlock. So once a plugin has been seen to block, each
//! `connect` and `accept` gets a thread of its own.

use std::{
    collections::VecDeque,
    mem::MaybeUninit,
    ptr,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use oxccl_sdk::{Error, LogLevel, Result, lock};

use crate::NET;

const THREAD_NAME: &str = "oxccl-nccl-svc";

/// A call blocks if it lasts for this many checks. Checks are counted, and not time, because the
/// process may have been stopped.
const CHECKS_TO_BLOCK: u32 = 20;
pub(crate) const CHECK_PERIOD: Duration = Duration::from_millis(100);

/// The shortest and the longest pause between two polls of a task.
const PAUSES: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(10));

pub(crate) const STOPPED: &str = "its proxy has stopped";

/// Starts a thread that calls the plugin.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    Ok(thread::Builder::new().name(name.into()).spawn(|| {
        block_sigpipe();
        work()
    })?)
}

/// Some plugins write to a closed socket without `MSG_NOSIGNAL`, which would end a C program. The
/// threads that a plugin starts from this thread inherit the mask.
fn block_sigpipe() {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set, and only this thread's mask changes.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), ptr::null_mut());
    }
}

type Job = Box<dyn FnOnce() + Send>;

/// Polls a `connect` or an `accept`, and returns whether it has finished. It is told whether it is
/// being given up, and then makes no such call.
type Task = Box<dyn FnMut(bool) -> bool + Send>;

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    tasks: VecDeque<Task>,
    /// How many tasks are not in the queue, because a thread is polling them.
    running_tasks: usize,
    /// While the service thread polls a task: how many checks have found it there, and the last.
    checks: Option<(u32, Instant)>,
    plugin_blocks: bool,
    is_stopping: bool,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
pub(crate) struct Service {
    state: Mutex<State>,
    changed: Condvar,
}

fn pause(since: Instant) -> Duration {
    (since.elapsed() / 8).clamp(PAUSES.0, PAUSES.1)
}

impl Service {
    pub(crate) fn start() -> Result<Arc<Self>> {
        let service = Arc::<Self>::default();
        service.spawn_thread(&mut service.state())?;
        Ok(service)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn spawn_thread(self: &Arc<Self>, state: &mut State) -> Result<()> {
        let service = self.clone();
        state.thread = Some(spawn(THREAD_NAME, move || service.run())?);
        Ok(())
    }

    /// Queues a job. Its result never comes if the service has stopped.
    pub(crate) fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Receiver<T> {
        let (answer, result) = mpsc::channel();
        let mut state = self.state();
        if !state.is_stopping {
            state.jobs.push_back(Box::new(move || drop(answer.send(job()))));
            self.changed.notify_one();
        }
        result
    }

    /// Runs a job, and waits for its result.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit(job).recv().map_err(|_| Error::new(STOPPED))?
    }

    /// Polls `task` until it has finished, or the service stops.
    pub(crate) fn poll(&self, mut task: impl FnMut(bool) -> bool + Send + 'static) {
        let mut state = self.state();
        if state.is_stopping {
            drop(state);
            task(true);
        } else {
            state.tasks.push_back(Box::new(task));
            self.changed.notify_one();
        }
    }

    /// Whether no connection is being made.
    pub(crate) fn is_idle(&self) -> bool {
        let state = self.state();
        state.tasks.is_empty() && state.running_tasks == 0
    }

    /// Replaces the service thread if it is blocked in a task. Another thread calls this often.
    pub(crate) fn check_for_blocking(self: &Arc<Self>) {
        let state = &mut *self.state();
        let is_due = |checks: &&mut (u32, Instant)| checks.1.elapsed() >= CHECK_PERIOD;
        let Some(checks) = state.checks.as_mut().filter(is_due) else { return };
        *checks = (checks.0 + 1, Instant::now());
        if checks.0 >= CHECKS_TO_BLOCK && self.spawn_thread(state).is_ok() {
            NET.log(LogLevel::INFO, "its connect or accept blocks, so each gets a thread");
            (state.plugin_blocks, state.checks) = (true, None);
        }
    }

    /// Gives up the tasks, runs the jobs and then `last_job`, and waits for the thread to end.
    pub(crate) fn stop_after(self: &Arc<Self>, last_job: impl FnOnce() + Send + 'static) {
        // Both change under one lock, so that no other job, and no call that may block, follows.
        let (answer, done) = mpsc::channel();
        let mut state = self.state();
        state.jobs.push_back(Box::new(move || {
            last_job();
            _ = answer.send(());
        }));
        state.is_stopping = true;
        drop(state);
        self.changed.notify_one();
        while done.recv_timeout(CHECK_PERIOD) == Err(RecvTimeoutError::Timeout) {
            self.check_for_blocking();
        }
        let thread = self.state().thread.take();
        thread.map(JoinHandle::join);
    }

    fn run(self: Arc<Self>) {
        let mut last_change = Instant::now();
        let mut state = self.state();
        loop {
            // Callers wait for jobs, so those go before every poll of a task.
            let mut unpolled = state.tasks.len();
            while !state.jobs.is_empty() || unpolled > 0 {
                if let Some(job) = state.jobs.pop_front() {
                    drop(state);
                    job();
                    state = self.state();
                    continue;
                }
                unpolled -= 1;
                let Some(mut task) = state.tasks.pop_front() else { break };
                state.running_tasks += 1;
                if state.plugin_blocks && !state.is_stopping {
                    drop(state);
                    self.clone().give_own_thread(task);
                    state = self.state();
                    continue;
                }
                let (gives_up, blocked_before) = (state.is_stopping, state.plugin_blocks);
                state.checks = Some((0, Instant::now()));
                drop(state);
                let unfinished = (!task(gives_up)).then_some(task);
                state = self.state();
                if state.plugin_blocks != blocked_before {
                    // Another thread has taken this thread's place.
                    drop(state);
                    return self.finish_alone(unfinished);
                }
                (state.checks, state.running_tasks) = (None, state.running_tasks - 1);
                match unfinished {
                    Some(task) => state.tasks.push_back(task),
                    None => last_change = Instant::now(),
                }
            }
            if state.is_stopping {
                match state.tasks.is_empty() {
                    true => return,
                    false => continue,
                }
            }

            // Sleep until there is a new job or task, or the tasks are due again.
            let limit = if state.tasks.is_empty() { Duration::MAX } else { pause(last_change) };
            let woken = self.changed.wait_timeout(state, limit);
            let (guard, timeout) = woken.unwrap_or_else(PoisonError::into_inner);
            state = guard;
            if !timeout.timed_out() {
                last_change = Instant::now();
            }
        }
    }

    /// Polls a task, which counts as running, on a new thread.
    fn give_own_thread(self: Arc<Self>, task: Task) {
        let (sender, receiver) = mpsc::channel();
        let service = self.clone();
        if spawn(THREAD_NAME, move || service.finish_alone(receiver.recv().ok())).is_ok() {
            return drop(sender.send(task));
        }
        // Try again in the next round.
        let mut state = self.state();
        state.running_tasks -= 1;
        state.tasks.push_back(task);
    }

    /// Polls a task, which counts as running, until it has finished.
    fn finish_alone(&self, task: Option<Task>) {
        let start = Instant::now();
        if let Some(mut task) = task {
            let is_stopping = || self.state().is_stopping;
            while !task(is_stopping()) {
                thread::sleep(pause(start));
            }
        }
        self.state().running_tasks -= 1;
    }
}
