//! A rank's handle on a set of ranks, from a device.

use std::{
    fmt, ptr, thread,
    time::{Duration, Instant},
};

use oxccl_device::{DeviceExecutor, EnqueueError, PreparedLaunch};

use super::{Call, Device, Route, Span, StreamRef};
use crate::{Communicator, Error, ErrorKind, LinkReport, Result};

/// One rank's part, on its device, in a set of ranks that make calls together: see
/// [`Communicator::on_device`].
///
/// Its calls run in the order that they were enqueued, whatever their streams. A call that fails
/// holds its stream, so that no later work uses its output, until this is [aborted](Self::abort) or
/// dropped or its parent is [shrunk](Communicator::shrink). If the program has not asked for the
/// [failure](Self::failure) within `OXCCL_FAILURE_GRACE`, the device is stopped with an error.
///
/// Dropping it waits for its calls, and until peers have what it sent; dropping it in a panic
/// aborts it.
pub struct DeviceCommunicator {
    /// Closed before `streams` is dropped.
    pub(super) ranks: Communicator,
    pub(super) streams: DeviceExecutor,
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

    /// The device that its calls run on.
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

    /// Puts a call on `stream`, or in the graph that it is capturing, and returns without waiting
    /// for the device or for any peer, unless the driver's queue of launches is full.
    pub fn enqueue<'a>(&'a self, stream: impl Into<StreamRef<'a>>, call: Call<'a>) -> Result<()> {
        let mut group = Group::new();
        group.add(self, stream, call);
        group.enqueue()
    }

    /// Waits for the calls that were enqueued outside graphs, or until the communicator fails.
    /// Another thread that enqueues on this communicator meanwhile waits too.
    ///
    /// A program that gets an error here has asked for the [failure](Self::failure).
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_unasked().inspect_err(|_| self.streams.acknowledge_failure())
    }

    /// As [`Self::synchronize`], for a front end that waits on its own account and not the
    /// program's.
    #[doc(hidden)]
    pub fn synchronize_unasked(&self) -> Result<()> {
        self.streams.synchronize().map_err(|why| self.broke(&why))?;
        self.ending().map_or(Ok(()), Err)
    }

    /// As [`Self::synchronize`], and for the work on `stream` too, before a call on the host that
    /// must follow that work. It fails if the stream is capturing.
    #[doc(hidden)]
    pub fn synchronize_stream(&self, stream: StreamRef<'_>) -> Result<()> {
        self.must_be_usable()?;
        // SAFETY: whoever made the `StreamRef` promised that the stream is the device's.
        unsafe { self.streams.synchronize_stream(stream.handle) }.map_err(|e| self.refused(e))?;
        self.ending().map_or(Ok(()), Err)
    }

    /// Makes every call fail, now and later, on this rank and soon on the others, and releases any
    /// stream that waits in one, with unspecified output. It waits for no peer or device, and any
    /// thread may call it.
    pub fn abort(&self) {
        if self.ranks.shared.driver.is_inherited() {
            return;
        }
        let release = self.streams.release();
        self.ranks.abort();
        release.end_in_background();
    }

    /// Waits until the streams have passed the calls, and releases any that fail. It returns the
    /// failure that cut a call short, unless the program had asked for that or released the
    /// streams.
    #[doc(hidden)]
    pub fn release_and_wait(&self) -> Option<Error> {
        if self.ranks.shared.driver.is_inherited() {
            return None;
        }
        let was_known = self.streams.is_failure_known();
        // A device that has been lost must not keep a program from cleaning up.
        drop(self.streams.release().wait());
        self.ending().filter(|_| !was_known && self.streams.has_interrupted_calls())
    }

    /// Whether the device passes the calls that have been enqueued within `limit`.
    #[doc(hidden)]
    pub fn passes_calls_within(&self, limit: Duration) -> bool {
        self.ranks.shared.driver.is_inherited() || self.streams.passes_calls_within(limit)
    }

    /// Why the communicator can no longer be used, if it cannot. A program that gets an error here
    /// must release the streams itself: the device is then never stopped for it.
    pub fn failure(&self) -> Option<Error> {
        self.peek_failure().inspect(|_| self.streams.acknowledge_failure())
    }

    /// As [`Self::failure`], for a front end that asks on its own account and not the program's.
    #[doc(hidden)]
    pub fn peek_failure(&self) -> Option<Error> {
        self.ending().or_else(|| self.ranks.failure())
    }

    /// The failure that has cut a call short, unless the program has asked for it or has released
    /// the streams.
    #[doc(hidden)]
    pub fn unacknowledged_failure(&self) -> Option<Error> {
        self.ending()
            .filter(|_| !self.streams.is_failure_known() && self.streams.has_interrupted_calls())
    }

    /// Waits, a second at most, until peers have been told of this rank's failure. If the process
    /// ended first, they would know only that it died.
    #[doc(hidden)]
    pub fn deliver_failure(&self) {
        self.ranks.shared.member.job.flush();
    }

    fn must_be_usable(&self) -> Result<()> {
        let is_over = self.streams.has_stopped() || self.ranks.shared.driver.is_inherited();
        is_over.then(|| self.peek_failure()).flatten().map_or(Ok(()), Err)
    }

    fn ending(&self) -> Option<Error> {
        // A device that has met another rank's call stops before the engine has learnt which.
        while self.streams.has_stopped() && self.ranks.ending().is_none() {
            let mut state = self.ranks.shared.driver.lock();
            state.advance(Instant::now());
            self.ranks.shared.driver.unlock(state);
            thread::sleep(Duration::from_micros(200));
        }
        self.ranks.ending()
    }

    /// How this rank's messages go to `peer`, once it has sent any, or sooner on its own host.
    pub fn route(&self, peer: usize) -> Option<Route> {
        self.streams.route(peer)
    }

    /// The links that the proxy uses, and what it has sent over each.
    pub fn links(&self) -> Vec<LinkReport> {
        self.ranks.links()
    }

    /// The name of the algorithm of the latest collective that was enqueued.
    pub fn latest_algorithm(&self) -> Option<String> {
        self.streams.latest_algorithm()
    }

    /// Aborts because of the device, and returns the error for that.
    fn broke(&self, why: &str) -> Error {
        self.ranks.shared.driver.abort(&format!("lost {}: {why}", self.device));
        self.device.error(why)
    }

    fn refused(&self, refusal: EnqueueError) -> Error {
        match refusal {
            EnqueueError::Invalid(why) => Error::invalid(why),
            EnqueueError::Unplanned(why) => Error::new(ErrorKind::Plugin, why),
            EnqueueError::Device(why) => self.device.error(why),
        }
    }

    /// Fails unless this device reaches `span`. Memory that a graph allocates has no owner until
    /// the graph runs, so in a capture only a [`Buffer`](super::Buffer) can be checked.
    fn must_hold(&self, span: &Span<'_>, is_captured: bool) -> Result<()> {
        match span.allocation() {
            Some(owner) => self.device.must_own("a buffer", &owner.device),
            None if is_captured || self.device.address_of(span.address)? == Some(span.address) => {
                Ok(())
            }
            None => Err(Error::invalid(format!("{span:?} are not memory of {}", self.device))),
        }
    }
}

