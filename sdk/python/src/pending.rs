//! Background calls, which stay alive even if Python drops their requests.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, OnceLock},
    time::Duration,
};

use oxccl::{Communicator, Error};
use oxccl_os::{Process, lock};
use pyo3::prelude::*;

use crate::{call::Call, error::to_exception};

/// A call that has been started.
pub(crate) struct PendingOp {
    state: Mutex<OpState>,
    returned: Condvar,
    pub(crate) outcome: OnceLock<oxccl::Result<()>>,
    receives: bool,
    process: Process,
}

struct OpState {
    /// `None` while a thread is waiting on the call, after it was handed to the callback thread,
    /// and after it has completed.
    running: Option<Running>,
    callbacks: Vec<Py<PyAny>>,
}

struct Running {
    /// Declared first: dropping it waits for the call, which uses the objects in `_keep_alive`.
    request: oxccl::Request<()>,
    _keep_alive: (Py<Call>, Py<PyAny>),
}

impl PendingOp {
    /// Waits up to `limit` for the result. One thread at a time polls the call, and the others wait
    /// on the condition variable.
    pub(crate) fn advance(self: &Arc<Self>, limit: Duration) -> Option<&oxccl::Result<()>> {
        self.poll(limit, |request| request.completes_within(limit))
    }

    /// The result, if there is one yet. This does not start the timeout of a send or receive.
    pub(crate) fn peek(self: &Arc<Self>) -> Option<&oxccl::Result<()>> {
        self.poll(Duration::ZERO, oxccl::Request::peek)
    }

    fn poll(
        self: &Arc<Self>,
        limit: Duration,
        completes: impl FnOnce(&mut oxccl::Request<()>) -> bool,
    ) -> Option<&oxccl::Result<()>> {
        let mut state = lock(&self.state);
        let Some(mut running) = state.running.take() else {
            if self.outcome.get().is_none() && !limit.is_zero() {
                drop(self.returned.wait_timeout(state, limit));
            }
            return self.outcome.get();
        };
        drop(state);
        let is_complete = completes(&mut running.request);
        let mut state = lock(&self.state);
        let mut keep_alive = None;
        if !state.callbacks.is_empty() {
            drop(state);
            self.complete_on_callback_thread(running);
        } else {
            if is_complete {
                self.outcome.get_or_init(|| running.request.wait().map_err(Error::from));
                keep_alive = Some(running._keep_alive);
            } else {
                state.running = Some(running);
            }
            drop(state);
        }
        self.returned.notify_all();
        // Dropping a Python object can run arbitrary code, so do it last, with no lock held.
        drop(keep_alive);
        self.outcome.get()
    }

    /// Registers `callback` to run when the call completes. Returns false if it has already
    /// completed.
    pub(crate) fn add_callback(self: &Arc<Self>, callback: Py<PyAny>) -> bool {
        let mut state = lock(&self.state);
        if self.outcome.get().is_some() {
            return false;
        }
        state.callbacks.push(callback);
        // If another thread is polling the call, that thread hands it over when it returns.
        let running = state.running.take();
        drop(state);
        running.into_iter().for_each(|running| self.complete_on_callback_thread(running));
        true
    }

    /// Makes oxccl's callback thread record the result and then run the callbacks. They must be
    /// quick, since the results of other calls wait behind them.
    fn complete_on_callback_thread(self: &Arc<Self>, Running { request, _keep_alive }: Running) {
        let op = self.clone();
        request.on_complete(move |outcome| {
            let mut state = lock(&op.state);
            op.outcome.get_or_init(|| outcome.map_err(Error::from));
            let callbacks = std::mem::take(&mut state.callbacks);
            drop(state);
            op.returned.notify_all();
            Python::try_attach(|py| {
                for callback in callbacks {
                    if let Err(error) = callback.call0(py) {
                        error.write_unraisable(py, Some(callback.bind(py)));
                    }
                }
                drop(_keep_alive);
            });
        });
    }

    /// Whether this is a forked child's copy, whose locks may be held by threads that the child
    /// does not have.
    pub(crate) fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    fn is_complete(self: &Arc<Self>) -> bool {
        self.is_inherited() || self.peek().is_some()
    }

    fn finish(self: &Arc<Self>) {
        while !self.is_inherited() && self.advance(Duration::from_secs(1)).is_none() {}
    }
}

/// A communicator's calls that are not known to have completed.
#[derive(Default)]
pub(crate) struct PendingOps(Mutex<VecDeque<Arc<PendingOp>>>);

impl PendingOps {
    pub(crate) fn start(
        &self,
        world: &Communicator,
        call: Bound<'_, Call>,
        keep: Py<PyAny>,
    ) -> PyResult<Arc<PendingOp>> {
        self.remove_completed();
        // SAFETY: the `PendingOp` keeps the call and the owner of its memory alive until the call
        // completes.
        let request = world.start(unsafe { call.get().with_static_lifetime().on_host() });
        let request = request.map_err(|failed| to_exception(call.py(), &failed.error))?;
        let op = Arc::new(PendingOp {
            receives: call.get().receives,
            state: Mutex::new(OpState {
                running: Some(Running { request, _keep_alive: (call.unbind(), keep) }),
                callbacks: Vec::new(),
            }),
            returned: Condvar::new(),
            outcome: OnceLock::new(),
            process: Process::current(),
        });
        lock(&self.0).push_back(op.clone());
        Ok(op)
    }

    /// Removes completed calls, which frees the buffers of those whose requests were dropped. It
    /// rotates the queue faster than the queue grows, at a constant amortised cost per call.
    fn remove_completed(&self) {
        let mut misses = lock(&self.0).len().min(2);
        while misses > 0 {
            let Some(op) = lock(&self.0).pop_front() else { return };
            // A call whose request still exists is left for that request to poll.
            let is_dropped = Arc::strong_count(&op) == 1;
            if op.outcome.get().is_none() && !(is_dropped && op.is_complete()) {
                lock(&self.0).push_back(op);
                misses -= 1;
            }
        }
    }

    fn all(&self) -> VecDeque<Arc<PendingOp>> {
        lock(&self.0).clone()
    }

    pub(crate) fn any_running(&self) -> bool {
        self.all().iter().any(|op| !op.is_complete())
    }

    /// Waits for all calls except receives, whose messages may never be sent. Aborts the
    /// communicator if a receive is left.
    pub(crate) fn finish_calls(&self, world: &Communicator) {
        self.all().iter().filter(|op| !op.receives).for_each(|op| op.finish());
        if self.any_running() {
            world.abort();
        }
        self.all().iter().for_each(|op| op.finish());
    }
}
