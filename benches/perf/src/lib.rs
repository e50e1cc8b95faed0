//! Times and verifies collectives, and reports the results in the table and JSON formats of
//! nccl-tests. This crate implements `oxccl perf`.
//!
//! [`PerfOptions`] describes a run, and [`run`] executes it on one rank.

#![forbid(unsafe_code)]

mod case;
mod collective;
mod element;
mod gpu;
mod json;
mod memory;
mod names;
mod options;
mod pattern;
mod plot;
mod results;
mod sweep;
mod table;
mod transports;

use std::io;
use std::path::PathBuf;

pub use gpu::device_of;
pub use names::{Collective, DataType, OneOrAll, Operator};
pub use options::{PerfOptions, parse_size};
pub use results::median;
pub use sweep::run;

/// Why a run could not start or finish, or did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The options contradict each other, the job or the machine.
    #[error("{0}")]
    Options(String),
    /// The JSON file could not be written.
    #[error("cannot write the JSON report to {path:?}: {cause}")]
    Json {
        /// The file that was asked for.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The chart could not be written.
    #[error("cannot write the chart to {path:?}: {cause}")]
    Plot {
        /// The file that was asked for.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The table could not be written.
    #[error("cannot write the table: {0}")]
    Table(#[from] io::Error),
    /// A call failed.
    #[error(transparent)]
    Library(#[from] oxccl::Error),
    /// Another rank could not start. That rank prints the reason.
    #[error("rank {0} could not start the run")]
    Peer(usize),
    /// The run finished, with this many wrong elements over all ranks.
    #[error("{0} elements came out wrong")]
    WrongValues(u64),
}
