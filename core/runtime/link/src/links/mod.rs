//! A link of any kind, and a communicator's table of them.
//!
//! A link is *private* to one communicator and lane, or else it is a stream on a link that all of a
//! rank's communicators [share](crate::SharedLinks).

mod stream;
mod switch;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use stream::{Broken, Frame, StreamId, cost};
pub use stream::{Mode, Multiplexer, Need};
pub use table::{Links, Route, SERVICE_EVERY, Tally};

use self::stream::SharedLink;
use crate::{
    Commons, Counts, Due, Fault, Head, LinkReport, Outgoing, RawBuf, net::NetLink, shm::ShmLink,
};

/// An ordered stream of frames each way between two ranks.
pub enum Link {
    /// Not made yet: it takes nothing and gives nothing.
    Pending,
    /// Private, through shared memory.
    Shm(Box<ShmLink>),
    /// Private, over a network.
    Net(Box<NetLink>),
    /// A stream on a shared link.
    Shared(Box<SharedLink>),
}

/// The methods that a small call inlines handle only a private link in shared memory, and call an
/// `_elsewhere` function for any other. Matching all four kinds inline made an 8-byte reduction
/// about 5% slower.
impl Link {
    /// Sends a frame of some of the bytes, and returns how many, unless there is no room. The
    /// simple protocol sends all of them if they are few enough to be buffered.
    ///
    /// # Safety
    /// The bytes must stay valid and unchanged until `due` is met or the link is dropped.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        commons: &mut Commons,
        outgoing: &Outgoing,
        due: &mut Due,
    ) -> Result<Option<usize>, Fault> {
        match self {
            // SAFETY: the caller promises that the bytes are valid until `due` is met.
            Self::Shm(link) => unsafe { link.send(commons, outgoing, due) },
            // SAFETY: the caller promises that the bytes are valid until `due` is met.
            _ => unsafe { self.send_elsewhere(commons, outgoing, due) },
        }
    }

    /// # Safety
    /// As for [`Self::send`].
    #[inline(never)]
    unsafe fn send_elsewhere(
        &mut self,
        commons: &mut Commons,
        outgoing: &Outgoing,
        due: &mut Due,
    ) -> Result<Option<usize>, Fault> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            // SAFETY: the caller promises that the bytes are valid until `due` is met.
            Self::Net(link) => unsafe { link.send(commons, outgoing, due) },
            // SAFETY: the caller promises that the bytes are valid until `due` is met.
            Self::Shared(link) => unsafe { link.send(commons, outgoing, due) },
        }
    }

    /// Moves sends along, and says whether `due` is met.
    #[inline]
    pub fn has_met(&mut self, commons: &mut Commons, due: Due) -> bool {
        match self {
            _ if due == Due::default() => true,
            Self::Pending => false,
            Self::Shm(link) => link.has_met(commons, due),
            Self::Net(link) => link.has_met(commons, due),
            Self::Shared(link) => link.has_met(commons, due),
        }
    }

    /// The next frame, once it has begun to arrive.
    #[inline(always)]
    pub fn peek(&mut self, commons: &mut Commons) -> Result<Option<Head>, Fault> {
        match self {
            Self::Shm(link) => link.peek(commons),
            _ => self.peek_elsewhere(commons),
        }
    }

    #[inline(never)]
    fn peek_elsewhere(&mut self, commons: &mut Commons) -> Result<Option<Head>, Fault> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            Self::Net(link) => link.peek(commons),
            Self::Shared(link) => link.peek(commons),
        }
    }

    /// After a peek, the frame's next bytes where they lie: whole granules, if the
    /// sender kept to them. They stay there until they are consumed.
    #[inline(always)]
    pub fn view(&mut self, commons: &mut Commons, granule: usize) -> Result<Option<RawBuf>, Fault> {
        match self {
            Self::Shm(link) => link.view(commons, granule).map(Some),
            _ => self.view_elsewhere(commons),
        }
    }

    #[inline(never)]
    fn view_elsewhere(&mut self, commons: &mut Commons) -> Result<Option<RawBuf>, Fault> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            Self::Net(link) => link.view(commons),
            Self::Shared(link) => Ok(Some(link.view())),
        }
    }

    /// Passes over `len` of the bytes that were viewed.
    #[inline(always)]
    pub fn consume(&mut self, commons: &mut Commons, len: usize) -> Result<(), Fault> {
        match self {
            Self::Shm(link) => link.consume(commons, len)?,
            _ => self.consume_elsewhere(commons, len),
        }
        Ok(())
    }

    #[inline(never)]
    fn consume_elsewhere(&mut self, commons: &mut Commons, len: usize) {
        match self {
            Self::Pending | Self::Shm(_) => {}
            Self::Net(link) => link.consume(commons, len),
            Self::Shared(link) => {
                if let Some(private) = link.consume(commons, len) {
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
        commons: &mut Commons,
        target: RawBuf,
    ) -> Result<Option<usize>, Fault> {
        match self {
            // SAFETY: the caller promises that the target stays valid.
            Self::Shm(link) => unsafe { link.read::<false>(commons, target) }.map(Some),
            // SAFETY: the caller promises that the target stays valid.
            _ => unsafe { self.read_elsewhere(commons, target) },
        }
    }

    /// # Safety
    /// As for [`Self::read`].
    #[inline(never)]
    unsafe fn read_elsewhere(
        &mut self,
        commons: &mut Commons,
        target: RawBuf,
    ) -> Result<Option<usize>, Fault> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            // SAFETY: the caller promises that the target stays valid.
            Self::Net(link) => unsafe { link.read(commons, target) },
            Self::Shared(link) => {
                let source = link.view();
                // SAFETY: the frame's buffer is the link's own, and the caller promises that the target is valid.
                unsafe { target.copy_from(source) };
                self.consume_elsewhere(commons, source.size());
                Ok(Some(source.size()))
            }
        }
    }

    pub(crate) fn as_shared(&mut self) -> Option<&mut SharedLink> {
        if let Self::Shared(link) = self { Some(link) } else { None }
    }

    /// The link itself or, for a stream on a shared link, the private link that it moves to or from.
    pub(crate) fn private(&mut self) -> &mut Self {
        if let Self::Shared(link) = self { &mut link.private } else { self }
    }

    /// The private link, if it is over a network.
    pub(crate) fn as_net(&mut self) -> Option<&mut NetLink> {
        if let Self::Net(link) = self.private() { Some(link) } else { None }
    }

    /// Whether it is made, and has connections if it needs any.
    pub(crate) fn is_connected(&self) -> bool {
        match self {
            Self::Pending | Self::Shared(_) => false,
            Self::Shm(_) => true,
            Self::Net(link) => link.is_connected(),
        }
    }

    /// How many frames a private link has sent and consumed, unless it holds an unconsumed frame
    /// that those counts do not show.
    pub(crate) fn counts(&self, commons: &Commons) -> Option<Counts> {
        match self {
            Self::Pending => Some(Counts { sent: commons.origin, received: commons.origin }),
            Self::Shm(link) => Some(link.counts()),
            Self::Net(link) => (!link.has_train()).then(|| link.counts()),
            Self::Shared(_) => None,
        }
    }

    /// Drops a private link on which both ranks have consumed every frame and will send no more.
    pub(crate) fn release(&mut self, commons: &mut Commons) {
        match std::mem::replace(self, Self::Pending) {
            Self::Shm(link) => link.release(commons),
            Self::Net(mut link) => {
                link.acknowledge(commons, link.frames_sent());
                link.disconnect(commons);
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
