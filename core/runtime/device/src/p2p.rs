//! The FIFOs between devices of one vendor on one host, which need no proxy.
//!
//! A rank's region of host memory has a page for each local peer, and then an *area* of slots for
//! each. The rank has the same areas in its device's memory, and a pair uses those if each of the
//! two can map the other's.

use std::collections::BTreeMap;

use oxccl_abi::{DeviceMemoryBox, RegionBox};
use oxccl_link::{CommInfo, LinkClass, RegionHandle, RegionKind, handle_from, ok_or_log};
use oxccl_os::lock;
use serde::{Deserialize, Serialize};

use crate::{
    buffer_config::BufferConfig,
    fifo::{Fifo, FifoKey, Route},
    flag::{DualAddress, PinnedWords, stamp_of},
    mailbox::Doorbell,
    mapping_check::MappingCheck,
    peer_area::{AreaLayout, pinned_flags},
    registry::Registry,
    resources::{DeviceResources, OwnedMemory},
    shutdown::{LocalPeer, LocalPeers},
    with_context,
};

/// What the log says that a rank does without, if it cannot map a peer's slots.
const MAPPING: &str = "mapped device memory";

/// What a rank tells the others about its device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PeerDevice {
    pub(crate) vendor: String,
    pub(crate) number: usize,
    pub(crate) uuid: [u8; 16],
    pub(crate) process: u64,
    /// Whether the rank maps peers' device memory, and lets them map its own.
    pub(crate) allows_p2p: bool,
}

/// The handles that a rank sends to its local peers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FifoHandles {
    region: Option<RegionHandle>,
    /// The address of the rank's slots on the device, and their IPC handle if other processes can
    /// map them.
    slots: Option<(u64, Option<Vec<u8>>)>,
}

/// What a rank could map of a local peer's memory.
struct PeerMemory {
    page: PinnedWords,
    first_page: PinnedWords,
    /// The address of the local peer's area for this rank in its region, and on its device if this
    /// rank can map that.
    staging: usize,
    slots: Option<u64>,
}

/// A rank's state while it sets up FIFOs with its local peers.
pub(crate) struct P2pSetup<'a> {
    comm: &'a CommInfo,
    area: AreaLayout,
    /// This rank and its local peers, in order.
    local_ranks: Vec<(usize, &'a PeerDevice)>,
    position: usize,
    pages: Option<DualAddress>,
    slots: Option<DeviceMemoryBox>,
    found: BTreeMap<usize, PeerMemory>,
}

