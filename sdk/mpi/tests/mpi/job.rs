//! Runs an MPI job under `oxccl mpi`, on hosts made of namespaces.

use std::{env, path::PathBuf, process::Command};

use oxccl_harness::site::{TestSite, outcome};

use crate::libraries::Mpi;

/// The `oxccl` command, which `cargo xtask test mpi` builds beside the interposer.
pub(crate) fn oxccl() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().with_file_name("oxccl")
}

/// The words that run `command` on the interposer, as `ranks` ranks.
pub(crate) fn interposed(ranks: usize, command: &str) -> String {
    format!("-n {ranks} {} mpi {command}", oxccl().display())
}

pub(crate) struct Job {
    mpi: Mpi,
    pub(crate) command: Command,
}

impl Job {
    /// A job whose launcher gets `arguments`, and runs on `host` or else on the login node.
    pub(crate) fn launch(site: &TestSite, host: Option<usize>, mpi: Mpi, arguments: &str) -> Self {
        let mut command = site.command(host, &format!("{} {arguments}", mpi.launcher()));
        command.env_remove("NCCL_DEBUG").env_remove("OXCCL_TIMEOUT");
        command.envs(mpi.variables()).env("OXCCL_MPI_REPORT", "1");
        Self { mpi, command }
    }

    /// A job on one host that runs some `cases` of the C program `name`.
    pub(crate) fn new(site: &TestSite, mpi: Mpi, ranks: usize, name: &str, cases: &str) -> Self {
        let program = mpi.build(&format!("{name}.c"), "");
        Self::launch(site, Some(0), mpi, &interposed(ranks, &format!("{program} {cases}")))
    }

    pub(crate) fn with(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    #[track_caller]
    pub(crate) fn succeeds(self) -> Output {
        self.ends(true)
    }

    #[track_caller]
    pub(crate) fn fails(self) -> Output {
        self.ends(false)
    }

    #[track_caller]
    fn ends(mut self, succeeds: bool) -> Output {
        let ([succeeded], text) = outcome([&mut self.command]);
        let text = format!("under {:?}:\n{text}", self.mpi);
        assert!(succeeded == succeeds, "{text}");
        Output(text)
    }
}

/// All that a job printed.
pub(crate) struct Output(pub(crate) String);

impl Output {
    /// The report's counts of calls that were taken and passed.
    #[track_caller]
    pub(crate) fn calls(&self, function: &str) -> [u64; 2] {
        let start = format!("MPI_{function} taken ");
        let lines = Vec::from_iter(self.0.lines().filter_map(|line| line.strip_prefix(&start)));
        assert!(lines.len() == 1, "{start}must appear once {}", self.0);
        let words = Vec::from_iter(lines[0].split(' '));
        assert_eq!(words[1], "passed");
        [words[0], words[2]].map(|count| count.parse().unwrap())
    }

    /// Asserts that each of `functions` was called, and that oxccl took every call.
    #[track_caller]
    pub(crate) fn took(&self, functions: &str) {
        for function in functions.split(' ') {
            assert!(matches!(self.calls(function), [(1..), 0]), "MPI_{function} {}", self.0);
        }
    }

    #[track_caller]
    pub(crate) fn says(&self, text: &str) -> &Self {
        assert!(self.0.contains(text), "{text:?} is missing {}", self.0);
        self
    }
}
