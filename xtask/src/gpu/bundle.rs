//! Packs a directory that tests and times the GPU plugins on a machine without Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{HIP, NVRTC};
use crate::requirements::install_missing;
use crate::workspace::{Workspace, run};
use crate::{plugins, programs, python};

const MAX_BYTES: u64 = 60 << 20;

/// Each program, and the kind of target that it is.
const PROGRAMS: [[&str; 2]; 3] =
    [["--test", "driver"], ["--example", "rate"], ["--test", "devices"]];

/// The scripts that `run` calls when it finds PyTorch.
const PYTORCH_SCRIPTS: [&str; 3] = [
    "plugins/gpu/bundle/peers.py",
    "plugins/gpu/bundle/preload.py",
    "sdk/python/tests/pytorch/on_gpus.py",
];

pub(crate) fn make(workspace: &Workspace) -> Result<()> {
    install_missing(workspace, &[NVRTC, HIP])?;
    println!("Copy {} to a machine with a GPU, and call its `run`.", pack(workspace)?.display());
    Ok(())
}

/// Packs the whole bundle, and returns its directory.
pub(super) fn pack(workspace: &Workspace) -> Result<PathBuf> {
    plugins::build(workspace)?;
    workspace.build_releases()?;
    python::with_torch(workspace)?;
    let directory = workspace.target.join("gpu-bundle");
    let release = workspace.target.join("release");
    let mut size = assemble(workspace, &directory, &release.join("oxccl"), &workspace.plugins())?;

    // Nearly half of the bundle would be this program, so `run` unpacks it.
    let devices = directory.join("bin/devices");
    size -= fs::metadata(&devices)?.len();
    run(Command::new("gzip").arg("--fast").arg(&devices))?;
    size += fs::metadata(devices.with_extension("gz"))?.len();

    size += strip(&release.join("libnccl.so"), &directory.join("lib/libnccl.so.2"))?;
    let scripts = PYTORCH_SCRIPTS.map(|script| workspace.root.join(script));
    for file in scripts.into_iter().chain([python::wheel(workspace)?]) {
        size += fs::copy(&file, directory.join(file.file_name().context("a file has no name")?))?;
    }
    println!("The bundle has {} MiB.", size.div_ceil(1 << 20));
    ensure!(size < MAX_BYTES, "the bundle must be under {} MiB", MAX_BYTES >> 20);
    Ok(directory)
}

/// Assembles a bundle for a dry run from the test build alone, and returns its directory.
pub(super) fn of_test_build(workspace: &Workspace) -> Result<PathBuf> {
    let built = workspace.target.join("debug");
    let directory = built.join("gpu-bundle");
    assemble(workspace, &directory, &built.join("oxccl"), &workspace.test_plugins())?;
    Ok(directory)
}

/// Makes `directory` anew, with `run`, the test programs, the `command`, and the GPU plugins that
/// are in `plugins`. Returns their size.
fn assemble(
    workspace: &Workspace,
    directory: &Path,
    command: &Path,
    plugins: &Path,
) -> Result<u64> {
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    ["bin", "lib", "plugins"]
        .iter()
        .try_for_each(|part| fs::create_dir_all(directory.join(part)))?;
    let mut size = fs::copy(workspace.root.join("plugins/gpu/bundle/run"), directory.join("run"))?;
    let built = programs::build(workspace.cargo_on_all("build").args(PROGRAMS.as_flattened()))?;
    for [_, name] in PROGRAMS {
        let program = built.iter().find(|program| program.name == name);
        let program = program.with_context(|| format!("cargo did not say where {name} is"))?;
        size += strip(&program.file, &directory.join("bin").join(name))?;
    }
    // `devices` looks for this beside itself.
    let algorithms = "liboxccl_test_algorithms.so";
    let built = workspace.target.join("debug/deps").join(algorithms);
    size += strip(&built, &directory.join("bin").join(algorithms))?;
    for name in ["liboxccl_cuda.so", "liboxccl_rocm.so"] {
        size += strip(&plugins.join(name), &directory.join("plugins").join(name))?;
    }
    Ok(size + strip(command, &directory.join("bin/oxccl"))?)
}

/// Copies a binary without its symbols, and returns the copy's size.
fn strip(from: &Path, to: &Path) -> Result<u64> {
    run(Command::new("strip").arg("--strip-all").arg(from).arg("-o").arg(to))?;
    Ok(fs::metadata(to)?.len())
}
