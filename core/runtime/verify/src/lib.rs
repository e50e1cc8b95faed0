//! Verifies plans, for the runtime and for the conformance kit. This crate does no I/O.
//!
//! [`validate`] checks that one rank's plan stays inside its buffers. [`check`] proves that the
//! plans of all ranks together perform the collective, under the host's rules and those of a
//! [`DeviceLayout`].

#![forbid(unsafe_code)]

mod check;
mod cost_edits;
mod devices;
mod merge;
mod overlap;
mod sample;
mod serial;
mod validate;

pub use check::{BlockedRank, CheckError, Guarantee, WorkBudget, check, check_within};
pub use cost_edits::check_cost_edits;
pub use devices::DeviceLayout;
pub use sample::{SampleCall, call_of_rank};
pub use serial::{Direction, StepRound, bursts, messages};
pub use validate::{InvalidPlan, validate};
