//! Shows what plans would do, for `oxccl plan` and `oxccl tune`. To [`simulate`] plans predicts their
//! time, and a [`Report`] renders them. Nothing here does I/O.

#![forbid(unsafe_code)]

mod export;
mod simulate;

pub use export::{Format, RankReport, Report, StepReport};
pub use simulate::{Message, SIMULATED_ROUNDS, Simulation, Timeline, Unsimulated, simulate};
