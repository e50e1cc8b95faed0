//! Runs the host's `unsafe` code under AddressSanitizer.

use std::{env::consts::ARCH, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::{
    suite::{RunPolicy, Suite},
    workspace::{Workspace, run},
};

pub(crate) const SUITE: Suite = Suite {
    name: "sanitizer",
    about: "the host's unsafe code under AddressSanitizer; builds the runtime again",
    requirements: &[],
    when: RunPolicy::Always,
    run: test,
};

/// The crates that touch host memory by address, and `oxccl`, whose tests run whole jobs.
const PACKAGES: &[&str] = &[
    "oxccl",
    "oxccl-bootstrap",
    "oxccl-c",
    "oxccl-engine",
    "oxccl-link",
    "oxccl-os",
    "oxccl-p2p",
    "oxccl-progress",
    "oxccl-reduce",
    "oxccl-sdk",
    "oxccl-shm",
];

/// Tests that limit or measure the address space, of which the sanitizer reserves terabytes.
const SKIPPED: &[&str] = &["faults::exhaustion"];

fn test(workspace: &Workspace) -> Result<()> {
    // Naming the target keeps the flag away from build scripts and macros.
    let target = format!("--target={ARCH}-unknown-linux-gnu");
    let mut cargo = workspace.cargo(&["test", &target, "--no-fail-fast", "--lib"]);
    cargo.args(PACKAGES.iter().flat_map(|package| ["--package", package]));
    cargo.args(
        ["abi", "host", "jobs", "one_host", "reduce", "simulated"]
            .map(|name| ["--test", name])
            .as_flattened(),
    );
    cargo.arg("--").args(SKIPPED.iter().flat_map(|name| ["--skip", name]));
    // Stable Rust ships the sanitizer's runtime, but takes the flag only with this variable.
    cargo.env("RUSTC_BOOTSTRAP", "1");
    // The test plugins find that runtime in the program that loads them.
    cargo.env("RUSTFLAGS", "-Zsanitizer=address -Clink-arg=-rdynamic");
    // Tests leak on purpose, and `footprint` is what looks for leaks.
    cargo.env(
        "ASAN_OPTIONS",
        "detect_leaks=0:detect_stack_use_after_return=1:allocator_may_return_null=1",
    );
    run(cargo.envs(workspace.test_variables()).env("OXCCL_TEST_SANITIZER", runtime()?))
}

/// The sanitizer's runtime, which the C programs of the tests link.
fn runtime() -> Result<PathBuf> {
    let directory = Command::new("rustc").args(["--print", "target-libdir"]).output()?.stdout;
    let files = fs::read_dir(String::from_utf8(directory)?.trim())?;
    let mut paths = files.flatten().map(|file| file.path());
    paths
        .find(|path| path.to_string_lossy().ends_with("_rt.asan.a"))
        .context("this Rust has no AddressSanitizer")
}
