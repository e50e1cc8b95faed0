//! Builds the GPU plugins' tests, and runs them on the stand-in drivers.

mod bundle;
mod toolkits;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

pub(crate) use bundle::make as bundle;
pub(crate) use toolkits::{HIP, NVRTC};

use crate::needs::Need;
use crate::python;
use crate::suites::{Suite, When};
use crate::workspace::{Workspace, has_program, run};

/// The stand-ins compile the kernels for the CPU.
pub(crate) const CXX: Need = Need::debian("g++", |_| has_program("c++"));

const IP: Need = Need::debian("iproute2", |_| has_program("ip"));

pub(crate) const SUITE: Suite = Suite {
    name: "gpu",
    about: "the GPU plugins, on stand-in drivers; needs NVRTC, HIP, g++, micromamba and namespaces",
    needs: &[NVRTC, HIP, CXX, IP],
    when: When::Always,
    run: |workspace| {
        let drivers = stand_ins(workspace)?;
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
        "xtask/src/gpu",
    ]),
    run: |workspace| {
        let (drivers, bundle) = (stand_ins(workspace)?, bundle::pack(workspace)?);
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

/// Builds the stand-in drivers, and returns their folder.
pub(crate) fn stand_ins(workspace: &Workspace) -> Result<PathBuf> {
    workspace.build_test_libraries()?;
    let folder = workspace.target.join("stand-ins");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    // Each is a copy, so that it has its own state. The links hide those of a real driver.
    for (name, link) in [("libcuda.so.1", "libcuda.so"), ("libamdhip64.so.6", "libamdhip64.so.7")] {
        fs::copy(workspace.target.join("debug/liboxccl_stand_in.so"), folder.join(name))?;
        std::os::unix::fs::symlink(name, folder.join(link))?;
    }
    Ok(folder)
}
