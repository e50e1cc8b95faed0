//! All the links of one communicator, or all the shared links of a rank.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Link, Multiplexer, stream::Sharing};
use crate::{
    Commons, Fault, Lane, LinkReport, Parts,
    device::DeviceRanges,
    memory::{Blocks, Pool},
};

/// How often network links that no call is polling are polled anyway.
pub const SERVICE_EVERY: Duration = Duration::from_micros(200);

/// A link and whom it leads to.
pub struct Route {
    /// The link.
    pub link: Link,
    /// The rank at its other end.
    pub peer: usize,
    /// What it carries.
    pub lane: Lane,
}

/// How many frames have passed each way on each lane's network link.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// Sent, by lane.
    pub sent: [u64; 2],
    /// Wholly received, by lane.
    pub received: [u64; 2],
}

/// All of an engine's links. A link keeps its index from when it is first wanted.
pub struct Links {
    /// By their index.
    pub routes: Vec<Route>,
    /// What they share.
    pub commons: Commons,
    /// For each rank and lane, the index of the link plus 1, or 0.
    indices: Vec<[u32; 2]>,
    /// How many of the routes the connector has seen.
    pub(crate) announced: usize,
    /// None if every link is private.
    pub(crate) sharing: Option<Box<Sharing>>,
}

impl Links {
    pub(crate) fn new(communicator: u32, size: usize, parts: Arc<Parts>) -> Self {
        let commons = Commons::new(communicator, parts);
        let indices = vec![[0; 2]; size];
        Self { routes: Vec::new(), commons, indices, announced: 0, sharing: None }
    }

    /// The links of a lone rank that has no plugins.
    #[cfg(test)]
    pub(crate) fn bare() -> Self {
        Self::new(0, 1, Parts::bare())
    }

    /// The index of the link to `peer`, if it has been wanted.
    #[inline]
    pub fn find(&self, peer: usize, lane: Lane) -> Option<usize> {
        (self.indices[peer][lane as usize] as usize).checked_sub(1)
    }

    /// The index of the link to `peer`, which the connector will make if it is new.
    #[inline]
    pub fn want(&mut self, peer: usize, lane: Lane) -> usize {
        self.find(peer, lane).unwrap_or_else(|| self.add(peer, lane))
    }

    #[cold]
    fn add(&mut self, peer: usize, lane: Lane) -> usize {
        let link = self.sharing.as_ref().map(|sharing| sharing.link(peer, lane, Link::Pending));
        self.routes.push(Route { link: link.unwrap_or(Link::Pending), peer, lane });
        self.indices[peer][lane as usize] = self.routes.len() as u32;
        self.commons.needs_upkeep = true;
        self.routes.len() - 1
    }

    /// The rank's shared links, if any of these links is a stream on one.
    pub fn shared_in_use(&self) -> Option<&dyn Multiplexer> {
        let is_stream = |route: &Route| matches!(route.link, Link::Shared(_));
        Some(&*self.sharing.as_ref().filter(|_| self.routes.iter().any(is_stream))?.links)
    }

    /// Wants a link in `lane` to each peer whose frames wait on a shared link.
    pub fn want_unread(&mut self, lane: Lane) {
        let Some(sharing) = &self.sharing else { return };
        let ranks = sharing.ranks.clone();
        for id in sharing.links.unread(sharing.communicator) {
            let peer = ranks.iter().position(|&rank| rank as usize == id.peer);
            peer.filter(|_| id.lane == lane).map(|peer| self.want(peer, lane));
        }
    }

    /// The link with this index, and what its methods take.
    #[inline]
    pub fn get(&mut self, index: usize) -> (&mut Link, &mut Commons) {
        (&mut self.routes[index].link, &mut self.commons)
    }

    /// Takes back slices of the pool from links that are idle, if it is running out.
    #[inline]
    pub fn replenish_pool(&mut self) {
        if self.commons.pool.is_low() {
            for route in &mut self.routes {
                if let Link::Shm(link) = &mut route.link {
                    link.reclaim(&mut self.commons);
                }
            }
        }
    }

