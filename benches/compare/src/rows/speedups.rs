//! The rows that compare oxccl with its peers, or with the link's rate.

use anyhow::{Result, ensure};
use oxccl_perf::median;

use super::both_apis;
use crate::{
    cell::{BenchCase, COLLECTIVES},
    isolation::on_cores,
    libraries::{Floor, HOST_LINK_BITS, Interposed, JobTransport, Library, MpiKind, Oxccl},
    options::SIZES,
    report::{Section, TargetResult, or_dash},
    results::{LibraryTimes, RatioSummary, Results, Role},
    runner::Runner,
};

/// A comparison with the MPI libraries, on 2 cores.
pub(super) struct PeerComparison {
    ranks: usize,
    transport: JobTransport,
    shared_buffers: bool,
    collectives: &'static [&'static str],
    sizes: &'static [usize],
    is_unaligned: bool,
    /// The targets for the ratios' geometric mean, and for the lowest.
    targets: Option<(f64, f64)>,
    /// How many of the first cells have a target for their time over the floor's, and that target.
    floor_target: Option<(usize, f64)>,
}

const PLAIN: PeerComparison = PeerComparison {
    ranks: 2,
    transport: JobTransport::Shm,
    shared_buffers: false,
    collectives: &["all_reduce"],
    sizes: SIZES,
    is_unaligned: false,
    targets: None,
    floor_target: None,
};
pub(super) const ALL_REDUCE: PeerComparison =
    PeerComparison { targets: Some((1.85, 1.3)), floor_target: Some((1, 1.5)), ..PLAIN };
pub(super) const SHARED: PeerComparison = PeerComparison {
    shared_buffers: true,
    sizes: &[64 << 10, 1 << 20, 16 << 20],
    floor_target: Some((3, 1.1)),
    ..PLAIN
};
pub(super) const OTHERS: PeerComparison =
    PeerComparison { collectives: COLLECTIVES.split_at(1).1, targets: Some((1.8, 1.1)), ..PLAIN };
/// Each size is an odd number of pairs of floats. Most are just past a size at which a protocol, a
/// slice or a chunk is full.
pub(super) const BETWEEN: PeerComparison = PeerComparison {
    collectives: COLLECTIVES,
    sizes: &[200, 4104, 20_008, 66_008, 270_008, 3_000_008, 9_000_008],
    is_unaligned: true,
    targets: Some((1.6, 1.1)),
    ..PLAIN
};
pub(super) const BF16: PeerComparison =
    PeerComparison { collectives: &["all_reduce_bf16"], targets: Some((1.0, 1.0)), ..PLAIN };
const CHANGING: PeerComparison = PeerComparison {
    collectives: &["alltoallv_changing"],
    sizes: SIZES.split_at(1).1,
    targets: Some((1.0, 1.0)),
    ..PLAIN
};
pub(super) const TCP: PeerComparison =
    PeerComparison { transport: JobTransport::Tcp, targets: Some((1.35, 1.05)), ..PLAIN };
pub(super) const CROWDED: PeerComparison =
    PeerComparison { ranks: 8, targets: Some((1.4, 1.0)), ..PLAIN };

impl PeerComparison {
    pub(super) fn measure(&self, runner: &Runner) -> Result<Section> {
        self.measure_columns(runner, both_apis(runner, self.shared_buffers))
    }

    /// Times these columns of oxccl beside the peers and the floor.
    fn measure_columns(&self, runner: &Runner, own: Vec<Library>) -> Result<Section> {
        let cells = BenchCase::grid(self.collectives, self.sizes, self.ranks).into_iter();
        let cells: Vec<_> =
            cells.map(|it| if self.is_unaligned { it.unaligned() } else { it }).collect();
        let job_shape = (self.ranks, self.transport);
        let mut libraries = [runner.options.peers()?, own].concat();
        libraries.extend(Floor::of(job_shape, &cells, self.shared_buffers).map(Library::Floor));
        let results = on_cores(2, || runner.compare(libraries, job_shape, cells))?;

        let speedups: Vec<_> =
            results.with_role(Role::Own).map(|own| results.speedups(own)).collect();
        let lowest = |(at, cell): (usize, &BenchCase)| {
            (cell.size(), speedups.iter().filter_map(|speedups| speedups[at]).reduce(f64::min))
        };
        let mut section = Section::of(&results);
        section.missing_peers.extend(runner.options.peers_left_out());
        let columns = results.with_role(Role::Own).chain(results.with_role(Role::Floor));
        let near_floor =
            results.with_role(Role::Own).filter_map(|own| self.check_floor(&results, own));
        Ok(Section {
            target_results: columns
                .map(|it| self.check_target(&results, it))
                .chain(near_floor)
                .collect(),
            speedups: results.cells.iter().enumerate().map(lowest).collect(),
            ..section
        })
    }

