//! `oxccl tune`, as a user runs it.

use std::os::unix::net::UnixListener;
use std::process::{Command, Output};

fn oxccl(args: &[&str], tuning_file: &str) -> (Output, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxccl"));
    let output = command
        .args(args)
        .env("OXCCL_CONF_FILE", "none")
        .env("OXCCL_TUNING_FILE", tuning_file)
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into();
    (output, text)
}

#[test]
fn it_writes_a_file_that_a_later_job_loads() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("my tuning.json").display().to_string();
    let (output, text) = oxccl(
        &["tune", "--np", "2", "--sizes", "8,64K", "--collectives", "reduce", "-o", &path],
        "",
    );
    assert!(output.status.success(), "{text}");
    assert_eq!(text.lines().filter(|line| line.starts_with("reduce ")).count(), 2, "{text}");
    let (output, text) = oxccl(&["perf", "reduce", "--np", "2", "-b", "64K", "-e", "64K"], &path);
    assert!(output.status.success() && text.contains("0 OK"), "{text}");
}

#[test]
fn an_unwritable_path_fails_before_anything_is_measured() {
    let directory = tempfile::tempdir().unwrap();
    UnixListener::bind(directory.path().join("socket")).unwrap();
    for name in ["absent/tuning.json", "absent/", "socket"] {
        let path = directory.path().join(name).display().to_string();
        let (output, text) = oxccl(&["tune", "--np", "2", "-o", &path], "");
        assert!(!output.status.success() && output.stdout.is_empty(), "{text}");
        assert!(text.contains(&format!("cannot write {path}")), "{text}");
    }
}

#[test]
fn a_bad_argument_is_named_and_gives_status_2() {
    for (args, cause) in [
        (&["--np", "2", "--collectives", "sum"][..], "\"sum\" is none of: all_reduce"),
        (&["--np", "2", "--sizes", "2G"], "2147483648 bytes is over the limit"),
        (&[], "there is nothing to measure with one rank"),
    ] {
        let (output, text) = oxccl(&[&["tune", "--check"], args].concat(), "");
        assert_eq!(output.status.code(), Some(2), "{text}");
        assert!(output.stdout.is_empty() && text.contains(cause), "{text}");
    }
}
