//! Runs plans on the streams of any vendor's devices.
//!
//! Ranks [`bind`] once, to agree on buffer sizes and to map each other's memory. A
//! [`DeviceExecutor`] then turns each call into a [`PreparedLaunch`], which [`launch()`] enqueues.
//! The call is a *kernel plan*, which is one launch, or else a *batch* of simple operations, which
//! any device plugin can run.
//!
//! Messages pass through FIFOs, which are rings of slots with flags. The other end of a FIFO is the
//! peer's device, or else a proxy in this process, which moves the messages over the engine's
//! links. `docs/internals/devices.md` has the design.

mod batch;
mod batch_schedule;
mod binding;
mod buffer_config;
mod call_table;
mod deferred_free;
mod device_proxy;
mod exchange;
mod executor;
mod fifo;
mod fifo_proxy;
mod fifo_table;
mod flag;
mod guarded_queue;
mod hold;
mod hold_monitor;
mod kernel_plan;
mod launch;
mod mailbox;
mod mapping_check;
mod mapping_thread;
mod messages;
mod p2p;
mod peer_area;
mod profiling;
mod registration;
mod registry;
mod release;
mod resources;
mod schedule;
mod scratch;
mod shutdown;
mod slot_flags;

pub use binding::{AllGather, Binding, DeviceArgs, bind};
pub use deferred_free::{DeviceAllocation, free_later};
pub use executor::{DeviceExecutor, EnqueueError};
pub use fifo::Route;
pub use launch::{PreparedLaunch, launch};
pub use registration::BufferRegistration;
pub use release::{HoldHandle, Release, wait_unless};
pub use resources::{DeviceMemoryUse, GdrCaps, IsDead};

#[cfg(test)]
mod tests;

/// A plugin's result, with what was being done in front of its error.
fn with_context<T>(
    doing: impl std::fmt::Display,
    answer: oxccl_abi::Outcome<T>,
) -> Result<T, String> {
    answer.into_result().map_err(|why| format!("cannot {doing}: {why}"))
}
