//! A stream's frames that wait to be taken, and the credit that bounds them.

use std::collections::VecDeque;

use crate::links::{Frame, cost};

/// The most that a stream's frames may [`cost`] until the receiver returns credit for them.
const WINDOW: u64 = 512 << 10;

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
