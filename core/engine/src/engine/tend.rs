//! The slow half of an engine's work: whatever needs the time.

use std::time::{Duration, Instant};

use super::Engine;
use crate::{
    Failure,
    connect::Context,
    mail::{Letter, encode},
    watch::{Wait, tally},
};

/// How often network links that no call is polling are polled anyway.
const SERVICE_EVERY: Duration = Duration::from_micros(200);

/// How long a [`Doubt`](super::news::Doubt) waits for better news.
const DOUBT_LASTS: Duration = Duration::from_millis(500);

impl Engine {
    #[cold]
    pub(super) fn start_links(&mut self) {
        let mut context =
            Context { setup: &self.setup, courier: &*self.courier, links: &mut self.links };
        if let Err((peer, fault)) = self.connector.start(&mut context) {
            self.fault(peer, fault);
        }
    }

    /// Makes and mends links, keeps deadlines and compares calls with peers, and says whether
    /// anything moved. Call it whenever polling has stalled, and before sleeping.
    pub fn tend(&mut self, now: Instant) -> bool {
        let before = self.links.commons.moves;
        if self.is_sound() {
            self.tend_links(now);
        }
        let verdict = match &mut self.doubt {
            _ if self.failure.is_some() => Ok(()),
            None if self.links.commons.moves != before => Ok(()),
            None => self.judge(now),
            Some(doubt) => {
                let context =
                    Context { setup: &self.setup, courier: &*self.courier, links: &mut self.links };
                let is_over = now >= *doubt.since.get_or_insert(now) + DOUBT_LASTS;
                let death = self.watch.death_of(doubt.failure.rank, &context);
                death.or(is_over.then(|| doubt.failure.clone())).map_or(Ok(()), Err)
            }
        };
        verdict.map_err(|failure| self.fail(failure)).is_err() || self.links.commons.moves != before
    }

    fn tend_links(&mut self, now: Instant) {
        let is_due = self.next_service.is_none_or(|due| now >= due);
        if !(is_due || self.links.commons.unsettled || self.connector.is_dialling()) {
            return;
        }
        self.next_service = Some(now + SERVICE_EVERY);
        let serviced = self.links.service();
        let mut context =
            Context { setup: &self.setup, courier: &*self.courier, links: &mut self.links };
        let has_gone = |peer| self.watch.has_gone(peer);
        if let Err((peer, fault)) =
            serviced.and_then(|()| self.connector.tend(&mut context, now, has_gone))
        {
            self.fault(peer, fault);
        }
    }

    fn judge(&mut self, now: Instant) -> Result<(), Failure> {
        let mut context =
            Context { setup: &self.setup, courier: &*self.courier, links: &mut self.links };
        let timeout = self.setup.timeout;
        if let Some((run, program)) = self.collectives.running() {
            let stall = &mut self.collective_stall;
            let lasted = stall.lasted(self.collective_moves, now);
            if self.watch.is_due(stall, lasted, timeout) {
                let what = format!("call {}, {}", run.sequence, program.description);
                let links = run.awaited(program, context.links);
                let wait =
                    Wait { stall, lasted, what, timeout, sequence: Some(run.sequence), links };
                self.watch.judge(wait, &mut context, &self.mailbox, now)?;
            }
        }
        for conversation in self.tagged.active() {
            let Some((tag, sends)) = conversation.oldest() else { continue };
            let timeout = timeout.filter(|_| !conversation.awaited.is_empty());
            let stall = &mut conversation.stall;
            let lasted = stall.lasted(conversation.moves, now);
            if self.watch.is_due(stall, lasted, timeout) {
                let what = format!("a {} with tag {tag}", if sends { "send" } else { "receive" });
                let links = vec![(conversation.link, !sends)];
                self.watch.judge(
                    Wait { stall, lasted, what, timeout, sequence: None, links },
                    &mut context,
                    &self.mailbox,
                    now,
                )?;
            }
        }
        Ok(())
    }

    /// The peers that may yet need something that this rank sent over a network. Dropping the
    /// engine before there are none could lose it.
    pub fn undrained(&mut self) -> Vec<usize> {
        let routes =
            self.links.routes.iter_mut().filter(|r| !self.watch.has_stopped_receiving(r.peer));
        let waits = |route: &mut crate::link::Route| {
            route.link.as_net().is_some_and(|link| !link.is_acknowledged()).then_some(route.peer)
        };
        routes.filter_map(waits).collect()
    }

    /// Tells every peer on a network that this rank will make no more calls, and asks what it has
    /// received. It may be repeated.
    pub fn announce_closing(&mut self) {
        let routes = self.links.routes.iter_mut().filter(|route| !self.watch.has_gone(route.peer));
        let mut peers: Vec<usize> =
            routes.filter_map(|r| r.link.as_net().is_some().then_some(r.peer)).collect();
        peers.sort_unstable();
        peers.dedup();
        let mut context =
            Context { setup: &self.setup, courier: &*self.courier, links: &mut self.links };
        for peer in peers {
            self.courier.send(peer, encode(&Letter::Closing(tally(&mut context, peer))));
        }
    }
}
