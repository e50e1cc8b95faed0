//! Waiting without the GIL, while Python's signal handlers still run.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use crate::error::OrRaise;

/// How long a signal may wait for its handler.
pub(crate) const SIGNAL_DELAY: Duration = Duration::from_millis(50);

/// Python runs handlers on its main thread alone.
fn handles_signals() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Makes a blocking call, which calls what it is given while it waits. If a handler raises, the
/// call cannot be left with its buffers, so `abort` ends it.
#[inline]
pub(crate) fn watched(
    py: Python<'_>,
    call: impl FnOnce(&mut dyn FnMut() -> bool) -> oxccl::Result<()> + Send,
    abort: impl Fn() + Sync,
) -> PyResult<()> {
    let (mut interruption, mut checked) = (None, None);
    let outcome = py.detach(|| {
        call(&mut || {
            let now = Instant::now();
            if now - *checked.get_or_insert(now) >= SIGNAL_DELAY && interruption.is_none() {
                checked = Some(now);
                if handles_signals() {
                    interruption = Python::try_attach(|py| py.check_signals().err()).flatten();
                    interruption.iter().for_each(|_| abort());
                }
            }
            false
        })
    });
    interruption.map_or_else(|| outcome.or_raise(py), Err)
}

/// Does `work` that has no way to be watched. If a handler raises, it is left to end on a thread
/// of its own.
pub(crate) fn aside<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> oxccl::Result<T> + Send + 'static,
    abort: impl FnOnce(),
) -> PyResult<T> {
    if !handles_signals() {
        return py.detach(work).or_raise(py);
    }
    let (sender, mut receiver) = mpsc::channel();
    thread::Builder::new()
        .name("oxccl-python".into())
        .spawn(move || drop(sender.send(catch_unwind(AssertUnwindSafe(work)))))?;
    loop {
        let receiver = &mut receiver;
        if let Ok(outcome) = py.detach(move || receiver.recv_timeout(SIGNAL_DELAY)) {
            return outcome.unwrap_or_else(|panic| resume_unwind(panic)).or_raise(py);
        }
        if let Err(interruption) = py.check_signals() {
            abort();
            return Err(interruption);
        }
    }
}
