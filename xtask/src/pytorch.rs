//! The long suite that runs the backend and `LD_PRELOAD` on the builds that `pip install torch`
//! gives.

use std::process::Command;

use anyhow::Result;

use crate::{
    packages::shell,
    python::{self, TORCH},
    requirements::newest_from_pypi,
    suite::{RunPolicy, Suite},
    toolkits,
    workspace::{Workspace, run},
};

/// The oldest supported release, and whichever is newest.
const RELEASES: [(&str, &str); 2] =
    [("torch-cuda-oldest", "torch==2.11.0"), ("torch-cuda-newest", "torch")];

pub(crate) const SUITE: Suite = Suite {
    name: "pytorch",
    about: "the oldest and newest PyTorch for CUDA, with all of its `distributed_test`; 6 GB each",
    requirements: &[TORCH, toolkits::CXX],
    when: RunPolicy::Always,
    run: |workspace| {
        python::with_torch(workspace)?;
        workspace.build_releases()?;
        RELEASES.iter().try_for_each(|(directory, package)| test(workspace, directory, package))
    },
};

fn test(workspace: &Workspace, directory: &str, package: &str) -> Result<()> {
    let prefix = workspace.tools().join(directory);
    let python =
        newest_from_pypi(workspace, &prefix, &[package, "numpy", "pytest", "expecttest"])?.0;
    run(Command::new(&python)
        .args(["-m", "pip", "install", "-q", "--force-reinstall"])
        .arg(python::wheel(workspace)?))?;
    let mut pytest = python::pytest_command(workspace, &python, python::BACKEND_TESTS)?;
    run(pytest.env("OXCCL_TEST_FULL", "1"))?;

    // The loader binds every function that PyTorch imports, and must find each in oxccl.
    let library = workspace.target.join("release/libnccl.so");
    let link = prefix.join("libnccl.so.2");
    crate::files::copy_atomically(&library, &link, 0o755)?;
    let import = "LD_PRELOAD=$PWD/libnccl.so.2 LD_BIND_NOW=1 LD_DEBUG=bindings \
                  bin/python -c 'import torch' 2>&1";
    let providers = r"sed -nE 's|.* to (\S+) .* symbol `p?nccl[A-Z].*|\1|p' | sort -u";
    let line = format!(
        "set -o pipefail; found=$({import} | {providers}); echo \"$found\"; \
         [ \"$found\" = $PWD/libnccl.so.2 ]"
    );
    shell(&prefix, &line, "libnccl.so.2")
}
