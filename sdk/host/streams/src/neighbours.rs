//! The pipes between devices of one vendor on one host, which need no thread.
//!
//! A rank keeps the flags and slots of all that it sends. Its region of host memory has a page of
//! flags for each neighbour, and then slots for each, which are touched only if the neighbour
//! cannot map the same slots in the rank's device memory.

use std::collections::BTreeMap;

use oxccl_abi::{DeviceMemoryBox, Handle, RegionBox};
use oxccl_engine::Setup;
use serde::{Deserialize, Serialize};

use crate::{
    asked,
    binding::Station,
    estate::{Estate, Holdings},
    flag::{Address, Words, stamp_of},
    lock,
    mapping_check::MappingCheck,
    pipe::{Lane, Pipe, Route, Way},
    terms::Terms,
};

/// Where in a page, after the flags, its owner's token and stage are.
const TOKEN_AT: usize = Lane::ALL.len() * Lane::FLAG_BYTES;
const STAGE_AT: usize = TOKEN_AT + size_of::<u64>();

/// How far a rank is with dropping its communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Working,
    /// It will receive no more.
    Leaving,
    /// It has let go of its neighbours' device memory.
    Unmapped,
}

/// The two pages that a rank shares with a neighbour.
#[derive(Clone, Copy)]
pub(crate) struct Neighbour {
    own: Words,
    theirs: Words,
    pub(crate) is_in_process: bool,
}

/// By their ranks.
pub(crate) type Neighbours = BTreeMap<usize, Neighbour>;

impl Neighbour {
    pub(crate) fn announce(&self, stage: Stage) {
        self.own.add(STAGE_AT).store(stage as u64);
    }

    pub(crate) fn stage(&self) -> Stage {
        match self.theirs.add(STAGE_AT).load() {
            0 => Stage::Working,
            1 => Stage::Leaving,
            _ => Stage::Unmapped,
        }
    }
}

/// What a rank shows its neighbours.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Offer {
    region: Option<Vec<u8>>,
    /// The address of its slots on the device, and their name if other processes can map them.
    slots: Option<(u64, Option<Vec<u8>>)>,
}

/// How a rank can read what a neighbour sends, if it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Neither,
    Staged,
    Mapped,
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
    setup: &'a Setup,
    terms: Terms,
    /// This rank and its neighbours, in order.
    residents: Vec<(usize, &'a Station)>,
    position: usize,
    pages: Option<Address>,
    slots: Option<DeviceMemoryBox>,
    found: BTreeMap<usize, Found>,
}

/// A step of a probe may fail: the ranks then take another route.
fn optional<T>(rank: usize, result: Result<T, String>) -> Option<T> {
    result.inspect_err(|why| oxccl_log::info!(INIT | P2P | SHM, rank, "{why}")).ok()
}

fn handle(bytes: &[u8]) -> Result<Handle, String> {
    bytes.try_into().map(Handle).map_err(|_| "a peer's handle has the wrong length".into())
}

