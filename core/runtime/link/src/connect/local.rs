//! This rank's shared-memory segment, and the probe of a local peer's segment and buffers.

use std::sync::Arc;

use oxccl_abi::RegionBox;
use serde::{Deserialize, Serialize};

use crate::{
    CommInfo, LinkClass, LinkError, LinkResources, RegionHandle, RegionKind, handle_from,
    ok_or_log,
    shm::{PeerAccess, Segment, ShmLink},
};

const TOKEN_BYTES: usize = RegionHandle::TOKEN_BYTES;

/// The handles that a rank sends to peers on its host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ShmHandles {
    /// If `P2p` made the segment, it holds only the rings.
    segment: RegionHandle,
    /// A token for probing peer access: as an allocation to map, and as a buffer to read.
    to_map: Option<RegionHandle>,
    to_read: Option<Vec<u8>>,
}

/// What a rank could do with a peer's handles.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ProbeResult {
    pub(super) attached: bool,
    access: PeerAccess,
}

pub(super) struct LocalShm {
    pub(super) segment: Arc<Segment>,
    handles: ShmHandles,
    _probe: Option<RegionBox>,
}

/// The ranks on this rank's host.
fn local_ranks(comm: &CommInfo) -> impl Iterator<Item = usize> {
    (0..comm.hosts.len()).filter(|&rank| comm.hosts[rank] == comm.hosts[comm.rank])
}

impl LocalShm {
    /// Creates the segment, or returns none if no plugin can share memory here.
    pub(super) fn new(comm: &CommInfo) -> Result<Option<Self>, LinkError> {
        let ranks = local_ranks(comm).count();
        let has_pool = comm.transports.shm.is_some();
        let size = Segment::size(ranks, has_pool);
        let Some((region, handle)) = RegionHandle::create(comm, RegionKind::Segment, size)? else {
            return Ok(None);
        };
        let Some(segment) = Segment::new(region, ranks, has_pool) else { return Ok(None) };
        segment.set_buffers_valid();
        comm.transports.cpus.numa_node.inspect(|&node| segment.place_on(node));

        let (probe, to_map) =
            RegionHandle::create(comm, RegionKind::AccessProbe, TOKEN_BYTES)?.unzip();
        let to_read = probe.as_ref().zip(comm.transports.p2p.as_ref()).and_then(|(probe, p2p)| {
            let exported = p2p.inner.export(probe.address().expose_provenance(), TOKEN_BYTES);
            Some(ok_or_log(comm, "reads", exported.into_result())?.0.to_vec())
        });
        let handles = ShmHandles { segment: handle, to_map, to_read };
        Ok(Some(Self { segment: Arc::new(segment), handles, _probe: probe }))
    }

    pub(super) fn handles(&self) -> ShmHandles {
        self.handles.clone()
    }

    /// The link to a peer that has attached this rank's segment.
    pub(super) fn link(
        &self,
        (comm, resources): (&CommInfo, &LinkResources),
        peer: usize,
        theirs: Arc<Segment>,
        class: LinkClass,
        probe_result: &ProbeResult,
    ) -> ShmLink {
        let index = |rank| local_ranks(comm).take_while(|&other| other < rank).count();
        let mine = (self.segment.clone(), index(comm.rank));
        let theirs = (theirs, index(peer));
        let name = super::link_name(comm, peer, class);
        let PeerAccess { read, map } = probe_result.access;
        oxccl_log::info!(
            INIT | SHM | P2P,
            comm.rank,
            "{name} via SHM/{} (peer can read: {read}, can map: {map})",
            self.handles.segment.plugin
        );
        ShmLink::new(
            resources,
            &self.handles.segment.plugin,
            mine,
            theirs,
            class,
            probe_result.access,
        )
    }
}

impl ShmHandles {
    /// Tries each of `owner`'s handles. Finding the owner's token proves that the memory is shared.
    pub(super) fn probe(
        &self,
        comm: &CommInfo,
        owner: usize,
    ) -> Result<(Option<Segment>, ProbeResult), LinkError> {
        let ranks = local_ranks(comm).count();
        let has_pool = self.segment.is_from_shm;
        let size = Segment::size(ranks, has_pool);
        let region = self.segment.attach(comm, RegionKind::Segment, owner, size)?;
        let segment = region.and_then(|region| Segment::new(region, ranks, has_pool));
        let mut access = PeerAccess { read: false, map: false };
        if let Some(to_map) = self.to_map.as_ref().filter(|_| segment.is_some()) {
            access.map =
                to_map.attach(comm, RegionKind::AccessProbe, owner, TOKEN_BYTES)?.is_some();
            access.read = self.read_token(comm, &to_map.plugin)
                == Some(RegionKind::AccessProbe.token(comm, owner));
        }
        let probe_result = ProbeResult { attached: segment.is_some(), access };
        Ok((segment, probe_result))
    }

    /// The token in the owner's private buffer, if this rank can read it through `plugin`.
    fn read_token(&self, comm: &CommInfo, plugin: &str) -> Option<u64> {
        let p2p = comm.transports.p2p.as_ref().filter(|p2p| p2p.name == plugin)?;
        let handle = handle_from(self.to_read.as_ref()?)?;
        let mut found = 0_u64;
        // SAFETY: the target is a local of that size.
        let result = unsafe { p2p.inner.read(&handle, 0, (&raw mut found).cast(), TOKEN_BYTES) };
        ok_or_log(comm, "reads of private buffers", result.into_result()).map(|()| found)
    }
}
