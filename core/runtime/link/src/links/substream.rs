//! A communicator's end of a substream on a shared link, and its switch to and from a private link.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Instant};

use oxccl_abi::BUFFERED_BYTES;

use super::Link;
use crate::{
    AlignedBuf, Completion, FrameInfo, LinkClass, LinkError, LinkReport, LinkResources, MatchInfo,
    Outgoing, RawBuf, Traffic, WakeSource,
};

/// The total [`cost`] of frames after which a substream asks for a private link: 256 small frames,
/// or 1 MiB. It doubles with each refusal by the peer, up to the second figure.
const BUSY_THRESHOLD: u64 = 1 << 20;
const MAX_BUSY_THRESHOLD: u64 = 64 << 20;

/// What a frame of `len` bytes takes of its substream's window. The fixed part keeps a sender from
/// running more than 128 calls ahead, which is well within what the call history remembers.
pub(crate) fn cost(len: usize) -> u64 {
    (len + BUFFERED_BYTES) as u64
}

/// Identifies a substream: one communicator's frames to and from one peer, in one class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubstreamId {
    pub(crate) communicator: u64,
    /// The peer's rank in the job.
    pub(crate) peer: usize,
    pub(crate) class: LinkClass,
}

impl SubstreamId {
    pub(crate) fn all_of(communicator: u64) -> RangeInclusive<Self> {
        let first = Self { communicator, peer: 0, class: LinkClass::Collective };
        first..=Self { communicator, peer: usize::MAX, class: LinkClass::Tagged }
    }
}

/// A frame that has been taken off a shared link.
pub struct QueuedFrame {
    pub(crate) match_info: MatchInfo,
    pub(crate) len: usize,
    pub(crate) buffer: AlignedBuf,
}

impl QueuedFrame {
    pub(crate) fn bytes(&self) -> RawBuf {
        self.buffer.all().first(self.len)
    }
}

/// Why a shared link carries nothing any more.
pub struct Broken(pub(crate) String);

/// Carries substreams. The only implementation is [`SharedLinks`](crate::SharedLinks), which is
/// itself made of [`Link`]s, so links know it only by this trait.
pub trait Multiplexer: Send + Sync {
    /// As [`Link::send`](Link::send), except that the bytes are free at once.
    ///
    /// # Safety
    /// The bytes must be valid.
    unsafe fn send(&self, id: SubstreamId, outgoing: &Outgoing) -> Result<Option<usize>, Broken>;

    /// The substream's next frame, if one has arrived. It must be given to [`Self::release`].
    fn take(&self, id: SubstreamId) -> Result<Option<QueuedFrame>, Broken>;

    /// Takes back a frame that has been consumed, and credits its sender.
    fn release(&self, id: SubstreamId, frame: QueuedFrame);

    /// How many frames the substream has sent, and how many it has released.
    fn counts(&self, id: SubstreamId) -> (u64, u64);

    /// The substreams of a communicator that have frames waiting, after polling every link.
    fn unread(&self, communicator: u64) -> Vec<SubstreamId>;

    /// Whether the peer is known to have all that the substream sent, or will never get it.
    fn is_delivered(&self, id: SubstreamId) -> bool;

    /// Asks the peer to receive what the substream sent and to confirm, unless that is known
    /// already.
    fn confirm_delivery(&self, id: SubstreamId);

    /// Drops a communicator's frames, now and as they arrive.
    fn stop(&self, communicator: u64);

    /// Adds what the substream has sent to `report`, with the plugin's name if it has been used.
    fn report(&self, id: SubstreamId, report: &mut LinkReport);

    /// Why the substream's link has been given up, if it has.
    fn failure(&self, id: SubstreamId) -> Option<String>;

    /// Makes and repairs links, and receives their frames. Returns whether anything progressed.
    fn poll(&self, now: Instant) -> bool;

    /// Passes to `found` what to sleep on, and returns whether all progress would show there. If
    /// another thread polls the links and takes what the sleeper waits for, the queue's waker is
    /// called.
    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> bool;

    /// The cost of all frames that have been sent, which serves as a clock of how busy the links
    /// are.
    fn total_cost(&self) -> u64;
}

/// Which links a communicator uses to one peer, in both classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkMode {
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

/// A communicator's view of the shared links.
pub(crate) struct SharedState {
    pub(crate) links: Arc<dyn Multiplexer>,
    pub(crate) communicator: u64,
    /// Each rank's rank in the job.
    pub(crate) ranks: Arc<[u32]>,
    /// The peers whose mode is not [`LinkMode::Shared`].
    pub(crate) modes: BTreeMap<usize, LinkMode>,
    /// What was sent to each peer over private links that have been dropped.
    pub(crate) past_traffic: BTreeMap<usize, Traffic>,
}

impl SharedState {
    pub(crate) fn mode(&self, peer: usize) -> LinkMode {
        self.modes.get(&peer).copied().unwrap_or_default()
    }

    pub(crate) fn substream(&self, peer: usize, class: LinkClass) -> SubstreamId {
        SubstreamId { communicator: self.communicator, peer: self.ranks[peer] as usize, class }
    }

