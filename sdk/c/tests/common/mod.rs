//! Builds the C programs in `programs` against the header and the library, and runs their cases.

#![allow(dead_code, reason = "each test program uses some of this")]

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::Command,
};

pub(crate) fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libnccl.so")
}

pub(crate) fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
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

/// As [`run_cases`], with the headers in `directories`.
pub(crate) fn run_cases_with_headers(
    name: &str,
    directories: &[PathBuf],
    prepare: impl Fn(&mut Command),
) {
    let directory = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(library(), directory.path().join("libnccl.so.2")).unwrap();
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

/// The flags that link a sanitizer's `runtime` into a program, where the library will look for it.
fn with_sanitizer(runtime: &OsString) -> [&OsStr; 5] {
    let [whole, end, export, math] =
        ["-Wl,--whole-archive", "-Wl,--no-whole-archive", "-rdynamic", "-lm"].map(OsStr::new);
    [whole, runtime, end, export, math]
}