    /// Polls every network link for what no call is asking of it: acknowledgements, replays, and
    /// the frame that lets a peer's small send complete.
    pub fn service(&mut self) -> Result<(), (usize, Fault)> {
        self.commons.unsettled = false;
        for Route { link, peer, .. } in &mut self.routes {
            if let Some(link) = link.as_net() {
                link.service(&mut self.commons).map_err(|fault| (*peer, fault))?;
            }
        }
        Ok(())
    }

    /// How many frames have passed on the private links to `peer`, if those are over a network.
    pub fn tally(&mut self, peer: usize) -> Tally {
        let counts = Lane::ALL.map(|lane| {
            let link = self.find(peer, lane).and_then(|index| self.routes[index].link.as_net());
            link.map(|link| link.counts()).unwrap_or_default()
        });
        Tally { sent: counts.map(|it| it.sent), received: counts.map(|it| it.received) }
    }

    /// Takes `peer`'s own tally as an acknowledgement of the frames that it has received.
    pub fn acknowledge(&mut self, peer: usize, theirs: Tally) {
        for lane in Lane::ALL {
            let link = self.find(peer, lane).and_then(|index| self.routes[index].link.as_net());
            if let Some(link) = link {
                link.acknowledge(&mut self.commons, theirs.received[lane as usize]);
            }
        }
    }

    /// The peers that may yet need something that was sent to them over a network.
    pub fn undrained(&mut self) -> Vec<usize> {
        let sharing = self.sharing.as_ref();
        let waits = |Route { link, peer, lane }: &mut Route| {
            let is_drained = link.as_net().is_none_or(|link| link.is_acknowledged())
                && sharing.is_none_or(|it| it.links.is_delivered(it.stream(*peer, *lane)));
            (!is_drained).then_some(*peer)
        };
        self.routes.iter_mut().filter_map(waits).collect()
    }

    /// Asks the peers that still `receive` to confirm what was sent to them on shared links, and
    /// returns all those that a private link over a network leads to.
    pub fn confirm_delivery(&mut self, receives: impl Fn(usize) -> bool) -> BTreeSet<usize> {
        if let Some(sharing) = &self.sharing {
            for route in self.routes.iter().filter(|route| receives(route.peer)) {
                sharing.links.confirm_delivery(sharing.stream(route.peer, route.lane));
            }
        }
        self.routes.iter_mut().filter_map(|it| it.link.as_net().and(Some(it.peer))).collect()
    }

    /// Drops every link, after which no plugin touches a user's buffer.
    pub fn close(&mut self) {
        self.routes.iter_mut().for_each(|route| route.link = Link::Pending);
        self.free_buffers();
        self.commons.devices = DeviceRanges::default();
        self.announced = self.routes.len();
        if let Some(sharing) = self.sharing.take() {
            sharing.links.stop(sharing.communicator);
        }
    }

    /// Frees what private links use together, when there are none left.
    pub(crate) fn free_buffers(&mut self) {
        self.commons.blocks = Blocks::default();
        self.commons.pool = Pool::default();
        self.commons.unsettled = false;
    }

    /// How this rank is linked to each peer that it has talked to.
    pub fn report(&mut self) -> Vec<LinkReport> {
        let size = self.indices.len();
        let report = |peer: usize| {
            let past = self.sharing.as_ref().and_then(|sharing| sharing.past_traffic.get(&peer));
            let sent = past.copied().unwrap_or_default();
            let mut report = LinkReport { peer, plugin: String::new(), sent };
            for lane in Lane::ALL {
                let Some(index) = self.find(peer, lane) else { continue };
                if let Some(sharing) = &self.sharing {
                    sharing.links.report(sharing.stream(peer, lane), &mut report);
                }
                self.routes[index].link.private().report(&mut report);
            }
            (!report.plugin.is_empty()).then_some(report)
        };
        (0..size).filter_map(report).collect()
    }
}
