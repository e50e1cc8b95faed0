//! Finds slow hosts and links in a cluster. It accepts the flags and formats of the HP2P benchmark.
//!
//! In each round, [`run`] pairs up all ranks, and all pairs exchange messages at the same time. Two
//! ranks collect the measurements, and compare each host and link with the others of the same kind.
//! [`Hp2pOptions`] configures a run, and [`render`] converts a stored report.

mod accumulator;
mod buffers;
mod collector;
mod config;
mod formats;
mod gpu;
mod messenger;
mod options;
mod outliers;
mod pairing;
mod report;
mod round;
mod run;
mod signals;
mod statistics;
mod summary;

use std::io;
use std::path::{Path, PathBuf};

pub use collector::RunOutcome;
pub use formats::render;
pub use options::{Hp2pOptions, KEYS, OptionKey};
pub use run::{join, run};
pub use signals::ignore_early_requests;

/// Why a run could not start or finish.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An option is wrong, or does not suit the job or the machine.
    #[error("{0}")]
    Options(String),
    /// A file that was named cannot be used.
    #[error("cannot read {path:?}: {cause}")]
    Read {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: io::Error,
    },
    /// A report could not be written.
    #[error("cannot write {path:?}: {cause}")]
    Write {
        /// The file that was asked for.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A call failed on this rank or on another rank.
    #[error("{0}")]
    Job(String),
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Read { path: path.into(), cause }
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Write { path: path.into(), cause }
}

/// Reads a file of at most `mebibytes` MiB.
fn read(path: &Path, mebibytes: u64) -> Result<Vec<u8>, Error> {
    oxccl_settings::read_file(path, mebibytes).map_err(unreadable(path))
}
