//! Builds, tests and benchmarks oxccl: `cargo xtask COMMAND`.
//!
//! `XtaskCommand` lists the commands. A `Suite` is a group of tests, and a `Requirement` is
//! something that a suite or a plugin needs installed.

#![forbid(unsafe_code)]

mod authoring;
mod c_libraries;
mod cargo;
mod compare;
mod dist;
mod files;
mod frameworks;
mod fuzz;
mod gpu;
mod launchers;
mod lint;
mod mpi;
mod nccl;
mod packages;
mod pass_cache;
mod peers;
mod plugin_list;
mod plugins;
mod programs;
mod python;
mod pytorch;
mod rdma;
mod requirements;
mod sanitizer;
mod stages;
mod suite;
mod suites;
mod toolkits;
mod wheel;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use suites::SuiteSelection;
use workspace::Workspace;

/// Builds, tests and measures oxccl
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum XtaskCommand {
    /// Write every plugin that this machine can build to target/plugins
    BuildPlugins,
    /// Install the command, the C libraries, their headers and the plugins in a movable tree
    Dist {
        #[arg(long, value_name = "DIR")]
        prefix: std::path::PathBuf,
    },
    /// Write the manylinux wheel, with the command, the C libraries and the plugins, to target/dist
    Wheel,
    /// Install what the plugins, the extended test suites and the MPI peers need
    Setup,
    /// Run the quick tests, which need only Rust and a C compiler
    Test {
        /// Also run every suite, installing what each needs
        #[arg(long)]
        all: bool,
        /// As --all, but skip a heavy suite that has passed on this machine with the same inputs
        #[arg(long, conflicts_with = "all")]
        changed: bool,
        /// Run only this one of the suites that --all adds
        #[arg(conflicts_with_all = ["all", "changed"])]
        suite: Option<String>,
    },
    /// Run the tests that take long
    Soak {
        /// Run only this one
        suite: Option<String>,
    },
    /// Run parsers of bytes from peers and files under libFuzzer
    Fuzz {
        /// The targets, instead of all
        targets: Vec<String>,
        /// How long to run each
        #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Run a program in the guest that has Soft-RoCE
    Guest {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Pack target/gpu-bundle, which tests and times the GPU plugins on a machine without Rust
    GpuBundle {
        /// Add the ROCm plugin, which needs HIP to build
        #[arg(long)]
        rocm: bool,
    },
    /// Run rustfmt, Clippy and rustdoc on all Rust, and ruff and mypy on Python
    Lint,
    /// Time oxccl beside its peers and its targets (`compare --help` lists the options)
    #[command(disable_help_flag = true)]
    Compare {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    match run_command(XtaskCommand::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_command(task: XtaskCommand) -> Result<()> {
    let workspace = Workspace::find()?;
    match task {
        XtaskCommand::BuildPlugins => {
            toolkits::fetch_libclang_if_needed(&workspace);
            plugins::build(&workspace)
        }
        XtaskCommand::Dist { prefix } => {
            toolkits::fetch_libclang_if_needed(&workspace);
            dist::install(&workspace, &prefix)
        }
        XtaskCommand::Wheel => wheel::build(&workspace).map(drop),
        XtaskCommand::Setup => suites::setup(&workspace),
        XtaskCommand::Test { suite: Some(name), .. } => suites::run_named(&workspace, &name),
        XtaskCommand::Test { all: true, .. } => {
            suites::run_extended(&workspace, SuiteSelection::All)
        }
        XtaskCommand::Test { changed: true, .. } => {
            suites::run_extended(&workspace, SuiteSelection::Changed)
        }
        XtaskCommand::Test { .. } => suites::run_quick(&workspace),
        XtaskCommand::Soak { suite } => suites::soak(&workspace, suite.as_deref()),
        XtaskCommand::Fuzz { targets, seconds } => fuzz::fuzz(&workspace, &targets, seconds),
        XtaskCommand::Guest { command } => rdma::guest::run_command(&workspace, command),
        XtaskCommand::GpuBundle { rocm } => gpu::bundle(&workspace, rocm),
        XtaskCommand::Lint => lint::check(&workspace),
        XtaskCommand::Compare { options } => compare::run(&workspace, &options),
    }
}
