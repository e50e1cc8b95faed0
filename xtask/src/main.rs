//! Builds, tests and measures oxccl: `cargo xtask COMMAND`.

#![forbid(unsafe_code)]

mod authoring;
mod cargo;
mod compare;
mod dist;
mod files;
mod fuzz;
mod gpu;
mod launchers;
mod lint;
mod nccl;
mod needs;
mod new_plugin;
mod packages;
mod passes;
mod peers;
mod plugin_list;
mod plugins;
mod programs;
mod python;
mod pytorch;
mod rdma;
mod sanitizer;
mod stages;
mod suite;
mod suites;
mod toolkits;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use suites::Selection;
use workspace::Workspace;

/// Builds, tests and measures oxccl
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Write every plugin that this machine can build to target/plugins
    BuildPlugins,
    /// Write a new plugin, as a crate of its own
    NewPlugin(new_plugin::Args),
    /// Install the command, libnccl.so.2, its header and the plugins in a tree that can be moved
    Dist {
        #[arg(long, value_name = "DIR")]
        prefix: std::path::PathBuf,
    },
    /// Install what the plugins, the wider test suites and the MPI peers need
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
    GpuBundle,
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
    match perform(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(task: Task) -> Result<()> {
    let workspace = Workspace::find()?;
    match task {
        Task::BuildPlugins => {
            toolkits::offer_libclang(&workspace);
            plugins::build(&workspace)
        }
        Task::NewPlugin(args) => args.write(&workspace),
        Task::Dist { prefix } => {
            toolkits::offer_libclang(&workspace);
            dist::install(&workspace, &prefix)
        }
        Task::Setup => suites::set_up(&workspace),
        Task::Test { suite: Some(name), .. } => suites::only(&workspace, &name),
        Task::Test { all: true, .. } => suites::wider(&workspace, Selection::All),
        Task::Test { changed: true, .. } => suites::wider(&workspace, Selection::Changed),
        Task::Test { .. } => suites::basic(&workspace),
        Task::Soak { suite } => suites::soak(&workspace, suite.as_deref()),
        Task::Fuzz { targets, seconds } => fuzz::fuzz(&workspace, &targets, seconds),
        Task::Guest { command } => rdma::guest::run_command(&workspace, command),
        Task::GpuBundle => gpu::bundle(&workspace),
        Task::Lint => lint::check(&workspace),
        Task::Compare { options } => compare::run(&workspace, &options),
    }
}
