//! Proves that plans are right, for the runtime and the conformance kit. Nothing here does I/O.
//!
//! [`validate`] shows that one rank's plan stays inside its buffers. [`check`] proves the plans of all
//! ranks together, under the rules of hosts and of [`Devices`].

#![forbid(unsafe_code)]

mod check;
mod devices;
mod merge;
mod sample;
mod serial;
mod validate;

pub use check::{Bits, Budget, Flaw, Stuck, check, check_within};
pub use devices::Devices;
pub use sample::{Sample, call_of_rank};
pub use serial::{Channel, StepRound, bursts, messages};
pub use validate::{Malformed, validate};
