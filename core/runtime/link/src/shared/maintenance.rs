//! The slow path of shared links: making them, keeping them drained, and giving them up.

use std::{
    convert::Infallible,
    mem,
    time::{Duration, Instant},
};

use super::{control::SharedLinkMsg, mux::Mux};
use crate::{
    ClosedChannel, ControlEvent, Link, LinkClass, LinkError, LinkErrorKind, SERVICE_EVERY,
    WakeSource, links::SubstreamId, net::NetLink,
};

/// How long a link stays full before the peer is asked to drain it. The peer may be in no call, or
/// in a call that does not use the link.
const DRAIN_AFTER: Duration = Duration::from_millis(1);

/// How long a link is kept after its peer's death is reported, for the last frames to arrive.
const DEATH_GRACE: Duration = Duration::from_secs(1);

impl Mux {
    #[inline]
    pub(super) fn handle_events(&mut self) {
        if self.queue.0.has_events() {
            self.queue.0.take().into_iter().for_each(|event| self.handle_event(event));
        }
    }

    #[cold]
    fn handle_event(&mut self, event: ControlEvent<SharedLinkMsg, Infallible>) {
        self.context.links.resources.progress_count += 1;
        match event {
            _ if self.is_closed => {}
            ControlEvent::Message(from, message) => {
                // A peer in shared memory sends with no further control message, so the link must
                // be polled.
                let index = self.link_to(from);
                _ = self.on_link(index, |mux| mux.handle_message(index, message));
            }
            ControlEvent::Malformed(from) => {
                self.break_link(from, LinkError::bad_control_message())
            }
            ControlEvent::Gone(rank, death) => {
                self.gone.insert(rank);
                let link = self.context.links.find(rank, LinkClass::Collective);
                self.dying.extend(link.filter(|_| death.is_some()).map(|index| (index, None)));
            }
        }
    }

    fn handle_message(&mut self, index: usize, message: SharedLinkMsg) -> Result<(), LinkError> {
        let from = self.context.links.entries[index].peer;
        match message {
            SharedLinkMsg::Drain => {
                self.receive(index, None)?;
                let drained = SharedLinkMsg::Drained(self.context.links.class_counts(from));
                self.context.send(from, &drained);
            }
            SharedLinkMsg::Drained(class_counts) => {
                self.context.links.acknowledge(from, class_counts);
                self.peers[index].is_asked_to_drain = false;
                self.peers[index].full_since = None;
            }
            SharedLinkMsg::Broken(why) => {
                self.receive(index, None)?;
                self.drop_link(index, why);
            }
            SharedLinkMsg::Connect(message) => {
                self.connector.on_message(&mut self.context, from, message)?
            }
        }
        Ok(())
    }

