//! How a communicator ends: by `close`, with its last reference, or when the interpreter exits.
//!
//! Closing waits for peers, so it has a thread of its own. Then Ctrl-C can end the wait, the garbage
//! collector never waits, and ranks may close their communicators in different orders.

use std::{
    io, mem,
    sync::{Arc, Mutex, Weak, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use oxccl_os::{Process, lock};
use pyo3::prelude::*;

use crate::error::{invalid, raised};

/// A communicator, on the host or on a device. Dropping it closes it.
pub(crate) trait Member: Send + Sync + 'static {
    fn abort(&self);

    fn failure(&self) -> Option<oxccl::Error>;

    /// Whether calls may be going on in the background.
    fn is_busy(&self) -> bool;

    /// Ends the calls in the background.
    fn settle(&self);
}

/// The communicators that may not have closed yet.
static LIVES: Mutex<Vec<Arc<dyn Mortal>>> = Mutex::new(Vec::new());

struct Life<T> {
    /// Reaches it while it closes, too.
    member: Weak<T>,
    stage: Mutex<Stage<T>>,
}

enum Stage<T> {
    Open(Arc<T>),
    /// The thread, and the process that has it.
    Closing(JoinHandle<()>, Process),
}

trait Mortal: Send + Sync {
    fn abort(&self);
    fn is_busy(&self) -> bool;
    fn begin_closing(&self) -> io::Result<()>;
    fn is_closed(&self) -> bool;
}

impl<T: Member> Mortal for Life<T> {
    fn abort(&self) {
        self.member.upgrade().inspect(|member| member.abort());
    }

    fn is_busy(&self) -> bool {
        self.member.upgrade().is_some_and(|member| member.is_busy())
    }

    fn begin_closing(&self) -> io::Result<()> {
        let mut stage = lock(&self.stage);
        let Stage::Open(member) = &*stage else { return Ok(()) };
        // Another thread is in a call, which might never return.
        if Arc::strong_count(member) > 1 {
            member.abort();
        }
        let (sender, receiver) = mpsc::channel::<Arc<T>>();
        let settle = move || receiver.iter().for_each(|member| member.settle());
        let thread = thread::Builder::new().name("oxccl-close".into()).spawn(settle)?;
        // The thread gets the last reference, so that the waiting in its drop happens there.
        if let Stage::Open(member) =
            mem::replace(&mut *stage, Stage::Closing(thread, Process::current()))
        {
            drop(sender.send(member));
        }
        Ok(())
    }

    fn is_closed(&self) -> bool {
        match &*lock(&self.stage) {
            Stage::Open(_) => false,
            Stage::Closing(thread, process) => thread.is_finished() || !process.is_current(),
        }
    }
}

/// Python's hold on a communicator.
pub(crate) struct Owned<T: Member>(Arc<Life<T>>);

impl<T: Member> Owned<T> {
    pub(crate) fn new(member: T) -> Self {
        let member = Arc::new(member);
        let life = Arc::new(Life {
            member: Arc::downgrade(&member),
            stage: Mutex::new(Stage::Open(member)),
        });
        let mut lives = lock(&LIVES);
        // Sweeping only when the list is full keeps the cost of a communicator constant.
        if lives.len() == lives.capacity() {
            lives.retain(|life| !life.is_closed());
            let open = lives.len();
            lives.reserve(open);
        }
        lives.push(life.clone());
        Self(life)
    }

    /// The communicator, for the length of one call.
    #[inline]
    pub(crate) fn open(&self, py: Python<'_>) -> PyResult<Arc<T>> {
        if let Stage::Open(member) = &*lock(&self.0.stage) {
            return Ok(member.clone());
        }
        Err(invalid(py, "the communicator is closed"))
    }

    pub(crate) fn abort(&self) {
        self.0.abort();
    }

    pub(crate) fn failure(&self, py: Python<'_>) -> Option<PyErr> {
        let failure = match self.open(py) {
            Ok(member) => member.failure(),
            Err(closed) => return Some(closed),
        };
        failure.map(|error| raised(py, &error))
    }

    pub(crate) fn close(&self, py: Python<'_>) -> PyResult<()> {
        let life: Arc<dyn Mortal> = self.0.clone();
        close(py, &[life])
    }
}

impl<T: Member> Drop for Owned<T> {
    fn drop(&mut self) {
        // With no thread to be had, it stays open until the interpreter exits.
        drop(self.0.begin_closing());
    }
}

fn close(py: Python<'_>, lives: &[Arc<dyn Mortal>]) -> PyResult<()> {
    lives.iter().try_for_each(|life| life.begin_closing())?;
    while !lives.iter().all(|life| life.is_closed()) {
        py.detach(|| thread::sleep(Duration::from_millis(1)));
        py.check_signals().inspect_err(|_| lives.iter().for_each(|life| life.abort()))?;
    }
    Ok(())
}

/// A program that ends in an exception does not wait for the calls that it left behind.
#[pyfunction]
pub(crate) fn close_all(py: Python<'_>) -> PyResult<()> {
    let lives = mem::take(&mut *lock(&LIVES));
    if py.import("sys")?.hasattr("last_value")? {
        lives.iter().filter(|life| life.is_busy()).for_each(|life| life.abort());
    }
    close(py, &lives)
}
