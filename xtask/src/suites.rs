//! Runs the test suites.

use std::process::Command;

use anyhow::Result;

use crate::compare;
use crate::plugins::{self, PLUGINS};
use crate::setup::{self, Need};
use crate::workspace::{Workspace, has_program, run};

/// A test target declared with `test = false`, because it needs more than Rust and a C compiler.
pub(crate) struct Suite {
    package: &'static str,
    target: &'static str,
    why: &'static str,
    pub(crate) needs: &'static [Need],
}

/// The `hosts` suite of a package.
const fn across_hosts(package: &'static str) -> Suite {
    Suite {
        package,
        target: "hosts",
        why: "makes hosts of namespaces: needs root or user namespaces, ip, unshare and nsenter",
        needs: &[
            Need { debian_package: "iproute2", is_met: || has_program("ip") },
            Need {
                debian_package: "util-linux",
                is_met: || has_program("unshare") && has_program("nsenter"),
            },
        ],
    }
}

pub(crate) const WIDER_SUITES: &[Suite] =
    &[across_hosts("oxccl"), across_hosts("oxccl-membership")];

/// Runs what needs only Rust and a C compiler, and lists the rest.
pub(crate) fn basic(workspace: &Workspace) -> Result<()> {
    workspace_tests(workspace)?;
    println!("Passed. Left out, and run by `cargo xtask test --all`:");
    for Suite { package, target, why, .. } in WIDER_SUITES {
        println!("  the `{target}` suite of {package}, which {why}");
    }
    for plugin in PLUGINS {
        if let Some(lacks) = plugin.lacks() {
            println!("  the tests of {}, which needs {lacks}", plugin.package);
        }
    }
    println!("  the check of `cargo xtask compare`, which needs the MPI libraries");
    Ok(())
}

/// Installs what is missing and runs everything.
pub(crate) fn all(workspace: &Workspace) -> Result<()> {
    setup::install(workspace)?;
    workspace_tests(workspace)?;
    for suite in WIDER_SUITES {
        run(&mut cargo_test(workspace, &["--package", suite.package, "--test", suite.target]))?;
    }
    compare::check(workspace)?;
    println!("Passed, with nothing left out.");
    Ok(())
}

/// Runs the full product of collectives, types, operators, rank counts and transports.
pub(crate) fn soak(workspace: &Workspace) -> Result<()> {
    plugins::build(workspace)?;
    run(cargo_test(workspace, &["--release", "--package", "oxccl", "--test", "matrix"])
        .env("OXCCL_TEST_FULL", "1"))
}

fn workspace_tests(workspace: &Workspace) -> Result<()> {
    plugins::build(workspace)?;
    let unbuildable = PLUGINS.iter().filter(|plugin| plugin.lacks().is_some());
    run(cargo_test(workspace, &["--workspace"])
        .args(unbuildable.flat_map(|plugin| ["--exclude", plugin.package])))
}

fn cargo_test(workspace: &Workspace, args: &[&str]) -> Command {
    let mut cargo = workspace.cargo(&["test"]);
    cargo.args(args).env("OXCCL_TEST_PLUGINS", workspace.plugins());
    cargo.env("OXCCL_CONF_FILE", "none");
    cargo
}
