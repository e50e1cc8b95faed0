//! Builds, installs and tests the Python package.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    files::copy_atomically,
    requirements::{
        Requirement, VirtualEnv, from_conda_forge, install_missing, install_once, is_complete,
    },
    suite::{RunPolicy, Suite},
    toolkits,
    workspace::{Workspace, run},
};

/// The Python is whichever each release of PyTorch is built for.
const NEWEST_PACKAGES: &[&str] =
    &["pytorch >=2.14.1 cpu_*", "python>=3.11", "numpy", PYTEST, "pip"];
const OLDEST_PACKAGES: &[&str] = &["pytorch 2.12.1 cpu_*", "python>=3.11", "numpy", PYTEST, "pip"];
const PYTEST: &str = "pytest=9.1";
pub(crate) const MATURIN: &str = "maturin==1.17.0";
/// PyTorch's own tests import this, and conda-forge lacks it.
const EXPECTTEST: &str = "expecttest==0.3.0";
const NEWEST_FROM_PYPI: &[&str] = &[MATURIN, EXPECTTEST];

/// A Python with the newest PyTorch for the CPU, and the tools that build and test the package.
pub(crate) const TORCH: Requirement = Requirement {
    name: "PyTorch",
    is_met: |workspace| {
        is_complete(&torch(workspace), &[NEWEST_PACKAGES, NEWEST_FROM_PYPI].concat())
    },
    install: Some(|workspace| install(&torch(workspace), NEWEST_PACKAGES, NEWEST_FROM_PYPI)),
    variables: |_| Vec::new(),
};

/// A Python with the oldest supported PyTorch that conda-forge builds for the CPU.
const OLDEST_TORCH: Requirement = Requirement {
    name: "the oldest PyTorch",
    is_met: |workspace| {
        is_complete(&oldest_torch(workspace), &[OLDEST_PACKAGES, &[EXPECTTEST]].concat())
    },
    install: Some(|workspace| install(&oldest_torch(workspace), OLDEST_PACKAGES, &[EXPECTTEST])),
    variables: |_| Vec::new(),
};

pub(crate) const SUITE: Suite = Suite {
    name: "python",
    about: "the Python package and its PyTorch backend; needs micromamba, NVRTC and g++",
    requirements: &[TORCH, toolkits::NVRTC, toolkits::CXX],
    when: RunPolicy::Always,
    run: |workspace| pytest(workspace, &with_test_build(workspace, &torch(workspace))?, "tests"),
};

pub(crate) const OLDEST: Suite = Suite {
    name: "oldest-torch",
    about: "the backend on the oldest PyTorch that conda-forge has; needs what `python` does",
    requirements: &[TORCH, OLDEST_TORCH, toolkits::CXX],
    when: RunPolicy::Changed(&[PACKAGE, "xtask/src/python.rs"]),
    run: |workspace| {
        pytest(workspace, &with_test_build(workspace, &oldest_torch(workspace))?, BACKEND_TESTS)
    },
};

pub(crate) const BACKEND_TESTS: &str = "tests/pytorch";

/// Runs the package's tests in `directory`, with a `python` that has the package.
pub(crate) fn pytest(workspace: &Workspace, python: &Path, directory: &str) -> Result<()> {
    run(&mut pytest_command(workspace, python, directory)?)
}

/// Prints PyTorch's version, and returns the command of [`pytest`].
pub(crate) fn pytest_command(
    workspace: &Workspace,
    python: &Path,
    directory: &str,
) -> Result<Command> {
    run(Command::new(python).args(["-c", "import torch; print('PyTorch', torch.__version__)"]))?;
    let mut pytest = Command::new(python);
    pytest.args(["-m", "pytest", "-q", directory]).current_dir(workspace.root.join(PACKAGE));
    pytest.envs([("NCCL_SOCKET_IFNAME", "lo"), ("GLOO_SOCKET_IFNAME", "lo")]);
    pytest.env("OXCCL_TEST_MOCK_DRIVERS", workspace.build_mock_drivers()?);
    pytest.envs(workspace.test_variables());
    Ok(pytest)
}

