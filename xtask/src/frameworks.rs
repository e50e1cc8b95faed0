//! The long suite that runs other people's libraries on the manylinux wheel, in a new environment
//! outside the checkout.

use std::process::Command;

use anyhow::Result;

use crate::{
    python::PACKAGE,
    requirements::{Requirement, from_pypi},
    suite::{RunPolicy, Suite},
    wheel,
    workspace::{Workspace, has_program, run},
};

/// The newest release of each. torchft 0.2.0 cannot be imported with a later opentelemetry-sdk.
const PACKAGES: &[&str] = &[
    "torch",
    "transformers",
    "accelerate",
    "lightning",
    "deepspeed",
    "torchft",
    "opentelemetry-sdk<1.46",
    "pytest",
];

pub(crate) const SUITE: Suite = Suite {
    name: "frameworks",
    about: "Transformers, accelerate, Lightning, DeepSpeed and torchft, which take 7 GB",
    requirements: &[
        Requirement::debian("iproute2", |_| has_program("ip")),
        Requirement::debian("util-linux", |_| has_program("unshare")),
    ],
    when: RunPolicy::Always,
    run: test,
};

fn test(workspace: &Workspace) -> Result<()> {
    let wheel = wheel::build(workspace)?;
    let outside = tempfile::tempdir()?;
    let environment = outside.path().join("environment");
    from_pypi(workspace, &environment, &[PACKAGES, &[&wheel.to_string_lossy()]].concat())?;
    let tests = workspace.root.join(PACKAGE).join("tests/frameworks");
    run(Command::new("cp").arg("--recursive").arg(tests).arg(outside.path()))?;

    // These libraries listen on every interface.
    let mut pytest = Command::new("unshare");
    pytest.args(["--map-root-user", "--net", "--uts", "sh", "-ec"]);
    pytest.arg("ip link set lo up; hostname localhost; environment/bin/pytest -v frameworks");
    run(pytest.current_dir(outside.path()).env("OXCCL_CONF_FILE", "none"))
}
