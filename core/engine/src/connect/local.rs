//! This rank's shared memory, and the probe of a peer's.

use std::sync::Arc;

use abi_stable::std_types::RString;
use oxccl_abi::{Handle, Outcome, RegionBox};
use oxccl_limits::{check_file_size, check_memory};
use serde::{Deserialize, Serialize};

use crate::{
    Setup,
    link::{Access, Commons, Fault, Lane, Segment, ShmLink, check_mapping},
};

const TOKEN_BYTES: usize = size_of::<u64>();

/// A plugin's name, and its handle for some memory.
type Named = (String, Vec<u8>);

/// The memory that a rank shows its neighbours.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Offer {
    segment: Named,
    /// Whether `Shm` made the segment. If not, `P2p` did, and it holds only the rings.
    from_shm: bool,
    /// A page that holds the rank's token, as an allocation to map and as a buffer to read.
    to_map: Option<Named>,
    to_read: Option<Named>,
}

/// What a rank could do with a peer's offer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub(super) attached: bool,
    access: Access,
}

pub(super) struct Local {
    pub(super) segment: Arc<Segment>,
    offer: Offer,
    _probe: Option<RegionBox>,
}

/// A value by which memory is known to be that of `rank`, in this communicator of this job.
fn token(setup: &Setup, rank: usize) -> u64 {
    bytemuck::pod_read_unaligned(&setup.proof(&[rank as u64]).as_bytes()[..size_of::<u64>()])
}

/// The ranks on this rank's host.
fn neighbours(setup: &Setup) -> impl Iterator<Item = usize> {
    (0..setup.hosts.len()).filter(|&rank| setup.hosts[rank] == setup.hosts[setup.rank])
}

/// A step of a probe may fail: the ranks then do without it.
fn optional<T>(what: &str, result: Result<T, RString>) -> Option<T> {
    let log =
        |reason: &_| oxccl_log::info!(INIT | SHM | P2P, None, "doing without {what}: {reason}");
    result.inspect_err(log).ok()
}

/// What a plugin was asked to do with so many bytes of shared memory.
#[derive(Clone, Copy)]
enum Request {
    Make(usize),
    Map(usize),
}

/// Passes on a plugin's answer, unless this rank is at a limit. That fails the call, where any other
/// error leads to the network: a network needs memory and descriptors too, and is far slower.
fn within_limits(
    request: Request,
    answer: Outcome<RegionBox>,
) -> Result<Result<RegionBox, RString>, Fault> {
    let answer = answer.into_result();
    let checked = match (&answer, request) {
        (Ok(_), _) => check_memory(0),
        (Err(_), Request::Make(size)) => check_file_size(size).and_then(|()| check_mapping(size)),
        (Err(_), Request::Map(size)) => check_mapping(size),
    };
    checked.map(|()| answer).map_err(|limit| {
        let action = match request {
            Request::Make(size) => format!("make {size} bytes of shared memory"),
            Request::Map(size) => format!("map {size} bytes of a peer's shared memory"),
        };
        Fault::exhausted(action, limit)
    })
}

impl Local {
    /// None if no plugin can share memory here.
    pub(super) fn new(setup: &Setup) -> Result<Option<Self>, Fault> {
        let (parts, ranks, token) =
            (&setup.parts, neighbours(setup).count(), token(setup, setup.rank));
        let from_shm = parts.shm.is_some();
        let size = Segment::size(ranks, from_shm);
        let (plugin, region) = match (&parts.shm, &parts.p2p) {
            (Some(shm), _) => (&shm.name, shm.part.create(size)),
            (None, Some(p2p)) => (&p2p.name, p2p.part.allocate(size)),
            (None, None) => return Ok(None),
        };
        let warn = |why: &RString| (parts.warn)(&format!("{why}; using the network instead"));
        let Ok(region) = within_limits(Request::Make(size), region)?.inspect_err(warn) else {
            return Ok(None);
        };
        let named = |plugin: &String, handle: Handle| (plugin.clone(), handle.0.to_vec());
        let mut offer = Offer {
            segment: named(plugin, region.handle()),
            from_shm,
            to_map: None,
            to_read: None,
        };
        let Some(segment) = Segment::new(region, ranks, from_shm) else { return Ok(None) };
        segment.open(token);

        let mut probe = None;
        if let Some(p2p) = &parts.p2p {
            let page = within_limits(Request::Make(TOKEN_BYTES), p2p.part.allocate(TOKEN_BYTES))?;
            probe = optional("peer access", page).inspect(|page| {
                // SAFETY: the allocation is new, and as large as was asked.
                unsafe { page.address().cast::<u64>().write_unaligned(token) };
                let exported = p2p.part.export(page.address().expose_provenance(), TOKEN_BYTES);
                offer.to_map = Some(named(&p2p.name, page.handle()));
                offer.to_read =
                    optional("reads", exported.into_result()).map(|h| named(&p2p.name, h));
            });
        }
        Ok(Some(Self { segment: Arc::new(segment), offer, _probe: probe }))
    }

