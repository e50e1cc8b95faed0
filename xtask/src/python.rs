//! Builds, installs and tests the Python package.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::gpu;
use crate::needs::{Need, from_conda_forge, install_once, is_complete, meet};
use crate::packages::{GIT, shell, snapshot, unoptimised};
use crate::suites::Suite;
use crate::workspace::{Workspace, run};

/// A Python with the newest PyTorch for the CPU, and the tools that build and test the package.
pub(crate) const TORCH: Need = Need {
    name: "PyTorch",
    is_met: |workspace| {
        is_complete(&torch(workspace)) && torch(workspace).join("bin/maturin").exists()
    },
    install: Some(install_torch),
    variables: |_| Vec::new(),
};

/// A Python with the oldest supported PyTorch that conda-forge builds for the CPU.
const OLDEST_TORCH: Need = Need {
    name: "the oldest PyTorch",
    is_met: |workspace| is_complete(&oldest_torch(workspace)),
    install: Some(|workspace| {
        let prefix = oldest_torch(workspace);
        install_once(&prefix, || with_conda_torch(&prefix, "pytorch 2.12.1 cpu_*"))
    }),
    variables: |_| Vec::new(),
};

pub(crate) const SUITE: Suite = Suite {
    name: "python",
    about: "the Python package, its PyTorch backend, and pip; needs micromamba, git, NVRTC and g++",
    needs: &[TORCH, OLDEST_TORCH, GIT, gpu::NVRTC, gpu::CXX],
    run: |workspace| {
        pytest(workspace, &with_torch(workspace)?, "tests")?;
        let oldest = with_wheel(workspace, &oldest_torch(workspace), "python-oldest")?;
        pytest(workspace, &oldest, BACKEND_TESTS)?;
        each_way_to_install(workspace)
    },
};

pub(crate) const BACKEND_TESTS: &str = "tests/pytorch";

/// Runs the package's tests in `folder`, with a `python` that has the package.
pub(crate) fn pytest(workspace: &Workspace, python: &Path, folder: &str) -> Result<()> {
    run(Command::new(python).args(["-c", "import torch; print('PyTorch', torch.__version__)"]))?;
    let mut pytest = Command::new(python);
    pytest.args(["-m", "pytest", "-q", folder]).current_dir(workspace.root.join(PACKAGE));
    pytest.envs([
        ("OXCCL_CONF_FILE", "none"),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("GLOO_SOCKET_IFNAME", "lo"),
    ]);
    pytest.env("OXCCL_TEST_STAND_INS", gpu::stand_ins(workspace)?);
    run(pytest.env("OXCCL_TEST_PLUGINS", workspace.plugins()))
}

const PACKAGE: &str = "sdk/python";

pub(crate) fn torch(workspace: &Workspace) -> PathBuf {
    workspace.tools().join("torch-newest")
}

fn oldest_torch(workspace: &Workspace) -> PathBuf {
    workspace.tools().join("torch-oldest")
}

/// The Python is whichever that `release` of PyTorch is built for.
fn with_conda_torch(prefix: &Path, release: &str) -> Result<()> {
    from_conda_forge(prefix, &[release, "python>=3.11", "numpy", "pytest=9.1", "pip"])
}

fn install_torch(workspace: &Workspace) -> Result<()> {
    let prefix = torch(workspace);
    // It may be complete, and yet lack some of the packages.
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    install_once(&prefix, || {
        with_conda_torch(&prefix, "pytorch >=2.14.1 cpu_*")?;
        run(pip(&prefix, "install").arg("maturin==1.17.0"))
    })
}

fn pip(prefix: &Path, verb: &str) -> Command {
    let mut pip = Command::new(prefix.join("bin/python"));
    pip.args(["-m", "pip", verb, "--quiet", "--no-deps", "--disable-pip-version-check"]);
    pip.env("PIP_ROOT_USER_ACTION", "ignore");
    pip
}

/// A pip command that builds the checkout's package with the pinned maturin, in the build folder.
fn pip_on_checkout(workspace: &Workspace, verb: &str) -> Result<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    // After the others, so that conda's programs hide none of the machine's.
    let path = std::env::split_paths(&path).chain([torch(workspace).join("bin")]);
    let mut pip = pip(&torch(workspace), verb);
    pip.arg("--no-build-isolation").arg(workspace.root.join(PACKAGE));
    pip.env("PATH", std::env::join_paths(path)?).env("CARGO_TARGET_DIR", &workspace.target);
    Ok(pip)
}

/// Where in the build folder the wheel is.
const WHEELS: &str = "wheel";

/// The wheel that [`with_torch`] built.
pub(crate) fn wheel(workspace: &Workspace) -> Result<PathBuf> {
    let wheel = fs::read_dir(workspace.target.join(WHEELS))?.next();
    Ok(wheel.context("pip made no wheel")??.path())
}

/// Builds an optimised wheel, and gives a Python that has it and PyTorch.
pub(crate) fn with_torch(workspace: &Workspace) -> Result<PathBuf> {
    meet(workspace, [&TORCH])?;
    let folder = workspace.target.join(WHEELS);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    run(pip_on_checkout(workspace, "wheel")?.arg("--wheel-dir").arg(folder))?;
    with_wheel(workspace, &torch(workspace), "python")
}

/// Gives a Python, in the build folder's `name`, that has the wheel and the packages at `prefix`.
fn with_wheel(workspace: &Workspace, prefix: &Path, name: &str) -> Result<PathBuf> {
    let folder = workspace.target.join(name);
    run(Command::new(prefix.join("bin/python"))
        .args(["-m", "venv", "--clear", "--system-site-packages", "--without-pip"])
        .arg(&folder))?;
    run(pip(&folder, "install").arg("--ignore-installed").arg(wheel(workspace)?))?;
    Ok(folder.join("bin/python"))
}

/// Runs an all-reduce outside the checkout after each, in a Python that has no other package.
fn each_way_to_install(workspace: &Workspace) -> Result<()> {
    const PROGRAM: &str = "\
import array, oxccl
with oxccl.init() as world:
    data = array.array('i', [world.rank + 1])
    world.all_reduce(data)
print(f'rank {world.rank} of {world.size}: {data[0]}\\n', end='')
";
    let (outside, prefix) = (tempfile::tempdir()?, torch(workspace));
    let outside = outside.path();
    fs::write(outside.join("program.py"), PROGRAM)?;
    workspace.build_releases()?;
    std::os::unix::fs::symlink(workspace.target.join("release/oxccl"), outside.join("launch"))?;
    std::os::unix::fs::symlink(prefix.join("bin/python"), outside.join("python"))?;

    let (mut from_wheel, mut from_git) = (pip(&prefix, "install"), pip(&prefix, "install"));
    from_wheel.arg(wheel(workspace)?);
    from_git.arg(format!("git+{}#subdirectory={PACKAGE}", snapshot(workspace)?));
    unoptimised(workspace, &mut from_git).env("MATURIN_PEP517_ARGS", "--profile dev");
    let ways = [
        ("wheel", from_wheel),
        ("folder", pip_on_checkout(workspace, "install")?),
        ("git", from_git),
    ];
    for (name, mut pip) in ways {
        run(pip.args(["--target", name]).current_dir(outside))?;
        let line = format!("PYTHONPATH={name} ./launch run --np 2 -- ./python -S program.py");
        shell(outside, &line, "rank 1 of 2: 3")?;
    }
    Ok(())
}
