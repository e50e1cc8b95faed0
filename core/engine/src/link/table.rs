//! All the links of one communicator, or all the shared links of a rank.

use std::{sync::Arc, time::Duration};

use super::{Commons, Fault, Lane, Link, LinkReport, Pool, Sharing, device, memory};
use crate::{Parts, SharedLinks, allocations::Snapshot};

/// How often network links that no call is polling are polled anyway.
pub(crate) const SERVICE_EVERY: Duration = Duration::from_micros(200);

/// A link and whom it leads to.
pub(crate) struct Route {
    pub(crate) link: Link,
    pub(crate) peer: usize,
    pub(crate) lane: Lane,
}

/// All of an engine's links. A link keeps its index from when it is first wanted.
pub(crate) struct Links {
    pub(crate) routes: Vec<Route>,
    pub(crate) commons: Commons,
    /// For each rank and lane, the index of the link plus 1, or 0.
    indices: Vec<[u32; 2]>,
    /// How many of the routes the connector has seen.
    pub(crate) announced: usize,
    /// None if every link is private.
    pub(crate) sharing: Option<Box<Sharing>>,
}

impl Links {
    pub(crate) fn new(communicator: u32, size: usize, parts: Arc<Parts>) -> Self {
        let commons = Commons {
            communicator,
            parts,
            pool: Pool::default(),
            blocks: memory::Blocks::default(),
            allocations: Snapshot::default(),
            devices: device::DeviceRanges::default(),
            origin: 0,
            unsettled: false,
            needs_upkeep: false,
            moves: 0,
        };
        let indices = vec![[0; 2]; size];
        Self { routes: Vec::new(), commons, indices, announced: 0, sharing: None }
    }

    /// The links of a lone rank that has no plugins.
    #[cfg(any(fuzzing, test))]
    pub(super) fn bare() -> Self {
        static ALLOCATIONS: crate::Allocations = crate::Allocations::new();
        let parts = Parts {
            shm: None,
            p2p: None,
            nets: Vec::new(),
            chooser: oxccl_plan::Chooser::new(Vec::new()),
            allocations: &ALLOCATIONS,
            checksum: false,
            warn: |_| {},
        };
        Self::new(0, 1, Arc::new(parts))
    }

    #[inline]
    pub(crate) fn find(&self, peer: usize, lane: Lane) -> Option<usize> {
        (self.indices[peer][lane as usize] as usize).checked_sub(1)
    }

    /// The index of the link to `peer`, which the connector will make if it is new.
    #[inline]
    pub(crate) fn want(&mut self, peer: usize, lane: Lane) -> usize {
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
    pub(crate) fn shared_in_use(&self) -> Option<&SharedLinks> {
        let is_stream = |route: &Route| matches!(route.link, Link::Shared(_));
        Some(&self.sharing.as_ref().filter(|_| self.routes.iter().any(is_stream))?.links)
    }

    /// Wants a link in `lane` to each peer whose frames wait on a shared link.
    pub(crate) fn want_unread(&mut self, lane: Lane) {
        let Some(sharing) = &self.sharing else { return };
        let ranks = sharing.ranks.clone();
        for id in sharing.links.unread(sharing.communicator) {
            let peer = ranks.iter().position(|&rank| rank as usize == id.peer);
            peer.filter(|_| id.lane == lane).map(|peer| self.want(peer, lane));
        }
    }

    #[inline]
    pub(crate) fn get(&mut self, index: usize) -> (&mut Link, &mut Commons) {
        (&mut self.routes[index].link, &mut self.commons)
    }

    /// Takes back slices of the pool from links that are idle, if it is running out.
    #[inline]
    pub(crate) fn replenish_pool(&mut self) {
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
    pub(crate) fn service(&mut self) -> Result<(), (usize, Fault)> {
        self.commons.unsettled = false;
        for Route { link, peer, .. } in &mut self.routes {
            if let Some(link) = link.as_net() {
                link.service(&mut self.commons).map_err(|fault| (*peer, fault))?;
            }
        }
        Ok(())
    }

    /// Drops every link, after which no plugin touches a user's buffer.
    pub(crate) fn close(&mut self) {
        self.routes.iter_mut().for_each(|route| route.link = Link::Pending);
        self.free_buffers();
        self.commons.devices = device::DeviceRanges::default();
        self.announced = self.routes.len();
        if let Some(sharing) = self.sharing.take() {
            sharing.links.stop(sharing.communicator);
        }
    }

    /// Frees what private links use together, when there are none left.
    pub(crate) fn free_buffers(&mut self) {
        self.commons.blocks = memory::Blocks::default();
        self.commons.pool = Pool::default();
        self.commons.unsettled = false;
    }

    pub(crate) fn report(&mut self) -> Vec<LinkReport> {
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
