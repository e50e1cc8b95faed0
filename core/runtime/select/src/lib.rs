//! Chooses the algorithm for a call and caches its plan, for the host engine and for devices.
//!
//! Each rank has one [`Chooser`], which holds the algorithms and the user's settings. Each
//! communicator asks the chooser through a [`Planner`], and keeps the results in a [`PlanCache`].

#![forbid(unsafe_code)]

mod bandwidth;
mod cache;
mod choice;
mod choose;
mod chunk_sizes;
mod description;
mod filter;
mod label;
mod planner;
mod table;
mod target;
mod third_party;
mod tuners;
mod tuning_file;

pub use bandwidth::NominalBandwidth;
pub use cache::{CachedPlan, CallKey, PlanCache};
pub use choice::{Choice, PlanError};
pub use choose::{Alias, Chooser};
pub use description::{CallDescription, LABEL_WRITER, LabelWriter, element_name};
pub use label::Label;
pub use planner::{Planner, with_fallback_warnings};
pub use table::{TunedChoice, TuningTable};
pub use target::PlanTarget;
pub use tuners::{CommTuners, NamedTuner};
pub use tuning_file::TuningFileError;
