//! Detects the launcher that started this process: `oxccl run`, torchrun, `mpirun` or `srun`.
//!
//! [`Launch::detect`] returns the process's rank, the job's size and a [`RendezvousMethod`], which
//! says how the ranks find each other. `docs/clusters.md` describes each launcher.

mod deadline;
mod env;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod id_token;
mod local_store;
mod nesting;
mod open_mpi;
mod pmi;
mod pmix;
mod slurm;
mod torchrun;
mod variables;

use std::time::Duration;

use oxccl_bootstrap::Store;

pub use crate::id_token::{IdToken, IdTokenError};
pub use nesting::parent_process;

/// The user's settings that affect the rendezvous.
pub struct LaunchOptions {
    /// `OXCCL_JOB_KEY`.
    pub key: Option<String>,
    /// The limit on each wait for the launcher.
    pub timeout: Option<Duration>,
}

/// What the launcher says about this rank and its job.
pub struct Launch {
    /// The launcher's name, for the log.
    pub launcher: &'static str,
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Whether all ranks are known to be on this host.
    pub one_host: bool,
    /// How the ranks find each other.
    pub method: RendezvousMethod,
}

/// How the ranks of a job find each other.
pub enum RendezvousMethod {
    /// The job has one rank.
    Alone,
    /// Rank 0 listens on a known host and port.
    Address {
        /// The name or address of rank 0's host.
        host: String,
        /// The port.
        port: u16,
        /// The job's secret.
        key: String,
    },
    /// Rank 0 creates the job id and publishes it in this store. Drop the store after the
    /// rendezvous.
    Store(Box<dyn Store>),
}

/// The error is a message for the user.
type Result<T> = std::result::Result<T, String>;

struct Launcher {
    /// Variables that the launcher sets for each job. The launcher is present if the first is set.
    variables: &'static [&'static str],
    read: fn(&LaunchOptions) -> Result<Launch>,
}

/// The order breaks ties between launchers whose variables were set by the same ancestor. The
/// earlier launcher is the inner one, or offers a better route into the same job.
const LAUNCHERS: [Launcher; 5] =
    [torchrun::LAUNCHER, env::LAUNCHER, pmix::LAUNCHER, pmi::LAUNCHER, slurm::LAUNCHER];

impl Launch {
    /// Reads the innermost launcher that is present. Without a launcher, the job has one rank.
    pub fn detect(options: &LaunchOptions) -> Result<Self> {
        let present = LAUNCHERS.iter().filter(|launcher| variables::is_set(launcher.variables[0]));
        let innermost = present.min_by_key(|launcher| nesting::depth(launcher.variables));
        (innermost.unwrap_or(&env::LAUNCHER).read)(options)
    }

    /// Calls `method` only if the job has more than one rank.
    fn new(
        launcher: &'static str,
        (rank, size): (usize, usize),
        one_host: bool,
        method: impl FnOnce() -> Result<RendezvousMethod>,
    ) -> Result<Self> {
        let method = if size == 1 { RendezvousMethod::Alone } else { method()? };
        Ok(Self { launcher, rank, size, one_host, method })
    }
}

impl LaunchOptions {
    /// Returns the job key, which a multi-host job needs if its `launcher` cannot carry a secret.
    fn require_key(&self, launcher: &str) -> Result<&str> {
        self.key.as_deref().ok_or_else(|| {
            format!(
                "OXCCL_JOB_KEY is not set. {launcher} cannot carry a secret between hosts, so \
                 give every rank the same one, such as the output of `openssl rand -hex 32`"
            )
        })
    }
}
