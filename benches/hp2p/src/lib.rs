//! Finds slow hosts and links, with the flags and formats of HP2P.
//!
//! Round after round, [`run`] pairs all ranks and has every pair exchange messages at once. Two
//! ranks tally what all measured, and judge each host and link against the others of its kind.

mod buffers;
mod config;
mod formats;
mod gpu;
mod keeper;
mod options;
mod pairing;
mod port;
mod report;
mod round;
mod run;
mod signals;
mod statistics;
mod summary;
mod tally;
mod verdict;

use std::io;
use std::path::{Path, PathBuf};

pub use formats::render;
pub use keeper::Outcome;
pub use options::{KEYS, Key, Options};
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
    /// A call failed, or another rank did.
    #[error("{0}")]
    Job(String),
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Read { path: path.into(), cause }
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Write { path: path.into(), cause }
}

/// The bytes of a file of at most so many `mebibytes`.
fn read(path: &Path, mebibytes: u64) -> Result<Vec<u8>, Error> {
    oxccl_settings::read_file(path, mebibytes).map_err(unreadable(path))
}
