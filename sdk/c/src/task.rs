//! Work on a communicator that runs on a thread of its own: creating, suspending, resuming and
//! finalizing it. That lets a group run it for several ranks at once, and a program with
//! `blocking = 0` need not wait for it.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};

use oxccl_os::lock;

use crate::result::{ApiError, Result, ResultCode, catch_panic};

/// Held while a task ends, so that a child and its parent become ready at the same moment. Some
/// programs poll only one of the two, and then use both.
static TASK_END: Mutex<()> = Mutex::new(());

/// The state of one communicator's tasks.
#[derive(Default)]
pub(crate) struct TaskStatus {
    unfinished: AtomicUsize,
    /// The first error of a task that nothing waited for.
    failure: OnceLock<ApiError>,
}

impl TaskStatus {
    #[inline]
    pub(crate) fn is_in_progress(&self) -> bool {
        self.unfinished.load(SeqCst) > 0
    }

    /// Success, in progress, or the failure.
    pub(crate) fn poll(&self) -> Result<ResultCode> {
        let _no_task_ends = lock(&TASK_END);
        if self.is_in_progress() {
            return Ok(ResultCode::IN_PROGRESS);
        }
        self.failure.get().cloned().map_or(Ok(ResultCode::SUCCESS), Err)
    }
}

/// Keeps communicators in the `ncclInProgress` state.
struct InProgress(Vec<Arc<TaskStatus>>);

impl Drop for InProgress {
    fn drop(&mut self) {
        let _ending = lock(&TASK_END);
        self.0.iter().for_each(|status| _ = status.unfinished.fetch_sub(1, SeqCst));
    }
}

/// A task that has not started.
pub(crate) struct Task {
    /// Dropped before `in_progress`, with its references to communicators. If the program then
    /// destroys one, that frees it on the program's thread, which waits for the peers.
    body: Box<dyn FnOnce() -> Result<()> + Send>,
    in_progress: InProgress,
    /// A communicator that is in progress only once the task has started.
    marked_later: Option<Arc<TaskStatus>>,
    blocking: bool,
}

impl Task {
    /// The communicator with this `status` is in progress from now until the task ends or is
    /// dropped. Unless the task is `blocking`, the communicator also gets its error.
    pub(crate) fn new(
        status: &Arc<TaskStatus>,
        blocking: bool,
        body: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Self {
        Self::after_calls(status, blocking, body).marked()
    }

    /// As [`Self::new`], but the communicator can be used until the task starts. So a group's calls
    /// on it still run.
    pub(crate) fn after_calls(
        status: &Arc<TaskStatus>,
        blocking: bool,
        body: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Self {
        let marked_later = Some(status.clone());
        Self { body: Box::new(body), in_progress: InProgress(Vec::new()), marked_later, blocking }
    }

    fn marked(mut self) -> Self {
        match self.marked_later.take() {
            Some(status) => self.involving(&status),
            None => self,
        }
    }

    /// Keeps another communicator in progress too.
    pub(crate) fn involving(mut self, status: &Arc<TaskStatus>) -> Self {
        status.unfinished.fetch_add(1, SeqCst);
        self.in_progress.0.push(status.clone());
        self
    }

    fn run(self) -> Result<()> {
        let Self { body, in_progress, blocking, .. } = self;
        catch_panic(body).inspect_err(|error| {
            if !blocking {
                in_progress.0[0].failure.get_or_init(|| error.clone());
            }
        })
    }

    /// Starts every task, since each may need the others, and waits for the blocking ones.
    pub(crate) fn begin_all(tasks: Vec<Self>) -> Result<ResultCode> {
        let mut blocking = Vec::new();
        let mut code = ResultCode::SUCCESS;
        for task in tasks.into_iter().map(Self::marked) {
            let blocks = task.blocking;
            let thread = thread::Builder::new().name("oxccl-task".into()).spawn(|| task.run());
            let thread =
                thread.map_err(|e| ApiError::system(format!("cannot start a thread: {e}")))?;
            match blocks {
                true => blocking.push(thread),
                false => code = ResultCode::IN_PROGRESS,
            }
        }
        let outcomes: Vec<_> = blocking.into_iter().flat_map(JoinHandle::join).collect();
        outcomes.into_iter().collect::<Result<()>>().map(|()| code)
    }
}
