//! Runs plans on the streams of any vendor's devices.
//!
//! Ranks [`bind`] once, to agree on terms and to map each other's memory. [`Streams`] then turns
//! each call into a batch of device operations, which pass messages through pipes: rings of slots
//! with a pair of flags each. The other end of a pipe is the peer's device, or else a proxy in this
//! process, which carries messages over the engine's links. `docs/gpu.md` has the design.

mod batch;
mod binding;
mod estate;
mod exchange;
mod flag;
mod graveyard;
mod guarded_queue;
mod hold;
mod launch;
mod ledger;
mod mapping_check;
mod neighbours;
mod pipe;
mod proxy;
mod release;
mod schedule;
mod stage;
mod streams;
mod terms;
mod watchdog;
mod watcher;

pub use binding::{Binding, Gather, Seat, bind};
pub use estate::Takes;
pub use graveyard::{DeviceAllocation, free_later};
pub use launch::{Draft, launch};
pub use pipe::Route;
pub use release::{HoldHandle, Release, wait_unless};
pub use streams::{Refusal, Streams};

#[cfg(test)]
mod tests;

/// A plugin's answer, with what was being done in front of its error.
fn asked<T>(doing: impl std::fmt::Display, answer: oxccl_abi::Outcome<T>) -> Result<T, String> {
    answer.into_result().map_err(|why| format!("cannot {doing}: {why}"))
}
