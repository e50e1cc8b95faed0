//! The half of an engine's work that needs a clock: connecting, deadlines and stall detection.

use std::time::{Duration, Instant};

use oxccl_link::{SERVICE_EVERY, WakeSource};

use super::Engine;
use crate::{CommError, messages::EngineMsg, watchdog::StalledWait};

impl Engine {
    /// Passes to `found` what to sleep on, just after [`Self::poll`]. A control event also ends a
    /// sleep, through the [waker](crate::ControlEndpoint::wake_with).
    ///
    /// Returns the longest sleep after which deadlines are still kept. Returns none if some
    /// progress would show on no source, so that the engine must be polled often.
    pub fn wake_sources(&mut self, found: &mut dyn FnMut(WakeSource)) -> Option<Duration> {
        let links = &mut self.context.links;
        let mut is_all =
            self.connector.wake_sources(links, found) && !links.resources.needs_service;
        if let Some(shared) = links.shared_in_use() {
            is_all &= shared.wake_sources(found);
        }
        let is_polled = self.proxy_has_work() || self.pending_failure.is_some();
        (is_all && !is_polled).then(|| self.watchdog.longest_sleep(self.context.comm.timeout))
    }

    /// Makes and repairs links, checks deadlines, and compares calls with peers. Returns whether
    /// anything progressed. Call it whenever polling has stalled, and before sleeping.
    pub fn tick(&mut self, now: Instant) -> bool {
        let before = self.context.links.resources.progress_count;
        self.watchdog.timestamp_death(now);
        if self.is_healthy() {
            self.poll_links(now);
            self.time_waits(now);
            self.watchdog.poll_status_query(&self.context, &self.control.recorder, now);
        }
        let had_failed = self.failure.is_some();
        if self.pending_failure.is_some() {
            self.resolve_pending_failure(now);
        } else if !had_failed
            && self.context.links.resources.progress_count == before
            && let Err(failure) = self.check_stalls(now)
            // A rank that left without making this call may have made another instead.
            && !self.compare_with_departed(failure.rank, self.control.recorder.history.latest())
        {
            self.fail(failure);
        }
        self.failure.is_some() != had_failed
            || self.context.links.resources.progress_count != before
    }

    /// The death that will fail the next call that stalls. Asking fails nothing, since the dead
    /// rank may have done its part in all the remaining calls.
    pub fn death(&mut self, now: Instant) -> Option<CommError> {
        // The death may have been reported in the poll that ended a call, and so have no time yet.
        self.watchdog.timestamp_death(now);
        self.watchdog.death_grace_expired(now).then(|| self.watchdog.death(&*self.context.oob))?
    }

    fn poll_links(&mut self, now: Instant) {
        // What moves on shared links may be another communicator's, and so is not progress here.
        self.context.links.shared_in_use().map(|shared| shared.poll(now));
        let is_due = self.next_service.is_none_or(|next| now >= next);
        if !(is_due || self.context.links.resources.needs_service || self.connector.is_connecting())
        {
            return;
        }
        self.next_service = Some(now + SERVICE_EVERY);
        let is_gone = |peer| self.watchdog.is_gone(peer);
        if let Err((peer, error)) = self.connector.poll(&mut self.context, now, is_gone) {
            self.link_failed(peer, error);
        }
    }

    /// Has the watchdog check each call that is waiting: the proxy's, the collective and each
    /// transfer.
    fn check_stalls(&mut self, now: Instant) -> Result<(), CommError> {
        self.check_proxy_stall(now)?;
        let timeout = self.context.comm.timeout;
        let recorder = &self.control.recorder;
        if let Some((run, schedule)) = self.collectives.running() {
            let stall = &mut self.collective_stall;
            if self.watchdog.is_due(
                (None, stall, self.collective_progress_count),
                timeout,
                recorder,
                now,
            ) {
                let what = schedule.description.numbered(run.sequence);
                let sequence = Some(run.sequence);
                let mut links = Vec::new();
                run.for_each_awaited(schedule, &mut self.context.links, |_, link, receives| {
                    links.push((link, receives))
                });
                let wait =
                    StalledWait { waiter: None, stall, is_awaited: true, what, sequence, links };
                self.watchdog.check_stall(wait, &mut self.context, recorder, now)?;
            }
        }
        for match_queue in self.tagged.active() {
            let Some((tag, sends)) = match_queue.oldest() else { continue };
            let waiter = Some(match_queue.link);
            let is_awaited = !match_queue.awaited.is_empty();
            let stall = &mut match_queue.stall;
            let timeout = timeout.filter(|_| is_awaited);
            // A completed collective shows that the peer is at work, and that the message may not
            // be due yet.
            let progress_count = match_queue.progress_count + self.collectives.completed();
            if self.watchdog.is_due((waiter, stall, progress_count), timeout, recorder, now) {
                let what = format!("a {} with tag {tag}", if sends { "send" } else { "receive" });
                let links = vec![(match_queue.link, !sends)];
                let wait = StalledWait { waiter, stall, is_awaited, what, sequence: None, links };
                self.watchdog.check_stall(wait, &mut self.context, recorder, now)?;
            }
        }
        Ok(())
    }

    /// The peers that may not yet have received something that this rank sent over a network.
    /// Dropping the engine before there are none could lose that data.
    pub fn undrained(&mut self) -> Vec<usize> {
        let mut peers = self.context.links.undrained();
        peers.retain(|&peer| !self.watchdog.has_stopped_receiving(peer));
        peers
    }

    /// Tells every peer on a network that this rank will make no more calls, and asks what it has
    /// received. It may be repeated.
    pub fn send_closing(&mut self) {
        let receives = |peer| !self.watchdog.has_stopped_receiving(peer);
        let peers = self.context.links.confirm_delivery(receives);
        for peer in peers.into_iter().filter(|&peer| !self.watchdog.is_gone(peer)) {
            let closing = EngineMsg::Closing(self.context.links.class_counts(peer));
            self.context.send(peer, &closing);
        }
    }
}
