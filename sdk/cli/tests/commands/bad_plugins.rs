//! Files that cannot be used, and how `oxccl plugin check` ends for what goes wrong.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::common::{assert_harmless, expect_status, oxccl};

/// One of the plugins that were built for the tests.
fn ours(name: &str) -> PathBuf {
    oxccl_harness::common::plugin_directory().join(format!("liboxccl_{name}.so"))
}

/// Compiles C `code` to `liboxccl_NAME.so`, in a directory of its own.
fn library(name: &str, code: &str, others: &[&Path]) -> (TempDir, PathBuf) {
    let directory = TempDir::new().unwrap();
    let [source, file] =
        ["source.c", &format!("liboxccl_{name}.so")].map(|f| directory.path().join(f));
    fs::write(&source, code).unwrap();
    let mut compiler = Command::new("cc");
    expect_status(compiler.args(["-shared", "-fPIC", "-o"]).args([&file, &source]).args(others), 0);
    (directory, file)
}

#[test]
fn what_is_no_whole_library_is_harmless() {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("liboxccl_bad.so");
    let whole = fs::read(ours("shm")).unwrap();
    for (bytes, why) in [
        (&b""[..], "too short"),
        (&[b'x'; 5000], "invalid ELF header"),
        (&whole[..40], "too short"),
        (&whole[..whole.len() / 2], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
    ] {
        fs::write(&file, bytes).unwrap();
        assert_harmless(&file, why);
    }
    fs::remove_file(&file).unwrap();
    expect_status(Command::new("mkfifo").arg(&file), 0);
    assert_harmless(&file, "it is not a file");
}

#[test]
fn a_library_that_is_no_plugin_is_harmless() {
    for (code, why) in [
        ("int other;", "it is no oxccl plugin"),
        ("char oxccl_plugin[4096];", "not made by oxccl's plugin SDK"),
        (
            "int absent(void); int oxccl_plugin(void) { return absent(); }",
            "undefined symbol: absent",
        ),
    ] {
        assert_harmless(&library("bad", code, &[]).1, why);
    }
}

#[test]
fn a_plugin_that_lacks_a_library_is_harmless() {
    let (gone, driver) = library("driver", "int drive(void) { return 0; }", &[]);
    let code = "int drive(void); int oxccl_plugin(void) { return drive(); }";
    let (_directory, file) = library("bad", code, &[&driver]);
    drop(gone);
    assert_harmless(&file, "liboxccl_driver.so: cannot open");
}

#[test]
fn a_hang_or_a_crash_ends_the_check_with_a_named_rule() {
    for (code, how) in
        [("for (;;) pause();", "`load` did not return"), ("raise(SIGKILL);", "SIGKILL")]
    {
        let start = "#include <signal.h>\n#include <unistd.h>\n__attribute__((constructor))";
        let (_directory, file) = library("bad", &format!("{start} void f(void) {{ {code} }}"), &[]);
        let (report, _) = expect_status(oxccl("plugin check --patience 2").arg(file), 1);
        assert!(report.starts_with("BROKEN  load") && report.contains(how), "{report}");
    }
}

#[test]
fn options_that_make_no_sense_are_refused() {
    for (words, why) in [
        ("--rules net.odor", "there is no rule \"net.odor\""),
        ("--rules net", "no component to which"),
        ("--largest 1", "from 4 KiB to 4 GiB"),
        ("--connections 100000", "from 2 to 4096"),
        ("--patience 0", "from 0.1 seconds"),
        ("--patience nan", "a number of seconds"),
    ] {
        let (_, error) = expect_status(oxccl(&format!("plugin check {words}")).arg(ours("shm")), 2);
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn our_plugins_for_the_host_pass_the_check() {
    for name in ["socket", "shm", "p2p", "algorithms"] {
        // A bare file name is a path, and is not looked up as a library's would be.
        let mut check = oxccl(&format!("plugin check --patience 60 liboxccl_{name}.so"));
        let (report, _) = expect_status(check.current_dir(ours(name).parent().unwrap()), 0);
        assert!(report.lines().count() > 5, "{report}");
    }
}
