//! Installs oxccl in each way that a user can, and runs an all-reduce outside the checkout.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{
    dist,
    python::{self, PACKAGE, TORCH, pip, pip_on_checkout, torch},
    requirements::Requirement,
    suite::{RunPolicy, Suite},
    toolkits,
    workspace::{Workspace, has_program, run},
};

pub(crate) const GIT: Requirement = Requirement::debian("git", |_| has_program("git"));

/// What decides how the packages are built and laid out, and the programs that try them.
const WHEN: RunPolicy = RunPolicy::Changed(&[
    "*Cargo.toml",
    "Cargo.lock",
    "*/build.rs",
    ".gitignore",
    "core/runtime/loader",
    "examples/c",
    "examples/plugins",
    "examples/src/bin/all_reduce.rs",
    "sdk/c/include",
    "sdk/cli/src/main.rs",
    "sdk/cli/src/new_plugin.rs",
    "sdk/python/pyproject.toml",
    "sdk/python/tests/arrays/test_package.py",
    "xtask/src",
]);

pub(crate) const SUITE: Suite = Suite {
    name: "packages",
    about: "`dist`, and cargo from a git URL and from packages; needs git and pkg-config",
    requirements: &[GIT, Requirement::debian("pkg-config", |_| has_program("pkg-config"))],
    when: WHEN,
    run: |workspace| {
        let outside = tempfile::tempdir()?;
        moved_tree(workspace, outside.path())?;
        from_git(workspace, outside.path())?;
        from_packages(workspace, outside.path())
    },
};

pub(crate) const PIP: Suite = Suite {
    name: "pip",
    about: "the optimised wheel, and pip from a directory and a git URL; needs what `python` \
            does, and git",
    requirements: &[TORCH, GIT, toolkits::NVRTC, toolkits::CXX],
    when: WHEN,
    run: |workspace| {
        python::pytest(workspace, &python::with_torch(workspace)?, "tests")?;
        test_pip_installs(workspace)
    },
};

/// Runs a line of shell in `directory`, and checks that it prints `expected`.
pub(crate) fn shell(directory: &Path, line: &str, expected: &str) -> Result<()> {
    let mut shell = Command::new("bash");
    shell.args(["-euc", line]).current_dir(directory);
    let output =
        shell.envs([("OXCCL_CONF_FILE", "none"), ("NCCL_SOCKET_IFNAME", "lo")]).output()?;
    let [output_text, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    ensure!(
        output.status.success() && output_text.contains(expected),
        "`{line}` gave:\n{output_text}{stderr}"
    );
    Ok(())
}

const PERF: &str = "oxccl perf all_reduce --np 2 -b 1K -e 1K";
const PERF_PASSED: &str = "Out of bounds values : 0 OK";

fn moved_tree(workspace: &Workspace, outside: &Path) -> Result<()> {
    dist::install(workspace, &outside.join("first"))?;
    fs::rename(outside.join("first"), outside.join("moved"))?;
    fs::copy(workspace.root.join("examples/c/all_reduce.c"), outside.join("all_reduce.c"))?;
    // With the linked-in plugins disabled, the job must use the plugins in the moved tree.
    shell(outside, &format!("OXCCL_BUILTIN_DISABLE=1 moved/bin/{PERF}"), PERF_PASSED)?;
    let build =
        "cc all_reduce.c $(PKG_CONFIG_PATH=moved/lib/pkgconfig pkg-config --cflags --libs nccl)";
    let start = "OXCCL_BUILTIN_DISABLE=1 LD_LIBRARY_PATH=moved/lib ./a.out";
    shell(outside, &format!("{build}; {start}"), "rank 3 of 4: 10")?;
    let build =
        "sed s,nccl.h,rccl/rccl.h, all_reduce.c | cc -xc - -Imoved/include -Lmoved/lib -lrccl";
    shell(outside, &format!("{build}; {start}"), "rank 3 of 4: 10")?;
    shell(outside, "moved/bin/oxccl mpi cat /proc/self/maps", "moved/lib/liboxccl_mpi.so")?;
    let complete = "COMP_WORDS=(oxccl pe) COMP_CWORD=1; _oxccl oxccl pe oxccl; echo $COMPREPLY";
    shell(outside, &format!(". moved/share/bash-completion/completions/oxccl; {complete}"), "perf")
}

/// The URL of a new repository that holds the checkout as it is, committed or not.
fn snapshot(workspace: &Workspace) -> Result<String> {
    let repository = workspace.target.join("snapshot.git");
    if repository.exists() {
        fs::remove_dir_all(&repository)?;
    }
    run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository))?;
    let git = |args: &[&str]| {
        let mut git = Command::new("git");
        git.envs([("GIT_DIR", &repository), ("GIT_WORK_TREE", &workspace.root)]);
        run(git
            .args(["-c", "user.name=xtask", "-c", "user.email="])
            .args(args)
            .current_dir(&workspace.root))
    };
    git(&["add", "--all"])?;
    git(&["commit", "--quiet", "--message", "Snapshot"])?;
    Ok(format!("file://{}", repository.display()))
}

/// Makes a build in the dev profile quick, and has it share what it can with others like it.
fn unoptimised<'a>(workspace: &Workspace, build: &'a mut Command) -> &'a mut Command {
    build.env("CARGO_TARGET_DIR", workspace.target.join("packages"));
    build.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_PROFILE_DEV_OPT_LEVEL", "0")])
}