    /// The floor is held to the same target, which shows whether the machine allows that.
    fn check_target(&self, results: &Results, column: &LibraryTimes) -> TargetResult {
        let summary = RatioSummary::of_all(&results.speedups(column));
        let describe = |summary: &RatioSummary| summary.describe(&results.cells);
        let is_met = |(it, (mean, least)): (RatioSummary, (f64, f64))| {
            it.geometric_mean >= mean && it.lowest >= least
        };
        TargetResult {
            subject: column.name.clone(),
            figure: summary.as_ref().map_or("a cell has no peer".into(), describe),
            target: or_dash(self.targets.map(|(mean, least)| format!("{mean:.2}x; {least:.2}x"))),
            met: summary.zip(self.targets).map(is_met),
        }
    }

    fn check_floor(&self, results: &Results, own: &LibraryTimes) -> Option<TargetResult> {
        let (cells, most) = self.floor_target?;
        let multiples: Vec<_> =
            results.over_floor(own).into_iter().take(cells).collect::<Option<_>>()?;
        let describe =
            |(multiple, cell): (&f64, &BenchCase)| format!("{multiple:.2} at {}", cell.size());
        let figures = Vec::from_iter(multiples.iter().zip(&results.cells).map(describe));
        Some(TargetResult {
            subject: own.name.clone(),
            figure: format!("time over the floor's: {}", figures.join(", ")),
            target: format!("at most {most:.2}"),
            met: Some(multiples.iter().all(|&multiple| multiple <= most)),
        })
    }
}

/// NCCL's API has no uneven all-to-all, so the C column is an MPI program under the interposer.
pub(super) fn changing(runner: &Runner) -> Result<Section> {
    let rust = Oxccl::default();
    let mut own = Vec::from_iter(
        [rust.clone()].into_iter().chain(runner.options.variants(&rust)).map(Library::Oxccl),
    );
    let interposed = |mpi| Library::Interposed(Interposed { mpi, reports: false });
    own.extend(runner.options.peers_among(&[MpiKind::Openmpi])?.into_iter().map(interposed));
    CHANGING.measure_columns(runner, own)
}

pub(super) fn hosts(runner: &Runner) -> Result<Section> {
    const HOSTS: usize = 4;
    const TARGET: f64 = 0.9;
    let cells = BenchCase::grid(&["all_reduce"], &[16 << 20], HOSTS);
    let results = runner.compare(both_apis(runner, false), (HOSTS, JobTransport::Hosts), cells)?;
    let share_of = |own: &LibraryTimes| {
        let time = median(&own.times[0])?;
        Some(bus_bits(results.cells[0].bytes(), HOSTS, time) / HOST_LINK_BITS)
    };
    let is_possible = results.columns.iter().filter_map(share_of).all(|share| share <= 1.0);
    ensure!(is_possible, "the data moved faster than the links can, so it did not cross them");
    let check_target = |own: &LibraryTimes| {
        let share = share_of(own);
        let describe = |share: f64| format!("bus bandwidth at {:.1}% of the link", 100.0 * share);
        TargetResult {
            subject: own.name.clone(),
            figure: or_dash(share.map(describe)),
            target: format!("{:.0}%", 100.0 * TARGET),
            met: share.map(|share| share >= TARGET),
        }
    };
    let target_results = results.with_role(Role::Own).map(check_target).collect();
    Ok(Section { target_results, ..Section::of(&results) })
}

/// The bits per second that each rank must at least send to all-reduce `bytes` in that time.
fn bus_bits(bytes: usize, ranks: usize, microseconds: f64) -> f64 {
    8e6 * (2 * (ranks - 1) * bytes) as f64 / ranks as f64 / microseconds
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::results;

    #[test]
    fn a_row_is_met_by_its_mean_and_its_lowest_cell_together() {
        let met = |peer: &[&[f64]]| {
            let results = results(&[(Role::Own, &[&[1.0], &[1.0]]), (Role::Peer, peer)]);
            ALL_REDUCE.check_target(&results, &results.columns[0]).met
        };
        assert_eq!(met(&[&[1.3], &[2.7]]), Some(true));
        assert_eq!(met(&[&[1.3], &[2.6]]), Some(false));
        assert_eq!(met(&[&[1.29], &[9.0]]), Some(false));
        assert_eq!(met(&[&[9.0], &[]]), None);
    }

    #[test]
    fn only_the_first_cells_are_held_to_the_floor() {
        let met = |own: &[&[f64]]| {
            let results = results(&[(Role::Own, own), (Role::Floor, &[&[2.0], &[2.0]])]);
            ALL_REDUCE.check_floor(&results, &results.columns[0]).unwrap().met
        };
        assert_eq!(met(&[&[2.9], &[9.0]]), Some(true));
        assert_eq!(met(&[&[3.1], &[2.0]]), Some(false));
    }

    #[test]
    fn each_of_four_ranks_sends_the_buffer_one_and_a_half_times() {
        assert_eq!(bus_bits(1_000_000, 4, 12_000.0), 1e9);
    }
}
