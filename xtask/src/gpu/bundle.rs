//! Packs a folder that tests and times the GPU plugins on a machine without Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{HIP, NVRTC};
use crate::needs::meet;
use crate::workspace::{Workspace, run};
use crate::{plugins, python};

const MOST_BYTES: u64 = 60 << 20;

/// Each program, and the kind of target that it is.
const PROGRAMS: [[&str; 2]; 3] =
    [["--test", "driver"], ["--example", "rate"], ["--test", "devices"]];

const SCRIPTS: [&str; 4] = [
    "plugins/gpu/bundle/run",
    "plugins/gpu/bundle/peers.py",
    "plugins/gpu/bundle/preload.py",
    "sdk/python/tests/pytorch/on_gpus.py",
];

pub(crate) fn make(workspace: &Workspace) -> Result<()> {
    meet(workspace, &[NVRTC, HIP])?;
    plugins::build(workspace)?;
    println!("Copy {} to a machine with a GPU, and call its `run`.", pack(workspace)?.display());
    Ok(())
}

/// Packs the plugins that have been built with the programs, and returns the folder.
pub(super) fn pack(workspace: &Workspace) -> Result<PathBuf> {
    let folder = workspace.target.join("gpu-bundle");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    ["bin", "lib", "plugins"].iter().try_for_each(|part| fs::create_dir_all(folder.join(part)))?;
    let mut size = 0;
    let messages = build(workspace)?;
    for [_, name] in PROGRAMS {
        let mut named = messages.iter().filter(|message| message["target"]["name"] == name);
        let program = named.find_map(|message| message["executable"].as_str());
        let program = program.with_context(|| format!("cargo did not say where {name} is"))?;
        size += strip(program.as_ref(), &folder.join("bin").join(name))?;
    }
    // Nearly half of the bundle would be this program, so `run` unpacks it.
    let devices = folder.join("bin/devices");
    size -= fs::metadata(&devices)?.len();
    run(Command::new("gzip").arg("--fast").arg(&devices))?;
    size += fs::metadata(devices.with_extension("gz"))?.len();
    // `devices` looks for this beside itself.
    let algorithms = "liboxccl_test_algorithms.so";
    let built = workspace.target.join("debug/deps").join(algorithms);
    size += strip(&built, &folder.join("bin").join(algorithms))?;
    for name in ["liboxccl_cuda.so", "liboxccl_rocm.so"] {
        size += strip(&workspace.plugins().join(name), &folder.join("plugins").join(name))?;
    }
    workspace.build_releases()?;
    for (built, name) in [("oxccl", "bin/oxccl"), ("libnccl.so", "lib/libnccl.so.2")] {
        size += strip(&workspace.target.join("release").join(built), &folder.join(name))?;
    }
    python::with_torch(workspace)?;
    let scripts = SCRIPTS.map(|script| workspace.root.join(script));
    for file in scripts.into_iter().chain([python::wheel(workspace)?]) {
        size += fs::copy(&file, folder.join(file.file_name().context("a file has no name")?))?;
    }
    println!("The bundle has {} MiB.", size.div_ceil(1 << 20));
    ensure!(size < MOST_BYTES, "the bundle must be under {} MiB", MOST_BYTES >> 20);
    Ok(folder)
}

/// Builds the programs, and returns cargo's messages.
fn build(workspace: &Workspace) -> Result<Vec<Value>> {
    let mut cargo = workspace.cargo_on_all("build");
    cargo.arg("--message-format=json-render-diagnostics").args(PROGRAMS.as_flattened());
    let output = cargo.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cannot build the bundle's programs");
    Ok(serde_json::Deserializer::from_slice(&output.stdout).into_iter().flatten().collect())
}

/// Copies a binary without its symbols, and returns the copy's size.
fn strip(from: &Path, to: &Path) -> Result<u64> {
    run(Command::new("strip").arg("--strip-all").arg(from).arg("-o").arg(to))?;
    Ok(fs::metadata(to)?.len())
}
