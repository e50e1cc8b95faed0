//! Installs the manylinux wheel with pip, and uses it as a user with no Rust and no settings does.

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use anyhow::{Context, Result, ensure};

use super::{build, gcc_prefix, output, plugins};
use crate::{
    c_libraries::C_LIBRARIES,
    packages::PROGRAM,
    requirements::Requirement,
    suite::{RunPolicy, Suite},
    workspace::{Workspace, has_program, run},
};

pub(crate) const SUITE: Suite = Suite {
    name: "wheel",
    about: "the manylinux wheel in a new environment; needs micromamba and mount namespaces",
    requirements: &[
        Requirement::debian("util-linux", |_| has_program("unshare")),
        Requirement::debian("mount", |_| has_program("mount")),
    ],
    when: RunPolicy::Always,
    run: |workspace| {
        let outside = tempfile::tempdir()?;
        let user = User::install(&build(workspace)?, outside.path())?;
        fs::write(user.home.join("program.py"), PROGRAM)?;
        job_is_quiet(&user, &[])?;
        every_binary_finds_the_plugins(workspace, &user)?;
        script_behaves_as_the_command(&user)?;
        command_preloads_the_interposer(&user)?;
        binaries_keep_their_link_options(workspace, &user)?;
        rdma_is_idle_without_its_library(&user)
    },
};

const INTERPOSER: &str = "lib/liboxccl_mpi.so";

const JOB: &str = "oxccl run --np 2 -- python program.py";

/// A user who has installed the wheel in a new virtual environment.
struct User {
    home: PathBuf,
    /// What `python -m oxccl.prefix` prints.
    package: PathBuf,
}

impl User {
    fn install(wheel: &Path, outside: &Path) -> Result<Self> {
        let home = outside.canonicalize()?;
        run(Command::new("python3").args(["-m", "venv"]).arg(home.join("venv")))?;
        let mut user = Self { home, package: PathBuf::new() };
        output(user.command(&[], "pip install --no-index").arg(wheel))?;
        user.package = output(&mut user.command(&[], "python -m oxccl.prefix"))?.trim_end().into();
        ensure!(user.package.starts_with(&user.home), "{:?} is not the new package", user.package);
        Ok(user)
    }

    /// The command in `line`, which may start with variables. `wrapper` holds options of `env`, or
    /// a program that runs the command. `PATH` has only the virtual environment, and so no cargo.
    fn command(&self, wrapper: &[&str], line: &str) -> Command {
        let mut command = Command::new("env");
        command.args(wrapper).args(["env", "-i", "NCCL_SOCKET_IFNAME=lo"]);
        command.arg(format!("HOME={}", self.home.display()));
        command.arg(format!("PATH={}", self.home.join("venv/bin").display()));
        command.args(line.split_whitespace()).current_dir(&self.home);
        command
    }

    /// Compiles with the machine's C compiler.
    fn cc(&self, words: &str) -> Command {
        let mut cc = Command::new("cc");
        cc.args(words.split(' ')).current_dir(&self.home);
        cc
    }
}

fn assert_has(text: &str, expected: &str) -> Result<()> {
    ensure!(text.contains(expected), "{expected:?} is not in:\n{text}");
    Ok(())
}

/// Checks that `command` succeeds, and prints `lines` in any order and nothing else.
fn assert_prints_only(command: &mut Command, lines: &[&str]) -> Result<()> {
    let output = command.output()?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let mut printed = Vec::from_iter(stdout.lines());
    printed.sort_unstable();
    ensure!(
        output.status.success() && output.stderr.is_empty() && printed == lines,
        "{command:?} gave {output:?}"
    );
    Ok(())
}

/// Runs the Python job over shared memory, and over the network.
fn job_is_quiet(user: &User, wrapper: &[&str]) -> Result<()> {
    ["", "NCCL_SHM_DISABLE=1 NCCL_P2P_DISABLE=1"].iter().try_for_each(|settings| {
        let mut job = user.command(wrapper, &format!("{settings} {JOB}"));
        assert_prints_only(&mut job, &["rank 0 of 2: 3", "rank 1 of 2: 3"])
    })
}

fn every_binary_finds_the_plugins(workspace: &Workspace, user: &User) -> Result<()> {
    let package = user.package.display();
    fs::copy(workspace.root.join("examples/c/all_reduce.c"), user.home.join("all_reduce.c"))?;
    run(&mut user.cc(&format!("all_reduce.c -I{package}/include {package}/lib/libnccl.so.2")))?;
    let c_job = format!("LD_LIBRARY_PATH={package}/lib ./a.out");
    let sums = ["rank 0 of 4: 10", "rank 1 of 4: 10", "rank 2 of 4: 10", "rank 3 of 4: 10"];
    assert_prints_only(&mut user.command(&[], &c_job), &sums)?;

    let info = output(&mut user.command(&[], "oxccl info"))?;
    for plugin in plugins() {
        let name = plugin.package.trim_start_matches("oxccl-");
        let row = info.lines().find(|row| row.split(' ').next() == Some(name));
        let origin = row.and_then(|row| row.split_whitespace().nth(2));
        let origin = origin.with_context(|| format!("{name} is not in:\n{info}"))?;
        let file = user.package.join("lib/oxccl").join(plugin.file_name());
        ensure!(Path::new(origin).canonicalize()? == file, "{name} is from {origin}");
    }

    // The dynamic loader names each file that it loads.
    for job in ["python program.py", &c_job] {
        let job = user.command(&[], &format!("LD_DEBUG=files {job}")).output()?;
        let log = String::from_utf8_lossy(&job.stderr);
        ensure!(job.status.success(), "{log}");
        for plugin in plugins() {
            let is_loaded = |line: &str| {
                line.contains(&format!("calling init: {package}/"))
                    && line.ends_with(&plugin.file_name())
            };
            ensure!(log.lines().any(is_loaded), "{} was not loaded:\n{log}", plugin.package);
        }
    }
    Ok(())
}

