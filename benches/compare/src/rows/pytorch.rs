//! The rows that compare oxccl with Gloo under PyTorch.

use std::time::Duration;

use anyhow::Result;
use oxccl_perf::median;

use crate::{
    cell::BenchCase,
    libraries::{JobTransport, Library, Oxccl, RankProgram},
    report::{Section, TargetResult, microseconds, or_dash, times_as_fast},
    results::Results,
    runner::Runner,
};

/// The column of oxccl among [`libraries`].
const OWN: usize = 2;

fn libraries(runner: &Runner) -> Vec<Library> {
    let python = &runner.options.python;
    let gloo = |pinned| Library::Gloo { python: python.clone(), pinned };
    let oxccl = Oxccl { program: RankProgram::Torch(python.clone()), ..Oxccl::default() };
    vec![gloo(true), gloo(false), Library::Oxccl(oxccl)]
}

/// Compares the speedup in the cell `at` with `target`. `describe` words oxccl's time.
fn check_target(
    results: &Results,
    at: usize,
    target: Option<f64>,
    describe: impl Fn(f64) -> String,
) -> TargetResult {
    let own = &results.columns[OWN];
    let speedup = results.speedups(own)[at];
    let time = or_dash(median(&own.times[at]).map(describe));
    TargetResult {
        subject: results.cells[at].to_string(),
        figure: format!("{}, {time}", or_dash(speedup.map(times_as_fast))),
        target: or_dash(target.map(|target| format!("{target}x"))),
        met: speedup.zip(target).map(|(speedup, target)| speedup >= target),
    }
}

pub(super) fn calls(runner: &Runner) -> Result<Section> {
    const TARGETS: [(usize, f64); 4] =
        [(8, 20.0), (64 << 10, 10.0), (1 << 20, 3.0), (16 << 20, 3.0)];
    let mut cells = BenchCase::grid(&["all_reduce"], &TARGETS.map(|(size, _)| size), 2);
    cells.push(BenchCase::named("ddp_step", false));
    let results = runner.compare(libraries(runner), (2, JobTransport::Shm), cells)?;
    let check = |at| {
        let target = TARGETS.get(at).map(|&(_, target)| target);
        check_target(&results, at, target, |time| format!("in {} µs", microseconds(time)))
    };
    let target_results = (0..results.cells.len()).map(check).collect();
    Ok(Section { target_results, ..Section::of(&results) })
}

/// One piece of work in `ranks/models.py`.
struct ModelWork {
    name: &'static str,
    ranks: usize,
    /// What one call gives, and how many.
    yields: (&'static str, f64),
    /// The target on one host. Across hosts, oxccl must only not be slower.
    target: f64,
}

/// The model has 3 key-value heads, so only 3 ranks can split its layers.
const MODEL_WORK: [ModelWork; 3] = [
    ModelWork { name: "generation", ranks: 3, yields: ("tokens", 16.0), target: 2.5 },
    ModelWork { name: "ddp", ranks: 2, yields: ("steps", 1.0), target: 1.0 },
    ModelWork { name: "fsdp2", ranks: 2, yields: ("steps", 1.0), target: 1.0 },
];

pub(super) fn models(runner: &Runner) -> Result<Section> {
    // A call takes seconds, and the first loads the model.
    let timeout = runner.timeout.max(Duration::from_secs(300));
    let runner = &Runner { rounds: runner.rounds.div_ceil(3), timeout, ..*runner };
    let mut whole = Section::default();
    for (transport, place) in [(JobTransport::Shm, "one host"), (JobTransport::Hosts, "hosts")] {
        for ModelWork { name, ranks, yields: (unit, amount), target } in MODEL_WORK {
            let cells = vec![BenchCase::named(name, false)];
            let results = runner.compare(libraries(runner), (ranks, transport), cells)?;
            let target = if transport == JobTransport::Shm { target } else { 1.0 };
            let rate = |time: f64| format!("{:.3} {unit} a second", amount * 1e6 / time);
            let subject = format!("{name}, {ranks} ranks on {place}");
            whole.append(&subject, Section::of(&results));
            let result = check_target(&results, 0, Some(target), rate);
            whole.target_results.push(TargetResult { subject, ..result });
        }
    }
    Ok(whole)
}
