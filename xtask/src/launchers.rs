//! The suite that starts jobs under the real launchers.

use std::path::Path;

use crate::{
    peers,
    python::{TORCH, torch},
    requirements::{Requirement, is_installed},
    suite::{RunPolicy, Suite},
    workspace::{has_program, run},
};

pub(crate) const SUITE: Suite = Suite {
    name: "launchers",
    about: "jobs under torchrun, Open MPI, MPICH and Slurm; needs namespaces and micromamba",
    requirements: &[
        Requirement::debian("iproute2", |_| has_program("ip")),
        Requirement::debian("slurm-client", |_| has_program("srun")),
        Requirement::debian("slurmctld", |_| Path::new("/usr/sbin/slurmctld").exists()),
        Requirement::debian("slurmd", |_| Path::new("/usr/sbin/slurmd").exists()),
        // Slurm's PMIx plugin loads the library by the name that this package gives it.
        Requirement::debian("libpmix-dev", |_| is_installed("libpmix-dev")),
        TORCH,
    ],
    when: RunPolicy::Changed(&[
        "core/runtime/launchers",
        "core/runtime/bootstrap",
        "sdk/cli/launch",
        "sdk/cli/tests/launchers",
        "xtask/fixtures/harness",
        "xtask/src/launchers.rs",
        "xtask/src/peers.rs",
    ]),
    run: |workspace| {
        peers::install(workspace)?;
        let mut test = workspace.cargo_test(&["--test", "launchers"]);
        test.env("OXCCL_TEST_PEERS", workspace.peers()).env("OXCCL_TEST_TORCH", torch(workspace));
        run(&mut test)
    },
};
