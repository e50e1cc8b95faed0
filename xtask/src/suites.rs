//! Runs the test suites.

use std::time::Instant;

use anyhow::{Context, Result};

use crate::needs::{Need, meet};
use crate::workspace::{Workspace, has_program, run};
use crate::{compare, compiler, gpu, launchers, plugins, rdma, setup};

/// Tests that plain `cargo xtask test` leaves out. Their targets are declared with `test = false`.
pub(crate) struct Suite {
    pub(crate) name: &'static str,
    /// What it tests and why it is left out, to follow its name and a colon.
    pub(crate) about: &'static str,
    pub(crate) needs: &'static [Need],
    /// Runs it, once its needs are met and the plugins are built.
    pub(crate) run: fn(&Workspace) -> Result<()>,
}

const HOSTS: Suite = Suite {
    name: "hosts",
    about: "hosts made of namespaces; needs root or user namespaces, ip, nft, unshare and nsenter",
    needs: &[
        Need::debian("nftables", |_| has_program("nft")),
        Need::debian("iproute2", |_| has_program("ip")),
        Need::debian("util-linux", |_| has_program("unshare") && has_program("nsenter")),
    ],
    run: |workspace| run(&mut workspace.cargo_test(&["--test", "hosts"])),
};

const HP2P: Suite = Suite {
    name: "hp2p",
    about: "rate-limited hosts, and the report in a browser; needs namespaces, tc and Chromium",
    needs: &[
        Need::debian("iproute2", |_| has_program("tc")),
        Need::debian("util-linux", |_| has_program("nsenter")),
        Need::debian("chromium", |_| has_program("chromium")),
    ],
    run: |workspace| {
        let target = ["--test", "hp2p_hosts"];
        // Each test measures, or keeps every core busy.
        run(workspace.cargo_test(&target).args(["--", "--test-threads=1", "--show-output"]))
    },
};

const SCALE: Suite = Suite {
    name: "scale",
    about: "128 processes, and 32 hosts; needs what `hosts` does",
    needs: HOSTS.needs,
    run: |workspace| {
        let mut test = workspace.cargo_test(&["--test", "scale"]);
        run(test.args(["--", "--nocapture", "--test-threads=1"]))
    },
};

const MATRIX: Suite = Suite {
    name: "matrix",
    about: "every collective, type, operator, rank count and transport",
    needs: &[],
    run: |workspace| {
        let target = ["--release", "--test", "matrix"];
        run(workspace.cargo_test(&target).env("OXCCL_TEST_FULL", "1"))
    },
};

const CHAOS: Suite = Suite {
    name: "chaos",
    about: "one job through 200 random kills and stops, in shared memory and over TCP",
    needs: &[],
    run: |workspace| {
        let mut test = workspace.cargo_test(&["--test", "chaos"]);
        run(test.env("OXCCL_TEST_FULL", "1"))
    },
};

const SCHEDULES: Suite = Suite {
    name: "schedules",
    about: "10,000 seeded schedules of faults on a simulated network",
    needs: &[],
    run: |workspace| {
        let target = ["--test", "simulated", "--", "--nocapture"];
        run(workspace.cargo_test(&target).env("OXCCL_TEST_SEEDS", "0..10000"))
    },
};

/// What `test --all` adds.
pub(crate) const WIDER_SUITES: &[Suite] = &[
    HOSTS,
    rdma::SUITE,
    gpu::SUITE,
    SCALE,
    HP2P,
    launchers::SUITE,
    compiler::SUITE,
    crate::nccl::SUITE,
    crate::packages::SUITE,
    crate::python::SUITE,
    compare::SUITE,
];

/// What `soak` runs.
const SOAKS: &[Suite] = &[MATRIX, SCHEDULES, CHAOS, crate::pytorch::SUITE, crate::fuzz::SUITE];

/// Runs what needs only Rust and a C compiler, and lists the rest.
pub(crate) fn basic(workspace: &Workspace) -> Result<()> {
    workspace_tests(workspace)?;
    println!("Passed. Left out, and run by `cargo xtask test --all`:");
    for Suite { name, about, .. } in WIDER_SUITES {
        println!("  {name}: {about}");
    }
    for (plugin, lacks) in plugins::unbuildable(workspace) {
        println!("  the tests of {}, which needs {lacks}", plugin.package);
    }
    Ok(())
}

/// Installs what is missing and runs everything.
pub(crate) fn all(workspace: &Workspace) -> Result<()> {
    setup::install(workspace)?;
    workspace_tests(workspace)?;
    WIDER_SUITES.iter().try_for_each(|suite| suite.timed(workspace))?;
    println!("Passed, with nothing left out.");
    Ok(())
}

/// Installs what one of the wider suites needs, and runs it.
pub(crate) fn only(workspace: &Workspace, name: &str) -> Result<()> {
    run_with_needs(workspace, &[named(WIDER_SUITES, name)?])
}

/// Runs the long suites, or the one that is named.
pub(crate) fn soak(workspace: &Workspace, name: Option<&str>) -> Result<()> {
    match name {
        Some(name) => run_with_needs(workspace, &[named(SOAKS, name)?]),
        None => run_with_needs(workspace, &Vec::from_iter(SOAKS)),
    }
}

impl Suite {
    fn timed(&self, workspace: &Workspace) -> Result<()> {
        let start = Instant::now();
        (self.run)(workspace).with_context(|| format!("in the {} suite", self.name))?;
        println!("The {} suite passed in {} s.", self.name, start.elapsed().as_secs());
        Ok(())
    }
}

fn named<'a>(suites: &'a [Suite], name: &str) -> Result<&'a Suite> {
    suites.iter().find(|suite| suite.name == name).with_context(|| {
        let names: Vec<_> = suites.iter().map(|suite| suite.name).collect();
        format!("{name:?} is none of the suites: {}", names.join(", "))
    })
}

fn run_with_needs(workspace: &Workspace, suites: &[&Suite]) -> Result<()> {
    meet(workspace, suites.iter().flat_map(|suite| suite.needs))?;
    plugins::build(workspace)?;
    suites.iter().try_for_each(|suite| suite.timed(workspace))
}

fn workspace_tests(workspace: &Workspace) -> Result<()> {
    plugins::build(workspace)?;
    run(&mut workspace.cargo_test(&[]))
}
