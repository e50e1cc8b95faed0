//! Builds the RDMA plugin, and tests it on Soft-RoCE in a guest.

pub(crate) mod guest;

mod image;

use std::{env, process};

use anyhow::Result;

use crate::{
    plugins,
    requirements::{Requirement, is_installed},
    suite::{RunPolicy, Suite},
    toolkits::{PKG_CONFIG, RDMACM, VERBS, libclang},
    workspace::{Workspace, has_program, run},
};

pub(crate) const SUITE: Suite = Suite {
    name: "rdma",
    about: "the ib plugin on Soft-RoCE; needs rdma-core, and QEMU and a kernel from Debian",
    requirements: &[
        PKG_CONFIG,
        VERBS,
        RDMACM,
        libclang::REQUIREMENT,
        Requirement::debian("iproute2", |_| has_program("ip")),
        Requirement::debian("ibverbs-providers", |_| is_installed("ibverbs-providers")),
        image::REQUIREMENT,
    ],
    when: RunPolicy::Changed(&[
        "Cargo.lock",
        "transports/ib",
        "plugins/files/ib.rs",
        "core/runtime/link/src/connect",
        "core/runtime/link/src/net",
        "core/abi",
        "sdk/plugin",
        "sdk/rust/tests/rdma",
        "xtask/fixtures/harness",
        "xtask/src/rdma",
    ]),
    run: test,
};

/// Has cargo run the tests through `xtask guest`, one at a time, since they cut each other's rails.
fn test(workspace: &Workspace) -> Result<()> {
    // Cargo points this at the tests' package, and xtask finds the workspace by it.
    let own = format!("CARGO_MANIFEST_DIR={}", workspace.root.join("xtask").display());
    // Not `current_exe`, which names no file once `cargo test --workspace` has built xtask anew.
    let words = format!("['env', {own:?}, '/proc/{}/exe', 'guest']", process::id());
    let runner = format!("target.'cfg(all())'.runner = {words}");
    let mut cargo = workspace.cargo_test(&["--test", "rdma"]);
    // No other suite can run the optimised `ib` plugin.
    plugins::build(workspace)?;
    cargo.env("OXCCL_TEST_PLUGINS", workspace.plugins());
    cargo.args(["--config", &runner, "--", "--test-threads=1"]);
    run(cargo.args(env::var_os("OXCCL_TEST_ONLY")))
}
