//! A communicator's end of a stream on a shared link, and its move to and from a private link.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Instant};

use oxccl_abi::BUFFERED_BYTES;

use super::Link;
use crate::{
    Bytes, Commons, Due, Fault, Head, Label, Lane, LinkReport, Outgoing, RawBuf, Traffic,
    WakeSource,
};

/// The cost of frames after which a stream asks for a private link: 256 small frames, or 1 MiB. It
/// doubles with each refusal by the peer, up to the second figure.
const BUSY_FROM: u64 = 1 << 20;
const BUSY_FROM_AT_MOST: u64 = 64 << 20;

/// What a frame of `len` bytes takes of its stream's window. The fixed part keeps a sender from
/// running more than 128 calls ahead, which is well within what its history remembers.
pub(crate) fn cost(len: usize) -> u64 {
    (len + BUFFERED_BYTES) as u64
}

/// One communicator's frames to and from one peer, in one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub(crate) communicator: u64,
    /// The peer's rank in the job.
    pub(crate) peer: usize,
    pub(crate) lane: Lane,
}

impl StreamId {
    pub(crate) fn all_of(communicator: u64) -> RangeInclusive<Self> {
        let first = Self { communicator, peer: 0, lane: Lane::Collective };
        first..=Self { communicator, peer: usize::MAX, lane: Lane::Tagged }
    }
}

/// A frame that has been taken off a shared link.
pub struct Frame {
    pub(crate) label: Label,
    pub(crate) len: usize,
    pub(crate) buffer: Bytes,
}

impl Frame {
    pub(crate) fn bytes(&self) -> RawBuf {
        self.buffer.all().first(self.len)
    }
}

/// Why a shared link carries nothing any more.
pub struct Broken(pub(crate) String);

/// What carries the streams: a rank's [`SharedLinks`](crate::SharedLinks). Those are themselves made of
/// [`Link`]s, so links know them only by this trait.
pub trait Multiplexer: Send + Sync {
    /// As [`Link::send`](Link::send), except that the bytes are free at once.
    ///
    /// # Safety
    /// The bytes must be valid.
    unsafe fn send(&self, id: StreamId, outgoing: &Outgoing) -> Result<Option<usize>, Broken>;

    /// The stream's next frame, if it has come. It must be given to [`Self::release`].
    fn take(&self, id: StreamId) -> Result<Option<Frame>, Broken>;

    /// Takes back a frame that has been consumed, and credits its sender.
    fn release(&self, id: StreamId, frame: Frame);

    /// How many frames the stream has sent, and how many it has released.
    fn counts(&self, id: StreamId) -> (u64, u64);

    /// The streams of a communicator that have frames waiting, after polling every link.
    fn unread(&self, communicator: u64) -> Vec<StreamId>;

    /// Whether the peer is known to have all that the stream sent, or will never get it.
    fn is_delivered(&self, id: StreamId) -> bool;

    /// Asks the peer to take in what the stream sent and to say so, unless it is known to have.
    fn confirm_delivery(&self, id: StreamId);

    /// Drops a communicator's frames, now and as they come.
    fn stop(&self, communicator: u64);

    /// Adds what the stream has sent to `report`, and the plugin's name if it has sent or received.
    fn report(&self, id: StreamId, report: &mut LinkReport);

    /// Makes and mends links and takes in their frames, and says whether anything moved.
    fn tend(&self, now: Instant) -> bool;

    /// Gives `found` what to sleep on, and says whether all progress would show there. If another
    /// thread polls the links and takes what the sleeper waits for, the mailbox is woken.
    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> bool;

    /// The cost of all frames that have been sent, which serves as a clock of how busy the links are.
    fn total_cost(&self) -> u64;
}

/// Which links a communicator uses to one peer, in both lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The shared link.
    #[default]
    Shared,
    /// This rank has asked for private links, and sends nothing until the peer answers.
    Requested,
    /// Private links.
    Private,
    /// This rank has asked to drop the private links, and leaves them alone until the peer answers.
    Releasing,
}

/// What a communicator that uses shared links knows of them.
pub(crate) struct Sharing {
    pub(crate) links: Arc<dyn Multiplexer>,
    pub(crate) communicator: u64,
    /// Each rank's rank in the job.
    pub(crate) ranks: Arc<[u32]>,
    /// The peers whose mode is not [`Mode::Shared`].
    pub(crate) modes: BTreeMap<usize, Mode>,
    /// What was sent to each peer over private links that have been dropped.
    pub(crate) past_traffic: BTreeMap<usize, Traffic>,
}

impl Sharing {
    pub(crate) fn mode(&self, peer: usize) -> Mode {
        self.modes.get(&peer).copied().unwrap_or_default()
    }