impl<'a> Street<'a> {
    pub(crate) fn new(
        setup: &'a Setup,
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
        Lane::ALL.iter().map(|lane| lane.bytes(&self.terms)).sum()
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

    fn token(&self, owner: usize) -> u64 {
        self.residents[owner].1.process ^ self.setup.id ^ owner as u64
    }

    /// What the tokens in the slots of `owner` for `reader` follow from. No other slots have had it.
    fn seed(&self, owner: usize, reader: usize) -> u64 {
        let job = bytemuck::pod_read_unaligned(&self.setup.key[..size_of::<u64>()]);
        stamp_of(&[job, self.token(owner), reader as u64])
    }

    /// Keeps a region that is large enough, and returns its address.
    fn keep(&self, holdings: &mut Holdings, region: RegionBox) -> Result<usize, String> {
        if region.size() < self.region_bytes() {
            return Err("a region of shared memory is too small".into());
        }
        let address = region.address().expose_provenance();
        holdings.regions.push(region);
        Ok(address)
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
        let (parts, rank, size) = (&self.setup.parts, self.setup.rank, self.region_bytes());
        let region = match (&parts.shm, &parts.p2p) {
            _ if self.residents.len() == 1 => return Ok(Offer::default()),
            (Some(shm), _) => shm.part.create(size),
            (None, Some(p2p)) => p2p.part.allocate(size),
            (None, None) => return Ok(Offer::default()),
        };
        let Some(region) = optional(rank, asked("make shared memory", region)) else {
            return Ok(Offer::default());
        };
        let name = region.handle().0.to_vec();
        let host = self.keep(holdings, region)?;
        // SAFETY: the pages are in a region of the holdings.
        let pages = unsafe { holdings.pin(host, self.page_bytes()) }?;
        self.pages = Some(pages);
        for (position, ..) in self.others() {
            // SAFETY: as above.
            let page = unsafe { Words::new(pages.add(self.offsets(self.position, position).0)) };
            Lane::ALL.iter().for_each(|&lane| Pipe::open(flags(page, lane)));
            page.add(TOKEN_AT).store(self.token(self.position));
        }
        let mut offer = Offer { region: Some(name), slots: None };
        if self.residents[self.position].1.lends {
            let slots = holdings.allocate(size - self.page_bytes())?;
            let name = optional(rank, asked("export device memory", slots.export()));
            offer.slots = Some((slots.address(), name.map(|name| name.0.to_vec())));
            self.slots = Some(slots);
        }
        Ok(offer)
    }

    /// Tries what each neighbour offers, and gives a verdict for each resident.
    pub(crate) fn probe(&mut self, estate: &Estate, offers: &[Offer]) -> Vec<Verdict> {
        let (mut verdicts, own) = (vec![Verdict::Neither; self.residents.len()], self.setup.rank);
        // A rank maps its peers' slots only if it lends its own.
        let check = self.slots.as_ref().and_then(|_| optional(own, MappingCheck::new(estate)));
        for (position, rank, _) in self.others().filter(|_| self.pages.is_some()) {
            let Offer { region: Some(region), slots } = &offers[rank] else { continue };
            let attached = self.attach(&mut lock(&estate.holdings), position, region);
            let Some(mut found) = optional(own, attached) else { continue };
            found.slots = (check.as_ref().zip(slots.as_ref()))
                .and_then(|(check, slots)| self.map_and_verify(estate, check, position, slots));
            verdicts[position] =
                if found.slots.is_some() { Verdict::Mapped } else { Verdict::Staged };
            self.found.insert(rank, found);
        }
        verdicts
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
        let all = optional(own, self.map(&mut lock(&estate.holdings), station, slots))?;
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

    fn attach(&self, holdings: &mut Holdings, owner: usize, name: &[u8]) -> Result<Found, String> {
        let (parts, name) = (&self.setup.parts, handle(name)?);
        let region = match (&parts.shm, &parts.p2p) {
            (Some(shm), _) => shm.part.attach(&name),
            (None, Some(p2p)) => p2p.part.map(&name),
            (None, None) => return Err("there is no shared memory".into()),
        };
        let host = self.keep(holdings, asked("attach a peer's shared memory", region)?)?;
        let (page, slots) = self.offsets(owner, self.position);
        // SAFETY: the page is in a region of the holdings.
        let page = unsafe { Words::new(holdings.pin(host + page, rustix::param::page_size())?) };
        if page.add(TOKEN_AT).load() != self.token(owner) {
            return Err("a peer's shared memory is not what it offered".into());
        }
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
        let name = handle(name.as_ref().ok_or("a peer's device memory is not exported")?)?;
        let mapped = asked("map a peer's device memory", vendor.map(own.number, &name))?;
        let address = mapped.address();
        holdings.mapped.push(mapped);
        Ok(address)
    }

    /// Makes the pipes with each neighbour where both have the other's flags, given every rank's
    /// verdicts.
    pub(crate) fn settle(
        mut self,
        holdings: &mut Holdings,
        verdicts: &[Vec<Verdict>],
    ) -> Result<(Neighbours, BTreeMap<Way, Pipe>), String> {
        let (mut neighbours, mut pipes) = (BTreeMap::new(), BTreeMap::new());
        let own_slots = self.slots.as_ref().map(|slots| slots.address());
        for (position, peer, station) in self.others() {
            let verdict = verdicts[peer].get(self.position).filter(|&&v| v != Verdict::Neither);
            let (Some(verdict), Some(found), Some(pages)) =
                (verdict, self.found.get(&peer), self.pages)
            else {
                continue;
            };
            let (page, offset) = self.offsets(self.position, position);
            // SAFETY: the page is in a region of the holdings.
            let page = unsafe { Words::new(pages.add(page)) };
            let lent = own_slots.filter(|_| *verdict == Verdict::Mapped).map(|s| s + offset as u64);
            let outgoing = (true, page, lent, pages.host + self.page_bytes() + offset);
            for (sends, page, mapped, staging) in
                [outgoing, (false, found.page, found.slots, found.staging)]
            {
                let (route, mut slots) = match mapped {
                    Some(address) => (Route::Mapped, Address::on_device(address)),
                    // SAFETY: the slots are in a region of the holdings.
                    None => (Route::Staged, unsafe { holdings.pin(staging, self.share()) }?),
                };
                for lane in Lane::ALL {
                    let way = Way { peer, lane, sends };
                    pipes.insert(way, Pipe::new(way, route, &self.terms, flags(page, lane), slots));
                    slots = slots.add(lane.bytes(&self.terms));
                }
            }
            let is_in_process = station.process == self.residents[self.position].1.process;
            neighbours.insert(peer, Neighbour { own: page, theirs: found.page, is_in_process });
        }
        let is_mapped = |(_, peer, _): (_, usize, _)| {
            verdicts[peer].get(self.position) == Some(&Verdict::Mapped)
        };
        if self.others().any(is_mapped) {
            holdings.own.extend(self.slots.take());
        }
        Ok((neighbours, pipes))
    }
}

fn flags(page: Words, lane: Lane) -> Words {
    page.add(lane as usize * Lane::FLAG_BYTES)
}
