//! Builds the GPU plugins' tests, and runs them on the stand-in drivers.

mod bundle;

use std::{path::Path, process::Command};

use anyhow::Result;

use crate::{
    needs::Need,
    python,
    suite::{Suite, When},
    toolkits::{CXX, HIP, NVRTC},
    workspace::{Workspace, has_program, run},
};

pub(crate) use bundle::make as bundle;

const IP: Need = Need::debian("iproute2", |_| has_program("ip"));

pub(crate) const SUITE: Suite = Suite {
    name: "gpu",
    about: "the GPU plugins, on stand-in drivers; needs NVRTC, HIP, g++, micromamba and namespaces",
    needs: &[NVRTC, HIP, CXX, IP],
    when: When::Always,
    run: |workspace| {
        let drivers = workspace.build_stand_ins()?;
        rehearse(workspace, &drivers, "cuda", &bundle::of_test_build(workspace)?)?;
        // These use both vendors at once.
        run_on(
            workspace,
            &drivers,
            "cuda",
            workspace.cargo_test(&["--test", "devices"]).arg("stand_in::"),
        )?;
        run_on(workspace, &drivers, "cuda", &mut workspace.cargo_test(&["--test", "on_gpus"]))
    },
};

pub(crate) const BUNDLE: Suite = Suite {
    name: "gpu-bundle",
    about: "the optimised bundle, on the stand-ins for both vendors; needs what `gpu` and `python` do",
    needs: &[NVRTC, HIP, CXX, IP, python::TORCH],
    when: When::Changed(&[
        "plugins/cuda",
        "plugins/gpu",
        "plugins/rocm",
        "sdk/python/tests/pytorch/on_gpus.py",
        "sdk/rust/tests/devices",
        "xtask/fixtures/stand-in",
        "xtask/src/gpu",
    ]),
    run: |workspace| {
        let (drivers, bundle) = (workspace.build_stand_ins()?, bundle::pack(workspace)?);
        ["cuda", "rocm"]
            .iter()
            .try_for_each(|vendor| rehearse(workspace, &drivers, vendor, &bundle))
    },
};

/// Runs the tests that need no stand-in through the bundle's script, which tests that too, and then
/// the plugin's tests that do need one.
fn rehearse(workspace: &Workspace, drivers: &Path, vendor: &str, bundle: &Path) -> Result<()> {
    run_on(
        workspace,
        drivers,
        vendor,
        Command::new(bundle.join("run")).args([vendor, "--rehearse"]),
    )?;
    run_on(workspace, drivers, vendor, Command::new(bundle.join("bin/driver")).arg("stand_in::"))
}

/// Runs `command` with the stand-in `drivers`, on the devices of `vendor`.
fn run_on(
    workspace: &Workspace,
    drivers: &Path,
    vendor: &str,
    command: &mut Command,
) -> Result<()> {
    command.envs((HIP.variables)(workspace)).envs(workspace.test_variables());
    run(command.env("LD_LIBRARY_PATH", drivers).env("OXCCL_TEST_DEVICE", vendor))
}
