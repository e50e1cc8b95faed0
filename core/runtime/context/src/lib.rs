//! One rank's state for a whole job, for the `oxccl` crate and the front ends that are built on it.
//!
//! A [`Config`] has a rank's settings and meets the other ranks. The result is a [`Member`], which has
//! the rank's started plugins and makes the engine of each of its communicators.

#![forbid(unsafe_code)]

mod config;
mod courier;
mod error;
mod info;
mod invitation;
mod member;
mod plugins;
mod ranks;
mod startup;
mod status;

pub use config::{Config, LinkedIn};
pub use error::{Error, ErrorKind, Result};
pub use info::{DeviceInfo, Info, PluginInfo, info};
pub use invitation::Invitation;
pub use member::{Linking, Member, Recipe};
pub use plugins::{ALLOCATIONS, Catalogue, Gpu, PluginReport, host};
pub use ranks::RankList;
#[cfg(any(test, fuzzing))]
pub use status::fuzz_report;
pub use status::{Holdup, Rank, Report as RankReport, State, Status};
