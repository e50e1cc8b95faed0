//! Measured times, and the ratios between them.

use oxccl_perf::median;

use crate::cell::BenchCase;

pub(crate) struct Results {
    pub(crate) cells: Vec<BenchCase>,
    pub(crate) columns: Vec<LibraryTimes>,
    pub(crate) rounds: usize,
    /// Whether the ranks outnumbered the cores.
    pub(crate) oversubscribed: bool,
    pub(crate) dropped: Vec<Dropped>,
}

/// A peer that failed.
#[derive(Clone)]
pub(crate) struct Dropped {
    pub(crate) name: String,
    /// Where and why.
    pub(crate) cause: String,
}

/// One library's times.
pub(crate) struct LibraryTimes {
    pub(crate) name: String,
    pub(crate) role: Role,
    /// Microseconds a call, by cell and round. A peer may lack the last rounds of a cell, or all.
    pub(crate) times: Vec<Vec<f64>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Peer,
    /// Default oxccl, to which the targets apply.
    Own,
    /// A modified oxccl, which is compared with the first default column.
    Variant,
    /// Hand-written loops with no library.
    Floor,
}

/// A column's ratios, over the cells that have one.
#[derive(Debug, PartialEq)]
pub(crate) struct RatioSummary {
    pub(crate) geometric_mean: f64,
    pub(crate) lowest: f64,
    /// The index of the lowest cell.
    pub(crate) at: usize,
}

impl Results {
    pub(crate) fn with_role(&self, role: Role) -> impl Iterator<Item = &LibraryTimes> {
        self.columns.iter().filter(move |column| column.role == role)
    }

    /// For each cell, the speedup of `column` over the fastest peer.
    pub(crate) fn speedups(&self, column: &LibraryTimes) -> Vec<Option<f64>> {
        self.against(column, || self.with_role(Role::Peer))
    }

    /// For each cell, the speedup of `variant` over default oxccl.
    pub(crate) fn gains(&self, variant: &LibraryTimes) -> Vec<Option<f64>> {
        self.against(variant, || self.with_role(Role::Own).take(1))
    }

    /// For each cell, the time of `column` divided by the floor's.
    pub(crate) fn over_floor(&self, column: &LibraryTimes) -> Vec<Option<f64>> {
        let speeds = self.against(column, || self.with_role(Role::Floor));
        speeds.into_iter().map(|speed| speed.map(f64::recip)).collect()
    }

    fn against<'a, Baselines: Iterator<Item = &'a LibraryTimes>>(
        &self,
        column: &LibraryTimes,
        baselines: impl Fn() -> Baselines,
    ) -> Vec<Option<f64>> {
        let speedup = |cell: usize| {
            let ratio = |baseline: &LibraryTimes| {
                paired(&baseline.times[cell], &column.times[cell], |baseline, own| baseline / own)
            };
            baselines().filter_map(ratio).reduce(f64::min)
        };
        (0..column.times.len()).map(speedup).collect()
    }
}

/// The median over the rounds of `relate`, applied to the two times of the same round.
pub(crate) fn paired(a: &[f64], b: &[f64], relate: impl Fn(f64, f64) -> f64) -> Option<f64> {
    median(&a.iter().zip(b).map(|(&a, &b)| relate(a, b)).collect::<Vec<_>>())
}

impl RatioSummary {
    /// Like [`Self::of`], but only if every cell has a ratio: one without might be the lowest.
    pub(crate) fn of_all(ratios: &[Option<f64>]) -> Option<Self> {
        Self::of(ratios).filter(|_| ratios.iter().all(Option::is_some))
    }

    /// The mean and the lowest ratio in words, if the ratios are those of `cells`.
    pub(crate) fn describe(&self, cells: &[BenchCase]) -> String {
        let Self { geometric_mean, lowest, at } = *self;
        format!("mean {geometric_mean:.2}x; lowest {lowest:.2}x, at {}", cells[at])
    }

    pub(crate) fn of(ratios: &[Option<f64>]) -> Option<Self> {
        let known: Vec<_> = (0..ratios.len()).filter_map(|at| Some((ratios[at]?, at))).collect();
        let &(lowest, at) = known.iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
        let mean_log = known.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / known.len() as f64;
        Some(Self { geometric_mean: mean_log.exp(), lowest, at })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::options::SIZES;

    /// Columns of all-reduces at the first few of the usual sizes.
    pub(crate) fn results(columns: &[(Role, &[&[f64]])]) -> Results {
        let column = |&(role, times): &(Role, &[&[f64]])| LibraryTimes {
            name: if role == Role::Peer { "peer" } else { "oxccl" }.into(),
            role,
            times: times.iter().map(|turns| turns.to_vec()).collect(),
        };
        Results {
            cells: BenchCase::grid(&["all_reduce"], &SIZES[..columns[0].1.len()], 2),
            columns: columns.iter().map(column).collect(),
            rounds: 3,
            oversubscribed: false,
            dropped: Vec::new(),
        }
    }

    #[test]
    fn a_lead_pairs_rounds_and_is_over_the_best_peer_still_running() {
        // The machine slows tenfold during the second round.
        let results = results(&[
            (Role::Own, &[&[1.0, 1.0, 10.0], &[1.0; 3], &[1.0; 3]]),
            (Role::Peer, &[&[2.0, 20.0, 20.0], &[], &[]]),
            (Role::Peer, &[&[3.0, 3.0, 30.0], &[5.0; 3], &[]]),
        ]);
        assert_eq!(results.speedups(&results.columns[0]), [Some(2.0), Some(5.0), None]);
    }

    #[test]
    fn a_gain_is_over_the_first_own_column() {
        let results =
            results(&[(Role::Own, &[&[4.0]]), (Role::Own, &[&[1.0]]), (Role::Variant, &[&[2.0]])]);
        assert_eq!(results.gains(&results.columns[2]), [Some(2.0)]);
    }

    #[test]
    fn the_summary_leaves_out_cells_with_no_peer() {
        let summary = RatioSummary::of(&[Some(8.0), None, Some(0.5)]).unwrap();
        assert!((summary.geometric_mean - 2.0).abs() < 1e-12);
        assert_eq!((summary.lowest, summary.at), (0.5, 2));
        assert_eq!(RatioSummary::of(&[None]), None);
    }
}
