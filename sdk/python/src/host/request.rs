//! The Python object that tests or waits for a background call.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use super::HostComm;
use crate::{
    error::{OrRaise, invalid},
    pending::PendingOp,
    waiting::SIGNAL_DELAY,
};

#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct Request {
    pub(super) op: Arc<PendingOp>,
    /// Keeps the communicator open.
    pub(super) comm: Py<HostComm>,
}

impl Request {
    /// In a forked child, an unfinished call fails with its communicator's error.
    fn check_process(&self, py: Python<'_>) -> PyResult<()> {
        let is_lost = self.op.outcome.get().is_none() && self.op.is_inherited();
        is_lost.then(|| self.comm.get().failure(py)).flatten().map_or(Ok(()), Err)
    }
}

#[pymethods]
impl Request {
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        self.check_process(py)?;
        let outcome = self.op.outcome.get().or_else(|| self.op.advance(Duration::ZERO));
        let outcome = outcome.cloned();
        Ok(outcome.transpose().or_raise(py)?.is_some())
    }

    fn peek(&self, py: Python<'_>) -> PyResult<bool> {
        self.check_process(py)?;
        let outcome = self.op.outcome.get().or_else(|| self.op.peek()).cloned();
        Ok(outcome.transpose().or_raise(py)?.is_some())
    }

    fn notify(&self, py: Python<'_>, callback: Py<PyAny>) -> PyResult<bool> {
        self.check_process(py)?;
        Ok(py.detach(|| self.op.add_callback(callback)))
    }

    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        if timeout.is_some_and(f64::is_nan) {
            return Err(invalid(py, "the timeout is not a number"));
        }
        self.check_process(py)?;
        let limit = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let limit = limit.unwrap_or(Duration::MAX);
        let start = Instant::now();
        while self.op.outcome.get().is_none() {
            let left = limit.saturating_sub(start.elapsed());
            if py.detach(|| self.op.advance(left.min(SIGNAL_DELAY)).is_none()) {
                if start.elapsed() >= limit {
                    return Ok(false);
                }
                py.check_signals()?;
            }
        }
        self.test(py)
    }
}
