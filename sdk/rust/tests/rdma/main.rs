//! The `ib` plugin on the kernel's Soft-RoCE, in the guest of `cargo xtask test rdma`.

mod collectives;
mod conformance;
mod connections;
mod failover;
mod fallback;
mod guest;
mod pinning;

use oxccl_harness::{common, suite, support};
