//! Frames: what a sender offers a link, and the header that goes in front of each.

use bytemuck::{Pod, Zeroable};
use oxccl_abi::{BUFFERED_BYTES, Protocol};
use serde::{Deserialize, Serialize};

use crate::RawBuf;

/// The largest element that can be reduced: a link that is short of room falls back to frames of
/// this size, and a reduction needs whole elements.
pub const LARGEST_REDUCED_ELEMENT: usize = BUFFERED_BYTES;

/// The epoch of a communicator that has not failed. Zero is what freed memory reads as.
const LIVE_EPOCH: u16 = 1;

/// The checksum of a frame, with `OXCCL_CHECKSUM=1`.
pub(crate) fn checksum(header: &[u8], payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(header);
    hasher.update(payload);
    hasher.finalize()
}

/// What a frame is for. A link carries it without looking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// The kind of frame. It is below 256, and those from 128 up are the shared link's own.
    ///
    /// As a byte it would leave padding, whose copying stalls a small call for 15% of its time.
    pub purpose: u64,
    /// The number of the call, or of the tagged message.
    pub sequence: u64,
    /// What the two ranks must agree on.
    pub signature: u64,
}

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
pub enum Flow {
    /// Both ranks are busy sending.
    #[default]
    Exchange,
    /// Nothing comes back, and the sender has time to copy.
    OneWay,
    /// Nothing comes back, and the sender has other work, so the receiver had better fetch it.
    Fetched,
    /// The sender may give up at any time, so the link must copy the bytes before it returns.
    Copied {
        /// Whether more follows at once, so that a network may send both frames together.
        more_follows: bool,
    },
}

/// The largest frame that a network link copies, so that its send need not wait for an
/// acknowledgement.
pub(crate) const LARGEST_COPIED: usize = 128 << 10;

/// Bytes to send.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// The label of their frames.
    pub label: Label,
    /// The bytes.
    pub bytes: RawBuf,
    /// What limits the size of a frame.
    pub protocol: Protocol,
    /// Frames hold a whole number of these.
    pub granule: usize,
    /// The size of the whole message.
    pub whole: usize,
    /// How the call uses the link.
    pub flow: Flow,
    /// Whether the call itself wrote the bytes, as the next call is likely to again.
    pub is_result: bool,
}

impl Outgoing {
    /// A whole message that may be cut anywhere.
    pub fn new(label: Label, bytes: RawBuf, flow: Flow) -> Self {
        let (protocol, whole) = (Protocol::SIMPLE, bytes.size());
        Self { label, bytes, protocol, granule: 1, whole, flow, is_result: false }
    }
}

/// The next frame, or several that have one label and are taken as one.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    /// Its label.
    pub label: Label,
    /// Its bytes that are not yet consumed.
    pub len: usize,
}

/// The most of `len` that is a whole number of granules and no more than `room`.
#[inline]
pub(crate) fn fitting(len: usize, room: usize, granule: usize) -> usize {
    if len <= room { len } else { room - room % granule }
}

/// What must happen on a link before the bytes that were offered may change, and the sender may
/// stop polling: so many frames handed to the network, and so many taken by the peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Due {
    pub(crate) flushed: u64,
    pub(crate) taken: u64,
}

/// How many frames a link has sent, and how many have wholly arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

impl Counts {
    /// The counts at the other end, if no frame is on its way.
    pub fn reversed(self) -> Self {
        Self { sent: self.received, received: self.sent }
    }
}

/// Half a cache line, so that a small payload shares the line.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(crate) struct Header {
    /// The frame's position on its link, from 1, wrapping.
    pub(crate) number: u32,
    pub(crate) len: u32,
    pub(crate) communicator: u32,
    pub(crate) epoch: u16,
    /// Where the payload is, in the link's own terms.
    pub(crate) carriage: u8,
    pub(crate) purpose: u8,
    pub(crate) sequence: u64,
    pub(crate) signature: u64,
}

impl Header {
    /// The header of the frame that follows `earlier` others.
    #[inline]
    pub(crate) fn new(
        communicator: u32,
        earlier: u64,
        label: Label,
        carriage: u8,
        len: usize,
    ) -> Self {
        let Label { purpose, sequence, signature } = label;
        let (number, len) = (Self::number_after(earlier), len as u32);
        Self {
            number,
            len,
            communicator,
            epoch: LIVE_EPOCH,
            carriage,
            purpose: purpose as u8,
            sequence,
            signature,
        }
    }

    #[inline]
    pub(crate) fn number_after(earlier: u64) -> u32 {
        (earlier as u32).wrapping_add(1)
    }

    #[inline]
    pub(crate) fn is_from(&self, communicator: u32) -> bool {
        self.communicator == communicator && self.epoch == LIVE_EPOCH
    }

    #[inline]
    pub(crate) fn label(&self) -> Label {
        Label { purpose: self.purpose.into(), sequence: self.sequence, signature: self.signature }
    }
}
