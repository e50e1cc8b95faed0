//! Plugins that were built from the first release's source work in this release.

mod common;
#[allow(dead_code, reason = "the tests of authoring use the rest")]
#[path = "authoring/outside.rs"]
mod outside;

use std::process::Command;

use common::{expect_status, oxccl};
use outside::{BuiltPlugin, cargo, root};

const RELEASE: &str = "7c720be";

#[test]
fn the_released_example_plugins_pass_the_check_and_run() {
    let source = tempfile::tempdir().unwrap();
    let archive = source.path().join("release.tar");
    expect_status(
        Command::new("git").args(["archive", RELEASE, "-o"]).arg(&archive).current_dir(root()),
        0,
    );
    expect_status(Command::new("tar").arg("-xf").arg(&archive).current_dir(&source), 0);
    expect_status(Command::new(env!("CARGO")).arg("fetch").current_dir(&source), 0);
    let [net, algorithm, device] = ["net", "algorithm", "device"].map(|kind| {
        let mut build = cargo(&format!("build --package oxccl-example-{kind}"), source.path());
        BuiltPlugin::by(&mut build, &format!("example_{kind}"))
    });
    net.assert_passes("net.order");
    net.assert_carries("packets");
    algorithm.assert_passes("algorithm.");
    device.assert_passes("device.");

    // It has no kernel plans, so its calls are batches.
    let mut perf = oxccl("perf all_reduce --np 2 --device emulator -b 8 -e 1M -f 32 -n 2 -w 1");
    let (out, _) = expect_status(perf.env("OXCCL_PLUGIN_PATH", device.directory.path()), 0);
    assert!(out.contains("Out of bounds values : 0 OK"), "{out}");
}
