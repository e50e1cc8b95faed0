//! Calls in the background, which outlive their requests if need be.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, OnceLock},
    time::Duration,
};

use oxccl::{Communicator, Error};
use oxccl_os::{Process, lock};
use pyo3::prelude::*;

use crate::{call::Call, error::raised};

/// A call that has been started.
pub(crate) struct Flight {
    slot: Mutex<Slot>,
    returned: Condvar,
    pub(crate) outcome: OnceLock<oxccl::Result<()>>,
    receives: bool,
    process: Process,
}

struct Slot {
    /// Absent while a thread waits on it, once it has been given to the callbacks, and once it is
    /// over.
    running: Option<Running>,
    callbacks: Vec<Py<PyAny>>,
}

struct Running {
    /// First, because dropping it waits until the rest is no longer used.
    request: oxccl::Request<()>,
    _lent: (Py<Call>, Py<PyAny>),
}

impl Flight {
    /// Waits up to `limit` for the outcome. One thread at a time does that for all.
    pub(crate) fn advance(self: &Arc<Self>, limit: Duration) -> Option<&oxccl::Result<()>> {
        let mut slot = lock(&self.slot);
        let Some(mut running) = slot.running.take() else {
            if self.outcome.get().is_none() && !limit.is_zero() {
                drop(self.returned.wait_timeout(slot, limit));
            }
            return self.outcome.get();
        };
        drop(slot);
        let is_over = running.request.completes_within(limit);
        let mut slot = lock(&self.slot);
        let mut lent = None;
        if !slot.callbacks.is_empty() {
            drop(slot);
            self.end_in_callbacks(running);
        } else {
            if is_over {
                self.outcome.get_or_init(|| running.request.wait().map_err(Error::from));
                lent = Some(running._lent);
            } else {
                slot.running = Some(running);
            }
            drop(slot);
        }
        self.returned.notify_all();
        // Freeing an object can run any Python, so it comes last.
        drop(lent);
        self.outcome.get()
    }

    /// Has `callback` called once the call is over. It says false if the call is over already.
    pub(crate) fn add_callback(self: &Arc<Self>, callback: Py<PyAny>) -> bool {
        let mut slot = lock(&self.slot);
        if self.outcome.get().is_some() {
            return false;
        }
        slot.callbacks.push(callback);
        // A thread that is waiting on the call does this when it comes back.
        let running = slot.running.take();
        drop(slot);
        running.into_iter().for_each(|running| self.end_in_callbacks(running));
        true
    }

    /// Has oxccl's callback thread record the outcome, and then call the callbacks. They must be
    /// quick, since the outcomes of other calls wait behind them.
    fn end_in_callbacks(self: &Arc<Self>, Running { request, _lent }: Running) {
        let flight = self.clone();
        request.on_complete(move |outcome| {
            let mut slot = lock(&flight.slot);
            flight.outcome.get_or_init(|| outcome.map_err(Error::from));
            let callbacks = std::mem::take(&mut slot.callbacks);
            drop(slot);
            flight.returned.notify_all();
            Python::try_attach(|py| {
                for callback in callbacks {
                    if let Err(error) = callback.call0(py) {
                        error.write_unraisable(py, Some(callback.bind(py)));
                    }
                }
                drop(_lent);
            });
        });
    }

    /// Whether this is a forked child's copy, which a thread that the child lacks may be holding.
    pub(crate) fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    fn is_over(self: &Arc<Self>) -> bool {
        self.is_inherited() || self.advance(Duration::ZERO).is_some()
    }

    fn finish(self: &Arc<Self>) {
        while !self.is_inherited() && self.advance(Duration::from_secs(1)).is_none() {}
    }
}

/// A communicator's calls that are not known to be over.
#[derive(Default)]
pub(crate) struct Flights(Mutex<VecDeque<Arc<Flight>>>);

impl Flights {
    pub(crate) fn start(
        &self,
        world: &Communicator,
        call: Bound<'_, Call>,
        keep: Py<PyAny>,
    ) -> PyResult<Arc<Flight>> {
        self.sweep();
        // SAFETY: the flight holds the call, and the owner of its memory, until it is over.
        let request = world.start(unsafe { call.get().unbounded().on_host() });
        let request = request.map_err(|failed| raised(call.py(), &failed.error))?;
        let flight = Arc::new(Flight {
            receives: call.get().receives,
            slot: Mutex::new(Slot {
                running: Some(Running { request, _lent: (call.unbind(), keep) }),
                callbacks: Vec::new(),
            }),
            returned: Condvar::new(),
            outcome: OnceLock::new(),
            process: Process::current(),
        });
        lock(&self.0).push_back(flight.clone());
        Ok(flight)
    }

    /// Forgets calls that are over, and so frees the buffers of those whose requests were dropped.
    /// It goes round the queue faster than that grows, and at a constant cost a call.
    fn sweep(&self) {
        let mut misses = lock(&self.0).len().min(2);
        while misses > 0 {
            let Some(flight) = lock(&self.0).pop_front() else { return };
            // Asking starts a transfer's deadline, which is its request's to do while it has one.
            let is_dropped = Arc::strong_count(&flight) == 1;
            if flight.outcome.get().is_none() && !(is_dropped && flight.is_over()) {
                lock(&self.0).push_back(flight);
                misses -= 1;
            }
        }
    }

    fn all(&self) -> VecDeque<Arc<Flight>> {
        lock(&self.0).clone()
    }

    pub(crate) fn any_running(&self) -> bool {
        self.all().iter().any(|flight| !flight.is_over())
    }

    /// Waits for all but receives, whose messages may never be sent.
    pub(crate) fn settle(&self, world: &Communicator) {
        self.all().iter().filter(|flight| !flight.receives).for_each(|flight| flight.finish());
        if self.any_running() {
            world.abort();
        }
        self.all().iter().for_each(|flight| flight.finish());
    }
}
