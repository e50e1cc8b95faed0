//! The [`DeviceCommunicator`] type, and groups of its calls.

use std::{
    fmt, ptr, thread,
    time::{Duration, Instant},
};

use oxccl_device::{DeviceExecutor, EnqueueError, PreparedLaunch};

use super::{Call, Device, DeviceMemoryUse, Route, Span, StreamRef};
use crate::{Communicator, Error, ErrorKind, LinkReport, Result};

/// One rank's handle on a set of ranks, for calls on the rank's device. See
/// [`Communicator::on_device`].
///
/// Calls run in the order that they were enqueued, even on different streams. A failed call *holds*
/// its stream: it blocks the stream, so that no later work uses the call's output. The hold ends
/// when this communicator is [aborted](Self::abort) or dropped, or its parent is
/// [shrunk](Communicator::shrink). If the program has not asked for the [failure](Self::failure)
/// within `OXCCL_FAILURE_GRACE`, the device is stopped with an error.
///
/// Dropping the communicator waits for its calls, and until the peers have received what it sent.
/// Dropping it during a panic aborts it.
pub struct DeviceCommunicator {
    /// Declared before `executor`, so that it closes first.
    pub(super) ranks: Communicator,
    pub(super) executor: DeviceExecutor,
    pub(super) device: Device,
}

