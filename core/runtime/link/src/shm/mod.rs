//! A link through shared memory.
//!
//! Every frame takes a slot in a ring in the receiver's segment. A payload of up to 96 bytes is in
//! the slot. A larger payload is in the side buffer beside the ring, in a 32 KiB slice of a pool,
//! or still in the sender's own buffer (zero-copy). `send.rs` chooses among those. With a `grant`,
//! the sender writes the payload straight into the receiver's buffer.

mod doorbell;
#[cfg(any(fuzzing, test))]
mod fuzz;
mod grant;
mod multicast;
mod numa;
mod one_way;
mod receive;
mod recycled;
mod ring;
mod segment;
mod send;
mod short;

use std::sync::{self, Arc};

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use self::{
    recycled::{RecycledBuf, RecycledBufs},
    ring::Ring,
    segment::{PeerArea, SLICE, SLOTS, SlotBody},
};
use crate::{
    Counts, LinkClass, LinkError, LinkReport, LinkResources, RawBuf, Traffic,
    allocations::Allocation, pool::SLICES,
};

pub use doorbell::{ArmedDoorbell, Doorbell};
#[cfg(any(fuzzing, test))]
pub use fuzz::fuzz_shm_frame;
pub use grant::{GrantedMemory, MAX_GRANTED_WRITE};
pub use short::{MAX_SHORT_BYTES, ShortFrame, ShortPoll};
pub(crate) use {grant::WRITE_WAIT, segment::Segment};

/// Where a frame's payload is.
mod payload_kind {
    /// In the frame's slot.
    pub(super) const SLOT: u8 = 0;
    /// In the side buffer, at an offset that the slot gives.
    pub(super) const SIDE: u8 = 1;
    /// In the sender's pool, from the slice that the slot gives.
    pub(super) const POOL: u8 = 2;
    /// In a [`RecycledBuf`](super::RecycledBuf), which the receiver keeps for its next send.
    pub(super) const RECYCLED: u8 = 3;
    /// In the receiver's own buffer, at the position in its [grant](super::grant) that the slot
    /// gives.
    pub(super) const WRITTEN: u8 = 4;
    /// In a private buffer of the sender's, which the receiver reads through `P2p`.
    pub(super) const PRIVATE: u8 = 5;
    /// In an allocation of the sender's, which the receiver maps.
    pub(super) const MAPPED: u8 = 6;
    /// Added to any of those when the frame comes with a grant.
    pub(super) const GRANTING: u8 = 0x40;
    /// Added to any of those when the frame has a checksum.
    pub(super) const CHECKED: u8 = 0x80;
}

/// What the slot holds for a zero-copy payload: where the receiver finds the sender's buffer.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
struct ZeroCopyDesc {
    offset: usize,
    handle: [u8; 80],
    /// The size of the memory that the handle names, which explains a failure to map it.
    size: usize,
}
const _: () = assert!(size_of::<ZeroCopyDesc>() <= segment::SLOT_PAYLOAD);

impl ZeroCopyDesc {
    fn of(allocation: &Allocation, address: usize) -> Self {
        Self {
            offset: address - allocation.start,
            handle: allocation.handle.0,
            size: allocation.size,
        }
    }
}

/// What a probe showed that one rank can do with another's buffers.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct PeerAccess {
    pub(crate) read: bool,
    pub(crate) map: bool,
}

/// A private link through shared memory.
pub struct ShmLink {
    plugin: String,
    mine: Arc<Segment>,
    theirs: Arc<Segment>,
    /// The peer's area in this rank's segment, and this rank's area in the peer's.
    inbound: PeerArea,
    outbound: PeerArea,
    ring: Ring<SlotBody, SLOTS>,
    /// Whether frames get checksums.
    has_checksums: bool,
    /// What the peer can do with this rank's buffers.
    access: PeerAccess,
    recycled_bufs: RecycledBufs,
    /// The peer's NUMA node, if it is known and is not this rank's.
    remote_node: Option<u16>,
    grants: grant::Grants,
    sender: send::Sender,
    receiver: receive::Receiver,
    traffic: Traffic,
    pattern: one_way::Pattern,
}

// SAFETY: the pointers lead into segments, mappings and blocks that the link owns or shares.
unsafe impl Send for ShmLink {}

impl ShmLink {
    /// A link between two ranks, each given as its segment and its index on the host.
    pub(crate) fn new(
        resources: &LinkResources,
        plugin: &str,
        (mine, my_index): (Arc<Segment>, usize),
        (theirs, their_index): (Arc<Segment>, usize),
        class: LinkClass,
        access: PeerAccess,
    ) -> Self {
        let inbound = mine.peer_area(their_index, class);
        let outbound = theirs.peer_area(my_index, class);
        Self {
            plugin: plugin.into(),
            inbound,
            outbound,
            // SAFETY: the link keeps both segments.
            ring: unsafe { Ring::new([inbound.ring(), outbound.ring()], resources.initial_count) },
            has_checksums: resources.transports.checksum,
            remote_node: theirs.numa_node().filter(|&node| mine.numa_node() != Some(node)),
            grants: grant::Grants::default(),
            mine,
            theirs,
            access,
            recycled_bufs: RecycledBufs::new(),
            sender: send::Sender::new(resources.initial_count),
            receiver: receive::Receiver::default(),
            traffic: Traffic::default(),
            pattern: one_way::Pattern::default(),
        }
    }

    /// A rank's link to itself, which needs no plugin.
    pub(crate) fn to_self(resources: &LinkResources, class: LinkClass) -> Result<Self, LinkError> {
        let segment = Arc::new(Segment::private(false)?);
        Ok(Self::new(
            resources,
            "",
            (segment.clone(), 0),
            (segment, 0),
            class,
            PeerAccess::default(),
        ))
    }

    #[inline]
    fn recycled_slice(&self, RecycledBuf(number): RecycledBuf) -> Option<RawBuf> {
        let segment = if number < SLICES { &self.mine } else { &self.theirs };
        let index = number.checked_sub(SLICES).unwrap_or(number);
        segment.pool_from(index).map(|rest| rest.first(SLICE))
    }

    pub(crate) fn counts(&self) -> Counts {
        Counts { sent: self.ring.sent(), received: self.ring.consumed() }
    }

    pub(crate) fn report(&self, report: &mut LinkReport) {
        report.plugin.clone_from(&self.plugin);
        report.sent.staged += self.traffic.staged;
        report.sent.multicast += self.traffic.multicast;
        report.sent.read += self.traffic.read;
        report.sent.mapped += self.traffic.mapped;
    }
}
