//! The row that times one MPI program with and without oxccl's interposer.

use anyhow::{Context, Result, ensure};

use crate::{
    cell::BenchCase,
    isolation::on_cores,
    libraries::{CallCounts, Interposed, JobTransport, Library, Mpi, MpiKind},
    options::SIZES,
    report::{Section, TargetResult, or_dash, table},
    results::{RatioSummary, Results},
    runner::Runner,
};

const MPI_LIBRARIES: &[MpiKind] = &[MpiKind::Openmpi, MpiKind::Mpich];
const JOB_SHAPE: (usize, JobTransport) = (2, JobTransport::Shm);

/// The columns of a comparison: the MPI library alone, and with the interposer.
const PLAIN: usize = 0;
const INTERPOSED: usize = 1;

/// Each collective that has a size, by the ranks' name for it and by MPI's.
const FUNCTIONS: [(&str, &str); 15] = [
    ("all_reduce", "MPI_Allreduce"),
    ("broadcast", "MPI_Bcast"),
    ("reduce", "MPI_Reduce"),
    ("gather", "MPI_Gather"),
    ("scatter", "MPI_Scatter"),
    ("all_gather", "MPI_Allgather"),
    ("alltoall", "MPI_Alltoall"),
    ("reduce_scatter", "MPI_Reduce_scatter_block"),
    ("scan", "MPI_Scan"),
    ("exscan", "MPI_Exscan"),
    ("gatherv", "MPI_Gatherv"),
    ("scatterv", "MPI_Scatterv"),
    ("all_gatherv", "MPI_Allgatherv"),
    ("alltoallv", "MPI_Alltoallv"),
    ("reduce_scatterv", "MPI_Reduce_scatter"),
];
const BARRIER: BenchCase = BenchCase::named("barrier", false);

/// The targets for the geometric mean of all-reduce's ratios, and for the lowest ratio of any call.
const ALL_REDUCE_MEAN: f64 = 1.8;
const LOWEST: f64 = 0.95;

/// The communicators that are timed, the rounds that they are spread over, and the most time that
/// they may take with the interposer, as a multiple of the time without.
const COMMUNICATORS: usize = 100_000;
const COMMUNICATOR_ROUNDS: u16 = 100;
const COMMUNICATOR_LIMIT: f64 = 2.0;

pub(super) fn measure(runner: &Runner) -> Result<Section> {
    let missing_peers = runner.options.left_out_among(MPI_LIBRARIES);
    let mut whole = Section { missing_peers, ..Section::default() };
    let mpi_libraries = runner.options.peers_among(MPI_LIBRARIES)?;
    if mpi_libraries.is_empty() {
        whole.text = "This row needs Open MPI or MPICH.\n".into();
    }
    for mpi in mpi_libraries {
        let name = mpi.name();
        on_cores(2, || {
            check_calls_are_taken(runner, &mpi)?;
            whole.append(&format!("Collectives on {name}"), collectives(runner, &mpi)?);
            whole.append(&format!("Communicators on {name}"), communicators(runner, &mpi)?);
            Ok(())
        })?;
    }
    Ok(whole)
}

/// The cells of the collectives. Those of all-reduce come first.
fn collective_cells() -> Vec<BenchCase> {
    let mut cells = BenchCase::grid(&FUNCTIONS.map(|(work, _)| work), SIZES, JOB_SHAPE.0);
    cells.push(BARRIER);
    cells
}

fn without_and_with(mpi: &Mpi) -> Vec<Library> {
    let interposed = Interposed { mpi: mpi.clone(), reports: false };
    vec![Library::Mpi(mpi.clone()), Library::Interposed(interposed)]
}

/// Checks every cell's result in an untimed job, and that oxccl took the calls that gave it.
fn check_calls_are_taken(runner: &Runner, mpi: &Mpi) -> Result<()> {
    let library = Library::Interposed(Interposed { mpi: mpi.clone(), reports: true });
    let name = library.name();
    let cells = collective_cells();
    let output = runner.run_alone(library, JOB_SHAPE, &cells, |job, limit| {
        cells.iter().try_for_each(|&cell| job.check(cell, limit).context(cell))
    });
    output.and_then(|output| check_report(&output)).with_context(|| format!("{name} failed"))
}

fn check_report(output: &str) -> Result<()> {
    for function in FUNCTIONS.iter().map(|&(_, function)| function).chain(["MPI_Barrier"]) {
        let CallCounts { taken, passed } =
            CallCounts::find(output, function).with_context(|| {
                format!("the interposer reported no {function}; the job's output was {output:?}")
            })?;

        ensure!(
            taken > 0 && passed == 0,
            "the interposer took {taken} calls of {function}, and passed {passed} on to MPI"
        );
    }
    Ok(())
}

fn collectives(runner: &Runner, mpi: &Mpi) -> Result<Section> {
    let results = runner.compare(without_and_with(mpi), JOB_SHAPE, collective_cells())?;
    let target_results = check_collectives(mpi.name(), &results).into();
    Ok(Section { target_results, ..Section::of(&results) })
}