/// Compares the script on `PATH` with the binary that it starts.
fn script_behaves_as_the_command(user: &User) -> Result<()> {
    let binary = user.package.join("bin/oxccl");
    let inherited = "/bin/grep -E '^Sig(Ign|Blk)' /proc/self/status; \
                     /usr/bin/env | /bin/sed 's/=.*//' | /usr/bin/sort";
    let cases: [(&[&str], &str, i32); 4] = [
        (&[], inherited, 0),
        (&["--ignore-signal=HUP,INT", "--block-signal=USR2"], inherited, 0),
        (&[], "exit 7", 7),
        (&[], "kill -TERM $PPID; exec /bin/sleep 60", 143),
    ];
    for (wrapper, rank, status) in cases {
        let job = |program: &Path| -> Result<Output> {
            let line = format!("{} run --np 1 -- /bin/sh -c", program.display());
            Ok(user.command(wrapper, &line).arg(rank).output()?)
        };
        let script = job(Path::new("oxccl"))?;
        let direct = job(&binary)?;
        ensure!(
            script.status.code() == Some(status)
                && (script.status, &script.stdout) == (direct.status, &direct.stdout),
            "for `{rank}`, the script gave {script:?}, and the binary gave {direct:?}"
        );
    }
    Ok(())
}

fn command_preloads_the_interposer(user: &User) -> Result<()> {
    let maps = output(&mut user.command(&[], "oxccl mpi /bin/cat /proc/self/maps"))?;
    assert_has(&maps, &format!("{}/{INTERPOSER}", user.package.display()))
}

/// The wheel has its own linker, which must do what the machine's linker does.
fn binaries_keep_their_link_options(workspace: &Workspace, user: &User) -> Result<()> {
    let program = gcc_prefix(workspace).join(format!("bin/{ARCH}-conda-linux-gnu-readelf"));
    let readelf = |option: &str, file: &str| {
        output(Command::new(&program).args(["--wide", option]).arg(user.package.join(file)))
    };
    let libraries = C_LIBRARIES.map(|library| format!("lib/{}", library.soname));
    for library in &libraries {
        let dynamic = readelf("--dynamic", library)?;
        assert_has(&dynamic, &format!("soname: [{}]", library.trim_start_matches("lib/")))?;
        assert_has(&dynamic, "NODELETE")?;
        // -Bsymbolic-functions leaves none of the library's own functions for the loader to bind.
        let relocations = readelf("--relocs", library)?;
        ensure!(!relocations.contains(" nccl"), "{library} may call another NCCL:\n{relocations}");
    }

    let plugins = plugins().map(|plugin| format!("lib/oxccl/{}", plugin.file_name()));
    for file in plugins
        .chain(["bin/oxccl", INTERPOSER, "_native.abi3.so"].map(String::from))
        .chain(libraries)
    {
        // A binary whose panics abort does not import this.
        assert_has(&readelf("--dyn-syms", &file)?, "_Unwind_RaiseException")?;
        let dynamic = readelf("--dynamic", &file)?;
        ensure!(!dynamic.contains("PATH)"), "{file} has a run path:\n{dynamic}");
    }
    Ok(())
}

fn rdma_is_idle_without_its_library(user: &User) -> Result<()> {
    // Covers the library directory with links to all of its other files.
    let hide = r#"lib=$(pkg-config --variable=libdir libibverbs)
        all=$(mktemp -dp "$PWD"); others=$(mktemp -dp "$PWD")
        mount --bind "$lib" "$all"
        cp -as "$all/." "$others"; rm "$others"/libibverbs.so*
        mount --bind "$others" "$lib"
        exec "$@""#;
    let missing = ["unshare", "--map-root-user", "--mount", "sh", "-euc", hide, "sh"];
    rdma_is_idle(user, &missing, "libibverbs.so.1: cannot open shared object file")?;

    // A library that has none of the functions.
    fs::create_dir(user.home.join("old"))?;
    run(&mut user.cc("-shared -x c /dev/null -o old/libibverbs.so.1"))?;
    let cover = r#"mount --bind old/libibverbs.so.1 \
        "$(pkg-config --variable=libdir libibverbs)/libibverbs.so.1"; exec "$@""#;
    let old = ["unshare", "--map-root-user", "--mount", "sh", "-euc", cover, "sh"];
    rdma_is_idle(user, &old, "libibverbs.so.1 is too old")
}

/// Checks that under `wrapper`, only a user who asks is told the `reason` why RDMA is not used.
fn rdma_is_idle(user: &User, wrapper: &[&str], reason: &str) -> Result<()> {
    job_is_quiet(user, wrapper)?;
    assert_has(&output(&mut user.command(wrapper, "oxccl info"))?, reason)?;
    assert_has(&output(&mut user.command(wrapper, &format!("NCCL_DEBUG=INFO {JOB}")))?, reason)?;
    let forced = user.command(wrapper, &format!("NCCL_NET=ib {JOB}")).output()?;
    ensure!(!forced.status.success(), "a job ran with NCCL_NET=ib: {forced:?}");
    assert_has(&String::from_utf8_lossy(&forced.stderr), reason)
}