fn from_git(workspace: &Workspace, outside: &Path) -> Result<()> {
    let url = snapshot(workspace)?;
    let cargo = |args: &[&str]| {
        run(unoptimised(workspace, &mut workspace.cargo(args)).current_dir(outside))
    };
    // `cargo install --git` files its builds under the same names for every commit, and cargo takes
    // sources in its own checkouts never to change. So it would reuse an earlier snapshot's crates.
    run(unoptimised(workspace, &mut workspace.cargo(&["clean", "--quiet", "--workspace"])))?;
    cargo(&["install", "--quiet", "--debug", "--root", "cargo", "--git", &url, "oxccl-cli"])?;
    shell(outside, &format!("cargo/bin/{PERF}"), PERF_PASSED)?;

    cargo(&["new", "--quiet", "--vcs", "none", "user"])?;
    fs::copy(
        workspace.root.join("examples/src/bin/all_reduce.rs"),
        outside.join("user/src/main.rs"),
    )?;
    cargo(&["add", "--quiet", "--manifest-path", "user/Cargo.toml", "--git", &url, "oxccl"])?;
    cargo(&["install", "--quiet", "--debug", "--root", "cargo", "--path", "user"])?;
    shell(outside, "cargo/bin/oxccl run --np 2 -- cargo/bin/user", "rank 1 of 2")?;

    let new = format!("cargo/bin/oxccl plugin new tuner from-git --git '{url}'");
    shell(outside, &new, "Wrote from-git")?;
    cargo(&["build", "--quiet", "--manifest-path", "from-git/Cargo.toml"])
}

/// The name and the version of each crate that may be published.
fn published_crates(workspace: &Workspace) -> Result<Vec<[String; 2]>> {
    let output = workspace.cargo(&["metadata", "--format-version=1", "--no-deps"]).output()?;
    let metadata: Value = serde_json::from_slice(&output.stdout)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let describe = |package: &Value| {
        ["name", "version"].map(|field| package[field].as_str().unwrap_or_default().to_owned())
    };
    Ok(packages.filter(|package| package["publish"].is_null()).map(describe).collect())
}

/// Builds the command, and then a plugin that it writes, from what `cargo package` makes.
fn from_packages(workspace: &Workspace, outside: &Path) -> Result<()> {
    let crates = published_crates(workspace)?;
    let mut package = workspace.cargo(&["package", "--quiet", "--no-verify", "--allow-dirty"]);
    run(package.args(crates.iter().flat_map(|[name, _]| ["--package", name])))?;

    // The unpacked packages take the place of the registry, for every build under `root`.
    let root = outside.join("packaged");
    fs::create_dir_all(root.join(".cargo"))?;
    let mut patches = String::from("[patch.crates-io]\n");
    for [name, version] in &crates {
        let file = workspace.target.join(format!("package/{name}-{version}.crate"));
        run(Command::new("tar").arg("-xzmf").arg(file).current_dir(&root))?;
        patches += &format!("{name}.path = \"{name}-{version}\"\n");
    }
    fs::write(root.join(".cargo/config.toml"), patches)?;

    let build = |directory: &str| {
        let mut cargo = workspace.cargo(&["build", "--quiet"]);
        run(unoptimised(workspace, &mut cargo).current_dir(root.join(directory)))
    };
    build(concat!("oxccl-cli-", env!("CARGO_PKG_VERSION")))?;
    let built = workspace.target.join("packages/debug");
    fs::copy(built.join("oxccl"), root.join("oxccl"))?;
    shell(&root, "./oxccl plugin new algorithm packaged", "Wrote packaged")?;
    build("packaged")?;
    fs::create_dir(root.join("plugins"))?;
    fs::copy(built.join("liboxccl_packaged.so"), root.join("plugins/liboxccl_packaged.so"))?;
    let settings = "OXCCL_PLUGIN_PATH=plugins NCCL_ALGO=packaged";
    shell(&root, &format!("{settings} ./{PERF}"), PERF_PASSED)
}

/// An all-reduce that needs no other package.
pub(crate) const PROGRAM: &str = "\
import array, oxccl
with oxccl.init() as world:
    data = array.array('i', [world.rank + 1])
    world.all_reduce(data)
print(f'rank {world.rank} of {world.size}: {data[0]}\\n', end='')
";

/// Installs the package with pip in each supported way, and runs an all-reduce outside the
/// checkout, in a Python that has no other package.
fn test_pip_installs(workspace: &Workspace) -> Result<()> {
    let outside = tempfile::tempdir()?;
    let prefix = torch(workspace);
    let outside = outside.path();
    fs::write(outside.join("program.py"), PROGRAM)?;
    workspace.build_test_libraries()?;
    std::os::unix::fs::symlink(workspace.target.join("debug/oxccl"), outside.join("launch"))?;
    std::os::unix::fs::symlink(prefix.join("bin/python"), outside.join("python"))?;

    let mut from_wheel = pip(&prefix, "install");
    let mut from_git = pip(&prefix, "install");
    from_wheel.arg(python::wheel(workspace)?);
    from_git.arg(format!("git+{}#subdirectory={PACKAGE}", snapshot(workspace)?));
    unoptimised(workspace, &mut from_git).env("MATURIN_PEP517_ARGS", "--profile dev");
    let installs = [
        ("wheel", from_wheel),
        ("directory", pip_on_checkout(workspace, "install")?),
        ("git", from_git),
    ];
    for (name, mut pip) in installs {
        run(pip.args(["--target", name]).current_dir(outside))?;
        let line = format!("PYTHONPATH={name} ./launch run --np 2 -- ./python -S program.py");
        shell(outside, &line, "rank 1 of 2: 3")?;
        // Only the manylinux wheel has the command and the C library.
        ensure!(!outside.join(name).join("bin/oxccl").exists(), "{name} installed a script");
        let line = format!("! PYTHONPATH={name} ./python -S -m oxccl.prefix 2>&1");
        shell(outside, &line, "A build from source leaves it out")?;
    }
    Ok(())
}