fn check_collectives(mpi: &str, results: &Results) -> [TargetResult; 2] {
    let speedups = results.speedups(&results.columns[INTERPOSED]);
    let check = |subject: &str, part: std::ops::Range<usize>, mean: Option<f64>| {
        let summary = RatioSummary::of_all(&speedups[part.clone()]);
        let mean_target = mean.map(|mean| format!("{mean:.2}x; ")).unwrap_or_default();
        TargetResult {
            subject: format!("{mpi}, {subject}"),
            figure: or_dash(summary.as_ref().map(|it| it.describe(&results.cells[part]))),
            target: format!("{mean_target}lowest {LOWEST:.2}x"),
            met: summary.map(|it| it.geometric_mean >= mean.unwrap_or(0.0) && it.lowest >= LOWEST),
        }
    };
    [
        check("all-reduce", 0..SIZES.len(), Some(ALL_REDUCE_MEAN)),
        check("other collectives", SIZES.len()..speedups.len(), None),
    ]
}

fn communicators(runner: &Runner, mpi: &Mpi) -> Result<Section> {
    let runner = Runner { rounds: COMMUNICATOR_ROUNDS, ..*runner };
    let mut cell = BenchCase::grid(&["communicator"], &[8], JOB_SHAPE.0)[0];
    cell.calls_in_turn = Some(COMMUNICATORS / usize::from(COMMUNICATOR_ROUNDS));
    let results = runner.compare(without_and_with(mpi), JOB_SHAPE, vec![cell])?;

    let mut lines = vec![vec![String::new(), "Seconds".into()]];
    for (at, column) in results.columns.iter().enumerate() {
        let seconds = total_seconds(&results, at).map(|seconds| format!("{seconds:.3}"));
        lines.push(vec![column.name.clone(), or_dash(seconds)]);
    }
    let text = format!(
        "{COMMUNICATORS} communicators, each made, used for an 8 B all-reduce and freed, in \
         {COMMUNICATOR_ROUNDS} turns.\n\n{}",
        table(&lines, 1),
    );
    let target_results = vec![check_communicators(mpi.name(), &results)];
    Ok(Section { text, target_results, ..Section::of(&results) })
}

/// The time of all of a column's communicators. A median would hide a cost that is rare, or grows.
fn total_seconds(results: &Results, column: usize) -> Option<f64> {
    let turns = &results.columns[column].times[0];
    let mean = turns.iter().sum::<f64>() / turns.len() as f64;
    (!turns.is_empty()).then_some(mean * COMMUNICATORS as f64 / 1e6)
}

fn check_communicators(mpi: &str, results: &Results) -> TargetResult {
    let totals = total_seconds(results, INTERPOSED).zip(total_seconds(results, PLAIN));
    let multiple = totals.map(|(interposed, plain)| interposed / plain);
    TargetResult {
        subject: format!("{mpi}, communicators"),
        figure: or_dash(multiple.map(|multiple| format!("{multiple:.2} times the time"))),
        target: format!("at most {COMMUNICATOR_LIMIT:.2}"),
        met: multiple.map(|multiple| multiple <= COMMUNICATOR_LIMIT),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{Role, tests::results};

    #[test]
    fn every_call_must_be_taken() {
        let lines = FUNCTIONS.map(|(_, function)| format!("{function} taken 10 passed 0\n"));
        let report = lines.concat() + "MPI_Barrier taken 12 passed 0\n";
        check_report(&report).unwrap();
        let error = |old, new| check_report(&report.replace(old, new)).unwrap_err().to_string();
        assert!(error("Scan taken 10 passed 0", "Scan taken 8 passed 2").contains("MPI_Scan,"));
        assert!(error("Bcast taken 10", "Bcast taken 0").contains("took 0 calls of MPI_Bcast"));
        assert!(error("12 passed 0", "12 passed 1").contains("MPI_Barrier"));
        assert!(error("MPI_Gather ", "").contains("reported no MPI_Gather;"));
    }

    #[test]
    fn all_reduce_is_judged_apart_from_the_other_collectives() {
        let met = |all_reduce: f64, barrier: f64| {
            let mut results = results(&[(Role::Peer, &[]), (Role::Own, &[])]);
            results.cells = collective_cells();
            let plain = |cell: &BenchCase| match cell.work {
                "all_reduce" => vec![all_reduce],
                "barrier" => vec![barrier],
                _ => vec![1.0],
            };
            results.columns[PLAIN].times = results.cells.iter().map(plain).collect();
            results.columns[INTERPOSED].times = vec![vec![1.0]; results.cells.len()];
            check_collectives("MPI", &results).map(|it| it.met.unwrap())
        };
        assert_eq!(met(1.81, 0.94), [true, false]);
        assert_eq!(met(1.79, 0.95), [false, true]);
    }

    #[test]
    fn one_slow_turn_of_communicators_counts_in_full() {
        let met = |plain: &[f64], interposed: &[f64]| {
            let results = results(&[(Role::Peer, &[plain]), (Role::Own, &[interposed])]);
            check_communicators("MPI", &results).met
        };
        assert_eq!(met(&[1.0; 3], &[1.0, 1.0, 3.9]), Some(true));
        assert_eq!(met(&[1.0; 3], &[1.0, 1.0, 4.1]), Some(false));
        assert_eq!(met(&[], &[1.0; 3]), None);
    }
}
