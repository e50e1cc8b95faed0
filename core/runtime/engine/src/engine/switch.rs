//! Moves a busy communicator from shared links to private links, and an idle one back.
//!
//! The two ranks of a pair agree on each move, for both lanes at once. The rank that asks stops
//! sending until it has the answer, so the counts of frames in its request stay true. Requests
//! that cross count as each other's answers.

use oxccl_link::{Counts, LinkError, LinkMode, SwitchReason};

use super::Engine;
use crate::letter::{Letter, Sent, Switch};

impl Engine {
    /// Asks for private links to the peers whose streams need them.
    pub(super) fn request_private_links(&mut self) {
        for index in 0..self.context.links.entries.len() {
            let links = &mut self.context.links;
            let (peer, need) = (links.entries[index].peer, links.take_switch_reason(index));
            let Some(need) = need.filter(|_| links.mode(peer) == LinkMode::Shared) else {
                continue;
            };
            let sent = links.sent_on_shared(peer);
            let is_broken = need == SwitchReason::Broken;
            if peer == self.context.comm.rank {
                // A rank's link to itself is worth leaving only if it is broken.
                if is_broken && let Err(fault) = self.go_private(peer, sent) {
                    return self.fault(peer, fault);
                }
            } else if !self.watch.has_gone(peer) && (is_broken || self.has_budget_for(peer)) {
                self.set_mode(peer, LinkMode::Requested);
                self.tell(peer, Switch::Request { sent, is_broken });
            }
        }
    }

    /// Asks each peer to go back from private links to shared ones, unless a call is under way.
    pub fn release_private_links(&mut self) {
        for peer in Vec::from_iter(self.context.links.switched_peers()) {
            if self.context.links.mode(peer) == LinkMode::Private
                && peer != self.context.comm.rank
                && !self.watch.has_gone(peer)
                && let Some(counts) = self.idle_counts(peer)
            {
                self.set_mode(peer, LinkMode::Releasing);
                self.tell(peer, Switch::Release(counts));
            }
        }
    }

    pub(super) fn read_switch(&mut self, peer: usize, switch: Switch) -> Result<(), LinkError> {
        match (switch, self.context.links.mode(peer)) {
            _ if self.budget.is_none() => return Err(out_of_turn()),
            (Switch::Request { sent, .. } | Switch::Accept(sent), LinkMode::Requested) => {
                self.go_private(peer, sent)?;
            }
            (Switch::Request { sent, is_broken }, LinkMode::Shared) => {
                if is_broken || self.has_budget_for(peer) {
                    self.tell(peer, Switch::Accept(self.context.links.sent_on_shared(peer)));
                    self.go_private(peer, sent)?;
                } else {
                    self.tell(peer, Switch::Refuse);
                }
            }
            (Switch::Refuse, LinkMode::Requested) => self.cancel_switch(peer),
            (Switch::Release(theirs), LinkMode::Private | LinkMode::Releasing) => {
                if self.idle_counts(peer) == Some(theirs.map(Counts::reversed)) {
                    self.tell(peer, Switch::Released);
                    self.go_shared(peer);
                } else {
                    self.tell(peer, Switch::Kept);
                }
            }
            (Switch::Released, LinkMode::Releasing) => self.go_shared(peer),
            (Switch::Kept, LinkMode::Releasing) => self.cancel_switch(peer),
            // The answer to a release that crossed with the peer's own, which this rank granted.
            (Switch::Released | Switch::Kept, LinkMode::Shared | LinkMode::Requested) => {}
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Carries on as before this rank's request to `peer`, if there is one.
    pub(super) fn cancel_switch(&mut self, peer: usize) {
        match self.context.links.mode(peer) {
            LinkMode::Requested => {
                self.set_mode(peer, LinkMode::Shared);
                self.context.links.note_refusal(peer);
            }
            LinkMode::Releasing => {
                self.set_mode(peer, LinkMode::Private);
                if let Err(fault) = self.connector.connect(&mut self.context, peer) {
                    self.fault(peer, fault);
                }
            }
            _ => {}
        }
    }

    /// Whether letters about private links from `peer` are of the present links, and not stale.
    pub(super) fn has_private_links_to(&self, peer: usize) -> bool {
        matches!(self.context.links.mode(peer), LinkMode::Private | LinkMode::Releasing)
    }

    /// Sends over private links from now on, and receives over them after the frames that the peer
    /// has `sent` on the shared link.
    fn go_private(&mut self, peer: usize, sent: Sent) -> Result<(), LinkError> {
        self.context.links.expect_on_shared(peer, sent).ok_or_else(out_of_turn)?;
        self.set_mode(peer, LinkMode::Private);
        self.connector.connect(&mut self.context, peer)
    }

    fn go_shared(&mut self, peer: usize) {
        self.set_mode(peer, LinkMode::Shared);
        self.connector.forget(peer);
        if self.is_all_shared() {
            self.connector.close();
            self.context.links.resources.needs_slow_path = true;
        }
    }

    /// Whether it uses shared links, and no others.
    pub(super) fn is_all_shared(&self) -> bool {
        self.budget.is_some() && self.context.links.switched_peers().next().is_none()
    }

    /// Changes the mode of both links to `peer`, and tells the budget.
    fn set_mode(&mut self, peer: usize, mode: LinkMode) {
        let Some(budget) = &self.budget else { return };
        self.context.links.set_mode(peer, mode);
        let on_network = self.context.links.switched_peers().filter(|&it| self.is_on_network(it));
        let network_peers = (!self.is_all_shared()).then(|| on_network.count());
        let now = budget.links.total_cost();
        budget.holders().set_private((self.context.comm.id, &self.mailbox), network_peers, now);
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
            self.collectives.is_busy() || self.tagged.is_busy() || self.connector.is_connecting();
        (!is_busy && self.is_sound()).then(|| self.context.links.private_counts(peer))?
    }

    fn has_budget_for(&self, peer: usize) -> bool {
        self.budget.as_ref().is_some_and(|budget| {
            let now = budget.links.total_cost();
            budget.holders().admits(self.context.comm.id, self.is_on_network(peer), now)
        })
    }

    fn is_on_network(&self, peer: usize) -> bool {
        let setup = &self.context.comm;
        !setup.shared_memory || setup.hosts[peer] != setup.hosts[setup.rank]
    }

    fn tell(&self, peer: usize, switch: Switch) {
        self.context.send(peer, &Letter::Switch(switch));
    }
}

fn out_of_turn() -> LinkError {
    LinkError::new(
        "an unexpected control message came while moving between shared and private links",
    )
}
