//! The rows that compare oxccl with its peers, or with the link's rate.

use anyhow::{Result, ensure};
use oxccl_perf::median;

use super::both_apis;
use crate::{
    cell::{BenchCase, COLLECTIVES},
    isolation::on_cores,
    libraries::{HOST_LINK_BITS, JobTransport},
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
    /// The targets for the ratios' geometric mean, and for the lowest.
    targets: (f64, f64),
}

pub(super) const ALL_REDUCE: PeerComparison = PeerComparison {
    ranks: 2,
    transport: JobTransport::Shm,
    shared_buffers: false,
    collectives: &["all_reduce"],
    sizes: SIZES,
    targets: (1.4, 1.0),
};
pub(super) const SHARED: PeerComparison = PeerComparison {
    shared_buffers: true,
    sizes: &[64 << 10, 1 << 20, 16 << 20],
    targets: (2.2, 1.8),
    ..ALL_REDUCE
};
pub(super) const OTHERS: PeerComparison =
    PeerComparison { collectives: COLLECTIVES.split_at(1).1, targets: (1.2, 0.9), ..ALL_REDUCE };
pub(super) const TCP: PeerComparison =
    PeerComparison { transport: JobTransport::Tcp, targets: (1.2, 0.95), ..ALL_REDUCE };
pub(super) const CROWDED: PeerComparison =
    PeerComparison { ranks: 8, targets: (1.3, 1.0), ..ALL_REDUCE };

impl PeerComparison {
    pub(super) fn measure(&self, runner: &Runner) -> Result<Section> {
        let libraries = [runner.options.peers()?, both_apis(runner, self.shared_buffers)].concat();
        let cells = BenchCase::grid(self.collectives, self.sizes, self.ranks);
        let results =
            on_cores(2, || runner.compare(libraries, (self.ranks, self.transport), cells))?;

        let speedups: Vec<_> =
            results.with_role(Role::Own).map(|own| results.speedups(own)).collect();
        let lowest = |(at, cell): (usize, &BenchCase)| {
            (cell.size(), speedups.iter().filter_map(|speedups| speedups[at]).reduce(f64::min))
        };
        let mut section = Section::of(&results);
        section.missing_peers.extend(runner.options.peers_left_out());
        Ok(Section {
            target_results: results
                .with_role(Role::Own)
                .map(|own| self.check_target(&results, own))
                .collect(),
            speedups: results.cells.iter().enumerate().map(lowest).collect(),
            ..section
        })
    }

    fn check_target(&self, results: &Results, own: &LibraryTimes) -> TargetResult {
        let speedups = results.speedups(own);
        let (mean, least) = self.targets;
        let summary = RatioSummary::of_all(&speedups);
        let describe = |summary: &RatioSummary| summary.describe(&results.cells);
        TargetResult {
            subject: own.name.clone(),
            figure: summary.as_ref().map_or("a cell has no peer".into(), describe),
            target: format!("{mean:.2}x; {least:.2}x"),
            met: summary.map(|it| it.geometric_mean >= mean && it.lowest >= least),
        }
    }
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
        assert_eq!(met(&[&[1.0], &[2.0]]), Some(true));
        assert_eq!(met(&[&[1.0], &[1.9]]), Some(false));
        assert_eq!(met(&[&[0.99], &[9.0]]), Some(false));
        assert_eq!(met(&[&[9.0], &[]]), None);
    }

    #[test]
    fn each_of_four_ranks_sends_the_buffer_one_and_a_half_times() {
        assert_eq!(bus_bits(1_000_000, 4, 12_000.0), 1e9);
    }
}