impl Drop for DeviceCommunicator {
    fn drop(&mut self) {
        if self.ranks.shared.driver.is_inherited() {
            return self.streams.disown();
        }
        if thread::panicking() {
            self.ranks.shared.driver.abort("panicked");
        }
        self.streams.finish();
    }
}

impl fmt::Debug for DeviceCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceCommunicator").field(&self.ranks).field(&self.device).finish()
    }
}

/// Calls that are enqueued together, on any number of communicators.
///
/// A communicator's collectives run in the order that they were added, and then all its sends and
/// receives at once, so those that would deadlock one at a time are safe. One thread that makes a
/// call for several ranks must use a group.
#[derive(Debug, Default)]
#[must_use = "a group does nothing until it is enqueued"]
pub struct Group<'a> {
    calls: Vec<Entry<'a>>,
}

type Entry<'a> = (&'a DeviceCommunicator, StreamRef<'a>, Call<'a>);

impl<'a> Group<'a> {
    /// A group of no calls.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a call. If one communicator's calls are on several streams, they all start after the
    /// work on any of those, and end before any goes on.
    pub fn add(
        &mut self,
        communicator: &'a DeviceCommunicator,
        stream: impl Into<StreamRef<'a>>,
        call: Call<'a>,
    ) {
        self.calls.push((communicator, stream.into(), call));
    }

