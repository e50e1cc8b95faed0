//! A plugin that another release of the compiler built works in this host.

mod common;
#[allow(dead_code, reason = "the `authoring` tests use the rest")]
#[path = "authoring/outside.rs"]
mod outside;

use std::{env, fs, process::Command};

use common::expect_status;
use outside::{BuiltPlugin, cargo, from_template};

#[test]
fn a_network_from_another_compiler_passes_the_check_and_carries_an_all_reduce() {
    let theirs = env::var_os("OXCCL_TEST_RUSTC").expect("run `cargo xtask test compiler`");
    let [ours, version] = ["rustc".as_ref(), theirs.as_os_str()].map(|compiler| {
        let (line, _) = expect_status(Command::new(compiler).arg("--version"), 0);
        line.split(' ').nth(1).unwrap().to_owned()
    });
    assert_ne!(ours, version);

    let source = from_template("net", "foreign");
    let plugin = BuiltPlugin::by(cargo("build", source.path()).env("RUSTC", theirs), "foreign");
    let mark = format!("rustc version {version}");
    let bytes = fs::read(&plugin.file).unwrap();
    assert!(bytes.windows(mark.len()).any(|window| window == mark.as_bytes()), "it lacks {mark}");
    plugin.assert_passes("net.order");
    plugin.assert_carries("foreign");
}
