//! Runs the `oxccl` binary.

use std::process::{Command, Stdio};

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
