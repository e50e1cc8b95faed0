//! The pipes between devices of one vendor on one host, which need no thread.
//!
//! A rank keeps the flags and slots of all that it sends. Its region of host memory has a page of
//! flags for each neighbour, and then slots for each, which are touched only if the neighbour
//! cannot map the same slots in the rank's device memory.

use std::collections::BTreeMap;

use oxccl_abi::{DeviceMemoryBox, RegionBox};
use oxccl_link::{CommInfo, LinkClass, RegionHandle, RegionKind, handle_from, ok_or_log};
use oxccl_os::lock;
use serde::{Deserialize, Serialize};

use crate::{
    asked,
    estate::{Estate, Holdings},
    flag::{Address, Words, stamp_of},
    mapping_check::MappingCheck,
    pipe::{FLAG_BYTES, Pipe, Route, Way},
    stage::{Neighbour, Neighbours},
    terms::Terms,
};

/// Where in a page the flags start, after the region's token and its owner's stage.
const FLAGS_AT: usize = FLAG_BYTES;
const _: () = assert!(FLAGS_AT + LinkClass::ALL.len() * FLAG_BYTES <= 4096, "the smallest page");

/// What the log says that a rank does without, if it cannot map a peer's slots.
const MAPPING: &str = "mapped device memory";

/// What a rank's card says of its device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Station {
    pub(crate) vendor: String,
    pub(crate) number: usize,
    pub(crate) uuid: [u8; 16],
    pub(crate) process: u64,
    /// Whether it maps peers' device memory, and lets them map its own.
    pub(crate) lends: bool,
}

/// What a rank shows its neighbours.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Offer {
    region: Option<RegionHandle>,
    /// The address of its slots on the device, and their name if other processes can map them.
    slots: Option<(u64, Option<Vec<u8>>)>,
}

/// What a rank got of a neighbour's memory.
struct Found {
    page: Words,
    /// The host's address of the neighbour's slots for this rank, and the device's if it has one.
    staging: usize,
    slots: Option<u64>,
}

/// A rank while it meets its neighbours.
pub(crate) struct Street<'a> {
    setup: &'a CommInfo,
    terms: Terms,
    /// This rank and its neighbours, in order.
    residents: Vec<(usize, &'a Station)>,
    position: usize,
    pages: Option<Address>,
    slots: Option<DeviceMemoryBox>,
    found: BTreeMap<usize, Found>,
}

