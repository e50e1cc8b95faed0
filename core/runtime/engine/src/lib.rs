//! Runs plans and matches messages on the host, and decides when a wait has become a failure.
//!
//! An [`Engine`] is one rank of one communicator: a state machine that never waits. Whoever holds
//! it calls [`Engine::poll`] to move data and [`Engine::tend`], with the time, for everything
//! slower. It has no sockets, threads or timers of its own: [links](oxccl_link) carry its data, and
//! its [`Mailbox`] takes the letters by which ranks compare calls.

mod budget;
mod cache;
mod collectives;
mod diary;
mod engine;
mod failure;
mod history;
mod job;
mod letter;
mod mail;
mod observer;
mod program;
mod report;
mod run;
mod tagged;
mod transfer;
mod watch;

pub use budget::Budget;
pub use diary::{Activity, Diaries, WORLD, Waiting, ends_of_waits};
pub use engine::{Awaited, Engine, Guest, Parcel, Passage, Ports, Stalled, Ticket};
pub use failure::{ErrorKind, Failure};
pub use job::{Combine, Job, Submission};
pub use mail::Mailbox;
pub use observer::{Observer, Sight};
pub use transfer::{Envelope, TAG_BITS, Transfer};
#[cfg(any(fuzzing, test))]
pub use {mail::fuzz_letter, tagged::fuzz_tagged_frame, watch::fuzz_account};

/// Property tests make the same cases each time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
