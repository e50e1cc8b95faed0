//! Builds, chooses and checks plans. Nothing here does I/O.
//!
//! An algorithm writes its steps into a [`Builder`], which works out their dependencies. The
//! engine [`validate`]s a plan before it trusts it with pointers, and tests [`check`] the plans of
//! all ranks together. To [`simulate`] them predicts their time, and a [`Report`] shows them.

mod admission;
mod builder;
mod check;
mod choose;
mod export;
mod hazards;
mod layout;
mod range_map;
mod sample;
mod selection;
mod simulate;
mod span;
mod validate;

pub use builder::Builder;
pub use check::{Flaw, check, check_reproducible, check_rounded_once};
pub use choose::{Alias, Choice, Chooser, Measured, Table};
pub use export::{Format, RankReport, Report, StepReport};
pub use layout::Layout;
pub use sample::Sample;
pub use simulate::{Message, SIMULATED_ROUNDS, Simulation, Timeline, Unsimulated, simulate};
pub use span::{Source, Span};
pub use validate::{Malformed, validate};
