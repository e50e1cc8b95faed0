//! An MPI library's job with oxccl's interposer preloaded, and the interposer's report.

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;

use super::{JobConfig, Mpi, built};

const REPORT: &str = "OXCCL_MPI_REPORT";

#[derive(Clone)]
pub(crate) struct Interposed {
    pub(crate) mpi: Mpi,
    /// Whether the job reports its calls as it ends. That slows them, so such a job is not timed.
    pub(crate) reports: bool,
}

/// How many calls of one MPI function oxccl took, and how many it passed on to the MPI library.
#[derive(Debug, PartialEq)]
pub(crate) struct CallCounts {
    pub(crate) taken: u64,
    pub(crate) passed: u64,
}

impl Interposed {
    /// The command that starts a job, without the arguments of its ranks.
    pub(super) fn launcher(&self, config: &JobConfig) -> Result<Command> {
        // `env` runs between the launcher and the rank, so that only the ranks load the library.
        let mut preload = OsString::from("LD_PRELOAD=");
        preload.push(built("liboxccl_mpi.so")?);
        let mut command = self.mpi.launcher(config, &["env".as_ref(), &preload])?;
        command.envs([("OXCCL_CONF_FILE", "none"), ("OXCCL_SOCKET_IFNAME", "lo")]);
        match self.reports {
            true => command.env(REPORT, "1"),
            false => command.env_remove(REPORT),
        };
        Ok(command)
    }
}

impl CallCounts {
    /// Finds the report's line for `function` in a job's `output`.
    pub(crate) fn find(output: &str, function: &str) -> Option<Self> {
        output.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            match std::array::from_fn(|_| words.next().unwrap_or_default()) {
                [name, "taken", taken, "passed", passed] if name == function => {
                    Some(Self { taken: taken.parse().ok()?, passed: passed.parse().ok()? })
                }
                _ => None,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_found_by_its_whole_name() {
        let output = "a warning\nMPI_Gatherv taken 1 passed 2\nMPI_Gather  taken 30 passed 4 0.1 s";
        let counts = CallCounts::find(output, "MPI_Gather");
        assert_eq!(counts, Some(CallCounts { taken: 30, passed: 4 }));
        assert_eq!(CallCounts::find(output, "MPI_Scan"), None);
    }
}
