//! Frames: what a sender gives a link, and the header that goes in front of each frame.

use bytemuck::{Pod, Zeroable};
use oxccl_abi::{BUFFERED_BYTES, Protocol};
use serde::{Deserialize, Serialize};

use crate::RawBuf;

/// The largest element that can be reduced. A link that is short of room falls back to frames of
/// this size, and a reduction needs whole elements.
pub const MAX_REDUCED_ELEMENT: usize = BUFFERED_BYTES;

/// A constant in every header. Freed memory reads as zero, so it cannot pass for a header.
const HEADER_MAGIC: u16 = 1;

/// The checksum of a frame, with `OXCCL_CHECKSUM=1`.
pub(crate) fn checksum(header: &[u8], payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(header);
    hasher.update(payload);
    hasher.finalize()
}

/// What the receiver matches a frame against. A link carries it without interpreting it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MatchInfo {
    /// The kind of frame. It is below 256, and kinds from 128 up belong to the shared link. In a
    /// collective, it is the class of the elements if the call has a label, and otherwise 0.
    ///
    /// As a `u8` it would leave padding in the struct, and copying that padding cost a small call
    /// 15% of its time.
    pub kind: u64,
    /// The number of the call, or of the tagged message.
    pub sequence: u64,
    /// A hash of the arguments on which the two ranks must agree. In a collective it is the step
    /// signature, which also covers the step's size and position.
    pub signature: u64,
}

/// What a link carries. Collectives and tagged messages each have their own link or device FIFO, so
/// that neither queues behind the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LinkClass {
    /// For collectives.
    Collective,
    /// For sends and receives.
    Tagged,
}

impl LinkClass {
    /// Both classes.
    pub const ALL: [Self; 2] = [Self::Collective, Self::Tagged];
}

/// How a call uses a link, which decides the fastest way to send through shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SendPattern {
    /// Both ranks are busy sending.
    #[default]
    Exchange,
    /// Nothing comes back, and the sender has time to copy.
    OneWay,
    /// Nothing comes back, and the sender has other work, so the receiver should do the copy.
    SenderBusy,
    /// The sender may abort at any time, so the link must copy the bytes before it returns.
    MustCopy {
        /// Whether more follows at once, so that a network may send both frames together.
        more_follows: bool,
    },
}

/// The largest frame that a network link copies, so that its send need not wait for an
/// acknowledgement.
pub(crate) const MAX_COPIED: usize = 128 << 10;

/// Bytes to send.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// The match information of every frame that carries the bytes.
    pub match_info: MatchInfo,
    /// The bytes.
    pub bytes: RawBuf,
    /// What limits the size of a frame.
    pub protocol: Protocol,
    /// Each frame holds a whole number of granules of this many bytes.
    pub granule: usize,
    /// The size of the whole step or tagged message, of which `bytes` may be one chunk.
    pub total_bytes: usize,
    /// How the call uses the link.
    pub pattern: SendPattern,
    /// Whether the call itself wrote the bytes, as the next call is likely to again.
    pub is_result: bool,
    /// Whether the peer may write the same bytes of its reply into memory that it was granted.
    pub is_granting: bool,
}

impl Outgoing {
    /// A whole message that may be cut anywhere.
    pub fn new(match_info: MatchInfo, bytes: RawBuf, pattern: SendPattern) -> Self {
        let protocol = Protocol::SIMPLE;
        let total_bytes = bytes.size();
        Self {
            match_info,
            bytes,
            protocol,
            granule: 1,
            total_bytes,
            pattern,
            is_result: false,
            is_granting: false,
        }
    }
}

/// Describes the next frame, or several frames that match alike and are consumed as one.
#[derive(Clone, Copy, Debug)]
pub struct FrameInfo {
    /// What the frame must match.
    pub match_info: MatchInfo,
    /// The bytes that are not yet consumed.
    pub len: usize,
}

/// The most of `len` that is a whole number of granules and no more than `room`.
#[inline]
pub(crate) fn fit_granules(len: usize, room: usize, granule: usize) -> usize {
    if len <= room { len } else { room - room % granule }
}

/// When a send is complete, so that its buffer may change and the sender may stop polling. It is
/// two frame counts: how many the link must have handed to the network, and how many the peer must
/// have consumed from shared memory, or acknowledged on a network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    pub(crate) flushed: u64,
    pub(crate) peer_consumed: u64,
}

impl Completion {
    /// The default: there is nothing to wait for, as after a send that was copied to shared memory.
    pub const DONE: Self = Self { flushed: 0, peer_consumed: 0 };
}

/// How many frames a link has sent, and how many have wholly arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

impl Counts {
    /// The counts at the other end, if no frame is in flight.
    pub fn reversed(self) -> Self {
        Self { sent: self.received, received: self.sent }
    }
}

/// A frame's header. It is half a cache line, so that a small payload shares the line.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(crate) struct Header {
    /// The frame's position on its link, from 1, wrapping.
    pub(crate) number: u32,
    pub(crate) len: u32,
    pub(crate) communicator: u32,
    pub(crate) magic: u16,
    /// Where the payload is. Each kind of link has its own values.
    pub(crate) payload_kind: u8,
    pub(crate) kind: u8,
    /// As in [`MatchInfo`]: the number of the call, or of the tagged message.
    pub(crate) sequence: u64,
    pub(crate) signature: u64,
}

impl Header {
    /// The header of the frame that follows `earlier` others.
    #[inline]
    pub(crate) fn new(
        communicator: u32,
        earlier: u64,
        match_info: MatchInfo,
        payload_kind: u8,
        len: usize,
    ) -> Self {
        let MatchInfo { kind, sequence, signature } = match_info;
        let number = Self::number_after(earlier);
        let len = len as u32;
        Self {
            number,
            len,
            communicator,
            magic: HEADER_MAGIC,
            payload_kind,
            kind: kind as u8,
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
        self.communicator == communicator && self.magic == HEADER_MAGIC
    }

    #[inline]
    pub(crate) fn match_info(&self) -> MatchInfo {
        MatchInfo { kind: self.kind.into(), sequence: self.sequence, signature: self.signature }
    }
}
