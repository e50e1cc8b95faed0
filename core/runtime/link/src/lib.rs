//! Links, which carry ordered frames in both directions between two ranks, over any transport.
//! The crate has no sockets, threads or timers, and never blocks.
//!
//! A sender gives a [`Link`] some bytes. The link takes as many as suit it, and chooses how they
//! travel. A receiver peeks at the next frame's [`MatchInfo`], and then reads the frame into its
//! buffer or views it in place. All memory is passed as a [`RawBuf`].
//!
//! A communicator keeps its links in [`Links`]. A [`Connector`] makes them on first use, with
//! control messages that an [`OobChannel`] carries. The world communicator has private links from
//! the start, and others start on the rank's [`SharedLinks`]. `docs/internals/links.md` describes
//! the design.

mod allocations;
mod buffer;
mod connect;
mod resources;

mod comm_info;
mod control;
mod copy_tuner;
mod cpu;
mod device;
mod error;
mod frame;
mod links;
mod memory;
mod net;
mod pool;
mod rails;
mod region;
mod shared;
mod shm;
mod stable_range;
mod wake;

pub use allocations::Allocations;
pub use buffer::RawBuf;
pub use comm_info::{CommInfo, Cpus, Named, NetOptions, Network, Transports};
pub use connect::{ConnectMsg, Connector, LinkContext};
pub use control::*;
pub use copy_tuner::CopyTuner;
pub use cpu::NonTemporal;
pub use device::DeviceRange;
pub use error::{Exhausted, LinkError, LinkErrorKind};
pub use frame::{
    Completion, Counts, FrameInfo, LinkClass, MAX_REDUCED_ELEMENT, MatchInfo, Outgoing, SendPattern,
};
pub use links::{
    ClassCounts, Link, LinkEntry, LinkMode, Links, Multiplexer, SERVICE_EVERY, SwitchReason,
};
pub use memory::AlignedBuf;
pub use pool::Multicast;
pub use rails::Rails;
pub use region::{RegionHandle, RegionKind, handle_from, ok_or_log};
pub use resources::{LinkReport, LinkResources, Traffic};
pub use shared::{SharedLinks, SharedLinksQueue};
pub use shm::{
    ArmedDoorbell, Doorbell, GrantedMemory, MAX_GRANTED_WRITE, MAX_SHORT_BYTES, ShmLink,
    ShortFrame, ShortPoll,
};
pub use stable_range::StableRange;
pub use wake::WakeSource;
#[cfg(any(fuzzing, test))]
pub use {net::fuzz_net_message, shm::fuzz_shm_frame};

/// Property tests make the same cases each time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
