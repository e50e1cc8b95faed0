//! This rank's segment, and the probe of a peer's segment and buffers.

use std::sync::Arc;

use oxccl_abi::RegionBox;
use serde::{Deserialize, Serialize};

use crate::{
    Commons, Fault, Lane, RegionKind, RegionOffer, Setup, handle_from, ok_or_log,
    shm::{Access, Segment, ShmLink},
};

const TOKEN_BYTES: usize = RegionOffer::TOKEN_BYTES;

/// The memory that a rank shows its neighbours.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Offer {
    /// If `P2p` made the segment, it holds only the rings.
    segment: RegionOffer,
    /// A token, as an allocation to map and as the handle of a buffer to read.
    to_map: Option<RegionOffer>,
    to_read: Option<Vec<u8>>,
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

/// The ranks on this rank's host.
fn neighbours(setup: &Setup) -> impl Iterator<Item = usize> {
    (0..setup.hosts.len()).filter(|&rank| setup.hosts[rank] == setup.hosts[setup.rank])
}

impl Local {
    /// None if no plugin can share memory here.
    pub(super) fn new(setup: &Setup) -> Result<Option<Self>, Fault> {
        let ranks = neighbours(setup).count();
        let has_pool = setup.parts.shm.is_some();
        let size = Segment::size(ranks, has_pool);
        let Some((region, offered)) = RegionOffer::create(setup, RegionKind::Segment, size)? else {
            return Ok(None);
        };
        let Some(segment) = Segment::new(region, ranks, has_pool) else { return Ok(None) };
        segment.open();

        let (probe, to_map) =
            RegionOffer::create(setup, RegionKind::AccessProbe, TOKEN_BYTES)?.unzip();
        let to_read = probe.as_ref().zip(setup.parts.p2p.as_ref()).and_then(|(probe, p2p)| {
            let exported = p2p.part.export(probe.address().expose_provenance(), TOKEN_BYTES);
            Some(ok_or_log(setup, "reads", exported.into_result())?.0.to_vec())
        });
        let offer = Offer { segment: offered, to_map, to_read };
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
            self.offer.segment.plugin
        );
        ShmLink::new(commons, &self.offer.segment.plugin, mine, theirs, lane, verdict.access)
    }
}

impl Offer {
    /// Tries everything that `owner` offers. Sharing is proved by finding its token.
    pub(super) fn probe(
        &self,
        setup: &Setup,
        owner: usize,
    ) -> Result<(Option<Segment>, Verdict), Fault> {
        let ranks = neighbours(setup).count();
        let has_pool = self.segment.is_from_shm;
        let size = Segment::size(ranks, has_pool);
        let region = self.segment.attach(setup, RegionKind::Segment, owner, size)?;
        let segment = region.and_then(|region| Segment::new(region, ranks, has_pool));
        let mut access = Access { read: false, map: false };
        if let Some(to_map) = self.to_map.as_ref().filter(|_| segment.is_some()) {
            access.map =
                to_map.attach(setup, RegionKind::AccessProbe, owner, TOKEN_BYTES)?.is_some();
            access.read = self.read_token(setup, &to_map.plugin)
                == Some(RegionKind::AccessProbe.token(setup, owner));
        }
        let verdict = Verdict { attached: segment.is_some(), access };
        Ok((segment, verdict))
    }

    /// The word that the owner offers to be read, if this rank can read it through `plugin`.
    fn read_token(&self, setup: &Setup, plugin: &str) -> Option<u64> {
        let p2p = setup.parts.p2p.as_ref().filter(|p2p| p2p.name == plugin)?;
        let handle = handle_from(self.to_read.as_ref()?)?;
        let mut found = 0_u64;
        // SAFETY: the target is a local of that size.
        let result = unsafe { p2p.part.read(&handle, 0, (&raw mut found).cast(), TOKEN_BYTES) };
        ok_or_log(setup, "reads of private buffers", result.into_result()).map(|()| found)
    }
}
