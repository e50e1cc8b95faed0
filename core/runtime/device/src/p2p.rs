//! The FIFOs between devices of one vendor on one host, which need no proxy.
//!
//! A rank owns the flags and slots of all that it sends. Its region of host memory has a page of
//! flags for each local peer, and then slots for each. Those slots are used only if the peer cannot
//! map the corresponding slots in the rank's device memory.

use std::collections::BTreeMap;

use oxccl_abi::{DeviceMemoryBox, RegionBox};
use oxccl_link::{CommInfo, LinkClass, RegionHandle, RegionKind, handle_from, ok_or_log};
use oxccl_os::lock;
use serde::{Deserialize, Serialize};

use crate::{
    buffer_config::BufferConfig,
    fifo::{FLAG_BYTES, Fifo, FifoKey, Route},
    flag::{DualAddress, PinnedWords, stamp_of},
    mapping_check::MappingCheck,
    resources::{DeviceResources, OwnedMemory},
    shutdown::{LocalPeer, LocalPeers},
    with_context,
};

/// Where in a page the flags start, after the region's token and its owner's shutdown stage.
const FLAGS_AT: usize = FLAG_BYTES;
const _: () = assert!(FLAGS_AT + LinkClass::ALL.len() * FLAG_BYTES <= 4096, "the smallest page");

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
    /// The host's address of the local peer's slots for this rank, and the device's if it has one.
    staging: usize,
    slots: Option<u64>,
}

/// A rank's state while it sets up FIFOs with its local peers.
pub(crate) struct P2pSetup<'a> {
    comm: &'a CommInfo,
    buffers: BufferConfig,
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
            buffers,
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

    /// Bytes of slots that a rank has for each local peer.
    fn bytes_per_peer(&self) -> usize {
        LinkClass::ALL.iter().map(|&class| self.buffers.fifo_bytes(class)).sum()
    }

    fn page_bytes(&self) -> usize {
        (self.local_ranks.len() - 1) * rustix::param::page_size()
    }

    fn region_bytes(&self) -> usize {
        self.page_bytes() + (self.local_ranks.len() - 1) * self.bytes_per_peer()
    }

    /// Where the page and the slots for the local rank at `reader` are, among those of `owner`.
    fn offsets(&self, owner: usize, reader: usize) -> (usize, usize) {
        let index = reader - usize::from(reader > owner);
        (index * rustix::param::page_size(), index * self.bytes_per_peer())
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
                check.mark(first, self.bytes_per_peer(), self.seed(self.position, reader))?;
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
        for (position, ..) in self.others() {
            // SAFETY: the page is in a region that `memory` keeps.
            let page =
                unsafe { PinnedWords::new(pages.add(self.offsets(self.position, position).0)) };
            LinkClass::ALL.iter().for_each(|&class| Fifo::open(flags(page, class)));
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

    /// Tries each local peer's handles. For each local rank, returns the route by which this rank
    /// can read what that rank sends, if there is a route.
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

    /// The address of this rank's slots among those of `owner`, if its device can really read them.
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
        if let Err(why) =
            check.verify(first, self.bytes_per_peer(), self.seed(owner, self.position))
        {
            oxccl_log::warn!(
                own,
                "rank {own} cannot read the GPU memory of rank {peer}: {why}. Their data goes \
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
        Ok(PeerMemory { page, staging: host + self.page_bytes() + slots, slots: None })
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
        memory: &mut OwnedMemory,
        routes: &[Vec<Option<Route>>],
    ) -> Result<(LocalPeers, BTreeMap<FifoKey, Fifo>), String> {
        let mut local_peers = BTreeMap::new();
        let mut fifos = BTreeMap::new();
        let own_slots = self.slots.as_ref().map(|slots| slots.address());
        let route_to = |peer: usize| routes[peer].get(self.position).copied().flatten();
        for (position, peer, device) in self.others() {
            let (Some(route_out), Some(found), Some(pages)) =
                (route_to(peer), self.found.get(&peer), self.pages)
            else {
                continue;
            };
            let (page, offset) = self.offsets(self.position, position);
            // SAFETY: the page is in a region that `memory` keeps.
            let page = unsafe { PinnedWords::new(pages.add(page)) };
            let mapped_slots =
                own_slots.filter(|_| route_out == Route::Mapped).map(|s| s + offset as u64);
            let outgoing = (true, page, mapped_slots, pages.host + self.page_bytes() + offset);
            for (sends, page, mapped, staging) in
                [outgoing, (false, found.page, found.slots, found.staging)]
            {
                let (route, mut slots) = match mapped {
                    Some(address) => (Route::Mapped, DualAddress::on_device(address)),
                    // SAFETY: the slots are in a region that `memory` keeps.
                    None => (Route::Staged, unsafe { memory.pin(staging, self.bytes_per_peer()) }?),
                };
                for class in LinkClass::ALL {
                    let key = FifoKey { peer, class, sends };
                    fifos.insert(
                        key,
                        Fifo::new(key, route, &self.buffers, flags(page, class), slots),
                    );
                    slots = slots.add(self.buffers.fifo_bytes(class));
                }
            }
            let is_in_process = device.process == self.local_ranks[self.position].1.process;
            local_peers.insert(peer, LocalPeer { own: page, theirs: found.page, is_in_process });
        }
        if self.others().any(|(_, peer, _)| route_to(peer) == Some(Route::Mapped)) {
            memory.own.extend(self.slots.take());
        }
        Ok((local_peers, fifos))
    }
}

/// Keeps a region for as long as `memory` lasts, and returns its address.
fn keep(memory: &mut OwnedMemory, region: RegionBox) -> usize {
    let address = region.address().expose_provenance();
    memory.regions.push(region);
    address
}

fn flags(page: PinnedWords, class: LinkClass) -> PinnedWords {
    page.add(FLAGS_AT + class as usize * FLAG_BYTES)
}
