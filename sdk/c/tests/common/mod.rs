//! Builds the C programs in `programs` against the header and the library, and runs their cases.
//! The tests of `librccl` use this too.

#![allow(dead_code, reason = "each test program uses some of this")]

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const SONAME: &str = if cfg!(rccl) { "librccl.so.1" } else { "libnccl.so.2" };

pub(crate) fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name(SONAME.rsplit_once('.').unwrap().0)
}

pub(crate) fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(if cfg!(rccl) { ".." } else { "" }).join(name)
}

/// The functions that a header in `include` declares.
pub(crate) fn declared(header: &str) -> BTreeSet<String> {
    let text = fs::read_to_string(source("include").join(header)).unwrap();
    let function = |line: &str| {
        let results = ["ncclResult_t ", "ncclTeam_t ", "int ", "const char *"];
        let rest = results.iter().find_map(|result| line.strip_prefix(result))?;
        Some(rest.split_once('(')?.0.to_owned())
    };
    text.lines().filter_map(function).collect()
}

/// What a command that must succeed printed.
pub(crate) fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{complaint}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

/// The names that a library exports.
pub(crate) fn exports(library: &Path) -> BTreeSet<String> {
    let symbols = output(Command::new("nm").args(["-D", "--defined-only"]).arg(library));
    symbols.lines().filter_map(|line| line.split_whitespace().last()).map(Into::into).collect()
}

/// Runs every case of the program `name`, each as a command that `prepare` has seen.
pub(crate) fn run_cases(name: &str, prepare: impl Fn(&mut Command)) {
    run_cases_with_headers(name, &[source("include")], prepare);
}

/// As [`run_cases`], with the GPU plugins.
pub(crate) fn run_cases_with_plugins(name: &str) {
    let plugins = env::var_os("OXCCL_TEST_PLUGINS").expect("run `cargo xtask test gpu`");
    run_cases(name, |case| _ = case.env("OXCCL_PLUGIN_PATH", &plugins));
}

/// As [`run_cases`], with the headers in `directories`.
pub(crate) fn run_cases_with_headers(
    name: &str,
    directories: &[PathBuf],
    prepare: impl Fn(&mut Command),
) {
    let directory = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(library(), directory.path().join(SONAME)).unwrap();
    let program = directory.path().join(name);
    output(
        Command::new("cc")
            .args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-pthread"])
            .args(directories.iter().flat_map(|directory| [Path::new("-I"), directory]))
            .args([source(&format!("tests/programs/{name}.c")), library()])
            .args(std::env::var_os("OXCCL_TEST_SANITIZER").iter().flat_map(with_sanitizer))
            .args(["-ldl", "-Wl,-rpath,$ORIGIN", "-o"])
            .arg(&program),
    );
    let cases = output(&mut Command::new(&program));
    assert!(!cases.is_empty());
    for case in cases.lines() {
        let mut command = Command::new("timeout");
        command.arg("200").arg(&program).arg(case);
        command.envs([("OXCCL_CONF_FILE", "none"), ("NCCL_SOCKET_IFNAME", "lo")]);
        prepare(command.env("OXCCL_TIMEOUT", "60"));
        output(&mut command);
    }
}

/// Runs a Python program in `clients` with the library preloaded, as a command that `prepare` has
/// seen. Checks that oxccl ran calls on each of the program's `ranks`.
pub(crate) fn run_client(name: &str, ranks: usize, prepare: impl FnOnce(&mut Command)) {
    let python = env::var_os("OXCCL_TEST_PYTHON").expect("run `cargo xtask test nccl`");
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    let mut command = Command::new("timeout");
    command.arg("200").arg(python).arg("-B").arg(source("tests/clients").join(name));
    command.envs([("OXCCL_CONF_FILE", "none"), ("NCCL_SOCKET_IFNAME", "lo")]);
    // The real library does not read settings under these names.
    command.envs([("OXCCL_DEBUG", "INFO"), ("OXCCL_DEBUG_SUBSYS", "COLL")]);
    prepare(command.env("OXCCL_DEBUG_FILE", &log).env("LD_PRELOAD", library()));
    output(&mut command);
    let log = fs::read_to_string(log).unwrap();
    for rank in 0..ranks {
        let is_its_call =
            |line: &str| line.contains(&format!("[{rank}]")) && line.contains("all_reduce");
        assert!(log.lines().any(is_its_call), "rank {rank} is not in:\n{log}");
    }
}

/// The flags that link a sanitizer's `runtime` into a program, where the library will look for it.
fn with_sanitizer(runtime: &OsString) -> [&OsStr; 5] {
    let [whole, end, export, math] =
        ["-Wl,--whole-archive", "-Wl,--no-whole-archive", "-rdynamic", "-lm"].map(OsStr::new);
    [whole, runtime, end, export, math]
}
