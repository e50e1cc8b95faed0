//! Calls on GPUs, through the plugin that `OXCCL_TEST_DEVICE` names: `cuda` unless it is set.
//!
//! The tests run on any number of real devices, or on the mock drivers. Those in `mock_driver`
//! need the mock drivers.

mod arguments;
mod costs;
mod device_rank;
mod factors;
mod faults;
mod holds;
mod mock_counters;
mod mock_driver;
mod order;
mod plans;
mod profilers;
mod registration;
mod routes;

use oxccl_harness::{cluster, common, suite, support};