    pub(super) fn poll(&mut self, now: Instant) {
        if self.is_closed
            || self.next_service.is_some_and(|next| now < next) && !self.must_be_polled()
        {
            return;
        }
        self.next_service = Some(now + SERVICE_EVERY);

        // Acknowledgements, retransmissions and reconnections.
        let is_gone = |peer| self.gone.contains(&peer);
        if let Err((peer, error)) = self.connector.poll(&mut self.context, now, is_gone) {
            self.break_link(peer, error);
            // The links after the failed one were skipped.
            self.context.links.resources.needs_service = true;
        }
        self.receive_from_all();
        self.drop_links_to_the_dead(now);

        // Retry the links that had no room, and ask their peers to drain them.
        self.has_backlog = false;
        for index in 0..self.peers.len() {
            let rank = self.context.links.entries[index].peer;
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
            // Finding no frame here is not a call's wait, and must not trigger a stall probe.
            let was_awaited = self.network(index).is_some_and(NetLink::take_awaited);
            // A substream learns of a broken link when it next needs the link.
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
            |_: &usize, heard: &mut Option<Instant>| now >= *heard.get_or_insert(now) + DEATH_GRACE;
        for (index, _) in self.dying.extract_if(.., is_due) {
            let (link, resources) = self.context.links.get(index);
            // A peer that was only stopped may yet write to its rings, which are never used again.
            if link.as_net().is_some() {
                link.release(resources);
            }
            *link = Link::Pending;
            self.connector.forget(self.context.links.entries[index].peer);
        }
    }

    fn ask_to_drain(&mut self, index: usize) {
        // A sender that still finds no room will say so again.
        self.peers[index].is_full = false;
        let peer = self.context.links.entries[index].peer;
        if peer != self.context.comm.rank
            && !mem::replace(&mut self.peers[index].is_asked_to_drain, true)
        {
            self.context.send(peer, &SharedLinkMsg::Drain);
        }
    }

    pub(super) fn is_delivered(&mut self, id: SubstreamId) -> bool {
        let position = self.substreams.get(&id).map_or(0, |substream| substream.link_position);
        let index = self.context.links.find(id.peer, LinkClass::Collective);
        let link = index.and_then(|index| self.context.links.get(index).0.as_net());
        self.gone.contains(&id.peer) || link.is_none_or(|link| link.acknowledged() >= position)
    }

    pub(super) fn confirm_delivery(&mut self, id: SubstreamId) {
        if !self.is_delivered(id) {
            let index = self.link_to(id.peer);
            self.ask_to_drain(index);
        }
    }

    pub(super) fn has_work(&self) -> bool {
        self.must_be_polled() || self.connector.has_timers()
    }

    /// Whether there is work that no wake source would announce.
    fn must_be_polled(&self) -> bool {
        self.has_backlog
            || !self.dying.is_empty()
            || self.context.links.resources.needs_service
            || self.connector.is_connecting()
            || self.queue.0.has_events()
    }

    /// Calls the waker for work that no thread is scheduled for, or for a sleeper if anything
    /// `has_moved`.
    pub(super) fn wake_if_needed(&mut self, has_moved: bool) {
        let is_new_work = self.has_work() && !mem::replace(&mut self.is_scheduled, true);
        if is_new_work | (has_moved && mem::take(&mut self.has_sleeper)) {
            self.queue.0.wake();
        }
    }

    pub(super) fn wake_sources(&mut self, found: &mut dyn FnMut(WakeSource)) -> bool {
        self.has_sleeper = true;
        let is_covered = self.connector.wake_sources(&mut self.context.links, found);
        is_covered && !self.must_be_polled()
    }

    /// Gives up the link to `peer` permanently, and tells the peer. Its substreams then ask for
    /// private links, and fail only if they have lost a frame.
    pub(super) fn break_link(&mut self, peer: usize, error: LinkError) {
        let index = self.link_to(peer);
        let rank = self.context.comm.rank;
        if self.peers[index].broken.is_some() {
            return;
        }
        let why = match *error.0 {
            LinkErrorKind::Link(why) => why,
            LinkErrorKind::Exhausted(why) => format!("{} {why}", self.context.oob.name(rank)),
        };
        oxccl_log::info!(INIT | NET, rank, "giving up the shared link to rank {peer}: {why}");
        if peer != rank {
            self.context.send(peer, &SharedLinkMsg::Broken(why.clone()));
        }
        self.drop_link(index, why);
    }

    fn drop_link(&mut self, index: usize, why: String) {
        let entry = &mut self.context.links.entries[index];
        entry.link = Link::Pending;
        self.connector.forget(entry.peer);
        self.peers[index].broken = Some(why);
        self.context.links.resources.progress_count += 1;
    }

    pub(super) fn break_all(&mut self, why: &str) {
        for index in 0..self.peers.len() {
            self.break_link(self.context.links.entries[index].peer, LinkError::new(why));
        }
    }

    pub(super) fn close(&mut self) {
        self.context.oob = Box::new(ClosedChannel);
        self.connector.close();
        self.context.links.close();
        self.has_backlog = false;
        self.dying.clear();
        self.is_closed = true;
    }
}