pub(crate) const PACKAGE: &str = "sdk/python";

pub(crate) fn torch(workspace: &Workspace) -> PathBuf {
    workspace.tools().join("torch-newest")
}

fn oldest_torch(workspace: &Workspace) -> PathBuf {
    workspace.tools().join("torch-oldest")
}

fn install(prefix: &Path, conda_packages: &[&str], pypi_packages: &[&str]) -> Result<()> {
    install_once(prefix, &[conda_packages, pypi_packages].concat(), || {
        from_conda_forge(prefix, conda_packages)?;
        run(pip(prefix, "install").args(pypi_packages))
    })
}

pub(crate) fn pip(prefix: &Path, verb: &str) -> Command {
    let mut pip = Command::new(prefix.join("bin/python"));
    pip.args(["-m", "pip", verb, "--quiet", "--no-deps", "--disable-pip-version-check"]);
    pip.env("PIP_ROOT_USER_ACTION", "ignore");
    pip
}

/// A pip command that builds the checkout's package with the pinned maturin, in the build
/// directory.
pub(crate) fn pip_on_checkout(workspace: &Workspace, verb: &str) -> Result<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    // After the others, so that conda's programs hide none of the machine's.
    let path = std::env::split_paths(&path).chain([torch(workspace).join("bin")]);
    let mut pip = pip(&torch(workspace), verb);
    pip.arg("--no-build-isolation").arg(workspace.root.join(PACKAGE));
    pip.env("PATH", std::env::join_paths(path)?).env("CARGO_TARGET_DIR", &workspace.target);
    Ok(pip)
}

/// Where in the build directory the wheel is.
const WHEELS: &str = "wheel";

/// The wheel that [`with_torch`] built.
pub(crate) fn wheel(workspace: &Workspace) -> Result<PathBuf> {
    let wheel = fs::read_dir(workspace.target.join(WHEELS))?.next();
    Ok(wheel.context("pip made no wheel")??.path())
}

/// Builds an optimised wheel, and gives a Python that has it and PyTorch.
pub(crate) fn with_torch(workspace: &Workspace) -> Result<PathBuf> {
    install_missing(workspace, [&TORCH])?;
    let directory = workspace.target.join(WHEELS);
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    run(pip_on_checkout(workspace, "wheel")?.arg("--wheel-dir").arg(directory))?;
    let directory = workspace.target.join("python");
    let python = environment(&directory, &torch(workspace))?;
    run(pip(&directory, "install").arg("--ignore-installed").arg(wheel(workspace)?))?;
    Ok(python.0)
}

/// Gives a Python that has the packages at `prefix`, and oxccl's with the module that is built with
/// the tests. For a wheel, maturin would compile all of oxccl again with other features.
fn with_test_build(workspace: &Workspace, prefix: &Path) -> Result<PathBuf> {
    workspace.build_test_libraries()?;
    let python = environment(&workspace.target.join("debug/python"), prefix)?;
    let site = python.site_packages()?;
    let source = workspace.root.join(PACKAGE);
    run(Command::new("cp").arg("--recursive").arg(source.join("python/oxccl")).arg(&site))?;
    let module = workspace.target.join("debug/liboxccl_python.so");
    copy_atomically(&module, &site.join("oxccl/_native.abi3.so"), 0o755)?;
    // The metadata has the entry point by which PyTorch finds the backend.
    run(Command::new(torch(workspace).join("bin/maturin"))
        .args(["pep517", "write-dist-info", "--interpreter"])
        .arg(&python.0)
        .arg("--metadata-directory")
        .arg(site)
        .current_dir(source))?;
    Ok(python.0)
}

/// Makes an empty virtual environment in `directory` that sees the packages at `prefix`.
fn environment(directory: &Path, prefix: &Path) -> Result<VirtualEnv> {
    run(Command::new(prefix.join("bin/python"))
        .args(["-m", "venv", "--clear", "--system-site-packages", "--without-pip"])
        .arg(directory))?;
    Ok(VirtualEnv(directory.join("bin/python")))
}
