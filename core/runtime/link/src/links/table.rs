//! All the links of one communicator, or all the shared links of a rank.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{Link, Multiplexer, substream::SharedState};
use crate::{
    LinkClass, LinkError, LinkReport, LinkResources, Transports,
    device::DeviceRanges,
    memory::BlockPool,
    pool::SlicePool,
    shm::{ShmLink, WRITE_WAIT},
};

/// How often network links that no call is polling are polled anyway.
pub const SERVICE_EVERY: Duration = Duration::from_micros(200);

/// A link, with its peer and class.
pub struct LinkEntry {
    /// The link.
    pub link: Link,
    /// The rank at the other end.
    pub peer: usize,
    /// What the link carries.
    pub class: LinkClass,
    /// Whether the wait that the engine is timing is for this link.
    pub is_awaited: bool,
}

/// How many frames have passed in each direction on each class's network link.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ClassCounts {
    /// Sent, by class.
    pub sent: [u64; 2],
    /// Wholly received, by class.
    pub received: [u64; 2],
}

/// All of an engine's links. A link keeps the index that it got when it was added.
pub struct Links {
    /// The links, by index.
    pub entries: Vec<LinkEntry>,
    /// What the links share.
    pub resources: LinkResources,
    /// For each rank and class, the index of the link plus 1, or 0.
    indices: Vec<[u32; 2]>,
    /// How many of the entries the connector has seen.
    pub(crate) connector_seen: usize,
    /// None if every link is private.
    pub(crate) sharing: Option<Box<SharedState>>,
}

impl Links {
    pub(crate) fn new(communicator: u32, size: usize, transports: Arc<Transports>) -> Self {
        let resources = LinkResources::new(communicator, transports);
        let indices = vec![[0; 2]; size];
        Self { entries: Vec::new(), resources, indices, connector_seen: 0, sharing: None }
    }

    /// The links of a lone rank that has no plugins.
    #[cfg(test)]
    pub(crate) fn bare() -> Self {
        Self::new(0, 1, Transports::bare())
    }

    /// The index of the link to `peer`, if it has been added.
    #[inline]
    pub fn find(&self, peer: usize, class: LinkClass) -> Option<usize> {
        (self.indices[peer][class as usize] as usize).checked_sub(1)
    }

    /// The index of the link to `peer`, which the connector will make if it is new.
    #[inline]
    pub fn get_or_add(&mut self, peer: usize, class: LinkClass) -> usize {
        self.find(peer, class).unwrap_or_else(|| self.add(peer, class))
    }

    #[cold]
    fn add(&mut self, peer: usize, class: LinkClass) -> usize {
        let link = self.sharing.as_ref().map(|sharing| sharing.link(peer, class, Link::Pending));
        self.entries.push(LinkEntry {
            link: link.unwrap_or(Link::Pending),
            peer,
            class,
            is_awaited: false,
        });
        self.indices[peer][class as usize] = self.entries.len() as u32;
        self.resources.needs_slow_path = true;
        self.entries.len() - 1
    }

    /// The rank's shared links, if any of these links is a substream.
    pub fn shared_in_use(&self) -> Option<&dyn Multiplexer> {
        let is_substream = |entry: &LinkEntry| matches!(entry.link, Link::Shared(_));
        Some(&*self.sharing.as_ref().filter(|_| self.entries.iter().any(is_substream))?.links)
    }

    /// Adds a link of `class` to each peer whose frames wait on a shared link.
    pub fn add_unread(&mut self, class: LinkClass) {
        let Some(sharing) = &self.sharing else { return };
        let ranks = sharing.ranks.clone();
        for id in sharing.links.unread(sharing.communicator) {
            let peer = ranks.iter().position(|&rank| rank as usize == id.peer);
            peer.filter(|_| id.class == class).map(|peer| self.get_or_add(peer, class));
        }
    }

    /// The link with this index, and the resources that its methods take.
    #[inline]
    pub fn get(&mut self, index: usize) -> (&mut Link, &mut LinkResources) {
        (&mut self.entries[index].link, &mut self.resources)
    }

    /// As [`Self::get`], if the link is private and through shared memory.
    #[inline(always)]
    pub fn get_shm(&mut self, index: usize) -> Option<(&mut ShmLink, &mut LinkResources)> {
        Some((self.entries[index].link.as_shm()?, &mut self.resources))
    }

    /// Takes back slices of the pool from links that are idle, if it is running out.
    #[inline]
    pub fn replenish_pool(&mut self) {
        if self.resources.pool.is_low() {
            for entry in &mut self.entries {
                if let Link::Shm(link) = &mut entry.link {
                    link.reclaim(&mut self.resources);
                }
            }
        }
    }

    /// Does every network link's background work: acknowledgements, retransmissions, and receiving
    /// the header that lets a peer's small send complete.
    pub fn service(&mut self) -> Result<(), (usize, LinkError)> {
        self.resources.needs_service = false;
        for LinkEntry { link, peer, .. } in &mut self.entries {
            if let Some(link) = link.as_net() {
                link.service(&mut self.resources).map_err(|error| (*peer, error))?;
            }
        }
        Ok(())
    }

