//! Communicators on a device.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use oxccl::device::{DeviceCommunicator, Group, StreamRef};
use pyo3::prelude::*;

use crate::{
    call::Call,
    error::{OrRaise, to_exception},
    handle::{CommHandle, NativeComm},
    waiting::{run_on_helper_thread, timeout},
};

impl NativeComm for DeviceCommunicator {
    fn abort(&self) {
        self.abort();
    }

    fn failure(&self) -> Option<oxccl::Error> {
        self.peek_failure()
    }

    /// Always true, because finding out would mean waiting for the device.
    fn is_busy(&self) -> bool {
        true
    }

    /// Dropping the communicator would wait too, but an abort could no longer reach it then.
    fn finish_calls(&self) {
        if self.peek_failure().is_none() {
            drop(self.synchronize());
        }
    }
}

#[pyclass(frozen, weakref, module = "oxccl._native")]
pub(crate) struct DeviceComm {
    comm: CommHandle<DeviceCommunicator>,
    /// Whether the user has seen the failure, or has aborted or closed the communicator.
    is_reported: AtomicBool,
}

impl DeviceComm {
    pub(crate) fn new(comm: DeviceCommunicator) -> Self {
        Self { comm: CommHandle::new(comm), is_reported: AtomicBool::new(false) }
    }

    fn record_reported(&self, py: Python<'_>, outcome: PyResult<()>) -> PyResult<()> {
        if outcome.is_err() && self.comm.failure(py).is_some() {
            self.is_reported.store(true, Relaxed);
        }
        outcome
    }
}

#[pymethods]
impl DeviceComm {
    fn enqueue(&self, py: Python<'_>, calls: Vec<(usize, Py<Call>)>) -> PyResult<()> {
        let comm = self.comm.open(py)?;
        let enqueue = || {
            let mut group = Group::new();
            for (stream, call) in &calls {
                // SAFETY: the Python caller guarantees that the handle is a stream of this device.
                group.add(&comm, unsafe { StreamRef::from_raw(*stream) }, call.get().get());
            }
            group.enqueue()
        };
        self.record_reported(py, py.detach(enqueue).or_raise(py))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let comm = self.comm.open(py)?;
        self.record_reported(
            py,
            run_on_helper_thread(py, move || comm.synchronize(), || self.abort()),
        )
    }

    fn synchronize_internal(&self, py: Python<'_>) -> PyResult<()> {
        let comm = self.comm.open(py)?;
        run_on_helper_thread(py, move || comm.synchronize_internal(), || self.abort())
    }

    fn release_and_wait(&self, py: Python<'_>) -> PyResult<Option<PyErr>> {
        let comm = self.comm.open(py)?;
        Ok(py.detach(|| comm.release_and_wait()).map(|error| to_exception(py, &error)))
    }

    fn passes_calls_within(&self, py: Python<'_>, seconds: u64) -> PyResult<bool> {
        let comm = self.comm.open(py)?;
        Ok(py.detach(|| comm.passes_calls_within(Duration::from_secs(seconds))))
    }

    fn set_timeout(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        self.comm.open(py)?.set_timeout(timeout(py, seconds)?);
        Ok(())
    }

    fn report(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_reported.load(Relaxed) { Ok(()) } else { self.synchronize(py) }
    }

    fn failure(&self, py: Python<'_>) -> Option<PyErr> {
        self.comm.failure(py)
    }

    /// Returns `None` once the communicator is closed.
    fn unacknowledged_failure(&self, py: Python<'_>) -> Option<PyErr> {
        let comm = self.comm.open(py).ok()?;
        comm.unacknowledged_failure().map(|error| to_exception(py, &error))
    }

    /// Keeps the GIL, so that no other thread continues with the failed call's output.
    fn deliver_failure(&self, py: Python<'_>) {
        if let Ok(comm) = self.comm.open(py) {
            comm.deliver_failure();
        }
    }

    fn abort(&self) {
        self.is_reported.store(true, Relaxed);
        self.comm.abort();
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.is_reported.store(true, Relaxed);
        self.comm.close(py)
    }
}
