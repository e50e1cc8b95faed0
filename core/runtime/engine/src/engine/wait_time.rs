//! Measures how long an engine's calls wait for each peer.
//!
//! A wait *opens* at a tick, once nothing has moved for a moment, and marks the links that the calls
//! are waiting on. It *closes* in the poll that next moves something. So a call that never waits
//! that long reads no clock, and a thread may sleep through a wait of any length.

use std::time::{Duration, Instant};

use oxccl_link::{LinkClass, Links};

use super::Engine;

/// A shorter wait is not counted.
const SHORTEST_WAIT: Duration = Duration::from_micros(20);

/// How often a wait that goes on is added to the counters.
const REPORT_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct WaitClock {
    /// The engine's progress count, and when a tick first saw it.
    quiet_since: Option<(u64, Instant)>,
    pub(super) is_open: bool,
}

impl Engine {
    /// Opens a wait if that is due, or adds a long one to the counters.
    pub(super) fn time_waits(&mut self, now: Instant) {
        let progress_count = self.context.links.resources.progress_count;
        let quiet = self.wait_clock.quiet_since.filter(|quiet| quiet.0 == progress_count);
        let lasted = quiet.map(|quiet| now.saturating_duration_since(quiet.1));
        if lasted.is_none_or(|lasted| self.wait_clock.is_open && lasted >= REPORT_EVERY) {
            self.close_wait(now);
            let is_busy = self.collectives.is_busy() || self.tagged.is_busy();
            self.wait_clock.quiet_since = is_busy.then_some((progress_count, now));
        }
        if lasted >= Some(SHORTEST_WAIT) && !self.wait_clock.is_open {
            self.open_wait();
        }
    }

    fn open_wait(&mut self) {
        let links = &mut self.context.links;
        let mut is_open = false;
        let mut mark = |links: &mut Links, link: usize| {
            // Both links to a peer share one mark, so that the wait counts once.
            let first = links.find(links.entries[link].peer, LinkClass::Collective).unwrap_or(link);
            links.entries[first].is_awaited = true;
            is_open = true;
        };
        if let Some((run, schedule)) = self.collectives.running() {
            run.for_each_awaited(schedule, links, |links, link, _| mark(links, link));
        }
        // A receive may be posted long before its message is due, so it counts only while a caller
        // waits for it.
        for queue in self.tagged.active().filter(|queue| !queue.awaited.is_empty()) {
            mark(links, queue.link);
        }
        self.wait_clock.is_open = is_open;
        self.wait_clock.quiet_since.take_if(|_| !is_open);
    }

    /// Adds the open wait, if there is one, to the counter of each peer that it was for.
    #[inline(never)]
    pub(super) fn close_wait(&mut self, now: Instant) {
        let WaitClock { quiet_since: Some((_, since)), is_open: true } =
            std::mem::take(&mut self.wait_clock)
        else {
            return;
        };
        let entries = self.context.links.entries.iter_mut();
        let peers = entries.filter_map(|it| std::mem::take(&mut it.is_awaited).then_some(it.peer));
        self.control.recorder.add_wait(peers, now.saturating_duration_since(since));
    }
}
