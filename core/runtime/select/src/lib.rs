//! Chooses the algorithm for a call and caches its plan, for the host engine and for devices.
//!
//! Each rank has one [`Chooser`], which holds the algorithms and the user's settings. Each
//! communicator asks the chooser through a [`Planner`], and keeps the results in a [`PlanCache`].

#![forbid(unsafe_code)]

mod bandwidth;
mod cache;
mod choose;
mod description;
mod filter;
mod label;
mod planner;
mod table;
mod target;
mod third_party;
mod tuning_file;

pub use bandwidth::NominalBandwidth;
pub use cache::{CachedPlan, PlanCache};
pub use choose::{Alias, Choice, Chooser, PlanError};
pub use description::{CallDescription, LABEL_WRITER, LabelWriter, element_name};
pub use label::Label;
pub use planner::Planner;
pub use table::{TunedChoice, TuningTable};
pub use target::PlanTarget;
pub use tuning_file::TuningFileError;
