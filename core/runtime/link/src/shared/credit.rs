//! A substream's queue of received frames, and the credit that bounds the queue.

use std::collections::VecDeque;

use crate::links::{QueuedFrame, cost};

/// The most that a substream's frames may [`cost`] before the receiver returns credit for them.
const WINDOW: u64 = 512 << 10;

#[derive(Default)]
pub(super) struct Substream {
    /// Frames that have arrived and are not yet taken.
    pub(super) frames: VecDeque<QueuedFrame>,
    /// How many frames the substream has sent, and how many of the peer's it has released.
    pub(super) sent: u64,
    pub(super) released: u64,
    pub(super) bytes_sent: u64,
    /// How many frames the whole link had sent after this substream's last frame.
    pub(super) link_position: u64,
    /// The cost of all frames sent, and how much of that the peer has credited.
    cost_sent: u64,
    cost_credited: u64,
    /// The cost of all frames that have arrived, of those released, and of those credited to the
    /// peer.
    cost_arrived: u64,
    cost_released: u64,
    cost_reported: u64,
}

impl Substream {
    pub(super) fn has_credit(&self, len: usize) -> bool {
        self.cost_sent + cost(len) <= self.cost_credited + WINDOW
    }

    pub(super) fn note_sent(&mut self, len: usize) {
        self.sent += 1;
        self.bytes_sent += len as u64;
        self.cost_sent += cost(len);
    }

    /// Records the total cost of the frames that the peer has released.
    pub(super) fn credit(&mut self, total: u64) {
        self.cost_credited = total.clamp(self.cost_credited, self.cost_sent);
    }

    /// Counts a frame that has arrived, and returns whether its sender had credit for it.
    pub(super) fn note_arrived(&mut self, len: usize) -> bool {
        self.cost_arrived += cost(len);
        self.cost_arrived <= self.cost_reported + WINDOW
    }

    /// Counts a frame as consumed, and returns the total to credit the peer with, if that is due.
    /// So an idle substream keeps three quarters of its window, which is room for any frame.
    pub(super) fn note_released(&mut self, len: usize) -> Option<u64> {
        self.released += 1;
        self.cost_released += cost(len);
        (self.cost_released - self.cost_reported >= WINDOW / 4).then(|| {
            self.cost_reported = self.cost_released;
            self.cost_reported
        })
    }
}
