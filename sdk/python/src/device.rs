//! Communicators on a device.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use oxccl::device::{DeviceCommunicator, Group, StreamRef};
use pyo3::prelude::*;

use crate::{
    call::Call,
    error::{OrRaise, raised},
    life::{Member, Owned},
    waiting::aside,
};

impl Member for DeviceCommunicator {
    fn abort(&self) {
        self.abort();
    }

    fn failure(&self) -> Option<oxccl::Error> {
        self.peek_failure()
    }

    /// Only waiting for the device would tell.
    fn is_busy(&self) -> bool {
        true
    }

    /// Dropping it would wait too, but no abort could reach it then.
    fn settle(&self) {
        if self.peek_failure().is_none() {
            drop(self.synchronize());
        }
    }
}

#[pyclass(frozen, weakref, module = "oxccl._native")]
pub(crate) struct DeviceRanks {
    member: Owned<DeviceCommunicator>,
    /// Whether the user has been told of its failure, or has ended it.
    is_reported: AtomicBool,
}

impl DeviceRanks {
    pub(crate) fn new(ranks: DeviceCommunicator) -> Self {
        Self { member: Owned::new(ranks), is_reported: AtomicBool::new(false) }
    }

    fn noted(&self, py: Python<'_>, outcome: PyResult<()>) -> PyResult<()> {
        if outcome.is_err() && self.member.failure(py).is_some() {
            self.is_reported.store(true, Relaxed);
        }
        outcome
    }
}

#[pymethods]
impl DeviceRanks {
    fn enqueue(&self, py: Python<'_>, calls: Vec<(usize, Py<Call>)>) -> PyResult<()> {
        let ranks = self.member.open(py)?;
        let enqueue = || {
            let mut group = Group::new();
            for (stream, call) in &calls {
                // SAFETY: the caller answers for the stream.
                group.add(&ranks, unsafe { StreamRef::from_raw(*stream) }, call.get().get());
            }
            group.enqueue()
        };
        self.noted(py, py.detach(enqueue).or_raise(py))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let ranks = self.member.open(py)?;
        self.noted(py, aside(py, move || ranks.synchronize(), || self.abort()))
    }

    fn synchronize_unasked(&self, py: Python<'_>) -> PyResult<()> {
        let ranks = self.member.open(py)?;
        aside(py, move || ranks.synchronize_internal(), || self.abort())
    }

    fn release_and_wait(&self, py: Python<'_>) -> PyResult<Option<PyErr>> {
        let ranks = self.member.open(py)?;
        Ok(py.detach(|| ranks.release_and_wait()).map(|error| raised(py, &error)))
    }

    fn passes_calls_within(&self, py: Python<'_>, seconds: u64) -> PyResult<bool> {
        let ranks = self.member.open(py)?;
        Ok(py.detach(|| ranks.passes_calls_within(Duration::from_secs(seconds))))
    }

    fn report(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_reported.load(Relaxed) { Ok(()) } else { self.synchronize(py) }
    }

    fn failure(&self, py: Python<'_>) -> Option<PyErr> {
        self.member.failure(py)
    }

    /// None once it is closed.
    fn unacknowledged_failure(&self, py: Python<'_>) -> Option<PyErr> {
        let ranks = self.member.open(py).ok()?;
        ranks.unacknowledged_failure().map(|error| raised(py, &error))
    }

    /// Keeps the interpreter's lock, so that no other thread goes on with the failed call's output.
    fn deliver_failure(&self, py: Python<'_>) {
        if let Ok(ranks) = self.member.open(py) {
            ranks.deliver_failure();
        }
    }

    fn abort(&self) {
        self.is_reported.store(true, Relaxed);
        self.member.abort();
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.is_reported.store(true, Relaxed);
        self.member.close(py)
    }
}
