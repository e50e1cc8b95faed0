//! The suites that run MPI programs on the interposer.

use anyhow::Result;

use crate::{
    peers,
    requirements::{Requirement, install_missing},
    suite::{RunPolicy, Suite},
    toolkits::CXX,
    workspace::{Workspace, has_program, run},
};

pub(crate) const SUITE: Suite = Suite {
    name: "mpi",
    about: "C and Fortran programs on six MPI libraries; needs namespaces and micromamba",
    requirements: &[
        Requirement::debian("iproute2", |_| has_program("ip")),
        Requirement::debian("gfortran", |_| has_program("gfortran")),
        CXX,
    ],
    when: RunPolicy::Changed(&[
        "core/runtime/engine",
        "core/runtime/progress",
        "core/runtime/select",
        "sdk/cli/src/mpi.rs",
        "sdk/mpi",
        "xtask/fixtures/harness",
        "xtask/src/mpi.rs",
        "xtask/src/peers.rs",
    ]),
    run: |workspace| test(workspace, &[]),
};

pub(crate) const LARGE: Suite = Suite {
    name: "mpi-large",
    about: "an MPI datatype of more than 2 GiB; needs 10 GiB of memory",
    requirements: SUITE.requirements,
    when: RunPolicy::Always,
    run: |workspace| test(workspace, &["--ignored"]),
};

fn test(workspace: &Workspace, options: &[&str]) -> Result<()> {
    install_missing(workspace, peers::DEBIAN_PEERS)?;
    peers::install(workspace)?;
    workspace.build_test_libraries()?;
    let mut test = workspace.cargo_test(&["--test", "mpi", "--"]);
    run(test.args(options).env("OXCCL_TEST_PEERS", workspace.peers()))
}
