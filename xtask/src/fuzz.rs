//! Runs the fuzz targets under libFuzzer.

use std::{fs, process::Command};

use anyhow::{Result, ensure};

use crate::{
    requirements::Requirement,
    suite::{RunPolicy, Suite},
    workspace::{Workspace, has_program, run},
};

pub(crate) const SUITE: Suite = Suite {
    name: "fuzz",
    about: "each parser of bytes from a peer or a file under libFuzzer, for a minute",
    requirements: &[Requirement::debian("g++", |_| has_program("c++"))],
    when: RunPolicy::Always,
    run: |workspace| fuzz(workspace, &[], 60),
};

/// Coverage as libFuzzer reads it. These need no nightly compiler.
const FLAGS: &str = "--cfg fuzzing -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

/// Runs the `named` targets, or all, for `seconds` each. What they learn stays for the next run.
pub(crate) fn fuzz(workspace: &Workspace, named: &[String], seconds: u32) -> Result<()> {
    // Naming the target keeps the flags from build scripts, which have no libFuzzer to link.
    let directory = workspace.target.join("fuzz");
    run(workspace
        .cargo(&["build", "--package", "oxccl-fuzz", "--features", "libfuzzer-sys/link_libfuzzer"])
        .args(["--target", "host-tuple"])
        .envs([("CARGO_TARGET_DIR", directory.as_os_str()), ("RUSTFLAGS", FLAGS.as_ref())]))?;
    let program =
        directory.join(format!("{}-unknown-linux-gnu/debug/fuzz", std::env::consts::ARCH));
    let corpus = directory.join("corpus");
    run(Command::new(&program).env("OXCCL_TEST_CORPUS", &corpus))?;

    let entries = fs::read_dir(&corpus)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut all = entries.collect::<Result<Vec<_>>>()?;
    all.sort();
    for name in if named.is_empty() { &all } else { named } {
        ensure!(all.contains(name), "{name:?} is none of the targets: {}", all.join(", "));
        println!("Fuzzing {name}");
        run(Command::new(&program)
            .arg(corpus.join(name))
            .arg(format!("-max_total_time={seconds}"))
            .arg(format!("-artifact_prefix={}/{name}-", directory.display()))
            .args(["-timeout=10", "-malloc_limit_mb=256", "-verbosity=0", "-print_final_stats=1"])
            .env("OXCCL_TEST_FUZZ", name))?;
    }
    Ok(())
}
