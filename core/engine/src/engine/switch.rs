//! Moves a busy communicator from shared links to private links, and an idle one back.
//!
//! The two ranks of a pair agree on each move, for both lanes at once. The rank that asks stops
//! sending until it has the answer, so the counts of frames in its request stay true. Requests
//! that cross count as each other's answers.

use std::mem;

use serde::{Deserialize, Serialize};

use super::Engine;
use crate::{
    LinkReport,
    link::{Counts, Fault, Lane, Link, Mode, Need, Sharing},
    mail::Letter,
};

/// For each lane, how many frames the sender has sent on the shared link.
type Sent = [u64; 2];

/// What two ranks say to each other about their links.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Switch {
    /// Asks for private links. The peer must accept if the shared link is broken.
    Request {
        sent: Sent,
        is_broken: bool,
    },
    Accept(Sent),
    Refuse,
    /// Asks to drop the private links, which have these counts at the sender's end.
    Release([Counts; 2]),
    Released,
    Kept,
}

impl Engine {
    fn sharing(&self) -> &Sharing {
        self.context.links.sharing.as_ref().expect("only an engine that shares links switches")
    }

    /// Asks for private links to the peers whose streams need them.
    pub(super) fn request_private_links(&mut self) {
        for index in 0..self.context.links.routes.len() {
            let route = &mut self.context.links.routes[index];
            let need = route.link.as_shared().and_then(|link| link.need.take());
            let peer = route.peer;
            let Some(need) = need.filter(|_| self.sharing().mode(peer) == Mode::Shared) else {
                continue;
            };
            let is_broken = need == Need::Broken;
            if peer == self.context.setup.rank {
                // A rank's link to itself is worth leaving only if it is broken.
                if is_broken && let Err(fault) = self.go_private(peer, self.sent(peer)) {
                    return self.fault(peer, fault);
                }
            } else if !self.watch.has_gone(peer) && (is_broken || self.has_budget_for(peer)) {
                self.set_mode(peer, Mode::Requested);
                self.tell(peer, Switch::Request { sent: self.sent(peer), is_broken });
            }
        }
    }

    /// Asks each peer to go back from private links to shared ones, unless a call is under way.
    pub fn release_private_links(&mut self) {
        let Some(sharing) = &self.context.links.sharing else { return };
        let private = sharing.modes.iter().filter(|(_, mode)| **mode == Mode::Private);
        for peer in Vec::from_iter(private.map(|(peer, _)| *peer)) {
            if peer != self.context.setup.rank
                && !self.watch.has_gone(peer)
                && let Some(counts) = self.idle_counts(peer)
            {
                self.set_mode(peer, Mode::Releasing);
                self.tell(peer, Switch::Release(counts));
            }
        }
    }

