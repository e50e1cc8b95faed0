//! The links that all of a rank's communicators share: one to each peer in the job.
//!
//! A shared link carries many *substreams*, one for each communicator and class. Whichever thread
//! polls the link moves every frame that has arrived into its substream's queue. A substream may
//! send only as much as its receiver has given it credit for, so unread frames never block another
//! substream.
//!
//! Frames are copied into the link and out of it, and no shared link ever holds a user's buffer.
//! That is why a communicator can abort without closing the link. The copies make a shared link
//! slower than a private link, so the engine gives private links to the few communicators that are
//! busy.

mod buffers;
mod control;
mod credit;
mod maintenance;
mod mux;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use oxccl_os::lock;

use self::mux::Mux;
use crate::{
    CommInfo, LinkClass, LinkReport, Multiplexer, OobChannel, Outgoing, WakeSource,
    links::{Broken, QueuedFrame, SubstreamId},
};

pub use self::control::SharedLinksQueue;

/// One rank's shared links. No method waits for a peer, and any thread may call any method.
///
/// Engines poll the links that their calls need. When the links have work of their own, such as a
/// connection that a peer has asked for, they call their queue's
/// [waker](SharedLinksQueue::wake_with). Some thread must then call [`Multiplexer::poll`] for as
/// long as [`Self::has_work`].
pub struct SharedLinks(Mutex<Mux>);

impl SharedLinks {
    /// Links among all the ranks of a job, as `comm` describes them. Each is made on first use.
    pub fn new(comm: CommInfo, oob: Box<dyn OobChannel>, queue: Arc<SharedLinksQueue>) -> Self {
        Self(Mutex::new(Mux::new(comm, oob, queue)))
    }

    fn lock(&self) -> MutexGuard<'_, Mux> {
        lock(&self.0)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Mux) -> T) -> T {
        self.with_progress(work).0
    }

    /// Handles pending control events, runs `work`, and calls the waker if work is left. Also
    /// returns whether anything progressed.
    fn with_progress<T>(&self, work: impl FnOnce(&mut Mux) -> T) -> (T, bool) {
        let mux = &mut *self.lock();
        let progress_count = mux.context.links.resources.progress_count;
        mux.handle_events();
        let answer = work(mux);
        let has_moved = mux.context.links.resources.progress_count != progress_count;
        mux.wake_if_needed(has_moved);
        (answer, has_moved)
    }

    /// Whether the links need polling. Once this has returned false, new work calls the waker.
    pub fn has_work(&self) -> bool {
        let mux = &mut *self.lock();
        mux.is_scheduled = mux.has_work();
        mux.is_scheduled
    }

    /// Frees what is kept for a communicator. [`OobChannel::has_closed`] must already be true for
    /// it.
    pub fn forget(&self, communicator: u64) {
        let mux = &mut *self.lock();
        mux.stop(communicator);
        mux.stopped.remove(&communicator);
    }

    /// Gives up every link, and tells the peers `why`.
    pub fn abort(&self, why: &str) {
        self.lock().break_all(why);
    }

    /// Drops all links and the out-of-band channel, without telling the other ranks.
    pub fn close(&self) {
        self.lock().close();
    }
}

impl Multiplexer for SharedLinks {
    unsafe fn send(&self, id: SubstreamId, outgoing: &Outgoing) -> Result<Option<usize>, Broken> {
        // SAFETY: the caller promises that the bytes are valid.
        self.with(|mux| unsafe { mux.send(id, outgoing) })
    }

    fn take(&self, id: SubstreamId) -> Result<Option<QueuedFrame>, Broken> {
        self.with(|mux| mux.take(id))
    }

    fn release(&self, id: SubstreamId, frame: QueuedFrame) {
        self.with(|mux| mux.release(id, frame));
    }

    fn counts(&self, id: SubstreamId) -> (u64, u64) {
        self.lock()
            .substreams
            .get(&id)
            .map_or((0, 0), |substream| (substream.sent, substream.released))
    }

    fn unread(&self, communicator: u64) -> Vec<SubstreamId> {
        self.with(|mux| {
            mux.receive_from_all();
            let substreams = mux.substreams.range(SubstreamId::all_of(communicator));
            substreams
                .filter(|(_, substream)| !substream.frames.is_empty())
                .map(|(id, _)| *id)
                .collect()
        })
    }

    fn is_delivered(&self, id: SubstreamId) -> bool {
        self.with(|mux| mux.is_delivered(id))
    }

    fn confirm_delivery(&self, id: SubstreamId) {
        self.with(|mux| mux.confirm_delivery(id));
    }

    fn stop(&self, communicator: u64) {
        self.lock().stop(communicator);
    }

    fn report(&self, id: SubstreamId, report: &mut LinkReport) {
        self.lock().report(id, report);
    }

    fn failure(&self, id: SubstreamId) -> Option<String> {
        let mux = self.lock();
        mux.peers.get(mux.context.links.find(id.peer, LinkClass::Collective)?)?.broken.clone()
    }

    fn poll(&self, now: Instant) -> bool {
        self.with_progress(|mux| mux.poll(now)).1
    }

    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> bool {
        self.lock().wake_sources(found)
    }

    fn total_cost(&self) -> u64 {
        self.lock().total_cost
    }
}
