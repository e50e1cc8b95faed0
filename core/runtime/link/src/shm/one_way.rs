//! Speeds up small frames that go one way, with no reply between them.
//!
//! A slot's cache line crosses between the cores twice for each frame. Both crossings overlap with
//! other work if each end prefetches, but only while the sender is several frames ahead. A receiver
//! that has caught up polls the line that the sender is about to write, and then each frame waits
//! for both crossings.

use std::hint;

use super::{
    ring::Ring,
    segment::{SLOTS, SlotBody},
};
use crate::cpu;

/// After this many frames in a row, more are likely to follow.
const RUN: u32 = 4;

/// How many slots ahead each end prefetches.
const WRITE_AHEAD: u64 = 4;
const READ_AHEAD: u64 = 2;

/// A wait of at most this many polls means that the sender is sending as fast as it can.
const SHORT_WAIT: u32 = 32;

/// How long a receiver then lets the sender get ahead: about the time of four small calls.
const PAUSES: u32 = 20;

/// The recent pattern of a link's frames.
#[derive(Default)]
pub(super) struct Pattern {
    /// The frames sent since one was consumed, and the frames consumed since one was sent.
    sent: u32,
    consumed: u32,
    /// The polls that have found the ring empty since a frame was consumed.
    empty_polls: u32,
}

impl Pattern {
    #[inline(always)]
    pub(super) fn note_sent(&mut self, ring: &Ring<SlotBody, SLOTS>) {
        self.consumed = 0;
        self.sent = self.sent.saturating_add(1);
        if self.sent > RUN
            && let Some(slot) = ring.free_slot(WRITE_AHEAD)
        {
            cpu::prefetch_for_write(slot);
        }
    }

    #[inline(always)]
    pub(super) fn note_empty(&mut self) {
        self.empty_polls = self.empty_polls.saturating_add(1);
    }

    /// `was_in_slot` says whether the frame's payload was in its slot.
    #[inline(always)]
    pub(super) fn note_consumed(&mut self, ring: &Ring<SlotBody, SLOTS>, was_in_slot: bool) {
        let wait = std::mem::take(&mut self.empty_polls);
        self.sent = 0;
        self.consumed = self.consumed.saturating_add(1);
        if self.consumed <= RUN {
            // A reply is likely, and the peer is not yet polling for it. If this core owns the
            // slot's cache line by then, the line crosses between the cores once and not twice.
            cpu::prefetch_for_write(ring.next_slot());
        } else if wait == 0 {
            cpu::prefetch(ring.later_frame(READ_AHEAD));
        } else if was_in_slot && wait <= SHORT_WAIT {
            (0..PAUSES).for_each(|_| hint::spin_loop());
        }
    }
}
