//! Builds the workspace's test programs, and runs them side by side.
//!
//! `cargo test` runs one program at a time, so a test that waits for a deadline holds up every
//! later program.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::workspace::Workspace;

/// How many programs run at once, and how many tests run at once in each. Most tests wait for
/// part of their time, but each also runs several ranks, so more would starve the ranks.
const PROGRAMS_AT_ONCE: usize = 2;
const TESTS_AT_ONCE: &str = "4";

/// These programs start first, so that none is left running alone at the end.
const SLOWEST: [&str; 3] = ["one_host", "footprint", "oxccl_algorithms"];

/// A program that cargo built.
pub(crate) struct BuiltProgram {
    /// The name of its target.
    pub(crate) name: String,
    pub(crate) file: PathBuf,
    /// The directory of its package.
    package: PathBuf,
    is_test: bool,
}

/// Runs a cargo command that builds, and returns the programs that it built or found up to date.
pub(crate) fn build(cargo: &mut Command) -> Result<Vec<BuiltProgram>> {
    cargo.arg("--message-format=json-render-diagnostics");
    let output = cargo.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    let program = |message: serde_json::Value| {
        Some(BuiltProgram {
            name: message["target"]["name"].as_str()?.into(),
            file: message["executable"].as_str()?.into(),
            package: Path::new(message["manifest_path"].as_str()?).parent()?.into(),
            is_test: message["profile"]["test"].as_bool()?,
        })
    };
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    Ok(messages.collect::<Result<Vec<_>, _>>()?.into_iter().filter_map(program).collect())
}

/// Runs the tests among `programs`, and the examples in the documentation.
pub(crate) fn test(workspace: &Workspace, mut programs: Vec<BuiltProgram>) -> Result<()> {
    programs.retain(|program| program.is_test);
    programs.sort_by_key(|program| !SLOWEST.contains(&program.name.as_str()));
    let mut commands = Vec::from_iter(programs.into_iter().map(|program| {
        let mut command = Command::new(&program.file);
        command.current_dir(&program.package).envs(workspace.test_variables());
        let package = program.package.strip_prefix(&workspace.root).unwrap_or(&program.package);
        (format!("{} in {}", program.name, package.display()), command)
    }));
    commands.push(("the documentation".into(), workspace.cargo_test(&["--doc", "--quiet"])));
    run_in_parallel(commands)
}

/// Runs each named command, even after one has failed, and prints its output whole when it ends.
fn run_in_parallel(commands: Vec<(String, Command)>) -> Result<()> {
    let queue = Mutex::new(commands.into_iter());
    let next = || queue.lock().expect("taking a command cannot panic").next();
    let failed = thread::scope(|scope| {
        let work = || {
            let results = std::iter::from_fn(next).map(|(name, command)| run_one(&name, command));
            results.filter_map(Result::err).map(|error| format!("{error:#}")).collect::<Vec<_>>()
        };
        let workers = [(); PROGRAMS_AT_ONCE].map(|()| scope.spawn(work));
        workers.map(|worker| worker.join().expect("a worker panicked")).concat()
    });
    ensure!(failed.is_empty(), "{}", failed.join("; "));
    Ok(())
}

fn run_one(name: &str, mut command: Command) -> Result<()> {
    // If a test hangs, this line says which program to look at.
    println!("Running the tests of {name}");
    let start = Instant::now();
    // A file and not a pipe, which a process that a test left behind would keep open.
    let log = tempfile::NamedTempFile::new()?;
    command.env("RUST_TEST_THREADS", TESTS_AT_ONCE).stdin(Stdio::null());
    command.stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
    let status = command.status().with_context(|| format!("cannot run the tests of {name}"))?;

    let seconds = start.elapsed().as_secs_f32();
    let mut output = format!("The tests of {name} took {seconds:.1} s:\n").into_bytes();
    log.reopen()?.read_to_end(&mut output)?;
    io::stdout().lock().write_all(&output)?;
    ensure!(status.success(), "the tests of {name} failed ({status})");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(name: &str, line: &str, directory: &Path) -> (String, Command) {
        let mut command = Command::new("timeout");
        command.args(["60", "sh", "-c", line]).current_dir(directory);
        (name.into(), command)
    }

    #[test]
    fn two_programs_run_at_once() {
        let directory = tempfile::tempdir().unwrap();
        let rendezvous = |own: &str, other: &str| {
            shell(
                own,
                &format!("touch {own}; until [ -e {other} ]; do sleep 0.01; done"),
                directory.path(),
            )
        };
        run_in_parallel(vec![rendezvous("a", "b"), rendezvous("b", "a")]).unwrap();
    }

    #[test]
    fn every_program_runs_and_each_failure_is_named() {
        let directory = tempfile::tempdir().unwrap();
        let lines = [("one", "exit 1"), ("two", "exit 2"), ("three", "touch ran")];
        let commands = lines.map(|(name, line)| shell(name, line, directory.path()));
        let error = run_in_parallel(commands.into()).unwrap_err().to_string();
        assert_eq!(lines.map(|(name, _)| error.contains(name)), [true, true, false], "{error}");
        assert!(directory.path().join("ran").exists());
    }
}
