//! Calls on GPUs, through the plugin that `OXCCL_TEST_DEVICE` names: `cuda` unless it is set.
//!
//! The tests run on any number of real devices, or on the stand-in drivers. Those in `stand_in`
//! need the stand-ins.

mod arguments;
mod factors;
mod faults;
mod holds;
mod order;
mod plans;
mod rig;
mod routes;
mod stand_in;

use oxccl_harness::{cluster, common, suite, support};
