//! Finds plotly.js in the sources of the `plotly` crate.
//!
//! Only that file is wanted, and the crate's Rust would add two dozen crates and minutes to a build.
//! So it is a dependency for a platform that oxccl never builds for, and cargo says where it is.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

/// Cargo is asked about this package and not about ours, whose other dependencies may be in a
/// registry or a patch that only the outer build knows.
const MANIFEST: &str = r#"
package = { name = "plotly-js", edition = "2024" }
lib = { path = "lib.rs" }
dependencies = { plotly = "0.14" }
workspace = {}
"#;

fn main() {
    let directory = |name: &str| PathBuf::from(env::var_os(name).expect("cargo sets it"));
    let out = directory("OUT_DIR");
    fs::write(out.join("Cargo.toml"), MANIFEST).expect("the output directory can be written");

    // The lock file is the workspace's, or the one in the published package.
    let package = directory("CARGO_MANIFEST_DIR");
    let lock = package.ancestors().map(|it| it.join("Cargo.lock")).find(|file| file.exists());
    let lock = lock.expect("the package has a lock file");
    let locked = fs::read(&lock).expect("the lock file can be read");
    fs::write(out.join("Cargo.lock"), locked).expect("the output directory can be written");
    println!("cargo::rerun-if-changed={}", lock.display());

    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo runs this"));
    cargo.args(["metadata", "--format-version=1", "--filter-platform=x86_64-unknown-none"]);
    cargo.arg("--manifest-path").arg(out.join("Cargo.toml"));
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
    fs::copy(script, out.join("plotly.js")).expect("the plotly crate holds plotly.js");
}
