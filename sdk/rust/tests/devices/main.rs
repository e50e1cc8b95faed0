//! Calls on GPUs, through the plugin that `OXCCL_TEST_DEVICE` names: `cuda` unless it is set.
//!
//! The tests run on any number of real devices, or on the stand-in drivers. Those in `stand_in`
//! need the stand-ins.

mod arguments;
#[path = "../cluster/mod.rs"]
mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod factors;
mod faults;
mod holds;
mod order;
mod plans;
mod rig;
mod routes;
mod stand_in;
#[path = "../suite/mod.rs"]
mod suite;
#[path = "../support/mod.rs"]
#[allow(dead_code, reason = "these tests use some of it")]
mod support;
