//! The row that compares each API style for summing one integer with the raw call.

use anyhow::Result;
use oxccl_benches::styles::CallStyle;
use oxccl_perf::median;

use crate::{
    cell::BenchCase,
    libraries::{JobTransport, Library, MpiKind, Oxccl, RankProgram},
    report::{Section, TargetResult, or_dash, table, times_as_fast},
    results::{LibraryTimes, Results, Role, paired},
    runner::{Runner, Workload},
};

/// The peers that have `MPI_Reduce`.
const PEERS: &[MpiKind] =
    &[MpiKind::Openmpi, MpiKind::Ucx, MpiKind::Ucc, MpiKind::Mpich, MpiKind::Intel];

/// The overhead that a style may have over the raw call: a fraction of its time, or else a number
/// of nanoseconds.
fn allowed_overhead(style: CallStyle) -> Option<(f64, Option<f64>)> {
    match style {
        CallStyle::Raw => None,
        CallStyle::Typed => Some((0.03, Some(10.0))),
        CallStyle::Closure | CallStyle::Struct => Some((0.1, None)),
        CallStyle::Serialised => Some((1.0, None)),
    }
}

pub(super) fn measure(runner: &Runner) -> Result<Section> {
    let cell = BenchCase::named("integer", true);
    let mut libraries =
        Vec::from_iter(runner.options.peers_among(PEERS)?.into_iter().map(Library::Mpi));
    libraries.push(Library::Oxccl(Oxccl { program: RankProgram::C, ..Oxccl::default() }));
    let mut columns: Vec<_> = libraries.iter().map(LibraryTimes::of).collect();
    let mut workloads: Vec<_> =
        (0..libraries.len()).map(|library_index| Workload { library_index, cell }).collect();
    // All styles run in the same job, so that nothing else differs between them.
    let rust = libraries.len();
    libraries.push(Library::Oxccl(Oxccl::default()));
    for style in CallStyle::ALL {
        columns.push(LibraryTimes {
            name: format!("oxccl, {}", style.name()),
            ..LibraryTimes::of(&libraries[rust])
        });
        workloads
            .push(Workload { library_index: rust, cell: BenchCase::named(style.name(), true) });
    }

    // The targets are tight, so use more rounds.
    let rounds = 5 * usize::from(runner.options.rounds);
    let mut jobs = runner.start(libraries, (2, JobTransport::Shm), &[cell])?;
    for (column, turns) in columns.iter_mut().zip(jobs.time(&workloads, rounds)?) {
        column.times.push(turns);
    }
    let oversubscribed = jobs.oversubscribed;
    let dropped = jobs.dropped();
    let results = Results { cells: vec![cell], columns, rounds, oversubscribed, dropped };

    let styles = &results.columns[rust..];
    let check_target = |(style, column): (CallStyle, &LibraryTimes)| {
        check_target(style, &column.times[0], &styles[0].times[0])
    };
    let target_results = CallStyle::ALL.into_iter().zip(styles).filter_map(check_target).collect();
    Ok(Section {
        text: text(&results),
        target_results,
        dropped: results.dropped,
        ..Section::default()
    })
}

fn check_target(style: CallStyle, times: &[f64], raw: &[f64]) -> Option<TargetResult> {
    let (share_allowed, time_allowed) = allowed_overhead(style)?;
    let share = paired(times, raw, |own, raw| own / raw - 1.0)?;
    let time = paired(times, raw, |own, raw| 1e3 * (own - raw))?;
    let or_time = time_allowed.map(|time| format!(" or {time:+} ns")).unwrap_or_default();
    Some(TargetResult {
        subject: style.name().into(),
        figure: format!("{:+.1}% over raw, {time:+.0} ns", 100.0 * share),
        target: format!("{:+.0}%{or_time}", 100.0 * share_allowed),
        met: Some(share <= share_allowed || time_allowed.is_some_and(|allowed| time <= allowed)),
    })
}

fn text(results: &Results) -> String {
    let mut lines = vec![["", "Time", "Ratio"].map(String::from).to_vec()];
    for column in &results.columns {
        let time = median(&column.times[0]).map(|time| format!("{:.0}", 1e3 * time));
        let ratio = match column.role {
            Role::Peer => String::new(),
            _ => or_dash(results.speedups(column)[0].map(times_as_fast)),
        };
        lines.push(vec![column.name.clone(), or_dash(time), ratio]);
    }
    format!(
        "Nanoseconds a call on the slower of 2 ranks, median of {} rounds.\n\
         Ratio: the best peer's time over oxccl's, median of paired rounds.\n\n{}",
        results.rounds,
        table(&lines, 1),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_typed_call_may_be_excused_by_nanoseconds() {
        let met =
            |style, own: f64, raw: f64| check_target(style, &[own], &[raw]).unwrap().met.unwrap();
        assert!(met(CallStyle::Typed, 0.059, 0.05) && met(CallStyle::Typed, 1.02, 1.0));
        assert!(!met(CallStyle::Typed, 0.211, 0.2) && !met(CallStyle::Closure, 0.059, 0.05));
        assert!(met(CallStyle::Serialised, 0.39, 0.2) && !met(CallStyle::Serialised, 0.41, 0.2));
    }
}
