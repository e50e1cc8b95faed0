//! Builds, chooses and checks plans. Nothing here does I/O.
//!
//! An algorithm writes its steps into a [`Builder`], which works out their dependencies. The
//! [`Chooser`] picks the algorithm for a call and [`validate`]s its plan, for hosts and [`Devices`]
//! alike, and both keep their plans in a [`PlanCache`]. [`check`] proves the plans of all ranks
//! together. To [`simulate`] them predicts their time, and a [`Report`] shows them.

mod admission;
mod builder;
mod cache;
mod call;
mod check;
mod choose;
mod devices;
mod export;
mod hazards;
mod layout;
mod merge;
mod range_map;
mod sample;
mod selection;
mod serial;
mod simulate;
mod span;
mod target;
mod validate;

pub use builder::Builder;
pub use cache::{Cached, PlanCache};
pub use call::packed_kind;
pub use check::{Bits, Flaw, Stuck, check};
pub use choose::{Alias, Choice, Chooser, Measured, Table};
pub use devices::Devices;
pub use export::{Format, RankReport, Report, StepReport};
pub use layout::Layout;
pub use sample::Sample;
pub use serial::{Channel, StepRound, bursts, messages};
pub use simulate::{Message, SIMULATED_ROUNDS, Simulation, Timeline, Unsimulated, simulate};
pub use span::{Source, Span};
pub use target::Target;
pub use validate::{Malformed, validate};
