//! Packs a directory that tests and times the GPU plugins on a machine without Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{HIP, NVRTC};
use crate::c_libraries::C_LIBRARIES;
use crate::plugin_list::FILES;
use crate::requirements::install_missing;
use crate::workspace::{Workspace, run};
use crate::{programs, python};

const MAX_BYTES: u64 = 40 << 20;

const SOURCE: &str = "plugins/gpu/bundle";

/// Each test program, and the kind of target that it is.
const PROGRAMS: [[&str; 2]; 3] =
    [["--test", "driver"], ["--example", "rate"], ["--test", "devices"]];

/// What is copied as it is, beside the bundle's own scripts.
const PYTHON_TESTS: [&str; 2] = ["sdk/python/tests/pytorch/on_gpus.py", "sdk/python/tests/arrays"];

/// An optimised bundle.
pub(super) struct Bundle {
    /// The directory to copy: `run`, and an archive of the rest.
    pub(super) packed: PathBuf,
    pub(super) unpacked: PathBuf,
}

pub(crate) fn make(workspace: &Workspace, with_rocm: bool) -> Result<()> {
    install_missing(workspace, [&NVRTC].into_iter().chain(with_rocm.then_some(&HIP)))?;
    let vendors = if with_rocm { &["cuda", "rocm"][..] } else { &["cuda"] };
    let directory = pack(workspace, vendors)?.packed;
    println!("Copy {} to a machine with a GPU, and call its `run`.", directory.display());
    Ok(())
}

/// Packs a bundle with the plugins of `vendors`. What it times is optimised.
pub(super) fn pack(workspace: &Workspace, vendors: &[&str]) -> Result<Bundle> {
    let mut cargo = workspace.cargo(&["build", "--release", "--lib", "--bin=oxccl"]);
    for package in ["oxccl-cli", "oxccl-features", "oxccl-python", FILES] {
        cargo.args(["--package", package]);
    }
    for vendor in vendors {
        cargo.arg(format!("--features={FILES}/oxccl-{vendor}"));
        cargo.arg(format!("--example=oxccl_{vendor}"));
    }
    run(&mut cargo)?;
    let [nccl, _rccl] = &C_LIBRARIES;
    run(nccl.build(workspace).arg("--release"))?;
    let unpacked = assemble(workspace, "release", vendors)?;

    let packed = empty_directory(workspace.target.join("gpu-bundle"))?;
    fs::copy(unpacked.join("run"), packed.join("run"))?;
    let archive = packed.join("files.tar.gz");
    run(Command::new("tar").arg("-czf").arg(&archive).arg("-C").arg(&unpacked).arg("."))?;
    let size = fs::metadata(archive)?.len();
    println!("The bundle has {} MiB.", size.div_ceil(1 << 20));
    ensure!(size < MAX_BYTES, "the bundle must be under {} MiB", MAX_BYTES >> 20);
    Ok(Bundle { packed, unpacked })
}

/// Assembles an unpacked bundle from what cargo has built in its directory for `profile`, and
/// returns its directory. The test programs are always those of the test build.
pub(super) fn assemble(workspace: &Workspace, profile: &str, vendors: &[&str]) -> Result<PathBuf> {
    let built = workspace.target.join(profile);
    let directory = empty_directory(built.join("gpu-bundle"))?;
    for part in ["bin", "c", "lib", "plugins", "python"] {
        fs::create_dir(directory.join(part))?;
    }
    let scripts = ["run", "runner.sh", "stages.sh", "preload.py"];
    let scripts = scripts.map(|name| workspace.root.join(SOURCE).join(name));
    let tests = PYTHON_TESTS.map(|path| workspace.root.join(path));
    run(Command::new("cp").arg("--recursive").args(scripts).args(tests).arg(&directory))?;

    strip(&built.join("oxccl"), &directory.join("bin/oxccl"))?;
    strip(&built.join("libnccl.so"), &directory.join("lib/libnccl.so.2"))?;
    for name in vendors.iter().map(|vendor| format!("liboxccl_{vendor}.so")) {
        strip(&built.join("examples").join(&name), &directory.join("plugins").join(name))?;
    }
    add_rust_tests(workspace, &directory.join("bin"))?;
    add_c_programs(workspace, &directory)?;
    add_python_package(workspace, &built, &directory.join("python"))?;
    Ok(directory)
}

