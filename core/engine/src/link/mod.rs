//! Links: an ordered stream of frames each way between two ranks, over any transport.
//!
//! A sender offers bytes, and the link takes as many as suit it and picks how they travel. A
//! receiver peeks at the next frame's label, then either reads it into place or views it where it
//! lies. Nothing here waits.
//!
//! A link is *private* to one communicator and lane, or else it is a stream on a link that all of a
//! rank's communicators [share](crate::shared).

mod device;
mod lease;
mod memory;
mod net;
mod shared;
mod shm;
mod table;

use std::sync::Arc;

pub use device::DeviceRange;
pub use lease::Lease;
pub(crate) use memory::{Bytes, check_mapping};
#[cfg(any(fuzzing, test))]
pub use net::fuzz_net_message;
pub(crate) use net::{Counts, Demands, NetLink, Rail, Tried, Way, Wires, host};
use oxccl_limits::Limit;
use serde::{Deserialize, Serialize};
pub(crate) use shared::{Mode, Need, SharedLink, Sharing};
#[cfg(any(fuzzing, test))]
pub use shm::fuzz_shm_frame;
pub(crate) use shm::{Access, Pool, Segment, ShmLink};
pub use shm::{ArmedDoorbell, Doorbell};
pub(crate) use table::{Links, Route, SERVICE_EVERY};

use crate::{Parts, allocations::Snapshot, frame::Label};

/// Collectives and tagged messages have a link or a pipe each, so that neither queues behind the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    /// For collectives.
    Collective,
    /// For sends and receives.
    Tagged,
}

impl Lane {
    /// Both.
    pub const ALL: [Self; 2] = [Self::Collective, Self::Tagged];
}

/// How a call uses a link, which decides the fastest way through shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Flow {
    /// Both ranks are busy sending.
    #[default]
    Exchange,
    /// Nothing comes back, and the sender has time to copy.
    OneWay,
    /// Nothing comes back, and the sender has other work, so the receiver had better fetch it.
    Fetched,
    /// The sender may give up at any time, so the link must copy the bytes before it returns. If
    /// more follows at once, a network may send both frames together.
    Copied { more_follows: bool },
}

/// The largest frame that a network link copies, so that its send need not wait for an
/// acknowledgement.
pub(crate) const LARGEST_COPIED: usize = 128 << 10;

/// Bytes to send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outgoing {
    pub(crate) label: Label,
    pub(crate) address: *const u8,
    pub(crate) len: usize,
    pub(crate) protocol: oxccl_abi::Protocol,
    /// Frames hold a whole number of these.
    pub(crate) granule: usize,
    /// The size of the whole message.
    pub(crate) whole: usize,
    pub(crate) flow: Flow,
    /// Whether the call itself wrote the bytes, as the next call is likely to again.
    pub(crate) is_result: bool,
}

/// The most of `len` that is a whole number of granules and no more than `room`.
#[inline]
pub(crate) fn fitting(len: usize, room: usize, granule: usize) -> usize {
    if len <= room { len } else { room - room % granule }
}

/// What must happen on a link before the bytes that were offered may change, and the sender may
/// stop polling: so many frames handed to the network, and so many taken by the peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Due {
    pub(crate) flushed: u64,
    pub(crate) taken: u64,
}

/// The next frame, or several that have one label and are taken as one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head {
    pub(crate) label: Label,
    /// Its bytes that are not yet consumed.
    pub(crate) len: usize,
}

/// Why a link can go no further.
#[derive(Debug)]
pub(crate) struct Fault(Box<Cause>);

#[derive(Debug)]
pub(crate) enum Cause {
    /// The link is at fault, or the peer is.
    Link(String),
    /// This rank met a limit. The text is what it could not do, as in "allocate 8 bytes".
    Exhausted(String, Limit),
}

impl Fault {
    #[cold]
    pub(crate) fn new(reason: impl std::fmt::Display) -> Self {
        Self(Box::new(Cause::Link(reason.to_string())))
    }

    #[cold]
    pub(crate) fn exhausted(action: impl std::fmt::Display, limit: Limit) -> Self {
        Self(Box::new(Cause::Exhausted(action.to_string(), limit)))
    }

    #[cold]
    pub(crate) fn unreadable_letters() -> Self {
        Self::new("letters came unreadable, too long or too many")
    }

    pub(crate) fn into_cause(self) -> Cause {
        *self.0
    }

