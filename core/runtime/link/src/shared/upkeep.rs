//! The slow work on shared links: making them, keeping them drained, and giving them up.

use std::{
    convert::Infallible,
    mem,
    time::{Duration, Instant},
};

use super::{mail::Letter, mux::Mux};
use crate::{
    Cause, Event, Fault, Lane, Link, Nobody, SERVICE_EVERY, WakeSource, links::StreamId,
    net::NetLink,
};

/// How long a link stays full before the peer is asked to drain it. The peer may be in no call, or
/// in a call that does not use the link.
const DRAIN_AFTER: Duration = Duration::from_millis(1);

/// How long a link outlasts the news of its peer's death.
const LAST_FRAMES: Duration = Duration::from_secs(1);

impl Mux {
    #[inline]
    pub(super) fn read_news(&mut self) {
        if self.mailbox.0.has_news() {
            self.mailbox.0.take().into_iter().for_each(|event| self.read_event(event));
        }
    }

    #[cold]
    fn read_event(&mut self, event: Event<Letter, Infallible>) {
        self.context.links.commons.moves += 1;
        match event {
            _ if self.is_closed => {}
            Event::Letter(from, letter) => {
                // A peer in shared memory sends with no further word, so the link must be polled.
                let index = self.link_to(from);
                _ = self.on_link(index, |mux| mux.read_letter(index, letter));
            }
            Event::Unreadable(from) => self.break_link(from, Fault::unreadable_letters()),
            Event::Gone(rank, death) => {
                self.gone.insert(rank);
                let link = self.context.links.find(rank, Lane::Collective);
                self.dying.extend(link.filter(|_| death.is_some()).map(|index| (index, None)));
            }
        }
    }

    fn read_letter(&mut self, index: usize, letter: Letter) -> Result<(), Fault> {
        let from = self.context.links.routes[index].peer;
        match letter {
            Letter::Drain => {
                self.receive(index, None)?;
                let receipt = Letter::Receipt(self.context.links.tally(from));
                self.context.send(from, &receipt);
            }
            Letter::Receipt(tally) => {
                self.context.links.acknowledge(from, tally);
                self.peers[index].is_asked_to_drain = false;
                self.peers[index].full_since = None;
            }
            Letter::Broken(why) => {
                self.receive(index, None)?;
                self.drop_link(index, why);
            }
            Letter::Connect(letter) => self.connector.read(&mut self.context, from, letter)?,
        }
        Ok(())
    }

    pub(super) fn tend(&mut self, now: Instant) {
        if self.is_closed || self.next_service.is_some_and(|due| now < due) && !self.has_work() {
            return;
        }
        self.next_service = Some(now + SERVICE_EVERY);

        // Acknowledgements, replays and dials.
        let has_gone = |peer| self.gone.contains(&peer);
        if let Err((peer, fault)) = self.connector.tend(&mut self.context, now, has_gone) {
            self.break_link(peer, fault);
            // The links after that one were passed over.
            self.context.links.commons.unsettled = true;
        }
        self.receive_from_all();
        self.drop_links_to_the_dead(now);

        // Links that had no room.
        self.has_backlog = false;
        for index in 0..self.peers.len() {
            let rank = self.context.links.routes[index].peer;
            if self.gone.contains(&rank)
                || self.on_link(index, |mux| mux.send_credits(index)).is_err()
            {
                continue;
            }
            let peer = &mut self.peers[index];
            if peer.is_full && !peer.is_asked_to_drain {
                self.has_backlog = true;
                if now >= *peer.full_since.get_or_insert(now) + DRAIN_AFTER {
                    self.ask_to_drain(index);
                }
            }
        }
    }

    pub(super) fn receive_from_all(&mut self) {
        for index in 0..self.peers.len() {
            // Finding no frame here is no wait, which would have the link probed.
            let was_awaited = self.network(index).is_some_and(NetLink::take_awaited);
            // A stream learns of a broken link when it next needs the link.
            _ = self.on_link(index, |mux| mux.receive(index, None));
            self.network(index).into_iter().for_each(|link| link.set_awaited(was_awaited));
        }
    }

