//! Runs the `oxccl` binary.

#![allow(dead_code, reason = "each test program uses some of this")]

use std::{
    path::Path,
    process::{Command, Stdio},
};

pub(crate) const OXCCL: &str = env!("CARGO_BIN_EXE_oxccl");

/// The command `oxccl WORDS`, outside any job that the tests themselves may run in.
pub(crate) fn oxccl(words: &str) -> Command {
    let mut command = Command::new(OXCCL);
    command.args(words.split_whitespace()).stdin(Stdio::null());
    for name in ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OXCCL_JOB_KEY"] {
        command.env_remove(name);
    }
    command
}

/// Runs `command`, asserts its exit status, and returns its standard output and error.
#[track_caller]
pub(crate) fn expect_status(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{out}\n{err}");
    (out, err)
}

/// Asserts that the plugin `file`, alone in its directory, costs a job one line that has `why`,
/// unless the user asks for it by name. The check must refuse it too.
pub(crate) fn assert_harmless(file: &Path, why: &str) {
    let job = || {
        let mut job = oxccl("perf all_reduce --np 1 -b 8 -e 8");
        job.env("OXCCL_PLUGIN_PATH", file.parent().unwrap());
        job
    };
    let is_told = |line: &str| line.contains(file.to_str().unwrap()) && line.contains(why);
    let (_, warning) = expect_status(&mut job(), 0);
    assert!(warning.lines().count() == 1 && is_told(&warning), "{warning}");

    let name = &file.file_stem().unwrap().to_str().unwrap()["liboxccl_".len()..];
    for setting in ["NCCL_NET", "NCCL_ALGO"] {
        let output = job().env(setting, name).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && error.lines().any(is_told), "{error}");
        assert!(error.contains(setting), "{error}");
    }

    let (report, error) = expect_status(oxccl("plugin check").arg(file), 1);
    assert!(report.starts_with("BROKEN  load") && report.lines().count() == 1, "{report}");
    assert!(is_told(&report), "{report}");
    assert_eq!(error, "oxccl: the plugin breaks load\n");
}