    /// A frame of `len` bytes that came over `plugin` does not match its checksum.
    #[cold]
    fn corrupted(plugin: &str, len: usize) -> Self {
        Self::new(format!(
            "a frame of {len} bytes was corrupted on its way over {plugin} to the first of them, \
             and fails its checksum. Check the memory, adapters and cables between them"
        ))
    }
}

/// Bytes that a rank has sent to a peer, by how they went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Copied through shared memory.
    pub staged: u64,
    /// Read by the peer straight from this rank's private memory.
    pub read: u64,
    /// Used by the peer where they lay, in a shared buffer.
    pub mapped: u64,
    /// Sent over a network.
    pub network: u64,
    /// Of those sent over a network, the bytes that it took straight from a device's memory.
    pub device: u64,
}

/// How a rank is linked to one peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkReport {
    /// The peer.
    pub peer: usize,
    /// The plugin whose memory or network carries the link.
    pub plugin: String,
    /// What this rank has sent over it.
    pub sent: Traffic,
}

/// What an engine's links share.
pub(crate) struct Commons {
    pub(crate) communicator: u32,
    pub(crate) parts: Arc<Parts>,
    pub(crate) pool: Pool,
    pub(crate) blocks: memory::Blocks,
    pub(crate) allocations: Snapshot,
    devices: device::DeviceRanges,
    /// What a new link's counts start at.
    pub(crate) origin: u64,
    /// Whether some network link has work that no call will poll it for.
    pub(crate) unsettled: bool,
    /// Whether the engine has something rare to see to after this poll, such as a link to make.
    pub(crate) needs_upkeep: bool,
    /// Counts frames that have moved, so that a caller can tell progress from none.
    pub(crate) moves: u64,
}

pub(crate) enum Link {
    /// Not made yet: it takes nothing and gives nothing.
    Pending,
    Shm(Box<ShmLink>),
    Net(Box<NetLink>),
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
    pub(crate) unsafe fn send(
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
    pub(crate) fn has_met(&mut self, commons: &mut Commons, due: Due) -> bool {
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
    pub(crate) fn peek(&mut self, commons: &mut Commons) -> Result<Option<Head>, Fault> {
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

    /// After a peek, where the frame's next bytes can be read, and how many: whole granules, if
    /// the sender kept to them. They stay there until they are consumed.
    #[inline(always)]
    pub(crate) fn view(
        &mut self,
        commons: &mut Commons,
        granule: usize,
    ) -> Result<Option<(*const u8, usize)>, Fault> {
        match self {
            Self::Shm(link) => link.view(commons, granule).map(Some),
            _ => self.view_elsewhere(commons),
        }
    }

    #[inline(never)]
    fn view_elsewhere(
        &mut self,
        commons: &mut Commons,
    ) -> Result<Option<(*const u8, usize)>, Fault> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            Self::Net(link) => link.view(commons),
            Self::Shared(link) => Ok(Some(link.view())),
        }
    }

    /// Passes over `len` of the bytes that were viewed.
    #[inline(always)]
    pub(crate) fn consume(&mut self, commons: &mut Commons, len: usize) -> Result<(), Fault> {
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
    /// `target` must have room for the rest of the frame, and each byte stay valid and unused until
    /// it has been consumed or the link is dropped.
    #[inline(always)]
    pub(crate) unsafe fn read(
        &mut self,
        commons: &mut Commons,
        target: *mut u8,
    ) -> Result<Option<usize>, Fault> {
        match self {
            // SAFETY: the caller promises room for the rest of the frame, for as long as it takes.
            Self::Shm(link) => unsafe { link.read::<false>(commons, target) }.map(Some),
            // SAFETY: the caller promises room for the rest of the frame, for as long as it takes.
            _ => unsafe { self.read_elsewhere(commons, target) },
        }
    }

    /// # Safety
    /// As for [`Self::read`].
    #[inline(never)]
    unsafe fn read_elsewhere(
        &mut self,
        commons: &mut Commons,
        target: *mut u8,
    ) -> Result<Option<usize>, Fault> {
        match self {
            Self::Pending | Self::Shm(_) => Ok(None),
            // SAFETY: the caller promises room for the rest of the frame, for as long as it takes.
            Self::Net(link) => unsafe { link.read(commons, target) },
            Self::Shared(link) => {
                // SAFETY: the caller promises room for the rest of the frame.
                let len = unsafe { link.copy_to(target) };
                self.consume_elsewhere(commons, len);
                Ok(Some(len))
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
