//! Each template is a working plugin.

use std::fs;

use tempfile::TempDir;

use crate::{
    common::expect_status,
    outside::{BuiltPlugin, cargo, from_template, new_plugin},
};

#[test]
fn a_new_network_passes_the_check_and_carries_an_all_reduce() {
    let source = from_template("net", "carrier-pigeon");
    let plugin = BuiltPlugin::by(&mut cargo("build", source.path()), "carrier_pigeon");
    plugin.assert_passes("net.dead-peer");
    plugin.assert_carries("carrier-pigeon");
}

#[test]
fn a_new_algorithm_passes_the_check_and_is_selected_by_name() {
    let source = from_template("algorithm", "spokes");
    let plugin = BuiltPlugin::by(&mut cargo("build", source.path()), "spokes");
    plugin.assert_passes("algorithm.plans");
    let trace = source.path().join("trace.json");
    plugin
        .run_all_reduce(&[("NCCL_ALGO", "spokes"), ("OXCCL_TRACE_FILE", trace.to_str().unwrap())]);
    assert!(fs::read_to_string(trace).unwrap().contains("spokes"));
}

#[test]
fn a_new_device_passes_the_check_and_its_own_test() {
    let source = from_template("device", "abacus");
    BuiltPlugin::by(&mut cargo("build", source.path()), "abacus").assert_passes("device.reduce");
    let (out, _) = expect_status(&mut cargo("test --lib", source.path()), 0);
    assert!(out.contains("1 passed"), "{out}");
}

#[test]
fn a_new_tuner_and_a_new_profiler_pass_the_check_and_work_together() {
    let [tuner, profiler] = [("tuner", "rings"), ("profiler", "stopwatch")].map(|(kind, name)| {
        let plugin = BuiltPlugin::by(&mut cargo("build", from_template(kind, name).path()), name);
        plugin.assert_passes(&format!("{kind}.leaks"));
        plugin
    });
    assert!(!profiler.run_all_reduce(&[]).contains("all_reduce by ring"));
    fs::copy(&tuner.file, profiler.directory.path().join("liboxccl_rings.so")).unwrap();
    let log = profiler.run_all_reduce(&[]);
    assert_eq!(log.matches("all_reduce by ring in").count(), 4, "{log}");
}

#[test]
fn a_bad_name_or_a_directory_in_use_is_refused() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("Cargo.toml"), "mine").unwrap();
    for (name, why) in [
        ("a\"b", "cannot be a name"),
        ("sdk", "oxccl's own"),
        ("plan", "oxccl's own"),
        ("ip", "oxccl's own"),
        ("nccl_abi", "oxccl's own"),
        ("socket", "oxccl's own"),
        ("ok", "in the way"),
    ] {
        let (_, error) =
            expect_status(&mut new_plugin(&format!("net {name}"), directory.path()), 2);
        assert!(error.contains(why), "{error}");
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(directory.path().join("Cargo.toml")).unwrap(), "mine");
}
