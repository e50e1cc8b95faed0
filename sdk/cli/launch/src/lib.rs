//! Starts the ranks of a job on this host and ends them together.
//!
//! A job is three levels of processes: the *guard* that the user started, its child the
//! *supervisor*, and the ranks. If either of the first two is killed, the other ends everything
//! below it; if both are, the kernel still ends the ranks. All stay in the user's process group, so
//! the terminal treats the job as one program: it can be read from, stopped and interrupted.

mod cores;
mod family;
mod guard;
mod ranks;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::num::NonZeroUsize;

pub use cores::core_shares;
pub use supervisor::Ending;

/// A program to run once for each rank.
#[derive(Clone, Debug)]
pub struct Job {
    /// How many ranks to start.
    pub ranks: NonZeroUsize,
    /// Whether to give each rank cores of its own, when there are enough.
    pub pin: bool,
    /// Whether the job goes on when a signal kills a rank that is not the last.
    pub keep_going: bool,
    /// The program's path, or its name on `PATH`.
    pub program: OsString,
    /// The program's arguments.
    pub args: Vec<OsString>,
}

impl Job {
    /// Runs the job until all its processes are gone, and returns the status to exit with: 0, or
    /// that of the [`Ending`], which `report` is told of as soon as it is known, as it is of each
    /// rank that the job goes on without.
    ///
    /// This takes over the process, which must have one thread. It returns in a child process, and
    /// the original exits as that child does, so the caller should do nothing more than exit.
    pub fn run(&self, report: impl Fn(&Ending)) -> Result<u8, Error> {
        let signals = signals::Signals::block().map_err(failed_to("take over signals"))?;
        let guard = guard::fork(&signals).map_err(failed_to("start the job's supervisor"))?;
        let meeting = ranks::Meeting::new()?;
        let ranks =
            ranks::start(self, &meeting, &signals).inspect_err(|_| family::kill_all(&[]))?;
        Ok(supervisor::supervise(ranks, self.keep_going, guard, &signals, report))
    }
}

/// Why a job could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A rank's program could not be run.
    #[error("cannot run {program:?} as rank {rank}: {cause}")]
    Program {
        /// The program, as it was named.
        program: OsString,
        /// The first rank that did not start.
        rank: usize,
        /// What the system said.
        cause: io::Error,
    },
    /// The system refused something that the launcher needs.
    #[error("cannot {action}: {cause}")]
    System {
        /// What the launcher was doing.
        action: &'static str,
        /// What the system said.
        cause: io::Error,
    },
}

impl Error {
    /// The status to exit with: as in a shell, 127 for a missing program and 126 for one that
    /// cannot run.
    pub fn status(&self) -> u8 {
        match self {
            Self::Program { cause, .. } if cause.kind() == io::ErrorKind::NotFound => 127,
            Self::Program { .. } => 126,
            Self::System { .. } => 1,
        }
    }
}

fn failed_to(action: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::System { action, cause }
}
