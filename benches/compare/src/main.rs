//! Benchmarks oxccl against MPI libraries and Gloo (its *peers*), and prints the results and their
//! targets as Markdown tables.
//!
//! On a shared machine, the same loop can be three times slower a few seconds later, so separate
//! runs cannot be compared. [`Runner`] therefore keeps every library's job alive at once, blocked
//! on a socket. In each round the jobs take short turns on the same cores. A reported ratio is the
//! median of the ratios within rounds.

mod cell;
mod chart;
mod isolation;
mod job;
mod libraries;
mod options;
mod report;
mod results;
mod rows;
mod runner;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use options::{CompareOptions, Row};
use report::{Section, TargetResult};
use runner::Runner;

fn main() -> ExitCode {
    match compare(&CompareOptions::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("compare: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn compare(options: &CompareOptions) -> Result<()> {
    let rows = options.rows();
    if let Some(path) = &options.chart {
        let is_drawn = chart::PANELS.iter().any(|(row, _)| rows.contains(row));
        ensure!(is_drawn, "--chart draws none of these rows");
        oxccl_chart::file::check(path).with_context(|| format!("cannot write {path:?}"))?;
    }
    if options.list {
        rows.iter().for_each(|row| println!("{}", row.name()));
        return Ok(());
    }

    isolation::own_network()?;
    let scratch =
        isolation::own_shared_memory().map_or_else(tempfile::tempdir, tempfile::tempdir_in)?;
    libraries::unpack(scratch.path())?;
    let timeout = Duration::from_secs(options.timeout.into());
    let runner = Runner { options, scratch: scratch.path(), rounds: options.rounds, timeout };
    for variable in libraries::inherited(std::env::vars_os()) {
        println!("- From the environment: {variable}\n");
    }
    let dropped = match rows.is_empty() {
        true => {
            let dropped = show(&rows::custom(&runner)?);
            options.peers_left_out().iter().for_each(|peer| println!("- Without {peer}"));
            dropped
        }
        false => measure(&runner, &rows)?,
    };
    ensure!(!options.strict || dropped == 0, "a peer was dropped");
    Ok(())
}

/// Measures every row, even after one has failed, and returns how many peers were dropped.
fn measure(runner: &Runner, rows: &[Row]) -> Result<usize> {
    let mut sections = vec![];
    let mut failed = vec![];
    let mut dropped = 0;
    let start = Instant::now();
    for &row in rows {
        println!("## {}\n", row.title());
        let section = row.measure(runner).unwrap_or_else(|error| {
            failed.push(row.name());
            let [subject, figure, target] = ["-", "failed to run", "-"].map(String::from);
            let target_results = vec![TargetResult { subject, figure, target, met: Some(false) }];
            Section { text: format!("{error:#}\n"), target_results, ..Section::default() }
        });
        dropped += show(&section);
        eprintln!("compare: {} ended after {} s", row.name(), start.elapsed().as_secs());
        sections.push((row.name(), section));
    }
    println!("## Targets\n\n{}", report::targets(&sections));
    let panel = |&(row, heading): &(Row, _)| {
        Some((heading, &sections[rows.iter().position(|&it| it == row)?].1))
    };
    let panels: Vec<_> = chart::PANELS.iter().filter_map(panel).collect();
    if let Some(path) = &runner.options.chart
        && panels.iter().all(|(_, section)| !section.speedups.is_empty())
    {
        oxccl_chart::file::save(path, chart::svg(&panels).as_bytes())
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    ensure!(failed.is_empty(), "these rows failed to run: {}", failed.join(", "));
    Ok(dropped)
}

/// Prints `section`, and returns how many peers were dropped.
fn show(section: &Section) -> usize {
    println!("{}", section.text);
    section.dropped.iter().for_each(|it| println!("- {} was dropped {}\n", it.name, it.cause));
    section.dropped.len()
}