    pub(super) fn read_switch(&mut self, peer: usize, switch: Switch) -> Result<(), Fault> {
        let Some(sharing) = &self.context.links.sharing else { return Err(out_of_turn()) };
        match (switch, sharing.mode(peer)) {
            (Switch::Request { sent, .. } | Switch::Accept(sent), Mode::Requested) => {
                self.go_private(peer, sent)?;
            }
            (Switch::Request { sent, is_broken }, Mode::Shared) => {
                if is_broken || self.has_budget_for(peer) {
                    self.tell(peer, Switch::Accept(self.sent(peer)));
                    self.go_private(peer, sent)?;
                } else {
                    self.tell(peer, Switch::Refuse);
                }
            }
            (Switch::Refuse, Mode::Requested) => self.cancel_switch(peer),
            (Switch::Release(theirs), Mode::Private | Mode::Releasing) => {
                let swapped = theirs.map(|it| Counts { sent: it.received, received: it.sent });
                if self.idle_counts(peer) == Some(swapped) {
                    self.tell(peer, Switch::Released);
                    self.go_shared(peer);
                } else {
                    self.tell(peer, Switch::Kept);
                }
            }
            (Switch::Released, Mode::Releasing) => self.go_shared(peer),
            (Switch::Kept, Mode::Releasing) => self.cancel_switch(peer),
            // The answer to a release that crossed with the peer's own, which this rank granted.
            (Switch::Released | Switch::Kept, Mode::Shared | Mode::Requested) => {}
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Carries on as before this rank's request to `peer`, if there is one.
    pub(super) fn cancel_switch(&mut self, peer: usize) {
        match self.context.links.sharing.as_ref().map(|sharing| sharing.mode(peer)) {
            Some(Mode::Requested) => {
                self.set_mode(peer, Mode::Shared);
                for lane in Lane::ALL {
                    let link = self.link_to(peer, lane).and_then(Link::as_shared);
                    link.into_iter().for_each(|link| link.note_refusal());
                }
            }
            Some(Mode::Releasing) => {
                self.set_mode(peer, Mode::Private);
                if let Err(fault) = self.connector.connect(&mut self.context, peer) {
                    self.fault(peer, fault);
                }
            }
            _ => {}
        }
    }

    /// Whether letters about private links from `peer` are of the present links, and not stale.
    pub(super) fn has_private_links_to(&self, peer: usize) -> bool {
        let sharing = self.context.links.sharing.as_ref();
        sharing.is_none_or(|it| matches!(it.mode(peer), Mode::Private | Mode::Releasing))
    }

    /// Sends over private links from now on, and receives over them after the frames that the peer
    /// has `sent` on the shared link.
    fn go_private(&mut self, peer: usize, sent: Sent) -> Result<(), Fault> {
        for lane in Lane::ALL {
            let (_, released) = self.sharing().links.counts(self.sharing().stream(peer, lane));
            let left = sent[lane as usize].checked_sub(released).ok_or_else(out_of_turn)?;
            if left > 0 {
                let index = self.context.links.want(peer, lane);
                let link = self.context.links.get(index).0.as_shared();
                link.ok_or_else(out_of_turn)?.frames_left = left;
            }
        }
        self.set_mode(peer, Mode::Private);
        self.connector.connect(&mut self.context, peer)
    }

    fn go_shared(&mut self, peer: usize) {
        let links = &mut self.context.links;
        let Some(mut sharing) = links.sharing.take() else { return };
        let past = sharing.past_traffic.entry(peer).or_default();
        let mut report = LinkReport { peer, plugin: String::new(), sent: *past };
        for index in Lane::ALL.map(|lane| links.find(peer, lane)).into_iter().flatten() {
            let (link, commons) = links.get(index);
            link.private().report(&mut report);
            link.private().release(commons);
        }
        *past = report.sent;
        links.sharing = Some(sharing);
        self.connector.forget(peer);
        self.set_mode(peer, Mode::Shared);
        if self.sharing().modes.is_empty() {
            self.connector.close();
            self.context.links.free_buffers();
            self.context.links.commons.needs_upkeep = true;
        }
    }

    /// Changes the mode of both links to `peer`, and tells the budget.
    fn set_mode(&mut self, peer: usize, mode: Mode) {
        let links = &mut self.context.links;
        let Some(mut sharing) = links.sharing.take() else { return };
        sharing.modes.insert(peer, mode);
        sharing.modes.retain(|_, mode| *mode != Mode::Shared);
        for lane in Lane::ALL {
            let Some(index) = links.find(peer, lane) else { continue };
            let link = links.get(index).0;
            *link = match mem::replace(link, Link::Pending) {
                Link::Shared(mut shared) => {
                    shared.mode = mode;
                    shared.finish_moving().unwrap_or(Link::Shared(shared))
                }
                private => sharing.link(peer, lane, private),
            };
        }
        links.sharing = Some(sharing);

        let Sharing { links, communicator, modes, .. } = self.sharing();
        let network_peers = modes.keys().filter(|&&peer| self.is_on_network(peer)).count();
        let network_peers = (!modes.is_empty()).then_some(network_peers);
        let holder = (*communicator, &self.mailbox);
        links.budget(|budget, now| budget.set_private(holder, network_peers, now));
    }

    /// The counts of the private links to `peer`, if no call is under way that could be using them.
    fn idle_counts(&mut self, peer: usize) -> Option<[Counts; 2]> {
        // Credit for tagged messages may lie unread for any time.
        if self.is_sound()
            && let Err(fault) = self.tagged.drain(peer, &mut self.context.links)
        {
            self.fault(peer, fault);
        }
        let is_busy =
            self.collectives.is_busy() || self.tagged.is_busy() || self.connector.is_dialling();
        if is_busy || !self.is_sound() {
            return None;
        }
        let [collective, tagged] = Lane::ALL.map(|lane| {
            let Some(index) = self.context.links.find(peer, lane) else {
                return Link::Pending.counts(&self.context.links.commons);
            };
            let (link, commons) = self.context.links.get(index);
            let has_shared_frames = link.as_shared().is_some_and(|link| link.frames_left > 0);
            link.private().counts(commons).filter(|_| !has_shared_frames)
        });
        Some([collective?, tagged?])
    }

    fn has_budget_for(&self, peer: usize) -> bool {
        let Sharing { links, communicator, .. } = self.sharing();
        links.budget(|budget, now| budget.admits(*communicator, self.is_on_network(peer), now))
    }

    fn is_on_network(&self, peer: usize) -> bool {
        let setup = &self.context.setup;
        !setup.shared_memory || setup.hosts[peer] != setup.hosts[setup.rank]
    }

    fn sent(&self, peer: usize) -> Sent {
        Lane::ALL.map(|lane| self.sharing().links.counts(self.sharing().stream(peer, lane)).0)
    }

    fn link_to(&mut self, peer: usize, lane: Lane) -> Option<&mut Link> {
        let index = self.context.links.find(peer, lane)?;
        Some(self.context.links.get(index).0)
    }

    fn tell(&self, peer: usize, switch: Switch) {
        self.context.send(peer, &Letter::Switch(switch));
    }
}

fn out_of_turn() -> Fault {
    Fault::new("an unexpected control message came while moving between shared and private links")
}
