//! One rank's state for a whole job, for the `oxccl` crate and the front ends that are built on it.
//!
//! A [`RankConfig`] has a rank's settings, and joins the job. The result is a [`RankContext`],
//! which holds the rank's started plugins and makes the engine of each of its communicators. This
//! crate also has the public [`Error`] type, and the data behind `oxccl info` and `oxccl status`.

#![forbid(unsafe_code)]

mod config;
mod context;
mod error;
mod in_flight;
mod info;
mod late_values;
mod memory_probe;
mod oob;
mod plugins;
mod published_id;
mod ranks;
mod startup;
mod status;

pub use config::{LinkedIn, RankConfig};
pub use context::{CommArgs, InitialLinks, RankContext};
pub use error::{Error, ErrorKind, Result};
pub use info::{DeviceInfo, HostInfo, PluginInfo, info};
pub use plugins::{ALLOCATIONS, Gpu, PluginRegistry, PluginReport, host};
pub use published_id::PublishedId;
pub use ranks::RankList;
#[cfg(any(test, fuzzing))]
pub use status::fuzz_report;
pub use status::{Holdup, JobStatus, RankEntry, RankReport, RankState};