    /// Enqueues all the calls. If any has a wrong argument, none is enqueued.
    pub fn enqueue(mut self) -> Result<()> {
        // The ranks of a communicator, in any process, agree on where it comes.
        self.calls.sort_by_key(|(ranks, ..)| (ranks.streams.id(), ptr::from_ref(*ranks)));
        let communicators = self.calls.chunk_by(|a, b| a.0.streams.id() == b.0.streams.id());
        let mut launches = Vec::new();
        for calls in communicators {
            let ranks: Vec<_> = calls.chunk_by(|a, b| ptr::eq(a.0, b.0)).collect();
            must_be_apart(&ranks)?;
            let drafts = ranks.iter().map(|calls| draft(calls)).collect::<Result<Vec<_>>>()?;
            launches.push((ranks, drafts));
        }
        for (ranks, drafts) in launches {
            // SAFETY: the streams hold the buffers, and any that are raw were vouched for.
            let launched = unsafe { oxccl_device::launch(drafts) };
            if let Err((index, why)) = launched {
                let ranks = ranks[index][0].0;
                ranks.must_be_usable()?;
                return Err(ranks.broke(&why));
            }
        }
        Ok(())
    }
}

/// Fails if two ranks of a communicator have one stream, on which each would wait for the other.
fn must_be_apart(ranks: &[&[Entry<'_>]]) -> Result<()> {
    let shares =
        |a: &Entry<'_>, b: &Entry<'_>| a.0.device == b.0.device && a.1.handle == b.1.handle;
    for (index, calls) in ranks.iter().enumerate() {
        for other in ranks[..index].iter().copied().flatten() {
            if let Some((own, ..)) = calls.iter().find(|call| shares(call, other)) {
                let (a, b) = (other.0.rank().min(own.rank()), other.0.rank().max(own.rank()));
                return Err(Error::invalid(format!("ranks {a} and {b} need a stream each")));
            }
        }
    }
    Ok(())
}

/// Checks and readies the calls of one rank, and has their streams hold their buffers.
fn draft<'a>(calls: &[Entry<'a>]) -> Result<PreparedLaunch<'a>> {
    let ranks = calls[0].0;
    ranks.must_be_usable()?;
    let (mut works, mut spans) = (Vec::new(), Vec::new());
    for (_, stream, call) in calls {
        let owner = stream.owner.map_or(&ranks.device, |stream| &stream.device);
        ranks.device.must_own("the stream", owner)?;
        let (work, touched) = call.prepare(ranks.rank(), ranks.size())?;
        let factor = call.late_factor();
        works.push((stream.handle, work, factor.map(|factor| factor.address)));
        spans.extend(touched.into_iter().chain([factor]).flatten());
    }
    // SAFETY: the streams are the device's, as was checked or promised, and the calls still borrow
    // their counts.
    let draft = unsafe { ranks.streams.prepare(&works) }.map_err(|why| ranks.refused(why))?;
    spans.iter().try_for_each(|span| ranks.must_hold(span, draft.is_captured()))?;
    for stream in calls.iter().filter_map(|call| call.1.owner) {
        stream.hold(spans.iter().filter_map(|span| span.allocation()));
        stream.watch([ranks.streams.hold_handle()]);
    }
    Ok(draft)
}
