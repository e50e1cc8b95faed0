//! The launcher behind `oxccl run`: starts the ranks of a [`LocalJob`] on this host, and ends them
//! together.
//!
//! There are three levels of processes: the *guard* that the user started, its child the
//! *supervisor*, and the ranks. If the guard or the supervisor is killed, the other ends all
//! remaining processes. If both are killed, the kernel ends the ranks. All stay in the user's
//! process group, so the terminal treats the job as one program that can read input, be stopped and
//! be interrupted.

mod cores;
mod descendants;
mod guard;
mod ranks;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::num::NonZeroUsize;

pub use cores::core_shares;
pub use supervisor::JobEnd;

/// A program to run once for each rank.
#[derive(Clone, Debug)]
pub struct LocalJob {
    /// How many ranks to start.
    pub ranks: NonZeroUsize,
    /// Whether to give each rank cores of its own, when there are enough.
    pub pin: bool,
    /// Whether the job continues when a signal kills a rank, unless that is the last rank.
    pub keep_going: bool,
    /// The program's path, or its name on `PATH`.
    pub program: OsString,
    /// The program's arguments.
    pub args: Vec<OsString>,
}

impl LocalJob {
    /// Runs the job until all of its processes have exited. Returns the exit status: 0, or the
    /// status of the [`JobEnd`]. `report` is called as soon as the job starts to end, and for each
    /// lost rank that the job continues without.
    ///
    /// This takes over the process, which must have one thread. It returns in a child process, and
    /// the original process exits with that child's status, so the caller should only exit.
    pub fn run(&self, report: impl Fn(&JobEnd)) -> Result<u8, LaunchError> {
        let signals = signals::Signals::block().map_err(failed_to("take over signals"))?;
        let guard = guard::fork(&signals).map_err(failed_to("start the job's supervisor"))?;
        let rendezvous = ranks::Rendezvous::new()?;
        let ranks = ranks::start(self, &rendezvous, &signals)
            .inspect_err(|_| descendants::kill_all(&[]))?;
        Ok(supervisor::supervise(ranks, self.keep_going, guard, &signals, report))
    }
}

/// Why a job could not start.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    /// A rank's program could not be run.
    #[error("cannot run {program:?} as rank {rank}: {cause}")]
    Program {
        /// The program, as it was named.
        program: OsString,
        /// The first rank that did not start.
        rank: usize,
        /// The system's error.
        cause: io::Error,
    },
    /// The system refused something that the launcher needs.
    #[error("cannot {action}: {cause}")]
    System {
        /// What the launcher was doing.
        action: &'static str,
        /// The system's error.
        cause: io::Error,
    },
}

impl LaunchError {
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

fn failed_to(action: &'static str) -> impl FnOnce(io::Error) -> LaunchError {
    move |cause| LaunchError::System { action, cause }
}
