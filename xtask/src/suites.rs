//! Runs the test suites.

use anyhow::{Context, Result, ensure};

use crate::{
    authoring, compare, gpu, launchers, mpi, packages,
    pass_cache::PassCache,
    peers, plugin_list, plugins, programs, python, rdma,
    requirements::{Requirement, install_missing},
    stages::Stages,
    suite::{RunPolicy, Suite},
    workspace::{Workspace, has_program, run},
};

/// What decides how every suite is built and run.
const COMMON_INPUTS: &[&str] = &[
    ".cargo",
    "xtask/src/cargo.rs",
    "xtask/src/requirements.rs",
    "xtask/src/plugin_list.rs",
    "xtask/src/plugins.rs",
    "xtask/src/suites.rs",
    "xtask/src/toolkits",
    "xtask/src/workspace.rs",
];

const HOSTS: Suite = Suite {
    name: "hosts",
    about: "hosts made of namespaces; needs root or user namespaces, ip, nft, unshare and nsenter",
    requirements: &[
        Requirement::debian("nftables", |_| has_program("nft")),
        Requirement::debian("iproute2", |_| has_program("ip")),
        Requirement::debian("util-linux", |_| has_program("unshare") && has_program("nsenter")),
    ],
    when: RunPolicy::Always,
    run: |workspace| run(&mut workspace.cargo_test(&["--test", "hosts"])),
};

const HP2P: Suite = Suite {
    name: "hp2p",
    about: "rate-limited hosts, and the report in a browser; needs namespaces, tc and Chromium",
    requirements: &[
        Requirement::debian("iproute2", |_| has_program("tc")),
        Requirement::debian("util-linux", |_| has_program("nsenter")),
        Requirement::debian("chromium", |_| has_program("chromium")),
    ],
    when: RunPolicy::Changed(&[
        "Cargo.lock",
        "benches/hp2p",
        "benches/chart",
        "sdk/cli/src/hp2p.rs",
        "sdk/cli/tests/hp2p_hosts",
        "xtask/fixtures/harness",
    ]),
    run: |workspace| {
        let target = ["--test", "hp2p_hosts"];
        // Each test measures, or keeps every core busy.
        run(workspace.cargo_test(&target).args(["--", "--test-threads=1", "--show-output"]))
    },
};

const SCALE: Suite = Suite {
    name: "scale",
    about: "128 processes, and 32 hosts; needs what `hosts` does",
    requirements: HOSTS.requirements,
    when: RunPolicy::Always,
    run: |workspace| {
        let mut test = workspace.cargo_test(&["--test", "scale"]);
        run(test.args(["--", "--nocapture", "--test-threads=1"]))
    },
};

const MATRIX: Suite = Suite {
    name: "matrix",
    about: "every collective, type, operator, rank count and transport",
    requirements: &[],
    when: RunPolicy::Always,
    run: |workspace| {
        plugins::build(workspace)?;
        let mut test = workspace.cargo_test(&["--release", "--test", "one_host", "matrix::"]);
        run(test.env("OXCCL_TEST_PLUGINS", workspace.plugins()).env("OXCCL_TEST_FULL", "1"))
    },
};

const CHAOS: Suite = Suite {
    name: "chaos",
    about: "one job through 200 random kills and stops, in shared memory and over TCP",
    requirements: &[],
    when: RunPolicy::Always,
    run: |workspace| {
        let mut test = workspace.cargo_test(&["--test", "one_host", "chaos::"]);
        run(test.env("OXCCL_TEST_FULL", "1"))
    },
};

const SCHEDULES: Suite = Suite {
    name: "schedules",
    about: "10,000 seeded schedules of faults on a simulated network",
    requirements: &[],
    when: RunPolicy::Always,
    run: |workspace| {
        let target = ["--test", "simulated", "--", "--nocapture"];
        run(workspace.cargo_test(&target).env("OXCCL_TEST_SEEDS", "0..10000"))
    },
};

/// What `test --all` adds.
pub(crate) const EXTENDED_SUITES: &[Suite] = &[
    HOSTS,
    SCALE,
    gpu::SUITE,
    python::SUITE,
    python::OLDEST,
    crate::nccl::SUITE,
    authoring::SUITE,
    authoring::COMPILER,
    rdma::SUITE,
    launchers::SUITE,
    mpi::SUITE,
    HP2P,
    packages::SUITE,
    packages::PIP,
    gpu::BUNDLE,
    compare::SUITE,
];

/// What `soak` runs.
const SOAKS: &[Suite] = &[
    MATRIX,
    SCHEDULES,
    CHAOS,
    crate::sanitizer::SUITE,
    authoring::RELEASED,
    mpi::LARGE,
    crate::wheel::SUITE,
    crate::pytorch::SUITE,
    crate::frameworks::SUITE,
    compare::MODELS,
    crate::fuzz::SUITE,
];