impl DeviceCommunicator {
    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.ranks.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.ranks.size()
    }

    /// The device that the calls run on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// See [`Communicator::timeout`].
    pub fn timeout(&self) -> Option<Duration> {
        self.ranks.timeout()
    }

    /// See [`Communicator::set_timeout`].
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.ranks.set_timeout(timeout);
    }

    /// Enqueues a call on `stream`, or in the graph that the stream is capturing. It does not wait
    /// for the device or for any peer, unless the driver's launch queue is full.
    pub fn enqueue<'a>(&'a self, stream: impl Into<StreamRef<'a>>, call: Call<'a>) -> Result<()> {
        let mut group = Group::new();
        group.add(self, stream, call);
        group.enqueue()
    }

    /// Waits for the calls that were enqueued outside graphs, or until the communicator fails.
    /// Meanwhile, other threads that enqueue on this communicator wait too.
    ///
    /// An error from this method counts as asking for the [failure](Self::failure).
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_internal().inspect_err(|_| self.executor.acknowledge_failure())
    }

    /// Like [`Self::synchronize`], for a front end's own waits. An error does not count as seen by
    /// the program.
    #[doc(hidden)]
    pub fn synchronize_internal(&self) -> Result<()> {
        self.executor.synchronize().map_err(|why| self.abort_for_device(&why))?;
        self.current_failure().map_or(Ok(()), Err)
    }

    /// Like [`Self::synchronize`], but also waits for the work on `stream`, before a host call that
    /// must follow that work. Fails if the stream is capturing.
    #[doc(hidden)]
    pub fn synchronize_stream(&self, stream: StreamRef<'_>) -> Result<()> {
        self.check_usable()?;
        // SAFETY: the creator of the `StreamRef` guaranteed that the stream belongs to the device.
        unsafe { self.executor.synchronize_stream(stream.handle) }
            .map_err(|e| self.enqueue_error(e))?;
        self.current_failure().map_or(Ok(()), Err)
    }

    /// Makes all current and future calls fail, at once on this rank and soon on the other ranks.
    /// Releases any stream that is waiting in a call, whose output is then unspecified. It waits
    /// for no peer or device, and any thread may call it.
    pub fn abort(&self) {
        if self.ranks.shared.engine.is_inherited() {
            return;
        }
        let release = self.executor.release();
        self.ranks.abort();
        release.end_in_background();
    }

    /// Waits until the streams have finished the calls, and releases the streams of failed calls.
    /// Returns the failure that interrupted a call, unless the program has already seen it or has
    /// released the streams.
    #[doc(hidden)]
    pub fn release_and_wait(&self) -> Option<Error> {
        if self.ranks.shared.engine.is_inherited() {
            return None;
        }
        let was_known = self.executor.is_failure_known();
        // Ignore errors: a lost device must not stop the program from cleaning up.
        drop(self.executor.release().wait());
        self.current_failure().filter(|_| !was_known && self.executor.has_interrupted_calls())
    }

    /// Whether the device finishes the enqueued calls within `limit`.
    #[doc(hidden)]
    pub fn passes_calls_within(&self, limit: Duration) -> bool {
        self.ranks.shared.engine.is_inherited() || self.executor.passes_calls_within(limit)
    }

    /// Returns the error that makes the communicator unusable, if there is one. A program that gets
    /// an error here must release the streams itself, because the device will no longer be stopped.
    pub fn failure(&self) -> Option<Error> {
        self.peek_failure().inspect(|_| self.executor.acknowledge_failure())
    }

    /// Like [`Self::failure`], for a front end's own checks. An error does not count as seen by the
    /// program.
    #[doc(hidden)]
    pub fn peek_failure(&self) -> Option<Error> {
        self.current_failure().or_else(|| self.ranks.failure())
    }

    /// The failure that interrupted a call, unless the program has already seen it or has released
    /// the streams.
    #[doc(hidden)]
    pub fn unacknowledged_failure(&self) -> Option<Error> {
        self.current_failure()
            .filter(|_| !self.executor.is_failure_known() && self.executor.has_interrupted_calls())
    }

    /// Waits up to a second for the peers to be told of this rank's failure. If the process exited
    /// first, they would only learn that it died.
    #[doc(hidden)]
    pub fn deliver_failure(&self) {
        self.ranks.shared.context.job.flush();
    }

    fn check_usable(&self) -> Result<()> {
        let is_over = self.executor.has_stopped() || self.ranks.shared.engine.is_inherited();
        is_over.then(|| self.peek_failure()).flatten().map_or(Ok(()), Err)
    }

    fn current_failure(&self) -> Option<Error> {
        // A device that detects a mismatched call stops before the engine knows the details, so
        // progress the engine until it does.
        while self.executor.has_stopped() && self.ranks.current_failure().is_none() {
            let mut state = self.ranks.shared.engine.lock();
            state.advance(Instant::now());
            self.ranks.shared.engine.unlock(state);
            thread::sleep(Duration::from_micros(200));
        }
        self.ranks.current_failure()
    }

    /// How this rank's messages travel to `peer`. For a peer on another host, this is known only
    /// after the first send.
    pub fn route(&self, peer: usize) -> Option<Route> {
        self.executor.route(peer)
    }

    /// The device memory and the pinned memory that this rank holds for its calls.
    pub fn memory(&self) -> DeviceMemoryUse {
        self.executor.memory()
    }

    /// Whether a graph that still exists has captured one of this rank's calls.
    pub fn is_captured(&self) -> bool {
        self.executor.is_captured()
    }

    /// Describes the links that the proxy uses, and the traffic sent on each.
    pub fn links(&self) -> Vec<LinkReport> {
        self.ranks.links()
    }

    /// The name of the algorithm of the latest collective that was enqueued.
    pub fn latest_algorithm(&self) -> Option<String> {
        self.executor.latest_algorithm()
    }

    /// Aborts the communicator after a device error, and returns that error.
    fn abort_for_device(&self, why: &str) -> Error {
        self.ranks.shared.engine.abort(&format!("lost {}: {why}", self.device));
        self.device.error(why)
    }

    fn enqueue_error(&self, error: EnqueueError) -> Error {
        match error {
            EnqueueError::Invalid(why) => Error::invalid(why),
            EnqueueError::Unplanned(why) => Error::new(ErrorKind::Plugin, why),
            EnqueueError::Device(why) => self.device.error(why),
        }
    }

    /// Fails unless this device can access `span`. Memory that a graph allocates has no owner until
    /// the graph runs, so during a capture only a [`Buffer`](super::Buffer) can be checked.
    pub(super) fn check_accessible(&self, span: &Span<'_>, is_captured: bool) -> Result<()> {
        match span.allocation() {
            Some(owner) => self.device.check_same_device("a buffer", &owner.device),
            None if is_captured || self.device.address_of(span.address)? == Some(span.address) => {
                Ok(())
            }
            None => Err(Error::invalid(format!("{span:?} are not memory of {}", self.device))),
        }
    }
}

impl Drop for DeviceCommunicator {
    fn drop(&mut self) {
        if self.ranks.shared.engine.is_inherited() {
            return self.executor.disown();
        }
        if thread::panicking() {
            self.ranks.shared.engine.abort("panicked");
        }
        self.executor.finish();
    }
}

impl fmt::Debug for DeviceCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceCommunicator").field(&self.ranks).field(&self.device).finish()
    }
}

