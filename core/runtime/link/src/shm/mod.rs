//! A link through shared memory.
//!
//! Every frame takes a slot in a ring in the receiver's segment. Its payload is in the slot, beside
//! the ring, in a slice of the sender's pool, or still in the sender's buffer.

mod doorbell;
#[cfg(any(fuzzing, test))]
mod fuzz;
mod pace;
mod receive;
mod ring;
mod segment;
mod send;

use std::sync::{self, Arc};

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use self::{
    ring::Ring,
    segment::{Body, Port, SLOTS},
};
use crate::{Commons, Counts, Fault, Lane, LinkReport, RawBuf, Traffic, memory::SLICES};

pub use doorbell::{ArmedDoorbell, Doorbell};
#[cfg(any(fuzzing, test))]
pub use fuzz::fuzz_shm_frame;
pub(crate) use segment::Segment;

/// Where a frame's payload is.
mod carriage {
    /// In its slot.
    pub(super) const SLOT: u8 = 0;
    /// Beside the ring, at an offset that the slot gives.
    pub(super) const SIDE: u8 = 1;
    /// In the slice of the sender's pool that the slot gives.
    pub(super) const POOL: u8 = 2;
    /// In a slice of either rank's pool, which the receiver keeps for sending in its turn.
    pub(super) const GIFT: u8 = 3;
    /// In a private buffer of the sender's, which the receiver reads through `P2p`.
    pub(super) const PRIVATE: u8 = 4;
    /// In an allocation of the sender's, which the receiver maps.
    pub(super) const MAPPED: u8 = 5;
    /// Added to any of those when the frame has a checksum.
    pub(super) const CHECKED: u8 = 0x80;
}

/// The most slices that each rank gives to a link for good.
const GIFTS: usize = 8;

/// A slice that passes back and forth on one link, as this rank numbers it: its index, plus
/// [`SLICES`] if it is in the peer's pool.
///
/// A core writes cache lines that it has just read far faster than lines that another core last
/// read: six times, between the dies of an AMD EPYC. So a rank sends in what it received in.
#[derive(Clone, Copy)]
struct Gift(usize);

impl Gift {
    /// The same slice as the peer numbers it.
    fn turned(self) -> Self {
        Self(self.0 ^ SLICES)
    }
}

/// What the slot of a private or mapped payload holds.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Loan {
    offset: usize,
    handle: [u8; 80],
    /// The bytes that the handle names, which say why mapping them failed.
    size: usize,
}
const _: () = assert!(size_of::<Loan>() <= segment::SLOT_PAYLOAD);

/// What a probe showed that one rank can do with another's buffers.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Access {
    pub(crate) read: bool,
    pub(crate) map: bool,
}

/// A private link through shared memory.
pub struct ShmLink {
    plugin: String,
    mine: Arc<Segment>,
    theirs: Arc<Segment>,
    /// The port in this rank's segment, and the one in the peer's.
    inbound: Port,
    outbound: Port,
    ring: Ring<Body, SLOTS>,
    /// Whether frames get checksums.
    checks: bool,
    /// What the peer can do with this rank's buffers.
    access: Access,
    /// The slices that this rank was given and has not sent back, most recently read last.
    gifts: Vec<Gift>,
    sender: send::Sender,
    receiver: receive::Receiver,
    traffic: Traffic,
}

// SAFETY: the pointers lead into segments, mappings and blocks that the link owns or shares.
unsafe impl Send for ShmLink {}

impl ShmLink {
    /// A link between two ranks, each given as its segment and its index on the host.
    pub(crate) fn new(
        commons: &Commons,
        plugin: &str,
        (mine, my_index): (Arc<Segment>, usize),
        (theirs, their_index): (Arc<Segment>, usize),
        lane: Lane,
        access: Access,
    ) -> Self {
        let (inbound, outbound) = (mine.port(their_index, lane), theirs.port(my_index, lane));
        Self {
            plugin: plugin.into(),
            inbound,
            outbound,
            // SAFETY: the link keeps both segments.
            ring: unsafe { Ring::new([inbound.ring(), outbound.ring()], commons.origin) },
            checks: commons.parts.checksum,
            mine,
            theirs,
            access,
            gifts: Vec::with_capacity(2 * GIFTS),
            sender: send::Sender::new(commons.origin),
            receiver: receive::Receiver::default(),
            traffic: Traffic::default(),
        }
    }

    /// A rank's link to itself, which needs no plugin.
    pub(crate) fn to_self(commons: &Commons, lane: Lane) -> Result<Self, Fault> {
        let segment = Arc::new(Segment::private(false)?);
        Ok(Self::new(commons, "", (segment.clone(), 0), (segment, 0), lane, Access::default()))
    }

    fn gift_address(&self, Gift(number): Gift) -> Option<RawBuf> {
        number.checked_sub(SLICES).map_or_else(|| self.mine.slice(number), |i| self.theirs.slice(i))
    }

    pub(crate) fn counts(&self) -> Counts {
        Counts { sent: self.ring.sent(), received: self.ring.consumed() }
    }

    pub(crate) fn report(&self, report: &mut LinkReport) {
        report.plugin.clone_from(&self.plugin);
        report.sent.staged += self.traffic.staged;
        report.sent.read += self.traffic.read;
        report.sent.mapped += self.traffic.mapped;
    }
}
