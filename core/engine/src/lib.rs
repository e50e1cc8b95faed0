//! Runs plans over links.
//!
//! An [`Engine`] is one rank of one communicator: a state machine that never waits. Whoever holds
//! it calls [`Engine::poll`] to move data and [`Engine::tend`], with the time, for everything
//! slower. It has no sockets, threads or timers of its own: plugins carry its data, and a
//! [`Courier`] carries the letters by which ranks make links and compare calls. A rank's engines
//! send over its [`SharedLinks`], and only the busy ones make links of their own.

mod allocations;
mod cache;
mod collectives;
mod connect;
mod cpu;
mod description;
mod diary;
mod engine;
mod failure;
mod frame;
mod history;
mod link;
mod mail;
mod observer;
mod parts;
mod planning;
mod program;
mod region;
mod run;
mod shared;
mod shortcuts;
mod tagged;
mod watch;

pub use allocations::Allocations;
pub use collectives::{Combine, Job};
pub use diary::{Activity, Diaries, Waiting, ends_of_waits};
pub use engine::{
    Awaited, Engine, Guest, Identity, Parcel, Passage, Ports, Stalled, Ticket, WakeSource,
};
pub use failure::{Failure, FailureKind};
pub use frame::LARGEST_REDUCED_ELEMENT;
pub use link::{ArmedDoorbell, DeviceRange, Doorbell, Lane, Lease, LinkReport, Traffic};
pub use mail::{Courier, Mailbox, News};
pub use observer::{Observer, Sight};
pub use parts::{NetPart, NetRecord, Part, Parts, Setup};
pub use region::{Exhausted, RegionKind, RegionOffer, handle_from, ok_or_log};
pub use shared::SharedLinks;
pub use tagged::{TAG_BITS, Transfer};
#[cfg(any(fuzzing, test))]
pub use {
    link::{fuzz_net_message, fuzz_shm_frame},
    mail::fuzz_letter,
    tagged::fuzz_tagged_frame,
    watch::fuzz_account,
};

/// Property tests make the same cases each time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
