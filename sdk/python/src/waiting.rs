//! Waits without the GIL, while still running Python's signal handlers.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use crate::error::{OrRaise, invalid};

/// How long a signal may wait for its handler.
pub(crate) const SIGNAL_DELAY: Duration = Duration::from_millis(50);

/// A communicator's timeout, from the seconds that Python gave.
pub(crate) fn timeout(py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    let convert = |seconds: f64| {
        Duration::try_from_secs_f64(seconds).map_err(|_| {
            invalid(py, format_args!("the timeout is {seconds}; give 0 or more seconds, or None"))
        })
    };
    seconds.map(convert).transpose()
}

/// Python runs signal handlers only on its main thread.
fn handles_signals() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Runs a blocking call that takes a progress hook, and checks for signals in the hook. If a
/// handler raises, `abort` ends the call, because it must not keep using its buffers.
#[inline]
pub(crate) fn run_interruptible(
    py: Python<'_>,
    call: impl FnOnce(&mut dyn FnMut() -> bool) -> oxccl::Result<()> + Send,
    abort: impl Fn() + Sync,
) -> PyResult<()> {
    let mut interruption = None;
    let mut checked = None;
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

/// Runs `work` that has no progress hook on a helper thread, and checks for signals meanwhile. If a
/// handler raises, `work` is left to finish on that thread.
pub(crate) fn run_on_helper_thread<T: Send + 'static>(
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
