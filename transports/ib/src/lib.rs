//! The `ib` plugin: InfiniBand and RoCE over reliable-connected queue pairs.
//!
//! `net` finds the ports and creates connections, whose ends exchange details in `handshake`.
//! `RdmaChannel` in `channel` is the protocol on a connection, written against the `Queues` trait.
//! `verbs` implements that trait, and is the only module that uses libibverbs.

#![cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only the tests use the rest"))]

mod advice;
mod channel;
#[cfg(feature = "verbs")]
mod connection;
mod events;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod gid;
mod handshake;
mod hca;
#[cfg(feature = "verbs")]
mod net;
mod options;
mod pin_budget;
mod port;
mod queues;
mod regions;
mod retries;
#[cfg(feature = "verbs")]
mod verbs;

#[cfg(fuzzing)]
pub use fuzz::{fuzz_handshake, fuzz_hca};

/// The plugin, which `plugins/files` builds as a shared object.
#[cfg(feature = "verbs")]
pub fn plugin() -> oxccl_sdk::Plugin {
    oxccl_sdk::Plugin::new("ib").net(net::start)
}
