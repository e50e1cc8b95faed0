//! Notices connections that have died without an error at this end.
//!
//! While a call waits for a link on which nothing moves, the peer is asked for its counts. That has
//! it poll its own ends, which may show it an error. If it keeps answering that it has sent what has
//! not come, the connections are dead, or too slow to tell from dead.

use std::{
    mem,
    time::{Duration, Instant},
};

use crate::{Counts, net::NetLink};

/// How long a link stands still before each question.
const ASK_AFTER: Duration = Duration::from_millis(500);

/// How many such answers in a row condemn the connections: if there are other paths, and if not.
/// Each time doubles them, so that a link which is only slow gets through.
const ANSWERS: u32 = 3;
const ANSWERS_ON_THE_LAST_PATH: u32 = 20;

#[derive(Default)]
pub(super) struct Probe {
    progress: u64,
    frames_sent: u64,
    /// When a call was first seen waiting since the link last moved, or the peer last answered.
    since: Option<Instant>,
    is_asking: bool,
    bad_answers: u32,
    condemned: u32,
}

impl Probe {
    /// Starts afresh, on new connections.
    pub(super) fn reset(&mut self) {
        *self = Self { condemned: self.condemned, ..Self::default() };
    }

    /// Whether to ask the peer now.
    pub(super) fn is_due(&mut self, link: &mut NetLink, now: Instant) -> bool {
        let is_awaited = link.take_awaited();
        let has_progressed = self.progress != link.progress();
        if has_progressed {
            self.reset();
            self.progress = link.progress();
        }
        let has_sent = mem::replace(&mut self.frames_sent, link.frames_sent()) != self.frames_sent;
        // The wait that was noted may be over by now. Timing it would count the program's own time
        // between two calls as a stall.
        if has_progressed || has_sent {
            self.since = None;
            return false;
        }
        if !is_awaited || self.is_asking {
            return false;
        }
        self.is_asking = now >= *self.since.get_or_insert(now) + ASK_AFTER;
        self.is_asking
    }

    /// Takes the peer's answer, and returns the position of a rail if it condemns the connections.
    pub(super) fn hear(
        &mut self,
        link: &mut NetLink,
        peer: Counts,
        is_last: bool,
    ) -> Option<usize> {
        if !mem::take(&mut self.is_asking) || self.progress != link.progress() {
            return None;
        }
        let lagging = link.lagging_rail(peer);
        (self.since, self.bad_answers) = (None, lagging.map_or(0, |_| self.bad_answers + 1));
        let patience = if is_last { ANSWERS_ON_THE_LAST_PATH } else { ANSWERS };
        let rail = lagging.filter(|_| self.bad_answers >= patience << self.condemned.min(8))?;
        self.condemned += 1;
        Some(rail)
    }
}
