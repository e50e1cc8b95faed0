//! Runs collectives and tagged sends and receives on host memory, and decides when a wait has
//! become a failure.
//!
//! An [`Engine`] is one rank of one communicator: a state machine that never blocks. Its owner
//! submits [`CollArgs`] or a [`Transfer`], and gets a [`RequestId`]. The owner then calls
//! [`Engine::poll`] to move data, and [`Engine::tick`], with the time, for everything
//! slower.
//!
//! The engine has no sockets, threads or timers. [Links](oxccl_link) carry its data, and its
//! [`ControlEndpoint`] receives the control messages by which ranks connect and compare calls.
//!
//! A collective passes through four modules: `collectives` queues it, `cache` finds its plan,
//! `schedule` binds the plan to links, and `execution` runs the steps.

mod args;
mod budget;
mod cache;
mod call_ranges;
mod collectives;
mod control;
mod counters;
mod engine;
mod error;
mod execution;
mod flight_recorder;
mod history;
mod messages;
mod profiling;
mod report;
mod request_id;
mod schedule;
mod tagged;
mod transfer;
mod watchdog;

pub use args::{CollArgs, Combine, Submission, erase_lifetime, has_in_place_layout};
pub use budget::Budget;
pub use control::ControlEndpoint;
pub use counters::{CallCounter, Counters, PeerCounter};
pub use engine::{AwaitedPeer, Engine, Proxy, ProxyContext, ProxyOp, ProxyOpState, ProxyWait};
pub use error::{CommError, ErrorKind};
pub use flight_recorder::{Activity, CommRegistry, WORLD, Waiting, ends_of_waits};
pub use profiling::{call_info, event_time};
pub use request_id::RequestId;
pub use transfer::{Envelope, TAG_BITS, Transfer};
#[cfg(any(fuzzing, test))]
pub use {control::fuzz_control_message, tagged::fuzz_tagged_frame, watchdog::fuzz_status};

/// Property tests make the same cases each time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
