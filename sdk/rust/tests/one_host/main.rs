//! Jobs whose ranks are threads or processes of this machine.

mod api;
mod chaos;
mod choosing;
mod counters;
mod faults;
mod links;
mod matrix;
mod nccl;
mod profilers;
mod reserved_port;
mod settings;
mod trace;
mod tuners;

use oxccl_harness::{common, exact, processes, suite, support};