    fn network(&mut self, index: usize) -> Option<&mut NetLink> {
        self.context.links.get(index).0.as_net()
    }

    /// Drops the links to ranks that have died, once their last frames have had time to arrive. A
    /// connection to a host that has vanished may never report an error.
    fn drop_links_to_the_dead(&mut self, now: Instant) {
        let is_due =
            |_: &usize, heard: &mut Option<Instant>| now >= *heard.get_or_insert(now) + LAST_FRAMES;
        for (index, _) in self.dying.extract_if(.., is_due) {
            let (link, commons) = self.context.links.get(index);
            // A peer that was only stopped may yet write to its rings, which are never used again.
            if link.as_net().is_some() {
                link.release(commons);
            }
            *link = Link::Pending;
            self.connector.forget(self.context.links.routes[index].peer);
        }
    }

    fn ask_to_drain(&mut self, index: usize) {
        // A sender that still finds no room will say so again.
        self.peers[index].is_full = false;
        let peer = self.context.links.routes[index].peer;
        if peer != self.context.setup.rank
            && !mem::replace(&mut self.peers[index].is_asked_to_drain, true)
        {
            self.context.send(peer, &Letter::Drain);
        }
    }

    pub(super) fn is_delivered(&mut self, id: StreamId) -> bool {
        let position = self.streams.get(&id).map_or(0, |stream| stream.link_position);
        let index = self.context.links.find(id.peer, Lane::Collective);
        let link = index.and_then(|index| self.context.links.get(index).0.as_net());
        self.gone.contains(&id.peer) || link.is_none_or(|link| link.acknowledged() >= position)
    }

    pub(super) fn confirm_delivery(&mut self, id: StreamId) {
        if !self.is_delivered(id) {
            let index = self.link_to(id.peer);
            self.ask_to_drain(index);
        }
    }

    pub(super) fn has_work(&self) -> bool {
        self.has_backlog
            || !self.dying.is_empty()
            || self.context.links.commons.unsettled
            || self.connector.is_dialling()
            || self.mailbox.0.has_news()
    }

    /// Wakes the mailbox for work that nobody attends to, or for a sleeper if anything `has_moved`.
    pub(super) fn wake_if_needed(&mut self, has_moved: bool) {
        let is_new_work = self.has_work() && !mem::replace(&mut self.is_attended, true);
        if is_new_work | (has_moved && mem::take(&mut self.has_sleeper)) {
            self.mailbox.0.wake();
        }
    }

    pub(super) fn wake_sources(&mut self, found: &mut dyn FnMut(WakeSource)) -> bool {
        self.has_sleeper = true;
        let is_covered = self.connector.wake_sources(&mut self.context.links, found);
        is_covered && !self.has_work()
    }

    /// Gives up the link to `peer` for good, and tells the peer. Its streams then ask for private
    /// links, and fail only if they have lost a frame.
    pub(super) fn break_link(&mut self, peer: usize, fault: Fault) {
        let (index, rank) = (self.link_to(peer), self.context.setup.rank);
        if self.peers[index].broken.is_some() {
            return;
        }
        let why = match *fault.0 {
            Cause::Link(why) => why,
            Cause::Exhausted(why) => format!("{} {why}", self.context.courier.name(rank)),
        };
        oxccl_log::info!(INIT | NET, rank, "giving up the shared link to rank {peer}: {why}");
        if peer != rank {
            self.context.send(peer, &Letter::Broken(why.clone()));
        }
        self.drop_link(index, why);
    }

    fn drop_link(&mut self, index: usize, why: String) {
        let route = &mut self.context.links.routes[index];
        route.link = Link::Pending;
        self.connector.forget(route.peer);
        self.peers[index].broken = Some(why);
        self.context.links.commons.moves += 1;
    }

    pub(super) fn break_all(&mut self, why: &str) {
        for index in 0..self.peers.len() {
            self.break_link(self.context.links.routes[index].peer, Fault::new(why));
        }
    }

    pub(super) fn close(&mut self) {
        self.context.courier = Box::new(Nobody);
        self.connector.close();
        self.context.links.close();
        self.has_backlog = false;
        self.dying.clear();
        self.is_closed = true;
    }
}
