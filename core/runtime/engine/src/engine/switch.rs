//! Switches a busy communicator from shared links to private links, and an idle one back.
//!
//! The two ranks of a pair agree on each switch, for both link classes at once. The rank that asks
//! stops sending until it has the answer, so the frame counts in its request stay true. Requests
//! that cross count as each other's answers.

use oxccl_link::{Counts, LinkError, LinkMode, SwitchReason};

use super::Engine;
use crate::messages::{EngineMsg, SentCounts, SwitchMsg};

impl Engine {
    /// Asks for private links to the peers whose substreams need them.
    pub(super) fn request_private_links(&mut self) {
        for index in 0..self.context.links.entries.len() {
            let links = &mut self.context.links;
            let peer = links.entries[index].peer;
            let reason = links.take_switch_reason(index);
            let Some(reason) = reason.filter(|_| links.mode(peer) == LinkMode::Shared) else {
                continue;
            };
            let sent = links.sent_on_shared(peer);
            let is_broken = reason == SwitchReason::Broken;
            if peer == self.context.comm.rank {
                // A rank's link to itself is worth leaving only if it is broken.
                if is_broken && let Err(error) = self.go_private(peer, sent) {
                    return self.link_failed(peer, error);
                }
            } else if !self.watchdog.is_gone(peer) && (is_broken || self.has_budget_for(peer)) {
                self.set_mode(peer, LinkMode::Requested);
                self.send_switch(peer, SwitchMsg::Request { sent, is_broken });
            }
        }
    }

    /// Asks each peer to go back from private links to shared ones, unless a call is under way.
    pub fn release_private_links(&mut self) {
        for peer in Vec::from_iter(self.context.links.switched_peers()) {
            if self.context.links.mode(peer) == LinkMode::Private
                && peer != self.context.comm.rank
                && !self.watchdog.is_gone(peer)
                && let Some(counts) = self.idle_counts(peer)
            {
                self.set_mode(peer, LinkMode::Releasing);
                self.send_switch(peer, SwitchMsg::Release(counts));
            }
        }
    }

    pub(super) fn handle_switch(
        &mut self,
        peer: usize,
        switch: SwitchMsg,
    ) -> Result<(), LinkError> {
        match (switch, self.context.links.mode(peer)) {
            _ if self.budget.is_none() => return Err(unexpected_switch()),
            (SwitchMsg::Request { sent, .. } | SwitchMsg::Accept(sent), LinkMode::Requested) => {
                self.go_private(peer, sent)?;
            }
            (SwitchMsg::Request { sent, is_broken }, LinkMode::Shared) => {
                if is_broken || self.has_budget_for(peer) {
                    self.send_switch(
                        peer,
                        SwitchMsg::Accept(self.context.links.sent_on_shared(peer)),
                    );
                    self.go_private(peer, sent)?;
                } else {
                    self.send_switch(peer, SwitchMsg::Refuse);
                }
            }
            (SwitchMsg::Refuse, LinkMode::Requested) => self.cancel_switch(peer),
            (SwitchMsg::Release(theirs), LinkMode::Private | LinkMode::Releasing) => {
                if self.idle_counts(peer) == Some(theirs.map(Counts::reversed)) {
                    self.send_switch(peer, SwitchMsg::Released);
                    self.go_shared(peer);
                } else {
                    self.send_switch(peer, SwitchMsg::Kept);
                }
            }
            (SwitchMsg::Released, LinkMode::Releasing) => self.go_shared(peer),
            (SwitchMsg::Kept, LinkMode::Releasing) => self.cancel_switch(peer),
            // The answer to a release that crossed with the peer's own, which this rank granted.
            (SwitchMsg::Released | SwitchMsg::Kept, LinkMode::Shared | LinkMode::Requested) => {}
            _ => return Err(unexpected_switch()),
        }
        Ok(())
    }

    /// Returns to the mode from before this rank's request to `peer`, if there is a request.
    pub(super) fn cancel_switch(&mut self, peer: usize) {
        match self.context.links.mode(peer) {
            LinkMode::Requested => {
                self.set_mode(peer, LinkMode::Shared);
                self.context.links.note_refusal(peer);
            }
            LinkMode::Releasing => {
                self.set_mode(peer, LinkMode::Private);
                if let Err(error) = self.connector.connect(&mut self.context, peer) {
                    self.link_failed(peer, error);
                }
            }
            _ => {}
        }
    }

    /// Whether control messages from `peer` about private links concern the current links.
    pub(super) fn has_private_links_to(&self, peer: usize) -> bool {
        matches!(self.context.links.mode(peer), LinkMode::Private | LinkMode::Releasing)
    }

    /// Sends over private links from now on, and receives over them after the frames that the peer
    /// has `sent` on the shared link.
    fn go_private(&mut self, peer: usize, sent: SentCounts) -> Result<(), LinkError> {
        self.context.links.expect_on_shared(peer, sent).ok_or_else(unexpected_switch)?;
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

    /// Whether the engine uses shared links, and no others.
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
        budget.entries().set_private((self.context.comm.id, &self.control), network_peers, now);
    }

    /// The counts of the private links to `peer`, if no call is under way that could be using them.
    fn idle_counts(&mut self, peer: usize) -> Option<[Counts; 2]> {
        // Credit for tagged messages may lie unread for any time.
        if self.is_healthy()
            && let Err(error) = self.tagged.drain(peer, &mut self.context.links)
        {
            self.link_failed(peer, error);
        }
        let is_busy =
            self.collectives.is_busy() || self.tagged.is_busy() || self.connector.is_connecting();
        (!is_busy && self.is_healthy()).then(|| self.context.links.private_counts(peer))?
    }

    fn has_budget_for(&self, peer: usize) -> bool {
        self.budget.as_ref().is_some_and(|budget| {
            let now = budget.links.total_cost();
            budget.entries().admits(self.context.comm.id, self.is_on_network(peer), now)
        })
    }

    fn is_on_network(&self, peer: usize) -> bool {
        let comm = &self.context.comm;
        !comm.shared_memory || comm.hosts[peer] != comm.hosts[comm.rank]
    }

    fn send_switch(&self, peer: usize, switch: SwitchMsg) {
        self.context.send(peer, &EngineMsg::SwitchMsg(switch));
    }
}

fn unexpected_switch() -> LinkError {
    LinkError::new(
        "an unexpected control message came while switching between shared and private links. \
         Check that both ranks run the same build of oxccl",
    )
}
