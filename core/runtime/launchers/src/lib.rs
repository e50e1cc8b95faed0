//! Learns from the launcher that started this process which rank it is, and how to meet the others.
//! `docs/clusters.md` describes each launcher.

mod by_hand;
mod deadline;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod handoff;
mod invitation;
mod nesting;
mod pmi;
mod pmix;
mod slurm;
mod torchrun;
mod variables;

use std::time::Duration;

use oxccl_bootstrap::Store;

pub use crate::invitation::{Invitation, InvitationError};
pub use nesting::parent_process;

/// What the user has set that bears on meeting.
pub struct Terms {
    /// `OXCCL_JOB_KEY`.
    pub key: Option<String>,
    /// The limit on each wait for the launcher.
    pub timeout: Option<Duration>,
}

/// A rank's place in its job.
pub struct Launch {
    /// What said so, for the log.
    pub launcher: &'static str,
    /// This rank.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
    /// Whether all are known to be on this host.
    pub one_host: bool,
    /// How they meet.
    pub way: Way,
}

/// How ranks meet.
pub enum Way {
    /// There is nobody to meet.
    Alone,
    /// At a known port of rank 0's host.
    Address {
        /// Its name or address.
        host: String,
        /// The port.
        port: u16,
        /// The job's secret.
        key: String,
    },
    /// Rank 0 makes the job's id, and this carries it. Drop it once the ranks have met.
    Store(Box<dyn Store>),
}

/// The error is text for the user.
type Result<T> = std::result::Result<T, String>;

struct Launcher {
    /// Variables that it sets anew for each job. It is at work if the first is set.
    marks: &'static [&'static str],
    read: fn(&Terms) -> Result<Launch>,
}

/// Where the variables of several reached this process together, the earlier is the inner, or the
/// better way into the same job.
const LAUNCHERS: [Launcher; 5] =
    [torchrun::LAUNCHER, by_hand::LAUNCHER, pmix::LAUNCHER, pmi::LAUNCHER, slurm::LAUNCHER];

impl Launch {
    /// Asks the innermost launcher that is at work. With none, the job is this rank alone.
    pub fn detect(terms: &Terms) -> Result<Self> {
        let present = LAUNCHERS.iter().filter(|launcher| variables::is_set(launcher.marks[0]));
        let innermost = present.min_by_key(|launcher| nesting::depth(launcher.marks));
        (innermost.unwrap_or(&by_hand::LAUNCHER).read)(terms)
    }

    /// Calls `way` only if there are other ranks.
    fn new(
        launcher: &'static str,
        (rank, size): (usize, usize),
        one_host: bool,
        way: impl FnOnce() -> Result<Way>,
    ) -> Result<Self> {
        let way = if size == 1 { Way::Alone } else { way()? };
        Ok(Self { launcher, rank, size, one_host, way })
    }
}

impl Terms {
    /// The key, which a job across hosts needs under a `launcher` that keeps no secret.
    fn key_under(&self, launcher: &str) -> Result<&str> {
        self.key.as_deref().ok_or_else(|| {
            format!(
                "OXCCL_JOB_KEY is not set. {launcher} cannot carry a secret between hosts, so \
                 give every rank the same one, such as the output of `openssl rand -hex 32`"
            )
        })
    }
}
