//! The `oxccl` command, on this machine.

mod bad_plugins;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod hp2p;
mod info;
mod nccl_plugins;
mod perf;
mod plan;
mod run;
mod status;
mod tune;
