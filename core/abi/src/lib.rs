//! The stable ABI between oxccl and its plugins. A plugin exports an [`Entry`] that leads to a
//! [`Plugin`], which starts a [`Net`], [`Shm`], [`P2p`], [`Device`], [`Algorithm`], [`Tuner`]
//! or [`Profiler`].
//!
//! Plugin authors use `oxccl-sdk`, which wraps these in plain Rust traits and states each contract.
//! The ABI grows only by appending: a method with a default body, a field of [`Module`], or a value
//! in a set such as [`Collective`]. Plain structs and enums never change. `docs/plugins.md` has the
//! rules, and a test compares this crate with `interface.txt`.

// The code that `sabi_trait` generates trips these.
#![allow(non_local_definitions, unreachable_pub, clippy::undocumented_unsafe_blocks)]

mod algorithm;
mod call;
mod communicator;
mod device;
mod device_op;
mod facts;
mod kernel_plan;
mod memory;
mod module;
mod net;
mod plan;
mod profiler;
mod tuner;
mod values;

pub use algorithm::*;
pub use call::*;
pub use communicator::*;
pub use device::*;
pub use device_op::*;
pub use facts::*;
pub use kernel_plan::*;
pub use memory::*;
pub use module::*;
pub use net::*;
pub use plan::*;
pub use profiler::*;
pub use tuner::*;
pub use values::*;

/// What a plugin's method returns. The error is text for the user.
pub type Outcome<T> = abi_stable::std_types::RResult<T, abi_stable::std_types::RString>;
