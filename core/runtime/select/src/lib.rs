//! Chooses the algorithm for a call and keeps its plan, for the host's engine and for devices alike.
//!
//! A rank has one [`Chooser`], which holds the algorithms and the user's settings. Each communicator
//! asks it through a [`Planner`], and keeps the results in a [`PlanCache`].

#![forbid(unsafe_code)]

mod admission;
mod cache;
mod choose;
mod description;
mod planner;
mod selection;
mod table;
mod target;
mod tuning_file;

pub use cache::{Cached, PlanCache};
pub use choose::{Alias, Choice, Chooser, PlanError};
pub use description::{Description, element_name};
pub use planner::Planner;
pub use table::{Measured, Table};
pub use target::Target;
pub use tuning_file::TuningFileError;
