//! The suite that compares `libnccl.so.2` with NVIDIA's oldest and newest releases of NCCL.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    requirements::newest_from_pypi,
    suite::{RunPolicy, Suite},
    workspace::{Workspace, run},
};

/// The release that the oldest supported PyTorch comes with, and whichever is newest.
const RELEASES: [(&str, &str); 2] =
    [("nccl-oldest", "nvidia-nccl-cu13==2.28.9"), ("nccl-newest", "nvidia-nccl-cu13")];

pub(crate) const SUITE: Suite = Suite {
    name: "nccl",
    about: "the C API beside the oldest and newest NCCL; needs pip to fetch those",
    requirements: &[],
    when: RunPolicy::Changed(&["sdk/c", "xtask/src/nccl.rs"]),
    run: |workspace| {
        let directories =
            RELEASES.map(|(directory, package)| install(workspace, directory, package));
        let directories = directories.into_iter().collect::<Result<Vec<_>>>()?;
        let mut test = workspace.cargo_test(&["--test", "nccl_releases"]);
        run(test.env("OXCCL_TEST_NCCL", std::env::join_paths(directories)?))
    },
};

/// Installs a release, and returns the directory that has its `lib` and `include`.
fn install(workspace: &Workspace, directory: &str, package: &str) -> Result<PathBuf> {
    let python = newest_from_pypi(workspace, &workspace.tools().join(directory), &[package])?;
    Ok(python.site_packages()?.join("nvidia/nccl"))
}
