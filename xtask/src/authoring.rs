//! The suites that build plugins outside the workspace, as their authors do.

use std::{path::PathBuf, process::Command};

use crate::{
    requirements::{Requirement, from_conda_forge, install_once, is_complete},
    suite::{RunPolicy, Suite},
    workspace::{Workspace, run},
};

/// Releases that can build the SDK.
const RELEASES: [&str; 2] = ["1.96", "1.95"];

/// All that such a plugin is built from, and the tests.
const WHEN: RunPolicy = RunPolicy::Changed(&[
    "Cargo.toml",
    "Cargo.lock",
    "core/abi",
    "core/runtime/loader",
    "core/os",
    "core/plan",
    "core/runtime/reduce",
    "core/runtime/ip",
    "core/runtime/verify",
    "sdk/plugin",
    "examples/plugins",
    "sdk/cli/src/new_plugin.rs",
    "sdk/cli/src/plugin.rs",
    "sdk/cli/tests/authoring",
    "sdk/cli/tests/common",
    "sdk/cli/tests/compiler.rs",
    "xtask/src/authoring.rs",
]);

pub(crate) const SUITE: Suite = Suite {
    name: "authoring",
    about: "the plugin templates, and other releases of the interface; builds the SDK four times",
    requirements: &[],
    when: WHEN,
    run: |workspace| run(&mut workspace.cargo_test(&["--test", "authoring"])),
};

pub(crate) const RELEASED: Suite = Suite {
    name: "released",
    about: "the example plugins as the first release built them; needs the git history",
    requirements: &[],
    when: RunPolicy::Always,
    run: |workspace| run(&mut workspace.cargo_test(&["--test", "released"])),
};

pub(crate) const COMPILER: Suite = Suite {
    name: "compiler",
    about: "a plugin built by another release of Rust; needs micromamba to fetch that",
    requirements: &[Requirement {
        name: "a second Rust compiler",
        is_met: |workspace| is_complete(&prefix(workspace), &[release()]),
        install: Some(|workspace| {
            let prefix = prefix(workspace);
            install_once(&prefix, &[release()], || {
                from_conda_forge(&prefix, &[&format!("rust={}", release())])
            })
        }),
        variables: |_| Vec::new(),
    }],
    when: WHEN,
    run: |workspace| {
        let mut test = workspace.cargo_test(&["--test", "compiler"]);
        run(test.env("OXCCL_TEST_RUSTC", prefix(workspace).join("bin/rustc")))
    },
};

/// A release other than the one in use.
fn release() -> &'static str {
    let ours = Command::new("rustc").arg("--version").output().map(|output| output.stdout);
    let is_first =
        ours.is_ok_and(|line| line.starts_with(format!("rustc {}.", RELEASES[0]).as_bytes()));
    RELEASES[usize::from(is_first)]
}

fn prefix(workspace: &Workspace) -> PathBuf {
    workspace.tools().join(format!("rust-{}", release()))
}
