//! The links that all of a rank's communicators share: one to each peer in the job.
//!
//! A shared link carries many *streams*, one for each communicator and lane. Whoever polls the link
//! moves every frame that has come into its stream's queue, and a stream may send only as much as
//! its receiver has given it credit for. So unread frames never hold up another stream.
//!
//! Frames are copied into the link and out of it, and no link ever holds a user's buffer. That is
//! why a communicator can abort without closing the link. The copies make a shared link slower than
//! a private one, so [`budget`] lets the few busy communicators have private links.

mod budget;
mod buffers;
mod mux;
mod stream;
mod upkeep;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use self::mux::Mux;
pub(crate) use self::stream::{Frame, StreamId, cost};
use crate::{Courier, LinkReport, Mailbox, Setup, WakeSource, link::Outgoing};

/// Why a shared link carries nothing any more.
pub(crate) struct Broken(pub(crate) String);

/// One rank's shared links. No method waits for a peer, and any thread may call any.
///
/// Engines poll the links that their calls need. When the links have work of their own, such as a
/// connection that a peer wants made, they [wake](Mailbox::wake_with) their mailbox. Somebody must
/// then call [`Self::tend`] for as long as [`Self::has_work`].
pub struct SharedLinks(Mutex<Mux>);

impl SharedLinks {
    /// Links among all the ranks of a job, as `setup` describes them. Each is made on first use.
    pub fn new(setup: Setup, courier: Box<dyn Courier>, mailbox: Arc<Mailbox>) -> Self {
        Self(Mutex::new(Mux::new(setup, courier, mailbox)))
    }

    fn lock(&self) -> MutexGuard<'_, Mux> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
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

    /// Makes and mends links and takes in their frames, and says whether anything moved.
    pub fn tend(&self, now: Instant) -> bool {
        self.with_progress(|mux| mux.tend(now)).1
    }

    /// Whether the links need tending. Once it has said no, new work wakes the mailbox.
    pub fn has_work(&self) -> bool {
        let mux = &mut *self.lock();
        mux.is_attended = mux.has_work();
        mux.is_attended
    }

    /// Gives `found` what to sleep on, and says whether all progress would show there. If another
    /// thread polls the links and takes what the sleeper waits for, the mailbox is woken.
    pub fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> bool {
        self.lock().wake_sources(found)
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

/// What an engine does with its streams.
impl SharedLinks {
    /// As [`Link::send`](crate::link::Link::send), except that the bytes are free at once.
    ///
    /// # Safety
    /// The bytes must be valid.
    pub(crate) unsafe fn send(
        &self,
        id: StreamId,
        outgoing: &Outgoing,
    ) -> Result<Option<usize>, Broken> {
        // SAFETY: the caller promises that the bytes are valid.
        self.with(|mux| unsafe { mux.send(id, outgoing) })
    }

    /// The stream's next frame, if it has come. It must be given to [`Self::release`].
    pub(crate) fn take(&self, id: StreamId) -> Result<Option<Frame>, Broken> {
        self.with(|mux| mux.take(id))
    }

    /// Takes back a frame that has been consumed, and credits its sender.
    pub(crate) fn release(&self, id: StreamId, frame: Frame) {
        self.with(|mux| mux.release(id, frame));
    }

    /// How many frames the stream has sent, and how many it has released.
    pub(crate) fn counts(&self, id: StreamId) -> (u64, u64) {
        self.lock().streams.get(&id).map_or((0, 0), |stream| (stream.sent, stream.released))
    }

    /// The streams of a communicator that have frames waiting, after polling every link.
    pub(crate) fn unread(&self, communicator: u64) -> Vec<StreamId> {
        self.with(|mux| {
            mux.receive_from_all();
            let streams = mux.streams.range(StreamId::all_of(communicator));
            streams.filter(|(_, stream)| !stream.frames.is_empty()).map(|(id, _)| *id).collect()
        })
    }

    /// Whether the peer is known to have all that the stream sent, or will never get it.
    pub(crate) fn is_delivered(&self, id: StreamId) -> bool {
        self.with(|mux| mux.is_delivered(id))
    }

    /// Asks the peer to take in what the stream sent and to say so, unless it is known to have.
    pub(crate) fn confirm_delivery(&self, id: StreamId) {
        self.with(|mux| mux.confirm_delivery(id));
    }

    /// Drops a communicator's frames, now and as they come, and frees its share of the budget.
    pub(crate) fn stop(&self, communicator: u64) {
        self.lock().stop(communicator);
    }

    /// Adds what the stream has sent to `report`, and the plugin's name if it has sent or received.
    pub(crate) fn report(&self, id: StreamId, report: &mut LinkReport) {
        self.lock().report(id, report);
    }

    /// Works on the budget. `work` is also given the cost of all frames that the links have sent.
    pub(crate) fn budget<T>(&self, work: impl FnOnce(&mut budget::Budget, u64) -> T) -> T {
        let mux = &mut *self.lock();
        work(&mut mux.budget, mux.total_cost)
    }
}
