//! The SDK for oxccl's plugins: the only crate that a plugin needs to import.
//!
//! A plugin implements one or more of [`Net`], [`Shm`], [`P2p`], [`Device`], [`Algorithm`],
//! [`Tuner`] and [`Profiler`], and passes a [`Plugin`] to the [`plugin!`] macro. A panic in any
//! method comes back to the runtime as an error that names the plugin. With the feature `check`,
//! its tests can check it against the traits' rules. `oxccl plugin new` writes a working crate to
//! start from.
//!
//! ```
//! use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, Plugin};
//!
//! /// The root sends to each rank in turn.
//! struct Linear;
//!
//! impl Algorithm for Linear {
//!     fn name(&self) -> &'static str {
//!         "linear"
//!     }
//!
//!     fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
//!         let link = if facts.host_count() > 1 { facts.far } else { facts.near };
//!         let bytes = (call.bytes(facts.size()) * (facts.size() - 1)) as f64;
//!         (call.collective == Collective::BROADCAST).then(|| link.latency + bytes / link.bandwidth)
//!     }
//!
//!     fn plan(&self, plan: &mut Builder<'_>) {
//!         let root = plan.call().root;
//!         if plan.rank() != root {
//!             return plan.receive(root, plan.output());
//!         }
//!         for peer in (0..plan.size()).filter(|&peer| peer != root) {
//!             plan.send(plan.input(), peer);
//!         }
//!         plan.copy(plan.input(), plan.output());
//!     }
//! }
//!
//! oxccl_sdk::plugin!(Plugin::new("example").algorithms(|_| Ok(vec![Box::new(Linear)])));
//! ```

mod algorithm;
mod bridge;
mod device;
mod error;
mod export;
mod host;
mod memory;
mod message;
mod net;
mod pages;
mod plugin;
mod profiler;
mod stream;
pub mod tcp;
mod tuner;

pub use algorithm::Algorithm;
pub use device::{Device, DeviceGraph, DeviceMemory, DeviceProperties, DeviceQueue, DeviceStream};
pub use error::{Error, Result};
pub use host::Host;
pub use memory::{P2p, Region, Shm};
pub use message::{MessageConnection, Messages};
pub use net::{Connection, Listener, Net, NetDevice, ReceiveBuffer, SendBuffer};
pub use oxccl_abi::{
    Action, BUFFERED_BYTES, Call, CallInfo, Collective, CommunicatorInfo, Cost, DEVICE_FIFO_DEPTH,
    DEVICE_SLICES, DEVICE_SLOTS, DEVICE_SOURCES, DEVICE_TILE_BYTES, DEVICE_TRANSFERS, DataType,
    DeviceFifo, DeviceFlag, DeviceList, DeviceOp, DeviceOperand, DeviceSlotFlags, DeviceStatus,
    DeviceTransfer, DmaBuf, Entry, Event, EventMask, ExportedBuffer, Facts, HOLD_RELEASE,
    HOLD_TRAP, Handle, KERNEL_OPERANDS, KERNEL_STEPS, Keepsake, KernelOperand, KernelPlace,
    KernelPlan, KernelReport, KernelState, KernelStep, LinkCost, LogLevel, MIN_DIRECT_READ_BYTES,
    MIN_DIRECT_READERS, MemoryKind, NET_QUEUE, NetBuffer, NetPeer, NetProperties, NetWake,
    Protocol, ReduceOp, SCRATCH_LIMIT, Shape, Stamp, StepKind, StepOrder, TransferInfo, TunedCall,
};
#[cfg(feature = "check")]
pub use oxccl_conformance as check;
pub use oxccl_ip::PortRange;
pub use oxccl_os::{PerProcess, Process, explain, lock};
pub use oxccl_plan::{Builder, Source, Span};
pub use pages::SharedPages;
pub use plugin::Plugin;
pub use profiler::{CommProfiler, Profiler};
pub use stream::{Stream, StreamConnection};
pub use tuner::{CommTuner, Tuner};
#[cfg(any(fuzzing, test))]
pub use {pages::fuzz_pages_handle, stream::fuzz::fuzz_stream};

/// What [`plugin!`] expands to. Any release may change it.
#[doc(hidden)]
pub mod __private {
    pub use abi_stable::library::RootModuleResult;
    pub use oxccl_abi::{Outcome, PluginBox};
    pub use oxccl_nccl_abi::NetTable;

    pub use crate::{
        bridge::{describe, entry, module},
        export::{Exported, table},
    };
}

/// The host's reduction kernels. A [`Device`] must produce the same bits.
#[cfg(feature = "kernels")]
pub mod kernels {
    pub use oxccl_reduce::{Kernel, Source, Target, Unsupported};
}
