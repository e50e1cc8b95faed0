//! The suite that compares `libnccl.so.2` with NVIDIA's oldest and newest releases of NCCL, and
//! drives both C libraries from the vendors' Python bindings.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    requirements::{from_pypi, install_once, newest_from_pypi},
    suite::{RunPolicy, Suite},
    workspace::{Workspace, run},
};

/// The release that the oldest supported PyTorch comes with, and whichever is newest.
const RELEASES: [(&str, &str); 2] =
    [("nccl-oldest", "nvidia-nccl-cu13==2.28.9"), ("nccl-newest", "nvidia-nccl-cu13")];

/// NVIDIA's binding to NCCL and AMD's to RCCL, with what they need. Neither needs a GPU.
const CLIENTS: &[&str] = &[
    "nccl4py==0.7.0",
    "cuda-bindings==13.5.1",
    "cuda-core==1.3.1",
    "cuda-pathfinder==1.10.2",
    "numpy==2.4.6",
    "rocm-bindings-systems==10.0.0.0.1.2",
];

pub(crate) const SUITE: Suite = Suite {
    name: "nccl",
    about: "the C API beside two NCCL releases, and under the vendors' bindings; needs pip",
    requirements: &[],
    when: RunPolicy::Changed(&["sdk/c", "xtask/src/nccl.rs"]),
    run: |workspace| {
        let directories =
            RELEASES.map(|(directory, package)| install(workspace, directory, package));
        let directories = directories.into_iter().collect::<Result<Vec<_>>>()?;
        let clients = workspace.tools().join("nccl-clients");
        install_once(&clients, CLIENTS, || from_pypi(workspace, &clients, CLIENTS))?;
        let mut test = workspace.cargo_test(&["--test", "nccl_releases", "--test", "rccl_client"]);
        test.env("OXCCL_TEST_PYTHON", clients.join("bin/python"));
        run(test.env("OXCCL_TEST_NCCL", std::env::join_paths(directories)?))
    },
};

/// Installs a release, and returns the directory that has its `lib` and `include`.
fn install(workspace: &Workspace, directory: &str, package: &str) -> Result<PathBuf> {
    let python = newest_from_pypi(workspace, &workspace.tools().join(directory), &[package])?;
    Ok(python.site_packages()?.join("nvidia/nccl"))
}
