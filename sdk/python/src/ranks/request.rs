//! The object by which Python tests or waits for a call in the background.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use super::Ranks;
use crate::{
    error::{OrRaise, invalid},
    flight::Flight,
    waiting::SIGNAL_DELAY,
};

#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct Request {
    pub(super) flight: Arc<Flight>,
    /// Keeps the communicator open.
    pub(super) ranks: Py<Ranks>,
}

impl Request {
    /// In a forked child, a call that was not over fails as its communicator has.
    fn check_process(&self, py: Python<'_>) -> PyResult<()> {
        let is_lost = self.flight.outcome.get().is_none() && self.flight.is_inherited();
        is_lost.then(|| self.ranks.get().failure(py)).flatten().map_or(Ok(()), Err)
    }
}

#[pymethods]
impl Request {
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        self.check_process(py)?;
        let outcome = self.flight.outcome.get().or_else(|| self.flight.advance(Duration::ZERO));
        let outcome = outcome.cloned();
        Ok(outcome.transpose().or_raise(py)?.is_some())
    }

    fn notify(&self, py: Python<'_>, callback: Py<PyAny>) -> PyResult<bool> {
        self.check_process(py)?;
        Ok(py.detach(|| self.flight.add_callback(callback)))
    }

    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        if timeout.is_some_and(f64::is_nan) {
            return Err(invalid(py, "the timeout is not a number"));
        }
        self.check_process(py)?;
        let limit = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let (limit, start) = (limit.unwrap_or(Duration::MAX), Instant::now());
        while self.flight.outcome.get().is_none() {
            let left = limit.saturating_sub(start.elapsed());
            if py.detach(|| self.flight.advance(left.min(SIGNAL_DELAY)).is_none()) {
                if start.elapsed() >= limit {
                    return Ok(false);
                }
                py.check_signals()?;
            }
        }
        self.test(py)
    }
}
