//! Times oxccl beside the MPI libraries, and prints the ratios as a Markdown table.
//!
//! The same loop can be three times slower a few seconds later, so separate runs cannot be
//! compared. Here every library's job is alive at once, blocked on a socket. In each round they
//! take short turns on the same cores, and a ratio is the median of those within rounds.

mod contest;
mod isolation;
mod job;
mod libraries;
mod options;
mod report;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

use options::Options;

fn main() -> ExitCode {
    match compare(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("compare: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn compare(options: &Options) -> Result<()> {
    let cells = options.cells()?;
    isolation::own_network()?;
    let scratch =
        isolation::own_shared_memory().map_or_else(tempfile::tempdir, tempfile::tempdir_in)?;
    let results = contest::run(options, &cells, scratch.path())?;
    print!("{}", report::markdown(options, &results));
    ensure!(!options.strict || results.dropped.is_empty(), "a peer was dropped");
    Ok(())
}
