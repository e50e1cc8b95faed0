//! Closes a communicator: by `close`, when its last reference is dropped, or when the interpreter
//! exits.
//!
//! Closing waits for peers, so it runs on a separate thread. Ctrl-C can then interrupt the wait,
//! the garbage collector never blocks, and ranks may close their communicators in different orders.

use std::{
    io, mem,
    sync::{Arc, Mutex, Weak, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use oxccl_os::{Process, lock};
use pyo3::prelude::*;

use crate::error::{invalid, to_exception};

/// A communicator, on the host or on a device. Dropping it closes it.
pub(crate) trait NativeComm: Send + Sync + 'static {
    fn abort(&self);

    fn failure(&self) -> Option<oxccl::Error>;

    /// Whether calls may be running in the background.
    fn is_busy(&self) -> bool;

    /// Ends the background calls, before the communicator is dropped.
    fn finish_calls(&self);
}

/// The communicators that may not have closed yet.
static OPEN_COMMS: Mutex<Vec<Arc<dyn AnyLifecycle>>> = Mutex::new(Vec::new());

struct CommLifecycle<T> {
    /// Lets `abort` reach the communicator even while it is closing.
    comm: Weak<T>,
    close_state: Mutex<CloseState<T>>,
}

enum CloseState<T> {
    Open(Arc<T>),
    /// The closing thread, and the process that owns the thread.
    Closing(JoinHandle<()>, Process),
}

trait AnyLifecycle: Send + Sync {
    fn abort(&self);
    fn is_busy(&self) -> bool;
    fn begin_closing(&self) -> io::Result<()>;
    fn is_closed(&self) -> bool;
}

impl<T: NativeComm> AnyLifecycle for CommLifecycle<T> {
    fn abort(&self) {
        self.comm.upgrade().inspect(|comm| comm.abort());
    }

    fn is_busy(&self) -> bool {
        self.comm.upgrade().is_some_and(|comm| comm.is_busy())
    }

    fn begin_closing(&self) -> io::Result<()> {
        let mut close_state = lock(&self.close_state);
        let CloseState::Open(comm) = &*close_state else { return Ok(()) };
        // Another thread is in a call, which might never return.
        if Arc::strong_count(comm) > 1 {
            comm.abort();
        }
        let (sender, receiver) = mpsc::channel::<Arc<T>>();
        let finish_calls = move || receiver.iter().for_each(|comm| comm.finish_calls());
        let thread = thread::Builder::new().name("oxccl-close".into()).spawn(finish_calls)?;
        // Give the thread the last reference, so that the blocking drop happens there.
        if let CloseState::Open(comm) =
            mem::replace(&mut *close_state, CloseState::Closing(thread, Process::current()))
        {
            drop(sender.send(comm));
        }
        Ok(())
    }

    fn is_closed(&self) -> bool {
        match &*lock(&self.close_state) {
            CloseState::Open(_) => false,
            CloseState::Closing(thread, process) => thread.is_finished() || !process.is_current(),
        }
    }
}

/// Python's owning handle on a communicator.
pub(crate) struct CommHandle<T: NativeComm>(Arc<CommLifecycle<T>>);

impl<T: NativeComm> CommHandle<T> {
    pub(crate) fn new(comm: T) -> Self {
        let comm = Arc::new(comm);
        let lifecycle = Arc::new(CommLifecycle {
            comm: Arc::downgrade(&comm),
            close_state: Mutex::new(CloseState::Open(comm)),
        });
        let mut lifecycles = lock(&OPEN_COMMS);
        // Prune only when the list is full, which keeps the amortised cost constant.
        if lifecycles.len() == lifecycles.capacity() {
            lifecycles.retain(|lifecycle| !lifecycle.is_closed());
            let open = lifecycles.len();
            lifecycles.reserve(open);
        }
        lifecycles.push(lifecycle.clone());
        Self(lifecycle)
    }

    /// The communicator, for the duration of one call. Fails if it is closed.
    #[inline]
    pub(crate) fn open(&self, py: Python<'_>) -> PyResult<Arc<T>> {
        if let CloseState::Open(comm) = &*lock(&self.0.close_state) {
            return Ok(comm.clone());
        }
        Err(invalid(py, "the communicator is closed"))
    }

    pub(crate) fn abort(&self) {
        self.0.abort();
    }

    pub(crate) fn failure(&self, py: Python<'_>) -> Option<PyErr> {
        let failure = match self.open(py) {
            Ok(comm) => comm.failure(),
            Err(closed) => return Some(closed),
        };
        failure.map(|error| to_exception(py, &error))
    }

    /// Starts to close, and returns whether calls, or an earlier closing, are unfinished.
    pub(crate) fn begin_closing(&self) -> io::Result<bool> {
        let is_open = matches!(*lock(&self.0.close_state), CloseState::Open(_));
        let is_busy = if is_open { self.0.is_busy() } else { !self.is_closed() };
        self.0.begin_closing().map(|()| is_busy)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    pub(crate) fn close(&self, py: Python<'_>) -> PyResult<()> {
        let lifecycle: Arc<dyn AnyLifecycle> = self.0.clone();
        close(py, &[lifecycle])
    }
}

impl<T: NativeComm> Drop for CommHandle<T> {
    fn drop(&mut self) {
        // If no thread can be started, the communicator stays open until the interpreter exits.
        drop(self.0.begin_closing());
    }
}

fn close(py: Python<'_>, lifecycles: &[Arc<dyn AnyLifecycle>]) -> PyResult<()> {
    lifecycles.iter().try_for_each(|lifecycle| lifecycle.begin_closing())?;
    while !lifecycles.iter().all(|lifecycle| lifecycle.is_closed()) {
        py.detach(|| thread::sleep(Duration::from_millis(1)));
        py.check_signals()
            .inspect_err(|_| lifecycles.iter().for_each(|lifecycle| lifecycle.abort()))?;
    }
    Ok(())
}

/// Closes every communicator at exit. After an uncaught exception, unfinished calls are aborted.
#[pyfunction]
pub(crate) fn close_all(py: Python<'_>) -> PyResult<()> {
    let lifecycles = mem::take(&mut *lock(&OPEN_COMMS));
    if py.import("sys")?.hasattr("last_value")? {
        lifecycles
            .iter()
            .filter(|lifecycle| lifecycle.is_busy())
            .for_each(|lifecycle| lifecycle.abort());
    }
    close(py, &lifecycles)
}
