//! Builds the manylinux wheel.
//!
//! maturin packs the Python package alone. The command, the libraries and the plugins are added to
//! that wheel in the layout of `cargo xtask dist`, where each binary finds the plugins by itself.

mod suite;

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

pub(crate) use suite::SUITE;

use crate::{
    c_libraries::{self, C_LIBRARIES},
    files::copy_atomically,
    plugin_list::{FILES, OwnPlugin, PLUGINS},
    python::{MATURIN, PACKAGE},
    requirements::{
        Requirement, from_conda_forge, from_pypi, install_missing, install_once, is_complete,
    },
    workspace::{Workspace, run},
};

/// In bytes. A wheel must be smaller than this.
const SIZE_LIMIT: u64 = 60_000_000;

/// A compiler that links against the glibc that [`platform`] names.
const GCC_PACKAGES: &[&str] = if cfg!(target_arch = "aarch64") {
    &["gcc_impl_linux-aarch64=14.4", "sysroot_linux-aarch64=2.28"]
} else {
    &["gcc_impl_linux-64=14.4", "sysroot_linux-64=2.28"]
};

const PACKING_PACKAGES: &[&str] = &[MATURIN, "auditwheel==6.8.2", "wheel==0.48.0"];

const GCC: Requirement = Requirement {
    name: "GCC with glibc 2.28",
    is_met: |workspace| is_complete(&gcc_prefix(workspace), GCC_PACKAGES),
    install: Some(install_gcc),
    variables: |_| Vec::new(),
};

const PACKING_TOOLS: Requirement = Requirement {
    name: "maturin, auditwheel and wheel",
    is_met: |workspace| is_complete(&packing_prefix(workspace), PACKING_PACKAGES),
    install: Some(|workspace| {
        let prefix = packing_prefix(workspace);
        install_once(&prefix, PACKING_PACKAGES, || from_pypi(workspace, &prefix, PACKING_PACKAGES))
    }),
    variables: |_| Vec::new(),
};

/// Only this wheel has the command, so a build from source must not declare the script.
const ENTRY_POINT: &str = "\n[console_scripts]\noxccl = oxccl._command:main\n";

fn platform() -> String {
    format!("manylinux_2_28_{ARCH}")
}

fn rust_target() -> String {
    format!("{ARCH}-unknown-linux-gnu")
}

fn gcc_prefix(workspace: &Workspace) -> PathBuf {
    workspace.tools().join("manylinux-gcc")
}

fn gcc(workspace: &Workspace) -> PathBuf {
    gcc_prefix(workspace).join(format!("bin/{ARCH}-conda-linux-gnu-gcc"))
}

fn packing_prefix(workspace: &Workspace) -> PathBuf {
    workspace.tools().join("wheel-tools")
}

fn packing_tool(workspace: &Workspace, name: &str) -> Command {
    Command::new(packing_prefix(workspace).join("bin").join(name))
}

fn install_gcc(workspace: &Workspace) -> Result<()> {
    let prefix = gcc_prefix(workspace);
    install_once(&prefix, GCC_PACKAGES, || {
        from_conda_forge(&prefix, GCC_PACKAGES)?;
        // This file puts the prefix in every binary's run path. Without it, GCC uses its defaults.
        let specs = output(Command::new(gcc(workspace)).arg("-print-file-name=specs"))?;
        Ok(fs::remove_file(specs.trim_end())?)
    })
}

/// The plugins for GPUs and RDMA. The others that a job uses are linked into each binary.
fn plugins() -> impl Iterator<Item = &'static OwnPlugin> {
    PLUGINS.iter().filter(|plugin| !plugin.requirements.is_empty())
}

/// Installs what the build needs, writes the wheel to `target/dist`, and returns its path.
pub(crate) fn build(workspace: &Workspace) -> Result<PathBuf> {
    let requirements = plugins().flat_map(|plugin| plugin.requirements);
    install_missing(workspace, requirements.chain([&GCC, &PACKING_TOOLS]))?;
    let destination = workspace.target.join("dist");
    if destination.exists() {
        fs::remove_dir_all(&destination)?;
    }

    let scratch = tempfile::tempdir_in(&workspace.target)?;
    let [plain, unpacked, packed] =
        ["plain", "unpacked", "packed"].map(|name| scratch.path().join(name));
    let built = compile(workspace, &plain)?;

    let wheel_tool = |verb: &str, source: &Path, directory: &Path| {
        fs::create_dir(directory)?;
        let mut tool = packing_tool(workspace, "wheel");
        output(tool.arg(verb).arg(source).arg("-d").arg(directory))?;
        only_entry(directory)
    };
    let tree = wheel_tool("unpack", &only_entry(&plain)?, &unpacked)?;
    add_binaries(workspace, &built, &tree)?;
    let wheel = wheel_tool("pack", &tree, &packed)?;

    let size = fs::metadata(&wheel)?.len();
    ensure!(size < SIZE_LIMIT, "the wheel has {size} bytes, and must have less than {SIZE_LIMIT}");
    audit(workspace, &wheel)?;
    fs::rename(packed, &destination)?;
    let wheel = only_entry(&destination)?;
    println!("Wrote {} ({:.1} MB)", wheel.display(), size as f64 / 1e6);
    Ok(wheel)
}

