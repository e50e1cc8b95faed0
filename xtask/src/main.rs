//! Builds, tests and measures oxccl: `cargo xtask COMMAND`.

mod compare;
mod plugins;
mod setup;
mod suites;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use workspace::Workspace;

/// Builds, tests and measures oxccl
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Write every plugin that this machine can build to target/plugins
    BuildPlugins,
    /// Install what the plugins, the wider test suites and the MPI peers need
    Setup,
    /// Run the tests that need only Rust and a C compiler
    Test {
        /// Run `setup`, then every suite
        #[arg(long)]
        all: bool,
    },
    /// Test every combination of collective, type, operator, rank count and transport
    Soak,
    /// Time oxccl beside the MPI libraries (`compare --help` lists the options)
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
        Task::BuildPlugins => plugins::build(&workspace),
        Task::Setup => setup::install(&workspace),
        Task::Test { all: false } => suites::basic(&workspace),
        Task::Test { all: true } => suites::all(&workspace),
        Task::Soak => suites::soak(&workspace),
        Task::Compare { options } => compare::run(&workspace, options),
    }
}
