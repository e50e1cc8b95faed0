//! Builds the GPU plugins' tests, and runs them on the mock drivers.

mod bundle;

use std::{path::Path, process::Command};

use anyhow::Result;

use crate::{
    python,
    requirements::Requirement,
    suite::{RunPolicy, Suite},
    toolkits::{CXX, HIP, NVRTC},
    workspace::{Workspace, has_program, run},
};

pub(crate) use bundle::make as bundle;

const IP: Requirement = Requirement::debian("iproute2", |_| has_program("ip"));

pub(crate) const SUITE: Suite = Suite {
    name: "gpu",
    about: "the GPU plugins, on mock drivers; needs NVRTC, HIP, g++, micromamba and namespaces",
    requirements: &[NVRTC, HIP, CXX, IP],
    when: RunPolicy::Always,
    run: |workspace| {
        let drivers = workspace.build_mock_drivers()?;
        dry_run(workspace, &drivers, "cuda", &bundle::of_test_build(workspace)?)?;
        // These use both vendors at once.
        run_on(
            workspace,
            &drivers,
            "cuda",
            workspace.cargo_test(&["--test", "devices"]).arg("mock_driver::"),
        )?;
        run_on(workspace, &drivers, "cuda", &mut workspace.cargo_test(&["--test", "on_gpus"]))
    },
};

pub(crate) const BUNDLE: Suite = Suite {
    name: "gpu-bundle",
    about: "the optimised bundle, on the mock drivers for both vendors; needs what `gpu` and \
            `python` do",
    requirements: &[NVRTC, HIP, CXX, IP, python::TORCH],
    when: RunPolicy::Changed(&[
        "plugins/cuda",
        "plugins/gpu",
        "plugins/rocm",
        "sdk/python/tests/pytorch/on_gpus.py",
        "sdk/rust/tests/devices",
        "xtask/fixtures/mock-driver",
        "xtask/src/gpu",
    ]),
    run: |workspace| {
        let drivers = workspace.build_mock_drivers()?;
        let bundle = bundle::pack(workspace)?;
        ["cuda", "rocm"].iter().try_for_each(|vendor| dry_run(workspace, &drivers, vendor, &bundle))
    },
};

/// Runs the hardware tests through the bundle's script, which also tests the script. Then runs the
/// plugin's tests that need a mock driver.
fn dry_run(workspace: &Workspace, drivers: &Path, vendor: &str, bundle: &Path) -> Result<()> {
    run_on(
        workspace,
        drivers,
        vendor,
        Command::new(bundle.join("run")).args([vendor, "--rehearse"]),
    )?;
    run_on(workspace, drivers, vendor, Command::new(bundle.join("bin/driver")).arg("mock_driver::"))
}

/// Runs `command` with the mock `drivers`, on the devices of `vendor`.
fn run_on(
    workspace: &Workspace,
    drivers: &Path,
    vendor: &str,
    command: &mut Command,
) -> Result<()> {
    command.envs((HIP.variables)(workspace)).envs(workspace.test_variables());
    run(command.env("LD_LIBRARY_PATH", drivers).env("OXCCL_TEST_DEVICE", vendor))
}