/// Builds every binary, and has maturin write its wheel to `wheels`. Returns cargo's directory.
fn compile(workspace: &Workspace, wheels: &Path) -> Result<PathBuf> {
    let target = rust_target();
    let gcc = gcc(workspace);
    // rdma-sys adds the machine's library directory to the search path, so the old glibc's
    // directory must come before it.
    let glibc = gcc_prefix(workspace).join(format!("{ARCH}-conda-linux-gnu/sysroot/usr/lib64"));
    let flags = format!("-Clinker={}\x1f-Lnative={}", gcc.display(), glibc.display());
    let build = |command: &mut Command| {
        // Naming the target keeps the flags away from build scripts and macros.
        command.args(["--release", "--locked", "--target", &target]);
        run(command.env("CARGO_ENCODED_RUSTFLAGS", &flags).env(format!("CC_{target}"), &gcc))
    };

    // With oxccl-features, the command, the libraries and the module share their dependencies.
    let packages = ["oxccl-cli", "oxccl-mpi", "oxccl-features"].map(|name| ["--package", name]);
    build(workspace.cargo(&["build"]).args(packages.as_flattened()))?;
    C_LIBRARIES.iter().try_for_each(|library| build(&mut library.build(workspace)))?;

    let mut cargo = workspace.cargo(&["build", "--package", FILES]);
    for OwnPlugin { package, .. } in plugins() {
        cargo.args(["--features", package, "--example", &package.replace('-', "_")]);
    }
    build(&mut cargo)?;

    let mut maturin = packing_tool(workspace, "maturin");
    maturin.current_dir(workspace.root.join(PACKAGE)).env("CARGO_TARGET_DIR", &workspace.target);
    // `audit` checks the finished wheel.
    maturin.args(["build", "--auditwheel=skip", "--compatibility=manylinux_2_28", "--out"]);
    build(maturin.arg(wheels))?;
    Ok(workspace.target.join(&target).join("release"))
}

/// Adds the files in cargo's directory `built` to the unpacked wheel at `tree`.
fn add_binaries(workspace: &Workspace, built: &Path, tree: &Path) -> Result<()> {
    let package = tree.join("oxccl");
    let copy = |source: PathBuf, name: &str, mode: u32| {
        copy_atomically(&source, &package.join(name), mode)
    };
    copy(built.join("oxccl"), "bin/oxccl", 0o755)?;
    copy(built.join("liboxccl_mpi.so"), "lib/liboxccl_mpi.so", 0o755)?;
    c_libraries::install(workspace, built, &package)?;
    for name in plugins().map(OwnPlugin::file_name) {
        copy(built.join("examples").join(&name), &format!("lib/oxccl/{name}"), 0o755)?;
    }

    // `wheel unpack` names the tree as the metadata's directory is named, less the suffix.
    let metadata = tree.join(tree.file_name().context("the unpacked wheel has no name")?);
    let entry_points = metadata.with_added_extension("dist-info").join("entry_points.txt");
    Ok(fs::write(&entry_points, fs::read_to_string(&entry_points)? + ENTRY_POINT)?)
}

/// Fails unless auditwheel finds that every binary runs on [`platform`] with no other library.
fn audit(workspace: &Workspace, wheel: &Path) -> Result<()> {
    let report = output(packing_tool(workspace, "auditwheel").args(["show", "--json"]).arg(wheel))?;
    let tag = serde_json::from_str::<serde_json::Value>(&report)?["overall_tag"].take();
    ensure!(tag == platform(), "auditwheel does not confirm {}:\n{report}", platform());
    Ok(())
}

/// Runs `command` to its end, and returns its standard output.
fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}):\n{stderr}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

fn only_entry(directory: &Path) -> Result<PathBuf> {
    match &fs::read_dir(directory)?.collect::<Result<Vec<_>, _>>()?[..] {
        [entry] => Ok(entry.path()),
        entries => bail!("{} has {} entries instead of one", directory.display(), entries.len()),
    }
}