impl<'a> P2pSetup<'a> {
    pub(crate) fn new(
        comm: &'a CommInfo,
        buffers: BufferConfig,
        local_ranks: Vec<(usize, &'a PeerDevice)>,
    ) -> Self {
        let position =
            local_ranks.iter().take_while(|local_peer| local_peer.0 != comm.rank).count();
        Self {
            comm,
            area: AreaLayout { buffers },
            local_ranks,
            position,
            pages: None,
            slots: None,
            found: BTreeMap::new(),
        }
    }

    fn others(&self) -> impl Iterator<Item = (usize, usize, &'a PeerDevice)> + use<'a> {
        let own = self.position;
        let local_ranks = self.local_ranks.clone().into_iter().enumerate();
        local_ranks.filter(move |it| it.0 != own).map(|(at, (rank, device))| (at, rank, device))
    }

    fn page_bytes(&self) -> usize {
        (self.local_ranks.len() - 1) * rustix::param::page_size()
    }

    fn region_bytes(&self) -> usize {
        self.page_bytes() + (self.local_ranks.len() - 1) * self.area.bytes()
    }

    /// Where the page and the slots for the local rank at `reader` are, among those of `owner`.
    fn offsets(&self, owner: usize, reader: usize) -> (usize, usize) {
        let index = reader - usize::from(reader > owner);
        (index * rustix::param::page_size(), index * self.area.bytes())
    }

    /// The seed of the tokens in the slots of `owner` for `reader`. No other slots have had it.
    fn seed(&self, owner: usize, reader: usize) -> u64 {
        stamp_of(&[
            RegionKind::DeviceFifos.token(self.comm, self.local_ranks[owner].0),
            reader as u64,
        ])
    }

    /// Allocates this rank's own memory, and marks its slots so that peers can verify their
    /// mappings.
    pub(crate) fn create_handles(
        &mut self,
        resources: &DeviceResources,
    ) -> Result<FifoHandles, String> {
        let handles = self.allocate(&mut lock(&resources.memory))?;
        if let Some((slots, _)) = handles.slots {
            let check = MappingCheck::new(resources)?;
            for (reader, ..) in self.others() {
                let first = slots + self.offsets(self.position, reader).1 as u64;
                check.mark(first, self.area.bytes(), self.seed(self.position, reader))?;
                let Some(table) = &resources.fifo_table else { continue };
                for class in LinkClass::ALL {
                    let control = first + self.area.offsets(class).1 as u64;
                    table.zero(control, self.area.control_bytes(class))?;
                }
            }
        }
        Ok(handles)
    }

    fn allocate(&mut self, memory: &mut OwnedMemory) -> Result<FifoHandles, String> {
        if self.local_ranks.len() == 1 {
            return Ok(FifoHandles::default());
        }
        let size = self.region_bytes();
        let created = RegionHandle::create(self.comm, RegionKind::DeviceFifos, size);
        let Some((region, handle)) = created.map_err(|limit| limit.to_string())? else {
            return Ok(FifoHandles::default());
        };
        let host = keep(memory, region);
        // SAFETY: the pages are in a region that `memory` keeps.
        let pages = unsafe { memory.pin(host, self.page_bytes()) }?;
        self.pages = Some(pages);
        for (position, ..) in self.others().filter(|_| !self.area.buffers.runs_kernel_plans) {
            // SAFETY: the page is in a region that `memory` keeps.
            let page =
                unsafe { PinnedWords::new(pages.add(self.offsets(self.position, position).0)) };
            LinkClass::ALL.iter().for_each(|&class| Fifo::open(pinned_flags(page, class)));
        }
        let mut handles = FifoHandles { region: Some(handle), slots: None };
        if self.local_ranks[self.position].1.allows_p2p {
            let slots = memory.allocate(size - self.page_bytes())?;
            let ipc_handle =
                ok_or_log(self.comm, "exporting device memory", slots.export().into_result());
            handles.slots =
                Some((slots.address(), ipc_handle.map(|ipc_handle| ipc_handle.0.to_vec())));
            self.slots = Some(slots);
        }
        Ok(handles)
    }

    /// Tries each local peer's handles. For each local rank, returns the best route by which this
    /// rank can reach that rank's memory, if there is a route.
    pub(crate) fn probe(
        &mut self,
        resources: &DeviceResources,
        all_handles: &[FifoHandles],
    ) -> Result<Vec<Option<Route>>, String> {
        let comm = self.comm;
        let mut routes = vec![None; self.local_ranks.len()];
        // A rank maps its peers' slots only if it lets them map its own.
        let check = self
            .slots
            .as_ref()
            .and_then(|_| ok_or_log(comm, MAPPING, MappingCheck::new(resources)));
        for (position, rank, _) in self.others().filter(|_| self.pages.is_some()) {
            let FifoHandles { region: Some(region), slots } = &all_handles[rank] else { continue };
            let attached = region.attach(comm, RegionKind::DeviceFifos, rank, self.region_bytes());
            let Some(region) = attached.map_err(|limit| limit.to_string())? else { continue };
            let pinned = self.pin_flags(&mut lock(&resources.memory), position, region);
            let Some(mut found) = ok_or_log(comm, "a peer's flags", pinned) else { continue };
            found.slots = (check.as_ref().zip(slots.as_ref()))
                .and_then(|(check, slots)| self.map_and_verify(resources, check, position, slots));
            routes[position] =
                Some(if found.slots.is_some() { Route::Mapped } else { Route::Staged });
            self.found.insert(rank, found);
        }
        Ok(routes)
    }

    /// The address of this rank's slots among those of `owner`, if its device can really use them.
    fn map_and_verify(
        &self,
        resources: &DeviceResources,
        check: &MappingCheck<'_>,
        owner: usize,
        slots: &(u64, Option<Vec<u8>>),
    ) -> Option<u64> {
        let own = self.comm.rank;
        let (peer, device) = self.local_ranks[owner];
        let mapped_before = lock(&resources.memory).mapped.len();
        let mapped = self.map(&mut lock(&resources.memory), device, slots);
        let all = ok_or_log(self.comm, MAPPING, mapped)?;
        let first = all + self.offsets(owner, self.position).1 as u64;
        if let Err(why) = check.verify(first, self.area.bytes(), self.seed(owner, self.position)) {
            oxccl_log::warn!(
                own,
                "rank {own} cannot use the GPU memory of rank {peer}: {why}. Their data goes \
                 through host memory instead, which is slower. Check the host's IOMMU and PCIe ACS \
                 settings, or set NCCL_P2P_DISABLE=1"
            );
            // The peer may free its slots once it has heard, so they are unmapped first.
            lock(&resources.memory).mapped.truncate(mapped_before);
            return None;
        }
        Some(first)
    }

    /// Keeps the region of the local rank at `owner`, and pins its page for this rank.
    fn pin_flags(
        &self,
        memory: &mut OwnedMemory,
        owner: usize,
        region: RegionBox,
    ) -> Result<PeerMemory, String> {
        let host = keep(memory, region);
        let (page, slots) = self.offsets(owner, self.position);
        // SAFETY: the page is in a region that `memory` keeps.
        let page =
            unsafe { PinnedWords::new(memory.pin(host + page, rustix::param::page_size())?) };
        // SAFETY: the page is in a region that `memory` keeps. No device uses this address.
        let first_page = unsafe { PinnedWords::new(DualAddress { host, device: 0 }) };
        Ok(PeerMemory { page, first_page, staging: host + self.page_bytes() + slots, slots: None })
    }

    /// The address at which this rank's device reads a local peer's allocation.
    fn map(
        &self,
        memory: &mut OwnedMemory,
        theirs: &PeerDevice,
        (address, ipc_handle): &(u64, Option<Vec<u8>>),
    ) -> Result<u64, String> {
        let own = self.local_ranks[self.position].1;
        let vendor = &memory.vendor;
        if own.process == theirs.process {
            if own.uuid != theirs.uuid {
                with_context("read a peer's device", vendor.reach(own.number, theirs.number))?;
            }
            return Ok(*address);
        }
        let ipc_handle = ipc_handle.as_deref().and_then(handle_from);
        let ipc_handle = ipc_handle.ok_or("a peer's device memory is not exported")?;
        let mapped =
            with_context("map a peer's device memory", vendor.map(own.number, &ipc_handle))?;
        let address = mapped.address();
        memory.mapped.push(mapped);
        Ok(address)
    }

    /// Makes the FIFOs with each local peer where both have the other's flags, given every rank's
    /// `routes` from [`Self::probe`].
    pub(crate) fn finish(
        mut self,
        resources: &mut DeviceResources,
        routes: &[Vec<Option<Route>>],
    ) -> Result<(), String> {
        let memory = &mut *lock(&resources.memory);
        let own_slots = self.slots.as_ref().map(|slots| slots.address());
        let route_of = |peer: usize| routes[peer].get(self.position).copied().flatten();
        let mut readers = LocalPeers::new();
        for (position, peer, device) in self.others() {
            let (Some(their_route), Some(found), Some(pages)) =
                (route_of(peer), self.found.get(&peer), self.pages)
            else {
                continue;
            };
            let (page, offset) = self.offsets(self.position, position);
            let local_peer = LocalPeer {
                // SAFETY: the page is in a region that `memory` keeps.
                own: unsafe { PinnedWords::new(pages.add(page)) },
                theirs: found.page,
                first_page: found.first_page,
                is_in_process: device.process == self.local_ranks[self.position].1.process,
            };
            let (route, areas) = match (their_route, own_slots, found.slots) {
                (Route::Mapped, Some(own), Some(theirs)) => {
                    readers
                        .extend(self.area.buffers.runs_kernel_plans.then_some((peer, local_peer)));
                    (Route::Mapped, [own + offset as u64, theirs].map(DualAddress::on_device))
                }
                _ => {
                    // SAFETY: both areas are in regions that `memory` keeps.
                    let mut pin = |area| unsafe { memory.pin(area, self.area.bytes()) };
                    let own = pin(pages.host + self.page_bytes() + offset)?;
                    (Route::Staged, [own, pin(found.staging)?])
                }
            };
            for key in FifoKey::all_with(peer) {
                let fifo = self.area.fifo(
                    key,
                    route,
                    areas,
                    &local_peer,
                    resources.fifo_table.as_ref(),
                )?;
                lock(&resources.tables).fifos.insert(key, fifo);
            }
            resources.local_peers.insert(peer, local_peer);
        }
        // SAFETY: the page is in a region that `memory` keeps.
        let doorbell =
            self.pages.map(|first| Doorbell::in_page(unsafe { PinnedWords::new(first) }));
        resources.registry = Registry::new(readers, doorbell);
        // A peer that has mapped the areas keeps them mapped, even if the pair does not use them.
        if self.others().any(|(_, peer, _)| route_of(peer) == Some(Route::Mapped)) {
            memory.own.extend(self.slots.take());
        } else if self.slots.is_some() {
            memory.used.device_bytes -= self.region_bytes() - self.page_bytes();
        }
        Ok(())
    }
}

/// Keeps a region for as long as `memory` lasts, and returns its address.
fn keep(memory: &mut OwnedMemory, region: RegionBox) -> usize {
    let address = region.address().expose_provenance();
    memory.regions.push(region);
    address
}