/// Which of [`EXTENDED_SUITES`] to run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SuiteSelection {
    All,
    /// As each suite's [`RunPolicy`] says.
    Changed,
}

/// Installs what the plugins, the extended suites and the comparison need.
pub(crate) fn setup(workspace: &Workspace) -> Result<()> {
    install_missing(
        workspace,
        plugin_list::requirements()
            .chain(EXTENDED_SUITES.iter().flat_map(|suite| suite.requirements)),
    )?;
    peers::install(workspace)?;
    println!("All that the plugins, the suites and the comparison need is installed.");
    Ok(())
}

/// Runs the quick tests, and lists the rest.
pub(crate) fn run_quick(workspace: &Workspace) -> Result<()> {
    quick_tests(workspace, &mut Stages::new())?;
    println!("Passed. Left out, and run by `cargo xtask test --all`:");
    for Suite { name, about, .. } in EXTENDED_SUITES {
        println!("  {name}: {about}");
    }
    for (plugin, missing) in plugin_list::unbuildable(workspace) {
        println!("  the tests of {}, which needs {missing}", plugin.package);
    }
    Ok(())
}

/// Runs the quick tests and the selected suites, and installs what those need.
pub(crate) fn run_extended(workspace: &Workspace, selection: SuiteSelection) -> Result<()> {
    let passes = PassCache::of(&workspace.root)?;
    let mut stages = Stages::new();
    install_missing(workspace, [&packages::GIT])?;
    let mut selected = Vec::new();
    for suite in EXTENDED_SUITES {
        match suite.inputs() {
            Some(inputs)
                if selection == SuiteSelection::Changed && passes.has(suite.name, &inputs)? =>
            {
                stages.skip(suite.name, "it has passed on this machine with the same inputs");
            }
            _ => selected.push(suite),
        }
    }

    let requirements =
        plugin_list::requirements().chain(selected.iter().flat_map(|suite| suite.requirements));
    stages.run("install", || install_missing(workspace, requirements))?;
    quick_tests(workspace, &mut stages)?;
    run_suites(workspace, &mut stages, &selected)
}

/// Installs what one of the extended suites needs, and runs it.
pub(crate) fn run_named(workspace: &Workspace, name: &str) -> Result<()> {
    run_with_requirements(workspace, &[named(EXTENDED_SUITES, name)?])
}

/// Runs the long suites, or the one that is named.
pub(crate) fn soak(workspace: &Workspace, name: Option<&str>) -> Result<()> {
    match name {
        Some(name) => run_with_requirements(workspace, &[named(SOAKS, name)?]),
        None => run_with_requirements(workspace, &Vec::from_iter(SOAKS)),
    }
}

impl Suite {
    /// Its inputs, unless it always runs.
    fn inputs(&self) -> Option<Vec<&'static str>> {
        match self.when {
            RunPolicy::Always => None,
            RunPolicy::Changed(own) => Some([own, COMMON_INPUTS].concat()),
        }
    }
}

fn named<'a>(suites: &'a [Suite], name: &str) -> Result<&'a Suite> {
    suites.iter().find(|suite| suite.name == name).with_context(|| {
        let names: Vec<_> = suites.iter().map(|suite| suite.name).collect();
        format!("{name:?} is none of the suites: {}", names.join(", "))
    })
}

fn run_with_requirements(workspace: &Workspace, suites: &[&Suite]) -> Result<()> {
    let mut stages = Stages::new();
    let requirements = suites.iter().flat_map(|suite| suite.requirements).chain([&packages::GIT]);
    stages.run("install", || install_missing(workspace, requirements))?;
    stages.run("build", || plugins::build_for_tests(workspace))?;
    run_suites(workspace, &mut stages, suites)
}

/// Suites take long, so this goes on after one has failed, and reports every failure.
fn run_suites(workspace: &Workspace, stages: &mut Stages, suites: &[&Suite]) -> Result<()> {
    let passes = PassCache::of(&workspace.root)?;
    let mut failed = Vec::new();
    for suite in suites {
        let run = || (suite.run)(workspace);
        let result = stages.run(suite.name, || match suite.inputs() {
            Some(inputs) => passes.record(suite.name, &inputs, run),
            None => run(),
        });
        failed.extend(result.err().map(|error| format!("{error:#}")));
    }
    ensure!(failed.is_empty(), "{}", failed.join("\n"));
    Ok(())
}

fn quick_tests(workspace: &Workspace, stages: &mut Stages) -> Result<()> {
    let built = stages.run("build", || {
        // This compiles the plugins too, beside the tests, so the next step only copies them.
        let built = programs::build(&mut workspace.cargo_test(&["--no-run"]))?;
        plugins::build_for_tests(workspace)?;
        Ok(built)
    })?;
    stages.run("tests", || programs::test(workspace, built))
}
