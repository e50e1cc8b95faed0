//! Times the stages of a run.

use std::time::Instant;

use anyhow::{Context, Result};

/// The stages so far. Dropping it prints them as a table, so a run that fails has the table too.
pub(crate) struct Stages {
    start: Instant,
    table: String,
}

impl Stages {
    pub(crate) fn new() -> Self {
        Self { start: Instant::now(), table: String::new() }
    }

    /// Runs `work` as the stage `name`.
    pub(crate) fn run<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        println!("== {name}");
        let start = Instant::now();
        let result = work().with_context(|| format!("in the stage {name:?}"));
        let outcome = if result.is_ok() { "passed" } else { "FAILED" };
        let seconds = start.elapsed().as_secs();
        println!("== {name} {outcome} in {seconds} s");
        self.table += &format!("  {name:<16}{seconds:>5} s  {outcome}\n");
        result
    }

    /// Lists a stage that did not run, and why.
    pub(crate) fn skip(&mut self, name: &str, why: &str) {
        self.table += &format!("  {name:<25}skipped: {why}\n");
    }
}

impl Drop for Stages {
    fn drop(&mut self) {
        println!("Stages:\n{}  {:<16}{:>5} s", self.table, "total", self.start.elapsed().as_secs());
    }
}