    pub(crate) fn stream(&self, peer: usize, lane: Lane) -> StreamId {
        StreamId { communicator: self.communicator, peer: self.ranks[peer] as usize, lane }
    }

    /// The link to `peer` in its present mode, around a `private` link that may be pending.
    pub(crate) fn link(&self, peer: usize, lane: Lane, private: Link) -> Link {
        match self.mode(peer) {
            Mode::Private => private,
            mode => Link::Shared(Box::new(SharedLink {
                private,
                mode,
                links: self.links.clone(),
                id: self.stream(peer, lane),
                current: None,
                frames_left: 0,
                load: 0,
                busy_from: BUSY_FROM,
                need: None,
            })),
        }
    }
}

/// Why a stream wants a private link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// It has sent a great deal.
    Busy,
    /// The shared link is broken, so neither rank may refuse.
    Broken,
}

/// A communicator's end of a stream.
pub struct SharedLink {
    /// Pending, unless the mode is private or releasing.
    pub(super) private: Link,
    pub(crate) mode: Mode,
    links: Arc<dyn Multiplexer>,
    id: StreamId,
    /// The frame that is being consumed, and how many of its bytes have been.
    current: Option<(Frame, usize)>,
    /// In private mode, the frames that the peer sent before it moved, and that are not consumed.
    pub(crate) frames_left: u64,
    /// The cost of the frames sent since it last asked for a private link.
    load: u64,
    busy_from: u64,
    /// For the engine to act on.
    pub(crate) need: Option<Need>,
}

impl SharedLink {
    /// # Safety
    /// As for [`Link::send`].
    pub(super) unsafe fn send(
        &mut self,
        commons: &mut Commons,
        outgoing: &Outgoing,
        due: &mut Due,
    ) -> Result<Option<usize>, Fault> {
        let sent = match self.mode {
            // SAFETY: the caller promises that the bytes are valid.
            Mode::Shared => unsafe { self.links.send(self.id, outgoing) },
            // SAFETY: the caller promises that the bytes are valid until `due` is met.
            Mode::Private => return unsafe { self.private.send(commons, outgoing, due) },
            Mode::Requested | Mode::Releasing => return Ok(None),
        };
        let Some(len) = self.unless_broken(commons, sent)? else { return Ok(None) };
        commons.moves += 1;
        self.load += cost(len);
        if self.load >= self.busy_from {
            self.load = 0;
            self.need = Some(Need::Busy);
            commons.needs_upkeep = true;
        }
        Ok(Some(len))
    }

    pub(super) fn has_met(&mut self, commons: &mut Commons, due: Due) -> bool {
        self.private.has_met(commons, due)
    }

    /// A broken shared link is a fault only once a frame is known to be lost with it.
    fn unless_broken<T>(
        &mut self,
        commons: &mut Commons,
        answer: Result<Option<T>, Broken>,
    ) -> Result<Option<T>, Fault> {
        answer.or_else(|Broken(why)| match self.mode {
            Mode::Private => Err(Fault::new(why)),
            Mode::Shared => {
                self.need = Some(Need::Broken);
                commons.needs_upkeep = true;
                Ok(None)
            }
            Mode::Requested | Mode::Releasing => Ok(None),
        })
    }

    pub(super) fn peek(&mut self, commons: &mut Commons) -> Result<Option<Head>, Fault> {
        if self.current.is_none() && self.mode != Mode::Releasing {
            let taken = self.links.take(self.id);
            self.current = self.unless_broken(commons, taken)?.map(|frame| (frame, 0));
        }
        let head =
            |(frame, used): &(Frame, usize)| Head { label: frame.label, len: frame.len - used };
        Ok(self.current.as_ref().map(head))
    }

    pub(super) fn view(&self) -> RawBuf {
        let (frame, used) = self.current.as_ref().expect("a frame was peeked");
        frame.bytes().skip(*used)
    }

    /// Passes over `len` bytes. It returns the private link once that is all there is left to use.
    pub(super) fn consume(&mut self, commons: &mut Commons, len: usize) -> Option<Link> {
        commons.moves += 1;
        self.current.as_mut()?.1 += len;
        let (frame, _) = self.current.take_if(|(frame, used)| *used == frame.len)?;
        self.links.release(self.id, frame);
        self.frames_left = self.frames_left.saturating_sub(1);
        self.finish_moving()
    }

    /// The private link, if the mode is private and the stream has no frames left.
    pub(crate) fn finish_moving(&mut self) -> Option<Link> {
        (self.mode == Mode::Private && self.frames_left == 0)
            .then(|| std::mem::replace(&mut self.private, Link::Pending))
    }

    /// Waits longer before it asks again, since each refusal holds its sends up.
    pub(crate) fn note_refusal(&mut self) {
        self.busy_from = (2 * self.busy_from).min(BUSY_FROM_AT_MOST);
    }
}
