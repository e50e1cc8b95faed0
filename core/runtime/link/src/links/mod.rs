//! A link of any kind, and a communicator's table of links.
//!
//! A link is either *private* to one communicator and class, or a *substream* on a link that all of
//! a rank's communicators [share](crate::SharedLinks).

mod substream;
mod switch;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use substream::{Broken, QueuedFrame, SubstreamId, cost};
pub use substream::{LinkMode, Multiplexer, SwitchReason};
pub use table::{ClassCounts, LinkEntry, Links, SERVICE_EVERY};

use self::substream::SubstreamEnd;
use crate::{
    Completion, Counts, FrameInfo, LinkError, LinkReport, LinkResources, Outgoing, RawBuf,
    net::NetLink, shm::ShmLink,
};

/// Carries ordered frames in both directions between two ranks.
pub enum Link {
    /// Not made yet: it sends nothing and receives nothing.
    Pending,
    /// Private, through shared memory.
    Shm(Box<ShmLink>),
    /// Private, over a network.
    Net(Box<NetLink>),
    /// A substream on a shared link.
    Shared(Box<SubstreamEnd>),
}

/// The methods that a small call inlines handle only a private link in shared memory, and call an
/// `_outlined` function for any other kind. Matching all four kinds inline made an 8-byte reduction
/// about 5% slower.
impl Link {
    /// Sends as many of the leading bytes as fit in one frame or batch. Returns how many, or `None`
    /// if there is no room. With `Protocol::SIMPLE`, up to 4 KiB is never split.
    ///
    /// # Safety
    /// The bytes must stay valid and unchanged until `completion` is complete or the link is
    /// dropped.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
        completion: &mut Completion,
    ) -> Result<Option<usize>, LinkError> {
        match self {
            // SAFETY: the caller promises that the bytes are valid until `completion` is complete.
            Self::Shm(link) => unsafe { link.send(resources, outgoing, completion) },
            // SAFETY: the caller promises that the bytes are valid until `completion` is complete.
            _ => unsafe { self.send_outlined(resources, outgoing, completion) },
        }
    }

    /// # Safety
    /// As for [`Self::send`].
    #[inline(never)]
    unsafe fn send_outlined(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
        completion: &mut Completion,
    ) -> Result<Option<usize>, LinkError> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            // SAFETY: the caller promises that the bytes are valid until `completion` is complete.
            Self::Net(link) => unsafe { link.send(resources, outgoing, completion) },
            // SAFETY: the caller promises that the bytes are valid until `completion` is complete.
            Self::Shared(link) => unsafe { link.send(resources, outgoing, completion) },
        }
    }

    /// Progresses the sends, and returns whether `completion` is complete.
    #[inline]
    pub fn is_complete(&mut self, resources: &mut LinkResources, completion: Completion) -> bool {
        match self {
            _ if completion == Completion::DONE => true,
            Self::Pending => false,
            Self::Shm(link) => link.is_complete(resources, completion),
            Self::Net(link) => link.is_complete(resources, completion),
            Self::Shared(link) => link.is_complete(resources, completion),
        }
    }

    /// The next frame, once it has begun to arrive.
    #[inline(always)]
    pub fn peek(&mut self, resources: &mut LinkResources) -> Result<Option<FrameInfo>, LinkError> {
        match self {
            Self::Shm(link) => link.peek(resources),
            _ => self.peek_outlined(resources),
        }
    }

    #[inline(never)]
    fn peek_outlined(
        &mut self,
        resources: &mut LinkResources,
    ) -> Result<Option<FrameInfo>, LinkError> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            Self::Net(link) => link.peek(resources),
            Self::Shared(link) => link.peek(resources),
        }
    }

    /// After a peek, the frame's next bytes in place. They are whole granules if the sender kept to
    /// granules, and they stay valid until they are consumed.
    #[inline(always)]
    pub fn view(
        &mut self,
        resources: &mut LinkResources,
        granule: usize,
    ) -> Result<Option<RawBuf>, LinkError> {
        match self {
            Self::Shm(link) => link.view(resources, granule).map(Some),
            _ => self.view_outlined(resources),
        }
    }

    #[inline(never)]
    fn view_outlined(
        &mut self,
        resources: &mut LinkResources,
    ) -> Result<Option<RawBuf>, LinkError> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            Self::Net(link) => link.view(resources),
            Self::Shared(link) => Ok(Some(link.view())),
        }
    }

    /// Consumes `len` of the bytes that were viewed.
    #[inline(always)]
    pub fn consume(&mut self, resources: &mut LinkResources, len: usize) -> Result<(), LinkError> {
        match self {
            Self::Shm(link) => link.consume(resources, len)?,
            _ => self.consume_outlined(resources, len),
        }
        Ok(())
    }

    #[inline(never)]
    fn consume_outlined(&mut self, resources: &mut LinkResources, len: usize) {
        match self {
            Self::Pending | Self::Shm(_) => {}
            Self::Net(link) => link.consume(resources, len),
            Self::Shared(link) => {
                if let Some(private) = link.consume(resources, len) {
                    *self = private;
                }
            }
        }
    }

    /// After a peek, moves some of the frame's bytes to `target` and consumes them. It must then be
    /// called again, with the target moved on by the number returned, until the frame is used up.
    ///
    /// # Safety
    /// Each byte of `target` must stay valid and unused until it has been consumed or the link is
    /// dropped.
    #[inline(always)]
    pub unsafe fn read(
        &mut self,
        resources: &mut LinkResources,
        target: RawBuf,
    ) -> Result<Option<usize>, LinkError> {
        match self {
            // SAFETY: the caller promises that the target stays valid.
            Self::Shm(link) => unsafe { link.read::<false>(resources, target) }.map(Some),
            // SAFETY: the caller promises that the target stays valid.
            _ => unsafe { self.read_outlined(resources, target) },
        }
    }

    /// # Safety
    /// As for [`Self::read`].
    #[inline(never)]
    unsafe fn read_outlined(
        &mut self,
        resources: &mut LinkResources,
        target: RawBuf,
    ) -> Result<Option<usize>, LinkError> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            // SAFETY: the caller promises that the target stays valid.
            Self::Net(link) => unsafe { link.read(resources, target) },
            Self::Shared(link) => {
                let source = link.view();
                // SAFETY: the frame's buffer is the link's own, and the caller promises that the
                // target is valid.
                unsafe { target.copy_from(source) };
                self.consume_outlined(resources, source.size());
                Ok(Some(source.size()))
            }
        }
    }

    /// The link, if it is private and through shared memory.
    #[inline(always)]
    pub(crate) fn as_shm(&mut self) -> Option<&mut ShmLink> {
        if let Self::Shm(link) = self { Some(link) } else { None }
    }

    pub(crate) fn as_shared(&mut self) -> Option<&mut SubstreamEnd> {
        if let Self::Shared(link) = self { Some(link) } else { None }
    }

    /// The link itself or, for a substream, the private link that it is switching to or from.
    pub(crate) fn private(&mut self) -> &mut Self {
        if let Self::Shared(link) = self { &mut link.private } else { self }
    }

    /// The private link, if it is over a network.
    pub(crate) fn as_net(&mut self) -> Option<&mut NetLink> {
        if let Self::Net(link) = self.private() { Some(link) } else { None }
    }

    /// Whether the link is private, or about to be, over a network that may register memory.
    pub fn may_register(&mut self, resources: &LinkResources) -> bool {
        self.as_net().is_some_and(|link| link.may_register(resources))
    }

    /// Whether the link is made, and has connections if it needs any.
    pub(crate) fn is_connected(&self) -> bool {
        match self {
            Self::Pending | Self::Shared(_) => false,
            Self::Shm(_) => true,
            Self::Net(link) => link.is_connected(),
        }
    }

    /// How many frames a private link has sent and consumed, unless it holds an unconsumed frame
    /// that those counts do not show.
    pub(crate) fn counts(&self, resources: &LinkResources) -> Option<Counts> {
        match self {
            Self::Pending => {
                Some(Counts { sent: resources.initial_count, received: resources.initial_count })
            }
            Self::Shm(link) => Some(link.counts()),
            Self::Net(link) => (!link.has_batch()).then(|| link.counts()),
            Self::Shared(_) => None,
        }
    }

    /// Drops a private link on which both ranks have consumed every frame and will send no more.
    pub(crate) fn release(&mut self, resources: &mut LinkResources) {
        match std::mem::replace(self, Self::Pending) {
            Self::Shm(link) => link.release(resources),
            Self::Net(mut link) => {
                link.acknowledge(resources, link.frames_sent());
                link.disconnect(resources);
            }
            Self::Pending | Self::Shared(_) => {}
        }
    }

    /// Adds the plugin of a private link, and what it has sent, to `report`.
    pub(crate) fn report(&self, report: &mut LinkReport) {
        match self {
            Self::Shm(link) => link.report(report),
            Self::Net(link) => link.report(report),
            Self::Pending | Self::Shared(_) => {}
        }
    }
}
