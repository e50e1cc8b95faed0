//! Links: an ordered stream of frames each way between two ranks, over any transport. This crate is for
//! the engine, and has no sockets, threads or timers of its own. Nothing in it waits.
//!
//! A sender offers a [`Link`] some bytes, and the link takes as many as suit it and picks how they
//! travel. A receiver peeks at the next frame's [`Label`], then reads the frame into place or views it
//! where it lies. All memory is passed as a [`RawBuf`].
//!
//! A communicator keeps its links in [`Links`], and a [`Connector`] makes them on first use, by letters
//! that a [`Courier`] carries. All of a rank's communicators start on its [`SharedLinks`].

mod allocations;
mod buffer;
mod commons;
mod connect;

mod cpu;
mod device;
mod fault;
mod frame;
mod lease;
mod links;
mod mail;
mod memory;
mod net;
mod parts;
mod region;
mod shared;
mod shm;
mod wake;

pub use allocations::Allocations;
pub use buffer::RawBuf;
pub use commons::{Commons, LinkReport, Traffic};
pub use connect::{ConnectLetter, Connector, Context};
pub use cpu::Uncached;
pub use device::DeviceRange;
pub use fault::{Cause, Exhausted, Fault};
pub use frame::{Counts, Due, Flow, Head, LARGEST_REDUCED_ELEMENT, Label, Lane, Outgoing};
pub use lease::Lease;
pub use links::{Link, Links, Mode, Multiplexer, Need, Route, SERVICE_EVERY, Tally};
pub use mail::*;
pub use memory::Bytes;
pub use parts::{NetPart, Part, Parts, Setup};
pub use region::{RegionKind, RegionOffer, handle_from, ok_or_log};
pub use shared::{LinksMailbox, SharedLinks};
pub use shm::{ArmedDoorbell, Doorbell};
pub use wake::WakeSource;
#[cfg(any(fuzzing, test))]
pub use {net::fuzz_net_message, shm::fuzz_shm_frame};

/// Property tests make the same cases each time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