    /// The link to `peer` in its present mode, around a `private` link that may be pending.
    pub(crate) fn link(&self, peer: usize, class: LinkClass, private: Link) -> Link {
        match self.mode(peer) {
            LinkMode::Private => private,
            mode => Link::Shared(Box::new(SubstreamEnd {
                private,
                mode,
                links: self.links.clone(),
                id: self.substream(peer, class),
                current: None,
                frames_left: 0,
                load: 0,
                busy_threshold: BUSY_THRESHOLD,
                switch_reason: None,
            })),
        }
    }
}

/// Why a substream wants a private link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SwitchReason {
    /// The substream has sent a great deal.
    Busy,
    /// The shared link is broken, so neither rank may refuse.
    Broken,
}

/// A communicator's end of a substream.
pub struct SubstreamEnd {
    /// Pending, unless the mode is private or releasing.
    pub(super) private: Link,
    pub(crate) mode: LinkMode,
    links: Arc<dyn Multiplexer>,
    id: SubstreamId,
    /// The frame that is being consumed, and how many of its bytes have been.
    current: Option<(QueuedFrame, usize)>,
    /// In private mode, the unconsumed frames that the peer sent before it switched.
    pub(crate) frames_left: u64,
    /// The cost of the frames sent since the last request for a private link.
    load: u64,
    busy_threshold: u64,
    /// Set when the substream wants a private link. The engine takes it and asks the peer.
    pub(crate) switch_reason: Option<SwitchReason>,
}

impl SubstreamEnd {
    /// # Safety
    /// As for [`Link::send`].
    pub(super) unsafe fn send(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
        completion: &mut Completion,
    ) -> Result<Option<usize>, LinkError> {
        let sent = match self.mode {
            // SAFETY: the caller promises that the bytes are valid.
            LinkMode::Shared => unsafe { self.links.send(self.id, outgoing) },
            LinkMode::Private => {
                // SAFETY: the caller promises that the bytes are valid until `completion` is
                // complete.
                return unsafe { self.private.send(resources, outgoing, completion) };
            }
            LinkMode::Requested | LinkMode::Releasing => return Ok(None),
        };
        let Some(len) = self.unless_broken(resources, sent)? else { return Ok(None) };
        resources.progress_count += 1;
        self.load += cost(len);
        if self.load >= self.busy_threshold {
            self.load = 0;
            self.switch_reason = Some(SwitchReason::Busy);
            resources.needs_slow_path = true;
        }
        Ok(Some(len))
    }

    pub(super) fn is_complete(
        &mut self,
        resources: &mut LinkResources,
        completion: Completion,
    ) -> bool {
        self.private.is_complete(resources, completion)
    }

    /// A broken shared link is an error only once a frame is known to be lost with it.
    fn unless_broken<T>(
        &mut self,
        resources: &mut LinkResources,
        answer: Result<Option<T>, Broken>,
    ) -> Result<Option<T>, LinkError> {
        answer.or_else(|Broken(why)| match self.mode {
            LinkMode::Private => Err(LinkError::new(why)),
            LinkMode::Shared => {
                self.switch_reason = Some(SwitchReason::Broken);
                resources.needs_slow_path = true;
                Ok(None)
            }
            LinkMode::Requested | LinkMode::Releasing => Ok(None),
        })
    }

    pub(super) fn peek(
        &mut self,
        resources: &mut LinkResources,
    ) -> Result<Option<FrameInfo>, LinkError> {
        if self.current.is_none() && self.mode != LinkMode::Releasing {
            let next_frame = self.links.take(self.id);
            self.current = self.unless_broken(resources, next_frame)?.map(|frame| (frame, 0));
        }
        let head = |(frame, used): &(QueuedFrame, usize)| FrameInfo {
            match_info: frame.match_info,
            len: frame.len - used,
        };
        Ok(self.current.as_ref().map(head))
    }

    pub(super) fn view(&self) -> RawBuf {
        let (frame, used) = self.current.as_ref().expect("a frame was peeked");
        frame.bytes().skip(*used)
    }

    /// Consumes `len` bytes. Returns the private link once the substream has no more frames to
    /// read.
    pub(super) fn consume(&mut self, resources: &mut LinkResources, len: usize) -> Option<Link> {
        resources.progress_count += 1;
        self.current.as_mut()?.1 += len;
        let (frame, _) = self.current.take_if(|(frame, used)| *used == frame.len)?;
        self.links.release(self.id, frame);
        self.frames_left = self.frames_left.saturating_sub(1);
        self.finish_switch()
    }

    /// The private link, if the mode is private and the substream has no frames left.
    pub(crate) fn finish_switch(&mut self) -> Option<Link> {
        (self.mode == LinkMode::Private && self.frames_left == 0)
            .then(|| std::mem::replace(&mut self.private, Link::Pending))
    }

    /// Waits longer before asking again, since sends pause during each request.
    pub(crate) fn note_refusal(&mut self) {
        self.busy_threshold = (2 * self.busy_threshold).min(MAX_BUSY_THRESHOLD);
    }
}
