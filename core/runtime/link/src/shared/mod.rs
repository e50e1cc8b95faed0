//! The links that all of a rank's communicators share: one to each peer in the job.
//!
//! A shared link carries many *streams*, one for each communicator and lane. Whoever polls the link
//! moves every frame that has come into its stream's queue, and a stream may send only as much as
//! its receiver has given it credit for. So unread frames never hold up another stream.
//!
//! Frames are copied into the link and out of it, and no link ever holds a user's buffer. That is
//! why a communicator can abort without closing the link. The copies make a shared link slower than
//! a private one, so the engine lets the few busy communicators have private links.

mod buffers;
mod credit;
mod mail;
mod mux;
mod upkeep;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use oxccl_os::lock;

use self::mux::Mux;
use crate::{
    Courier, LinkReport, Multiplexer, Outgoing, Setup, WakeSource,
    links::{Broken, Frame, StreamId},
};

pub use self::mail::LinksMailbox;

/// One rank's shared links. No method waits for a peer, and any thread may call any.
///
/// Engines poll the links that their calls need. When the links have work of their own, such as a
/// connection that a peer wants made, they [wake](LinksMailbox::wake_with) their mailbox. Somebody must
/// then call [`Multiplexer::tend`] for as long as [`Self::has_work`].
pub struct SharedLinks(Mutex<Mux>);

impl SharedLinks {
    /// Links among all the ranks of a job, as `setup` describes them. Each is made on first use.
    pub fn new(setup: Setup, courier: Box<dyn Courier>, mailbox: Arc<LinksMailbox>) -> Self {
        Self(Mutex::new(Mux::new(setup, courier, mailbox)))
    }

    fn lock(&self) -> MutexGuard<'_, Mux> {
        lock(&self.0)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Mux) -> T) -> T {
        self.with_progress(work).0
    }

    /// Does `work` on the links, after reading their news and before handing over what is left. It
    /// also says whether anything moved.
    fn with_progress<T>(&self, work: impl FnOnce(&mut Mux) -> T) -> (T, bool) {
        let mux = &mut *self.lock();
        let moves = mux.context.links.commons.moves;
        mux.read_news();
        let answer = work(mux);
        let has_moved = mux.context.links.commons.moves != moves;
        mux.wake_if_needed(has_moved);
        (answer, has_moved)
    }

    /// Whether the links need tending. Once it has said no, new work wakes the mailbox.
    pub fn has_work(&self) -> bool {
        let mux = &mut *self.lock();
        mux.is_attended = mux.has_work();
        mux.is_attended
    }

    /// Frees what is kept for a communicator. By now [`Courier::has_closed`] must say so of it.
    pub fn forget(&self, communicator: u64) {
        let mux = &mut *self.lock();
        mux.stop(communicator);
        mux.stopped.remove(&communicator);
    }

    /// Gives up every link that there is, and tells the peers `why`.
    pub fn abort(&self, why: &str) {
        self.lock().break_all(why);
    }

    /// Lets go of all links and of the courier, without troubling the other ranks.
    pub fn close(&self) {
        self.lock().close();
    }
}

impl Multiplexer for SharedLinks {
    unsafe fn send(&self, id: StreamId, outgoing: &Outgoing) -> Result<Option<usize>, Broken> {
        // SAFETY: the caller promises that the bytes are valid.
        self.with(|mux| unsafe { mux.send(id, outgoing) })
    }

    fn take(&self, id: StreamId) -> Result<Option<Frame>, Broken> {
        self.with(|mux| mux.take(id))
    }

    fn release(&self, id: StreamId, frame: Frame) {
        self.with(|mux| mux.release(id, frame));
    }

    fn counts(&self, id: StreamId) -> (u64, u64) {
        self.lock().streams.get(&id).map_or((0, 0), |stream| (stream.sent, stream.released))
    }

    fn unread(&self, communicator: u64) -> Vec<StreamId> {
        self.with(|mux| {
            mux.receive_from_all();
            let streams = mux.streams.range(StreamId::all_of(communicator));
            streams.filter(|(_, stream)| !stream.frames.is_empty()).map(|(id, _)| *id).collect()
        })
    }

    fn is_delivered(&self, id: StreamId) -> bool {
        self.with(|mux| mux.is_delivered(id))
    }

    fn confirm_delivery(&self, id: StreamId) {
        self.with(|mux| mux.confirm_delivery(id));
    }

    fn stop(&self, communicator: u64) {
        self.lock().stop(communicator);
    }

    fn report(&self, id: StreamId, report: &mut LinkReport) {
        self.lock().report(id, report);
    }

    fn tend(&self, now: Instant) -> bool {
        self.with_progress(|mux| mux.tend(now)).1
    }

    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> bool {
        self.lock().wake_sources(found)
    }

    fn total_cost(&self) -> u64 {
        self.lock().total_cost
    }
}
