//! Checks the form of all code, tests included.

use std::process::Command;

use anyhow::Result;

use crate::{
    plugin_list,
    requirements::{from_pypi, install_missing, install_once},
    stages::Stages,
    toolkits,
    workspace::{Workspace, run},
};

/// The Python that is not a test.
const PYTHON_SOURCE: &[&str] =
    &["benches/compare/ranks", "plugins/gpu/bundle", "sdk/python/python", "sdk/python/examples"];

const PYTHON_TOOLS: &[&str] = &["ruff==0.17.8", "mypy==2.5.0"];

pub(crate) fn check(workspace: &Workspace) -> Result<()> {
    let mut stages = Stages::new();
    stages.run("ruff and mypy", || python(workspace))?;
    stages.run("rustfmt", || run(&mut workspace.cargo(&["fmt", "--all", "--check"])))?;
    let requirements = plugin_list::requirements().chain([&toolkits::CXX]);
    stages.run("install", || install_missing(workspace, requirements))?;
    stages.run("clippy", || clippy(workspace))?;
    stages.run("rustdoc", || {
        run(workspace.cargo_on_all("doc").arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings"))
    })
}

fn python(workspace: &Workspace) -> Result<()> {
    let prefix = workspace.tools().join("python-lint");
    install_once(&prefix, PYTHON_TOOLS, || from_pypi(workspace, &prefix, PYTHON_TOOLS))?;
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

fn clippy(workspace: &Workspace) -> Result<()> {
    // --all-targets leaves out test targets declared with `test = false`; the pattern names them.
    for targets in [&["--all-targets"][..], &["--test", "*"]] {
        run(workspace.cargo_on_all("clippy").args(targets).args(["--", "-D", "warnings"]))?;
    }
    run(workspace
        .cargo(&["clippy", "--package", "oxccl-fuzz", "--features", "libfuzzer-sys"])
        .args(["--", "--cfg", "fuzzing", "-D", "warnings"]))
}
