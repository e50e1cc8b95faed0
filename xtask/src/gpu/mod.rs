//! Builds the GPU plugins' tests, and runs them on the stand-in drivers.

mod bundle;
mod toolkits;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

pub(crate) use bundle::make as bundle;
pub(crate) use toolkits::{HIP, NVRTC};

use crate::needs::Need;
use crate::suites::Suite;
use crate::workspace::{Workspace, has_program, run};

/// The stand-ins compile the kernels for the CPU.
pub(crate) const CXX: Need = Need::debian("g++", |_| has_program("c++"));

pub(crate) const SUITE: Suite = Suite {
    name: "gpu",
    about: "the GPU plugins, on stand-in drivers; needs NVRTC, HIP, g++, micromamba and namespaces",
    needs: &[NVRTC, HIP, CXX, Need::debian("iproute2", |_| has_program("ip"))],
    run: on_stand_ins,
};

/// Runs the tests that need no stand-in through the bundle's script, which tests that too.
fn on_stand_ins(workspace: &Workspace) -> Result<()> {
    let (libraries, bundle) = (stand_ins(workspace)?, bundle::pack(workspace)?);
    let on = |vendor: &str, command: &mut Command| {
        command.envs((HIP.variables)(workspace));
        command.env("LD_LIBRARY_PATH", &libraries).env("OXCCL_TEST_DEVICE", vendor);
        run(command.env("OXCCL_TEST_PLUGINS", workspace.plugins()).env("OXCCL_CONF_FILE", "none"))
    };
    for vendor in ["cuda", "rocm"] {
        on(vendor, Command::new(bundle.join("run")).args([vendor, "--rehearse"]))?;
        on(vendor, Command::new(bundle.join("bin/driver")).arg("stand_in::"))?;
    }
    // These use both vendors at once.
    on("cuda", workspace.cargo_test(&["--test", "devices"]).arg("stand_in::"))?;
    on("cuda", &mut workspace.cargo_test(&["--test", "on_gpus"]))
}

/// Builds the stand-in drivers, and returns their folder.
pub(crate) fn stand_ins(workspace: &Workspace) -> Result<PathBuf> {
    run(&mut workspace.cargo(&["build", "--package", "oxccl-stand-in"]))?;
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
