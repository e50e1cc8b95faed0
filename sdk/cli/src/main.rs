//! The `oxccl` command. Each subcommand is a module with an `Args` type. `docs/cli.md` describes
//! them.

#![forbid(unsafe_code)]

mod check;
mod hp2p;
mod info;
mod mpi;
mod new_plugin;
mod perf;
mod plan;
mod plugin;
mod print;
mod prometheus;
mod run;
mod status;
mod tune;

use std::fmt::Display;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Runs and measures jobs that use the oxccl collective communication library
#[derive(Parser)]
#[command(name = "oxccl", version)]
enum Command {
    /// Start a program as the ranks of a job on this host
    Run(run::Args),
    /// Run an MPI program with its collectives on oxccl; start this under mpirun
    Mpi(mpi::Args),
    /// Show what each rank of a running job is doing, and which ranks keep others waiting
    Status(status::Args),
    /// Time and check a collective, with the flags and the table of nccl-tests
    Perf(perf::Args),
    /// Find slow hosts and links by timing all pairs of ranks at once, with the flags of HP2P
    Hp2p(hp2p::Args),
    /// Show this host's plugins, devices, distances and settings
    Info(info::Args),
    /// Show the algorithm, steps and predicted time of a collective, with no job running
    Plan(plan::Args),
    /// Measure a job's links and algorithms, and write a file for OXCCL_TUNING_FILE
    Tune(tune::Args),
    /// Work with plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    ExitCode::from(match Command::parse() {
        Command::Run(args) => args.execute(),
        Command::Mpi(args) => args.execute(),
        Command::Status(args) => args.execute(),
        Command::Perf(args) => args.execute(),
        Command::Hp2p(args) => args.execute(),
        Command::Info(args) => args.execute(),
        Command::Tune(args) => args.execute(),
        Command::Plan(args) => args.execute(),
        Command::Plugin(command) => command.execute(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "oxccl", &mut script);
            print::print(|out| out.write_all(&script))
        }
    })
}

/// Prints a line to standard error in one write, so that lines from several ranks do not
/// interleave. Control characters are escaped, since a message may quote hosts, plugins and files.
fn print_error(message: impl Display) {
    let message = oxccl_log::printable(&message.to_string());
    // Ignore write errors: the exit status still reports the failure, and a job must still be
    // ended.
    let _ = io::stderr().write_all(format!("oxccl: {message}\n").as_bytes());
}

/// Prints `error`, and returns the status to exit with: 2 for a bad argument, as from the parser.
fn fail(error: &oxccl::Error) -> u8 {
    print_error(error);
    if error.kind() == oxccl::ErrorKind::InvalidArgument { 2 } else { 1 }
}

fn positive(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "expected a whole number, 1 or more")
}
