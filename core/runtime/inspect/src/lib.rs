//! Shows what plans would do, for `oxccl plan` and `oxccl tune`. [`simulate`] predicts the time
//! that plans take, and a [`Report`] renders them. This crate does no I/O.

#![forbid(unsafe_code)]

mod export;
mod simulate;

pub use export::{Format, RankReport, Report, StepReport};
pub use simulate::{
    ReceivedMessage, SIMULATED_ROUNDS, Simulation, SimulationError, Timeline, simulate,
};
