//! Checks the form of all code, tests included.

use std::process::Command;

use anyhow::Result;

use crate::needs::{from_pypi, install_once, meet};
use crate::plugins::PLUGINS;
use crate::workspace::{Workspace, run};
use crate::{gpu, rdma};

/// The Python that is not a test.
const PYTHON_SOURCE: &[&str] =
    &["benches/compare/ranks", "plugins/gpu/bundle", "sdk/python/python", "sdk/python/examples"];

pub(crate) fn check(workspace: &Workspace) -> Result<()> {
    python(workspace)?;
    rust(workspace)
}

fn python(workspace: &Workspace) -> Result<()> {
    let prefix = workspace.tools().join("python-lint");
    install_once(&prefix, || from_pypi(workspace, &prefix, &["ruff==0.17.8", "mypy==2.5.0"]))?;
    let tool = |name: &str, args: &[&str]| {
        run(Command::new(prefix.join("bin").join(name))
            .args(args)
            .current_dir(&workspace.root)
            .envs(["RUFF_CACHE_DIR", "MYPY_CACHE_DIR"].map(|name| (name, prefix.join("cache")))))
    };
    tool("ruff", &["check"])?;
    tool("ruff", &["format", "--check"])?;
    tool("mypy", &[&["--strict", "--ignore-missing-imports"], PYTHON_SOURCE].concat())
}

fn rust(workspace: &Workspace) -> Result<()> {
    run(&mut workspace.cargo(&["fmt", "--all", "--check"]))?;
    meet(workspace, PLUGINS.iter().flat_map(|plugin| plugin.needs).chain([&gpu::CXX]))?;
    // --all-targets leaves out test targets declared with `test = false`; the pattern names them.
    for targets in [&["--all-targets"][..], &["--test", "*"]] {
        let mut clippy = workspace.cargo(&["clippy", "--workspace", rdma::WHOLE]);
        run(clippy.args(targets).args(["--", "-D", "warnings"]))?;
    }
    run(workspace
        .cargo(&["clippy", "--package", "oxccl-fuzz", "--features", "libfuzzer-sys"])
        .args(["--", "--cfg", "fuzzing", "-D", "warnings"]))?;
    run(workspace
        .cargo(&["doc", "--workspace", rdma::WHOLE, "--no-deps"])
        .env("RUSTDOCFLAGS", "-D warnings"))
}
