//! What [`plugin!`](crate::plugin!) expands to, and what only oxccl's own plugins use. Any release
//! may change it.

pub mod nccl;

pub use abi_stable::library::RootModuleResult;
pub use oxccl_abi::{FETCHERS, Outcome, PluginBox, READ_FROM};
pub use oxccl_fork::PerProcess;
pub use oxccl_limits::explain;

pub use crate::bridge::{describe, entry, module};
