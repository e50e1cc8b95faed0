//! The slow half of an engine's work: whatever needs the time.

use std::time::{Duration, Instant};

use oxccl_link::{SERVICE_EVERY, WakeSource};

use super::Engine;
use crate::{Failure, letter::Letter, watch::Wait};

impl Engine {
    /// Gives `found` what to sleep on, just after [`Self::poll`]. News also ends a sleep, through
    /// the [mailbox](crate::Mailbox::wake_with).
    ///
    /// It returns the longest sleep after which deadlines are still kept. There is none if some
    /// progress would show on no source, so that the engine must be polled often.
    pub fn wake_sources(&mut self, found: &mut dyn FnMut(WakeSource)) -> Option<Duration> {
        let links = &mut self.context.links;
        let mut is_all =
            self.connector.wake_sources(links, found) && !links.resources.needs_service;
        if let Some(shared) = links.shared_in_use() {
            is_all &= shared.wake_sources(found);
        }
        let is_polled = self.guest_has_work() || self.doubt.is_some();
        (is_all && !is_polled).then(|| self.watch.longest_sleep(self.context.comm.timeout))
    }

    /// Makes and mends links, keeps deadlines and compares calls with peers, and says whether
    /// anything moved. Call it whenever polling has stalled, and before sleeping.
    pub fn tend(&mut self, now: Instant) -> bool {
        let before = self.context.links.resources.progress_count;
        self.watch.date_death(now);
        if self.is_sound() {
            self.tend_links(now);
            self.watch.tend_roll_call(&self.context, &self.mailbox.diary, now);
        }
        let had_failed = self.failure.is_some();
        if self.doubt.is_some() {
            self.weigh_doubt(now);
        } else if !had_failed
            && self.context.links.resources.progress_count == before
            && let Err(failure) = self.judge(now)
            // A rank that left without making this call may have made another instead.
            && !self.compare_with_departed(failure.rank, self.mailbox.diary.history.latest())
        {
            self.fail(failure);
        }
        self.failure.is_some() != had_failed
            || self.context.links.resources.progress_count != before
    }

    /// The death that will fail the next call that stalls. Asking fails nothing, since the dead
    /// rank may have done its part in all the calls that are left.
    pub fn death(&mut self, now: Instant) -> Option<Failure> {
        // The news may have come in the poll that ended a call, after which nothing was tended.
        self.watch.date_death(now);
        self.watch.has_mourned(now).then(|| self.watch.death(&*self.context.oob))?
    }

    fn tend_links(&mut self, now: Instant) {
        // What moves on shared links may be another communicator's, and so is no progress here.
        self.context.links.shared_in_use().map(|shared| shared.poll(now));
        let is_due = self.next_service.is_none_or(|due| now >= due);
        if !(is_due || self.context.links.resources.needs_service || self.connector.is_connecting())
        {
            return;
        }
        self.next_service = Some(now + SERVICE_EVERY);
        let has_gone = |peer| self.watch.has_gone(peer);
        if let Err((peer, fault)) = self.connector.poll(&mut self.context, now, has_gone) {
            self.fault(peer, fault);
        }
    }

    fn judge(&mut self, now: Instant) -> Result<(), Failure> {
        self.judge_guest(now)?;
        let (timeout, diary) = (self.context.comm.timeout, &self.mailbox.diary);
        if let Some((run, program)) = self.collectives.running() {
            let stall = &mut self.collective_stall;
            if self.watch.is_due((None, stall, self.collective_moves), timeout, diary, now) {
                let (what, sequence) =
                    (program.description.numbered(run.sequence), Some(run.sequence));
                let links = run.awaited(program, &mut self.context.links);
                let wait = Wait { waiter: None, stall, is_awaited: true, what, sequence, links };
                self.watch.judge(wait, &mut self.context, diary, now)?;
            }
        }
        for conversation in self.tagged.active() {
            let Some((tag, sends)) = conversation.oldest() else { continue };
            let (waiter, is_awaited) = (Some(conversation.link), !conversation.awaited.is_empty());
            let (stall, timeout) = (&mut conversation.stall, timeout.filter(|_| is_awaited));
            if self.watch.is_due((waiter, stall, conversation.moves), timeout, diary, now) {
                let what = format!("a {} with tag {tag}", if sends { "send" } else { "receive" });
                let links = vec![(conversation.link, !sends)];
                let wait = Wait { waiter, stall, is_awaited, what, sequence: None, links };
                self.watch.judge(wait, &mut self.context, diary, now)?;
            }
        }
        Ok(())
    }

    /// The peers that may yet need something that this rank sent over a network. Dropping the
    /// engine before there are none could lose it.
    pub fn undrained(&mut self) -> Vec<usize> {
        let mut peers = self.context.links.undrained();
        peers.retain(|&peer| !self.watch.has_stopped_receiving(peer));
        peers
    }

    /// Tells every peer on a network that this rank will make no more calls, and asks what it has
    /// received. It may be repeated.
    pub fn announce_closing(&mut self) {
        let receives = |peer| !self.watch.has_stopped_receiving(peer);
        let peers = self.context.links.confirm_delivery(receives);
        for peer in peers.into_iter().filter(|&peer| !self.watch.has_gone(peer)) {
            let closing = Letter::Closing(self.context.links.class_counts(peer));
            self.context.send(peer, &closing);
        }
    }
}