fn add_rust_tests(workspace: &Workspace, bin: &Path) -> Result<()> {
    let built = programs::build(workspace.cargo_on_all("build").args(PROGRAMS.as_flattened()))?;
    for [_, name] in PROGRAMS {
        let program = built.iter().find(|program| program.name == name);
        let program = program.with_context(|| format!("cargo did not say where {name} is"))?;
        strip(&program.file, &bin.join(name))?;
    }
    // `devices` looks for these beside itself.
    ["liboxccl_test_algorithms.so", "liboxccl_test_profiler.so"].into_iter().try_for_each(|name| {
        strip(&workspace.target.join("debug/deps").join(name), &bin.join(name))
    })
}

/// Compiles the timing program, and those of the C API's test programs that use a GPU.
fn add_c_programs(workspace: &Workspace, bundle: &Path) -> Result<()> {
    let compiler = |source: &Path, program: PathBuf| {
        let mut cc = Command::new("cc");
        cc.args(["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-I"]);
        cc.arg(workspace.root.join("sdk/c/include")).arg(source).arg("-ldl").arg("-o").arg(program);
        cc
    };
    run(&mut compiler(&workspace.root.join(SOURCE).join("time.c"), bundle.join("bin/time")))?;
    for entry in fs::read_dir(workspace.root.join("sdk/c/tests/programs"))? {
        let source = entry?.path();
        let name = source.file_name().and_then(|name| name.to_str()?.strip_suffix(".c"));
        if let Some(name) = name.filter(|name| name.starts_with("gpu")) {
            let mut cc = compiler(&source, bundle.join("c").join(name));
            run(cc
                .arg("-O0")
                .arg(bundle.join("lib/libnccl.so.2"))
                .arg("-Wl,-rpath,$ORIGIN/../lib"))?;
        }
    }
    Ok(())
}

/// Lays the package out as an installer would, which needs neither maturin nor a Python.
fn add_python_package(workspace: &Workspace, built: &Path, site: &Path) -> Result<()> {
    let source = workspace.root.join(python::PACKAGE);
    run(Command::new("cp").arg("--recursive").arg(source.join("python/oxccl")).arg(site))?;
    strip(&built.join("liboxccl_python.so"), &site.join("oxccl/_native.abi3.so"))?;
    let version = env!("CARGO_PKG_VERSION");
    let metadata = site.join(format!("oxccl-{version}.dist-info"));
    fs::create_dir(&metadata)?;
    let fields = format!("Metadata-Version: 2.1\nName: oxccl\nVersion: {version}\n");
    fs::write(metadata.join("METADATA"), fields)?;
    let project = fs::read_to_string(source.join("pyproject.toml"))?;
    Ok(fs::write(metadata.join("entry_points.txt"), entry_points(&project))?)
}

/// The entry points of a `pyproject.toml`, by which PyTorch finds the backend, as an installer
/// writes them.
fn entry_points(project: &str) -> String {
    let mut is_inside = false;
    let convert = |line: &str| {
        if line.starts_with('[') {
            let group = line.strip_prefix("[project.entry-points.");
            is_inside = group.is_some();
            return group.map(|group| format!("[{group}\n"));
        }
        (is_inside && !line.starts_with('#')).then(|| format!("{line}\n"))
    };
    project.lines().filter_map(convert).collect::<String>().replace('"', "")
}

fn empty_directory(directory: PathBuf) -> Result<PathBuf> {
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    fs::create_dir_all(&directory)?;
    Ok(directory)
}

/// Copies a binary without its symbols.
fn strip(from: &Path, to: &Path) -> Result<()> {
    run(Command::new("strip").arg("--strip-all").arg(from).arg("-o").arg(to))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_entry_points_are_taken_from_a_project() {
        let project = "[project]\nname = \"a\"\n[project.entry-points.\"b.c\"]\n# d\n\
                       e = \"f.g:h\"\n[tool.i]\nj = true\n";
        assert_eq!(super::entry_points(project), "[b.c]\ne = f.g:h\n");
    }
}
