//! One communicator's frames on a shared link, and the credit that bounds them.

use std::{collections::VecDeque, ops::RangeInclusive};

use oxccl_abi::BUFFERED_BYTES;

use crate::{
    frame::Label,
    link::{Bytes, Lane},
};

/// The most that a stream's frames may [`cost`] until the receiver returns credit for them.
const WINDOW: u64 = 512 << 10;

/// What a frame of `len` bytes takes of its stream's window. The fixed part keeps a sender from
/// running more than 128 calls ahead, which is well within what its history remembers.
pub(crate) fn cost(len: usize) -> u64 {
    (len + BUFFERED_BYTES) as u64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId {
    pub(crate) communicator: u64,
    /// The peer's rank in the job.
    pub(crate) peer: usize,
    pub(crate) lane: Lane,
}

impl StreamId {
    pub(super) fn all_of(communicator: u64) -> RangeInclusive<Self> {
        let first = Self { communicator, peer: 0, lane: Lane::Collective };
        first..=Self { communicator, peer: usize::MAX, lane: Lane::Tagged }
    }
}

/// A frame that has been taken off a shared link.
pub(crate) struct Frame {
    pub(crate) label: Label,
    pub(crate) len: usize,
    pub(crate) buffer: Bytes,
}

#[derive(Default)]
pub(super) struct Stream {
    /// Frames that have come and are not yet taken.
    pub(super) frames: VecDeque<Frame>,
    /// How many frames it has sent, and how many of the peer's it has released.
    pub(super) sent: u64,
    pub(super) released: u64,
    pub(super) bytes_sent: u64,
    /// How many frames the whole link had sent after this stream's last one.
    pub(super) link_position: u64,
    /// The cost of all frames sent, and how much of that the peer has credited.
    cost_sent: u64,
    cost_credited: u64,
    /// The cost of all frames that have come, of those released, and of those credited to the peer.
    cost_arrived: u64,
    cost_released: u64,
    cost_reported: u64,
}

impl Stream {
    pub(super) fn has_credit(&self, len: usize) -> bool {
        self.cost_sent + cost(len) <= self.cost_credited + WINDOW
    }

    pub(super) fn note_sent(&mut self, len: usize) {
        self.sent += 1;
        self.bytes_sent += len as u64;
        self.cost_sent += cost(len);
    }

    /// Takes the peer's word on the cost of all frames that it has released.
    pub(super) fn credit(&mut self, total: u64) {
        self.cost_credited = total.clamp(self.cost_credited, self.cost_sent);
    }

    /// Counts a frame that has come, and says whether its sender had credit for it.
    pub(super) fn note_arrived(&mut self, len: usize) -> bool {
        self.cost_arrived += cost(len);
        self.cost_arrived <= self.cost_reported + WINDOW
    }

    /// Counts a frame as consumed, and returns the total to credit the peer with, if that is due.
    /// An idle stream so keeps three quarters of its window, which is room for any frame.
    pub(super) fn note_released(&mut self, len: usize) -> Option<u64> {
        self.released += 1;
        self.cost_released += cost(len);
        (self.cost_released - self.cost_reported >= WINDOW / 4).then(|| {
            self.cost_reported = self.cost_released;
            self.cost_reported
        })
    }
}