impl<'a> Street<'a> {
    pub(crate) fn new(
        setup: &'a CommInfo,
        terms: Terms,
        residents: Vec<(usize, &'a Station)>,
    ) -> Self {
        let position = residents.iter().take_while(|resident| resident.0 != setup.rank).count();
        Self { setup, terms, residents, position, pages: None, slots: None, found: BTreeMap::new() }
    }

    fn others(&self) -> impl Iterator<Item = (usize, usize, &'a Station)> + use<'a> {
        let (own, residents) = (self.position, self.residents.clone().into_iter().enumerate());
        residents.filter(move |it| it.0 != own).map(|(at, (rank, station))| (at, rank, station))
    }

    /// Bytes of slots that a rank has for each neighbour.
    fn share(&self) -> usize {
        LinkClass::ALL.iter().map(|&lane| self.terms.pipe_bytes(lane)).sum()
    }

    fn page_bytes(&self) -> usize {
        (self.residents.len() - 1) * rustix::param::page_size()
    }

    fn region_bytes(&self) -> usize {
        self.page_bytes() + (self.residents.len() - 1) * self.share()
    }

    /// Where the page and the slots for the resident at `reader` are, among those of `owner`.
    fn offsets(&self, owner: usize, reader: usize) -> (usize, usize) {
        let index = reader - usize::from(reader > owner);
        (index * rustix::param::page_size(), index * self.share())
    }

    /// What the tokens in the slots of `owner` for `reader` follow from. No other slots have had
    /// it.
    fn seed(&self, owner: usize, reader: usize) -> u64 {
        stamp_of(&[
            RegionKind::DeviceFifos.token(self.setup, self.residents[owner].0),
            reader as u64,
        ])
    }

    /// Makes this rank's own memory.
    pub(crate) fn offer(&mut self, estate: &Estate) -> Result<Offer, String> {
        let offer = self.allocate(&mut lock(&estate.holdings))?;
        if let Some((slots, _)) = offer.slots {
            let check = MappingCheck::new(estate)?;
            for (reader, ..) in self.others() {
                let first = slots + self.offsets(self.position, reader).1 as u64;
                check.mark(first, self.share(), self.seed(self.position, reader))?;
            }
        }
        Ok(offer)
    }

    fn allocate(&mut self, holdings: &mut Holdings) -> Result<Offer, String> {
        if self.residents.len() == 1 {
            return Ok(Offer::default());
        }
        let size = self.region_bytes();
        let created = RegionHandle::create(self.setup, RegionKind::DeviceFifos, size);
        let Some((region, offered)) = created.map_err(|limit| limit.to_string())? else {
            return Ok(Offer::default());
        };
        let host = keep(holdings, region);
        // SAFETY: the pages are in a region of the holdings.
        let pages = unsafe { holdings.pin(host, self.page_bytes()) }?;
        self.pages = Some(pages);
        for (position, ..) in self.others() {
            // SAFETY: as above.
            let page = unsafe { Words::new(pages.add(self.offsets(self.position, position).0)) };
            LinkClass::ALL.iter().for_each(|&lane| Pipe::open(flags(page, lane)));
        }
        let mut offer = Offer { region: Some(offered), slots: None };
        if self.residents[self.position].1.lends {
            let slots = holdings.allocate(size - self.page_bytes())?;
            let name =
                ok_or_log(self.setup, "exporting device memory", slots.export().into_result());
            offer.slots = Some((slots.address(), name.map(|name| name.0.to_vec())));
            self.slots = Some(slots);
        }
        Ok(offer)
    }

    /// Tries what each neighbour offers. For each resident, gives the route by which this rank can
    /// read what that resident sends, if there is one.
    pub(crate) fn probe(
        &mut self,
        estate: &Estate,
        offers: &[Offer],
    ) -> Result<Vec<Option<Route>>, String> {
        let (setup, mut routes) = (self.setup, vec![None; self.residents.len()]);
        // A rank maps its peers' slots only if it lends its own.
        let check =
            self.slots.as_ref().and_then(|_| ok_or_log(setup, MAPPING, MappingCheck::new(estate)));
        for (position, rank, _) in self.others().filter(|_| self.pages.is_some()) {
            let Offer { region: Some(region), slots } = &offers[rank] else { continue };
            let attached = region.attach(setup, RegionKind::DeviceFifos, rank, self.region_bytes());
            let Some(region) = attached.map_err(|limit| limit.to_string())? else { continue };
            let pinned = self.pin_flags(&mut lock(&estate.holdings), position, region);
            let Some(mut found) = ok_or_log(setup, "a peer's flags", pinned) else { continue };
            found.slots = (check.as_ref().zip(slots.as_ref()))
                .and_then(|(check, slots)| self.map_and_verify(estate, check, position, slots));
            routes[position] =
                Some(if found.slots.is_some() { Route::Mapped } else { Route::Staged });
            self.found.insert(rank, found);
        }
        Ok(routes)
    }

    /// The address of this rank's slots among those of `owner`, if its device can really read them.
    fn map_and_verify(
        &self,
        estate: &Estate,
        check: &MappingCheck<'_>,
        owner: usize,
        slots: &(u64, Option<Vec<u8>>),
    ) -> Option<u64> {
        let own = self.setup.rank;
        let (peer, station) = self.residents[owner];
        let mapped_before = lock(&estate.holdings).mapped.len();
        let mapped = self.map(&mut lock(&estate.holdings), station, slots);
        let all = ok_or_log(self.setup, MAPPING, mapped)?;
        let first = all + self.offsets(owner, self.position).1 as u64;
        if let Err(why) = check.verify(first, self.share(), self.seed(owner, self.position)) {
            oxccl_log::warn!(
                own,
                "rank {own} cannot read the GPU memory of rank {peer}: {why}. Their data goes \
                 through host memory instead, which is slower. Check the host's IOMMU and PCIe ACS \
                 settings, or set NCCL_P2P_DISABLE=1"
            );
            // The peer may free its slots once it has heard, so they are unmapped first.
            lock(&estate.holdings).mapped.truncate(mapped_before);
            return None;
        }
        Some(first)
    }

    /// Keeps the region of the resident at `owner`, and pins its page for this rank.
    fn pin_flags(
        &self,
        holdings: &mut Holdings,
        owner: usize,
        region: RegionBox,
    ) -> Result<Found, String> {
        let host = keep(holdings, region);
        let (page, slots) = self.offsets(owner, self.position);
        // SAFETY: the page is in a region of the holdings.
        let page = unsafe { Words::new(holdings.pin(host + page, rustix::param::page_size())?) };
        Ok(Found { page, staging: host + self.page_bytes() + slots, slots: None })
    }

    /// The address at which this rank's device reads a neighbour's allocation.
    fn map(
        &self,
        holdings: &mut Holdings,
        theirs: &Station,
        (address, name): &(u64, Option<Vec<u8>>),
    ) -> Result<u64, String> {
        let (own, vendor) = (self.residents[self.position].1, &holdings.vendor);
        if own.process == theirs.process {
            if own.uuid != theirs.uuid {
                asked("read a peer's device", vendor.reach(own.number, theirs.number))?;
            }
            return Ok(*address);
        }
        let name = name.as_deref().and_then(handle_from);
        let name = name.ok_or("a peer's device memory is not exported")?;
        let mapped = asked("map a peer's device memory", vendor.map(own.number, &name))?;
        let address = mapped.address();
        holdings.mapped.push(mapped);
        Ok(address)
    }

    /// Makes the pipes with each neighbour where both have the other's flags, given every rank's
    /// `routes` from [`Self::probe`].
    pub(crate) fn settle(
        mut self,
        holdings: &mut Holdings,
        routes: &[Vec<Option<Route>>],
    ) -> Result<(Neighbours, BTreeMap<Way, Pipe>), String> {
        let (mut neighbours, mut pipes) = (BTreeMap::new(), BTreeMap::new());
        let own_slots = self.slots.as_ref().map(|slots| slots.address());
        let route_to = |peer: usize| routes[peer].get(self.position).copied().flatten();
        for (position, peer, station) in self.others() {
            let (Some(route_out), Some(found), Some(pages)) =
                (route_to(peer), self.found.get(&peer), self.pages)
            else {
                continue;
            };
            let (page, offset) = self.offsets(self.position, position);
            // SAFETY: the page is in a region of the holdings.
            let page = unsafe { Words::new(pages.add(page)) };
            let lent = own_slots.filter(|_| route_out == Route::Mapped).map(|s| s + offset as u64);
            let outgoing = (true, page, lent, pages.host + self.page_bytes() + offset);
            for (sends, page, mapped, staging) in
                [outgoing, (false, found.page, found.slots, found.staging)]
            {
                let (route, mut slots) = match mapped {
                    Some(address) => (Route::Mapped, Address::on_device(address)),
                    // SAFETY: the slots are in a region of the holdings.
                    None => (Route::Staged, unsafe { holdings.pin(staging, self.share()) }?),
                };
                for lane in LinkClass::ALL {
                    let way = Way { peer, lane, sends };
                    pipes.insert(way, Pipe::new(way, route, &self.terms, flags(page, lane), slots));
                    slots = slots.add(self.terms.pipe_bytes(lane));
                }
            }
            let is_in_process = station.process == self.residents[self.position].1.process;
            neighbours.insert(peer, Neighbour { own: page, theirs: found.page, is_in_process });
        }
        if self.others().any(|(_, peer, _)| route_to(peer) == Some(Route::Mapped)) {
            holdings.own.extend(self.slots.take());
        }
        Ok((neighbours, pipes))
    }
}

/// Keeps a region for as long as the holdings last, and returns its address.
fn keep(holdings: &mut Holdings, region: RegionBox) -> usize {
    let address = region.address().expose_provenance();
    holdings.regions.push(region);
    address
}

fn flags(page: Words, lane: LinkClass) -> Words {
    page.add(FLAGS_AT + lane as usize * FLAG_BYTES)
}
