//! Runs plans on the streams of any vendor's devices.
//!
//! Ranks [`bind`] once, to agree on buffer sizes and to map each other's memory. A
//! [`DeviceExecutor`] then turns each call into a [`PreparedLaunch`]: a batch of device operations,
//! which [`launch()`] enqueues.
//!
//! The operations pass messages through FIFOs, which are rings of slots with a pair of flags each.
//! The other end of a FIFO is the peer's device, or else a proxy in this process, which moves the
//! messages over the engine's links. `docs/internals/devices.md` has the design.

mod batch;
mod binding;
mod buffer_config;
mod call_table;
mod deferred_free;
mod device_proxy;
mod exchange;
mod executor;
mod fifo;
mod fifo_proxy;
mod flag;
mod guarded_queue;
mod hold;
mod hold_monitor;
mod launch;
mod mapping_check;
mod p2p;
mod release;
mod resources;
mod schedule;
mod shutdown;

pub use binding::{AllGather, Binding, DeviceArgs, bind};
pub use deferred_free::{DeviceAllocation, free_later};
pub use executor::{DeviceExecutor, EnqueueError};
pub use fifo::Route;
pub use launch::{PreparedLaunch, launch};
pub use release::{HoldHandle, Release, wait_unless};
pub use resources::{DeviceMemoryUse, GdrCaps};

#[cfg(test)]
mod tests;

/// A plugin's result, with what was being done in front of its error.
fn with_context<T>(
    doing: impl std::fmt::Display,
    answer: oxccl_abi::Outcome<T>,
) -> Result<T, String> {
    answer.into_result().map_err(|why| format!("cannot {doing}: {why}"))
}
