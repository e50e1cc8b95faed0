//! What goes in front of every piece of data on every link.

use bytemuck::{Pod, Zeroable};
use oxccl_abi::BUFFERED_BYTES;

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
pub(crate) struct Label {
    pub(crate) purpose: u8,
    /// The number of the call, or of the tagged message.
    pub(crate) sequence: u64,
    pub(crate) signature: u64,
}

impl Label {
    /// The label of every frame of a collective's step.
    #[inline]
    pub(crate) fn of_step(sequence: u64, signature: u64) -> Self {
        Self { purpose: 0, sequence, signature }
    }
}

/// What tells a step's frames from those of the call's other steps. A label carries it added to the
/// call's signature, so matching it costs nothing.
///
/// It holds the step's bytes in all rounds, which checks uneven counts, and the step's position
/// among those that use the link in its direction. Lags decide the order in which those steps take
/// turns, so wrong ones bring a frame to a step in another position. The round need not be there:
/// a link keeps the order of one step's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StepKey(u64);

impl StepKey {
    const BYTES_BITS: u32 = 44;

    pub(crate) fn new(position: usize, bytes: usize) -> Self {
        Self(((position as u64) << Self::BYTES_BITS).wrapping_add(bytes as u64))
    }

    /// The key in a step's `signature`, if the step is of a call with the signature `call`.
    pub(crate) fn within(signature: u64, call: u64) -> Self {
        Self(signature.wrapping_sub(call))
    }

    /// The step's signature in a call with the signature `call`.
    #[inline]
    pub(crate) fn signature(self, call: u64) -> u64 {
        call.wrapping_add(self.0)
    }

    pub(crate) fn position(self) -> u64 {
        self.0 >> Self::BYTES_BITS
    }

    pub(crate) fn bytes(self) -> u64 {
        self.0 & ((1 << Self::BYTES_BITS) - 1)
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
            purpose,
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
        Label { purpose: self.purpose, sequence: self.sequence, signature: self.signature }
    }
}