/// Calls that are enqueued together, on any number of communicators.
///
/// A communicator's collectives run in the order that they were added. Then all of its sends and
/// receives run at once, so they cannot deadlock as they might one at a time. A thread that makes
/// the same call for several ranks must use a group.
#[derive(Debug, Default)]
#[must_use = "a group does nothing until it is enqueued"]
pub struct Group<'a> {
    calls: Vec<GroupEntry<'a>>,
}

type GroupEntry<'a> = (&'a DeviceCommunicator, StreamRef<'a>, Call<'a>);

impl<'a> Group<'a> {
    /// Creates an empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a call. If one communicator's calls use several streams, the calls start after the
    /// earlier work on all of those streams, and end before any of those streams continues.
    pub fn add(
        &mut self,
        communicator: &'a DeviceCommunicator,
        stream: impl Into<StreamRef<'a>>,
        call: Call<'a>,
    ) {
        self.calls.push((communicator, stream.into(), call));
    }

    /// Enqueues all the calls. If any call has an invalid argument, none is enqueued.
    pub fn enqueue(mut self) -> Result<()> {
        // Sort by communicator id, so that every process launches the communicators in the same
        // order.
        self.calls.sort_by_key(|(ranks, ..)| (ranks.executor.id(), ptr::from_ref(*ranks)));
        let communicators = self.calls.chunk_by(|a, b| a.0.executor.id() == b.0.executor.id());

        // Check and prepare every call before launching any.
        let mut launches = Vec::new();
        for calls in communicators {
            let ranks: Vec<_> = calls.chunk_by(|a, b| ptr::eq(a.0, b.0)).collect();
            check_distinct_streams(&ranks)?;
            let prepared =
                ranks.iter().map(|calls| prepare_launch(calls)).collect::<Result<Vec<_>>>()?;
            launches.push((ranks, prepared));
        }
        for (ranks, prepared) in launches {
            // SAFETY: the streams keep the buffers alive, and the creators of raw spans guaranteed
            // theirs.
            let launched = unsafe { oxccl_device::launch(prepared) };
            if let Err((index, why)) = launched {
                let ranks = ranks[index][0].0;
                ranks.check_usable()?;
                return Err(ranks.abort_for_device(&why));
            }
        }
        Ok(())
    }
}

/// Fails if two ranks of a communicator use the same stream, where each would wait for the other.
fn check_distinct_streams(ranks: &[&[GroupEntry<'_>]]) -> Result<()> {
    let shares = |a: &GroupEntry<'_>, b: &GroupEntry<'_>| {
        a.0.device == b.0.device && a.1.handle == b.1.handle
    };
    for (index, calls) in ranks.iter().enumerate() {
        for other in ranks[..index].iter().copied().flatten() {
            if let Some((own, ..)) = calls.iter().find(|call| shares(call, other)) {
                let a = other.0.rank().min(own.rank());
                let b = other.0.rank().max(own.rank());
                return Err(Error::invalid(format!("ranks {a} and {b} need a stream each")));
            }
        }
    }
    Ok(())
}

/// Checks and prepares one rank's calls, and makes their streams keep their buffers alive.
fn prepare_launch<'a>(calls: &[GroupEntry<'a>]) -> Result<PreparedLaunch<'a>> {
    let ranks = calls[0].0;
    ranks.check_usable()?;
    let mut submissions = Vec::new();
    let mut spans = Vec::new();
    for (_, stream, call) in calls {
        let owner = stream.owner.map_or(&ranks.device, |stream| &stream.device);
        ranks.device.check_same_device("the stream", owner)?;
        let (submission, accessed) = call.prepare(ranks.rank(), ranks.size())?;
        let factor = call.device_factor();
        submissions.push((stream.handle, submission, factor.map(|factor| factor.address)));
        spans.extend(accessed.into_iter().chain([factor]).flatten());
    }
    // SAFETY: the streams belong to the device, as checked above or guaranteed by
    // `StreamRef::from_raw`, and `calls` still borrows the counts.
    let prepare_launch =
        unsafe { ranks.executor.prepare(&submissions) }.map_err(|why| ranks.enqueue_error(why))?;
    spans.iter().try_for_each(|span| ranks.check_accessible(span, prepare_launch.is_captured()))?;
    for stream in calls.iter().filter_map(|call| call.1.owner) {
        stream.hold(spans.iter().filter_map(|span| span.allocation()));
        stream.watch([ranks.executor.hold_handle()]);
    }
    Ok(prepare_launch)
}
