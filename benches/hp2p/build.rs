//! Finds plotly.js in the sources of the `plotly` crate.
//!
//! Only that file is wanted, and the crate's Rust would add two dozen crates and minutes to a build.
//! So it is a dependency for a platform that oxccl never builds for, and cargo says where it is.

use std::env;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

fn main() {
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo runs this"));
    cargo.args(["metadata", "--locked", "--format-version=1"]);
    cargo.arg("--filter-platform=x86_64-unknown-none");
    let output = cargo.output().expect("cargo can be run");
    assert!(
        output.status.success(),
        "cannot get plotly.js; to build offline, run `cargo fetch` first\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let metadata: Value = serde_json::from_slice(&output.stdout).expect("cargo prints JSON");
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let plotly = packages.find(|package| package["name"] == "plotly");
    let manifest = plotly.and_then(|plotly| plotly["manifest_path"].as_str());
    let script = Path::new(manifest.expect("plotly is a dependency"))
        .with_file_name("resource/plotly.min.js");
    let copy = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("plotly.js");
    std::fs::copy(script, copy).expect("the plotly crate holds plotly.js");
    println!("cargo::rerun-if-changed=../../Cargo.lock");
}
