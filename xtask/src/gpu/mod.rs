//! Builds the GPU plugins' tests, and runs them on the mock drivers.

mod bundle;
#[cfg(test)]
mod runner_tests;

use std::{env, path::Path, process::Command};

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
        let bundle = bundle::assemble(workspace, "debug", &["cuda"])?;
        let stages = ["probe", "driver", "conformance", "collectives", "faults", "rate", "time"];
        run_on(workspace, &drivers, "cuda", rehearsal(workspace, &bundle, "cuda").args(stages))?;
        run_on(workspace, &drivers, "cuda", &mut mock_driver_tests(&bundle))?;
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
        "sdk/c/tests/programs",
        "sdk/python/tests/arrays",
        "sdk/python/tests/pytorch/on_gpus.py",
        "sdk/rust/tests/devices",
        "xtask/fixtures/mock-driver",
        "xtask/src/gpu",
    ]),
    run: |workspace| {
        let drivers = workspace.build_mock_drivers()?;
        let bundle = bundle::pack(workspace, &["cuda", "rocm"])?;
        let path = env::var_os("PATH").unwrap_or_default();
        let path = env::split_paths(&path);
        let path = env::join_paths([python::torch(workspace).join("bin")].into_iter().chain(path))?;
        // CUDA gets a single GPU, as many test machines have. oxccl stands in for NVIDIA's NCCL.
        let mut cuda = rehearsal(workspace, &bundle.packed, "cuda");
        cuda.env("OXCCL_TEST_NCCL", bundle.unpacked.join("lib/libnccl.so.2"));
        run_on(workspace, &drivers, "cuda", cuda.env("PATH", path).env("OXCCL_TEST_GPUS", "1"))?;
        run_on(workspace, &drivers, "rocm", &mut rehearsal(workspace, &bundle.packed, "rocm"))?;
        run_on(workspace, &drivers, "rocm", &mut mock_driver_tests(&bundle.unpacked))
    },
};

/// Runs the tests for hardware through a bundle's script, which also tests the script.
fn rehearsal(workspace: &Workspace, bundle: &Path, vendor: &str) -> Command {
    let mut script = Command::new(bundle.join("run"));
    let results = workspace.target.join("gpu-bundle-results").join(vendor);
    script.args([vendor, "--rehearse"]).env("OUT", results);
    script
}

/// The plugin's tests that need a mock driver, which the script leaves out.
fn mock_driver_tests(unpacked: &Path) -> Command {
    let mut tests = Command::new(unpacked.join("bin/driver"));
    tests.arg("mock_driver::");
    tests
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