    pub(super) fn offer(&self) -> Offer {
        self.offer.clone()
    }

    /// The link to a peer that has attached this rank's segment.
    pub(super) fn link(
        &self,
        (setup, commons): (&Setup, &Commons),
        peer: usize,
        theirs: Arc<Segment>,
        lane: Lane,
        verdict: &Verdict,
    ) -> ShmLink {
        let index = |rank| neighbours(setup).take_while(|&other| other < rank).count();
        let (mine, theirs) = ((self.segment.clone(), index(setup.rank)), (theirs, index(peer)));
        let (name, Access { read, map }) = (super::link_name(setup, peer, lane), verdict.access);
        oxccl_log::info!(
            INIT | SHM | P2P,
            setup.rank,
            "{name} via SHM/{} (peer can read: {read}, can map: {map})",
            self.offer.segment.0
        );
        ShmLink::new(commons, &self.offer.segment.0, mine, theirs, lane, verdict.access)
    }
}

impl Offer {
    /// Tries everything that `owner` offers. Sharing is proved by finding its token.
    pub(super) fn probe(
        &self,
        setup: &Setup,
        owner: usize,
    ) -> Result<(Option<Segment>, Verdict), Fault> {
        let (parts, token) = (&setup.parts, token(setup, owner));
        let handle = |(plugin, handle): &Named, mine: &String| {
            Some(Handle(handle.as_slice().try_into().ok()?)).filter(|_| plugin == mine)
        };
        let mapped_by_p2p = |named: &Named| {
            parts.p2p.as_ref().and_then(|p2p| Some(p2p.part.map(&handle(named, &p2p.name)?)))
        };
        let region = |what: &str, size: usize, answer: Option<Outcome<RegionBox>>| {
            let Some(answer) = answer else { return Ok(None) };
            within_limits(Request::Map(size), answer).map(|answer| optional(what, answer))
        };
        let attached = if self.from_shm {
            let shm = parts.shm.as_ref();
            shm.and_then(|shm| Some(shm.part.attach(&handle(&self.segment, &shm.name)?)))
        } else {
            mapped_by_p2p(&self.segment)
        };
        let ranks = neighbours(setup).count();
        let segment = region("shared memory", Segment::size(ranks, self.from_shm), attached)?
            .and_then(|region| Segment::new(region, ranks, self.from_shm))
            .filter(|segment| segment.token() == token);

        let p2p = parts.p2p.as_ref().filter(|_| segment.is_some());
        let page = self.to_map.as_ref().filter(|_| segment.is_some()).and_then(mapped_by_p2p);
        let page = region("mapped buffers", TOKEN_BYTES, page)?;
        let page = page.filter(|page| page.size() >= TOKEN_BYTES);
        // SAFETY: the mapping is large enough, and its owner wrote it before offering it.
        let mapped = page.map(|page| unsafe { page.address().cast::<u64>().read_unaligned() });
        let read = p2p.zip(self.to_read.as_ref()).and_then(|(p2p, named)| {
            let (handle, mut found) = (handle(named, &p2p.name)?, 0_u64);
            // SAFETY: the target is a local of that size.
            let result =
                unsafe { p2p.part.read(&handle, 0, (&raw mut found).cast(), size_of::<u64>()) };
            optional("reads of private buffers", result.into_result()).map(|()| found)
        });
        let access = Access { read: read == Some(token), map: mapped == Some(token) };
        let verdict = Verdict { attached: segment.is_some(), access };
        Ok((segment, verdict))
    }
}