    /// Runs the timers of every connection that has any, and returns the time until the next.
    pub(crate) fn run_timers(&mut self) -> Option<Duration> {
        let networks = self.entries.iter_mut().filter_map(|entry| entry.link.as_net());
        networks.filter_map(|link| link.run_timers(&mut self.resources)).min()
    }

    /// How many frames have passed on the private links to `peer`, if those are over a network.
    pub fn class_counts(&mut self, peer: usize) -> ClassCounts {
        let counts = LinkClass::ALL.map(|class| {
            let link = self.find(peer, class).and_then(|index| self.entries[index].link.as_net());
            link.map(|link| link.counts()).unwrap_or_default()
        });
        ClassCounts { sent: counts.map(|it| it.sent), received: counts.map(|it| it.received) }
    }

    /// Treats `peer`'s own counts as an acknowledgement of the frames that it has received.
    pub fn acknowledge(&mut self, peer: usize, theirs: ClassCounts) {
        for class in LinkClass::ALL {
            let link = self.find(peer, class).and_then(|index| self.entries[index].link.as_net());
            if let Some(link) = link {
                link.acknowledge(&mut self.resources, theirs.received[class as usize]);
            }
        }
    }

    /// The peers that may not yet have received something that was sent to them over a network.
    pub fn undrained(&mut self) -> Vec<usize> {
        let sharing = self.sharing.as_ref();
        let waits = |LinkEntry { link, peer, class, .. }: &mut LinkEntry| {
            let is_drained = link.as_net().is_none_or(|link| link.is_acknowledged())
                && sharing.is_none_or(|it| it.links.is_delivered(it.substream(*peer, *class)));
            (!is_drained).then_some(*peer)
        };
        self.entries.iter_mut().filter_map(waits).collect()
    }

    /// Asks the peers that still `receive` to confirm what was sent to them on shared links, and
    /// returns all those that a private link over a network leads to.
    pub fn confirm_delivery(&mut self, receives: impl Fn(usize) -> bool) -> BTreeSet<usize> {
        if let Some(sharing) = &self.sharing {
            for entry in self.entries.iter().filter(|entry| receives(entry.peer)) {
                sharing.links.confirm_delivery(sharing.substream(entry.peer, entry.class));
            }
        }
        self.entries.iter_mut().filter_map(|it| it.link.as_net().and(Some(it.peer))).collect()
    }

    /// Drops every link, after which no plugin or peer touches a user's buffer.
    pub fn close(&mut self) {
        // End this rank's own writes first, since their peers may be waiting in the same way.
        self.entries
            .iter_mut()
            .filter_map(|entry| entry.link.as_shm())
            .for_each(ShmLink::end_write);
        let deadline = Instant::now() + WRITE_WAIT;
        for link in self.entries.iter_mut().filter_map(|entry| entry.link.as_shm()) {
            link.revoke_grant(&self.resources, deadline);
        }
        self.entries.iter_mut().for_each(|entry| entry.link = Link::Pending);
        self.free_buffers();
        self.resources.devices = DeviceRanges::default();
        self.connector_seen = self.entries.len();
        if let Some(sharing) = self.sharing.take() {
            sharing.links.stop(sharing.communicator);
        }
    }

    /// Frees what private links use together, when there are none left.
    pub(crate) fn free_buffers(&mut self) {
        self.resources.blocks = BlockPool::default();
        self.resources.pool = SlicePool::default();
        self.resources.needs_service = false;
    }

    /// Why the shared link has been given up, if link `index` is a substream on such a link.
    pub fn shared_failure(&self, index: usize) -> Option<String> {
        let LinkEntry { link: Link::Shared(_), peer, class, .. } = &self.entries[index] else {
            return None;
        };
        let sharing = self.sharing.as_ref()?;
        sharing.links.failure(sharing.substream(*peer, *class))
    }

    /// Why link `index` is not delivering, if it is known not to.
    pub fn stall(&mut self, index: usize) -> Option<String> {
        let LinkEntry { link, peer, class, .. } = &mut self.entries[index];
        let mut report = LinkReport::new(*peer, Default::default());
        if let (Link::Shared(_), Some(sharing)) = (&link, &self.sharing) {
            sharing.links.report(sharing.substream(*peer, *class), &mut report);
        }
        link.private().report(&mut report);
        report.stall
    }

    /// How this rank is linked to each peer that it has talked to.
    pub fn report(&mut self) -> Vec<LinkReport> {
        let size = self.indices.len();
        let report = |peer: usize| {
            let past = self.sharing.as_ref().and_then(|sharing| sharing.past_traffic.get(&peer));
            let sent = past.copied().unwrap_or_default();
            let mut report = LinkReport::new(peer, sent);
            for class in LinkClass::ALL {
                let Some(index) = self.find(peer, class) else { continue };
                if let Some(sharing) = &self.sharing {
                    sharing.links.report(sharing.substream(peer, class), &mut report);
                }
                self.entries[index].link.private().report(&mut report);
            }
            (!report.plugin.is_empty()).then_some(report)
        };
        (0..size).filter_map(report).collect()
    }
}
