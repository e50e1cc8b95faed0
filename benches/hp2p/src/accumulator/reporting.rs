//! Turns the accumulated measurements into a report.

use super::{Accumulator, Kind, Pair};
use crate::outliers::{self, PairTimes};
use crate::report::{
    self, Ending, FORMAT, Findings, Hp2pReport, Pairs, Statistics, Triangle, VERSION,
};
use crate::statistics::Moments;

/// Each pair that has run at least once, with its ranks.
fn measured(pairs: &mut Triangle<Pair>) -> impl Iterator<Item = ([usize; 2], &mut Pair)> {
    let rows = pairs.iter_mut().enumerate();
    let all =
        rows.flat_map(|(b, row)| row.iter_mut().enumerate().map(move |(a, pair)| ([a, b], pair)));
    all.filter(|(_, pair)| pair.rounds() > 0)
}

fn map<T, U>(triangle: &Triangle<T>, each: impl Fn(&T) -> U) -> Triangle<U> {
    triangle.iter().map(|row| row.iter().map(&each).collect()).collect()
}

impl Accumulator {
    pub(crate) fn report(&mut self, ending: Ending) -> Hp2pReport {
        self.rounds.kept().sort_unstable_by_key(|round| round.number);
        let pairs = self.pairs();
        Hp2pReport {
            format: FORMAT.into(),
            version: VERSION,
            started: self.started.1.clone(),
            seconds: self.started.0.elapsed().as_secs_f64(),
            settings: self.settings.clone(),
            rounds_done: self.rounds(),
            ending,
            verdict: self.verdict(),
            kinds: self.kinds(),
            statistics: self.statistics(&pairs),
            ranks: self.ranks.clone(),
            pairs,
            rounds: self.rounds.kept().to_vec(),
        }
    }

    fn pairs(&mut self) -> Pairs {
        let mebibytes = self.mebibytes();
        let mut figures = map(&self.pairs, |_| None);
        for ([a, b], pair) in measured(&mut self.pairs) {
            figures[b][a] = Some(pair.times.figures(mebibytes).map(|figure| figure as f32));
        }
        let [bandwidth_tail, latency, latency_tail] =
            [1, 2, 3].map(|index| map(&figures, |figures| figures.map(|all| all[index])));
        Pairs {
            rounds: map(&self.pairs, Pair::rounds),
            kind: map(&self.pairs, |pair| pair.mean_seconds().map(|_| pair.kind)),
            bandwidth: map(&self.pairs, |pair| Some((mebibytes / pair.mean_seconds()?) as f32)),
            bandwidth_tail,
            latency,
            latency_tail,
        }
    }

    fn kinds(&mut self) -> Vec<report::Kind> {
        let mebibytes = self.mebibytes();
        let mut counts = vec![0; self.kinds.len()];
        measured(&mut self.pairs).for_each(|(_, pair)| counts[pair.kind] += 1);
        let describe = |(kind, pairs): (&mut Kind, usize)| {
            let [bandwidth, bandwidth_tail, latency, latency_tail] = kind.times.figures(mebibytes);
            report::Kind {
                name: kind.name(),
                pairs,
                bandwidth,
                bandwidth_tail,
                latency,
                latency_tail,
            }
        };
        self.kinds.iter_mut().zip(counts).map(describe).collect()
    }

    fn statistics(&mut self, pairs: &Pairs) -> Option<Statistics> {
        let mebibytes = self.mebibytes();
        let mut moments = <[Moments<[usize; 2]>; 3]>::default();
        for (ranks @ [a, b], pair) in measured(&mut self.pairs) {
            let seconds = pair.mean_seconds()?;
            let figures = [mebibytes / seconds, seconds * 1e6, pairs.latency[b][a]?.into()];
            moments
                .iter_mut()
                .zip(figures)
                .for_each(|(moments, figure)| moments.add(figure, ranks));
        }
        let [bandwidth, exchange_time, latency] =
            moments.map(|moments| moments.spread(|at| Some(at.map(|ranks| self.labels(ranks)))));
        let bandwidth = bandwidth?;
        let bisection = self.bisection.spread(|_| None)?;
        let efficiency = [
            (bisection.min, bandwidth.min),
            (bisection.max, bandwidth.max),
            (bisection.mean, bandwidth.mean),
        ]
        .map(|(all, one)| 100.0 * all / ((self.ranks.len() / 2) as f64 * one));
        Some(Statistics {
            bandwidth,
            exchange_time: exchange_time?,
            latency: latency?,
            bisection,
            efficiency,
        })
    }

    fn verdict(&mut self) -> Findings {
        let mut verdict = Findings { unmeasured_pairs: self.pair_count(), ..Findings::default() };
        let mebibytes = self.mebibytes();
        let mut by_kind = vec![Vec::new(); self.kinds.len()];
        for (ranks, pair) in measured(&mut self.pairs) {
            verdict.unmeasured_pairs -= 1;
            verdict.wrong_messages += pair.wrong_messages;
            if pair.wrong_messages > 0 && verdict.wrong_pairs.len() < Findings::LISTED {
                verdict.wrong_pairs.push(ranks.map(|rank| self.ranks[rank].label.clone()));
            }
            by_kind[pair.kind].push(PairTimes { ranks, seconds: pair.times.exchanges.sorted() });
        }
        let outlier_test =
            outliers::OutlierTest::new(&self.ranks, mebibytes, self.settings.tolerance);
        for (kind, pair_times) in self.kinds.iter().zip(by_kind) {
            outlier_test.find_outliers(&kind.name(), pair_times, &mut verdict);
        }
        verdict
            .outliers
            .sort_by(|a, b| (a.bandwidth / a.expected).total_cmp(&(b.bandwidth / b.expected)));
        verdict.outlier_count = verdict.outliers.len();
        verdict.outliers.truncate(Findings::LISTED);
        verdict
    }
}
