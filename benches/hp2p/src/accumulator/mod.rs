//! Accumulates the rounds of a run, in memory that does not grow with the number of rounds.

mod reporting;

use std::time::{Duration, Instant};

use oxccl_log::printable;

use crate::{
    options::RunSettings,
    report::{MEBIBYTE, RankLabel, RoundRecord, Triangle},
    round::Sample,
    statistics::{Moments, Reservoir, percentile},
};

/// How many rounds the report's charts show.
const ROUNDS_KEPT: usize = 5000;
/// How many samples are kept for the percentiles of one kind, and of all pairs together.
const KIND_SAMPLES: usize = 1 << 16;
const PAIR_SAMPLES: usize = 1 << 23;

pub(crate) struct Accumulator {
    settings: RunSettings,
    ranks: Vec<RankLabel>,
    started: (Instant, String),
    pairs: Triangle<Pair>,
    kinds: Vec<Kind>,
    rounds: Reservoir<RoundRecord>,
    bisection: Moments<()>,
    random: fastrand::Rng,
}

/// Times in seconds: of an exchange in each round, and of each ping.
#[derive(Clone, Default)]
struct Times {
    exchanges: Reservoir<f32>,
    latencies: Reservoir<f32>,
}

#[derive(Clone, Default)]
struct Pair {
    /// The kind of the pair's latest round.
    kind: usize,
    total_seconds: f64,
    wrong_messages: u64,
    times: Times,
}

struct Kind {
    /// The transport, and whether the ranks share a host.
    key: (String, bool),
    seconds: Moments<()>,
    times: Times,
}

/// The result of one pair in one round.
pub(crate) struct PairExchange {
    pub(crate) ranks: [usize; 2],
    pub(crate) seconds: f64,
    /// The mean time of the earlier exchanges of the same kind.
    pub(crate) usual: Option<f64>,
}

impl Times {
    fn add(
        &mut self,
        seconds: f64,
        ends: [&Sample; 2],
        capacity: usize,
        random: &mut fastrand::Rng,
    ) {
        self.exchanges.offer(seconds as f32, capacity, random);
        for latency in ends.iter().flat_map(|end| end.latencies) {
            self.latencies.offer(latency, capacity, random);
        }
    }

    /// The median and the tail of the bandwidth, and those of the latency.
    fn figures(&mut self, mebibytes: f64) -> [f64; 4] {
        let of = |sorted: &[f32]| [50, 99].map(|percent| f64::from(percentile(sorted, percent)));
        let exchange = of(self.exchanges.sorted());
        let latency = of(self.latencies.sorted());
        [mebibytes / exchange[0], mebibytes / exchange[1], latency[0] * 1e6, latency[1] * 1e6]
    }
}

impl Pair {
    fn rounds(&self) -> u64 {
        self.times.exchanges.offered()
    }

    fn mean_seconds(&self) -> Option<f64> {
        (self.rounds() > 0).then(|| self.total_seconds / self.rounds() as f64)
    }
}

impl Kind {
    fn name(&self) -> String {
        let (transport, is_local) = &self.key;
        format!("{} {} hosts", printable(transport), if *is_local { "within" } else { "between" })
    }
}

impl Accumulator {
    pub(crate) fn new(settings: RunSettings, ranks: Vec<RankLabel>) -> Self {
        let now = chrono::Local::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
        Self {
            settings,
            pairs: (0..ranks.len()).map(|row| vec![Pair::default(); row]).collect(),
            ranks,
            started: (Instant::now(), now),
            kinds: Vec::new(),
            rounds: Reservoir::default(),
            bisection: Moments::default(),
            random: fastrand::Rng::with_seed(0),
        }
    }

    pub(crate) fn settings(&self) -> &RunSettings {
        &self.settings
    }

    pub(crate) fn ranks(&self) -> &[RankLabel] {
        &self.ranks
    }

    pub(crate) fn rounds(&self) -> u64 {
        self.rounds.offered()
    }

    fn mebibytes(&self) -> f64 {
        self.settings.message_bytes as f64 / MEBIBYTE
    }

    fn pair_count(&self) -> usize {
        self.ranks.len() * (self.ranks.len() - 1) / 2
    }

    fn labels(&self, ranks: [usize; 2]) -> [String; 2] {
        ranks.map(|rank| self.ranks[rank].label.clone())
    }

    /// Adds every rank's sample of a round. `spent` is laid out as [`RoundRecord::seconds`].
    pub(crate) fn add(&mut self, samples: &[Sample], spent: [Duration; 3]) -> Vec<PairExchange> {
        let pairs = samples.iter().enumerate().map(|(rank, own)| [own.peer as usize, rank]);
        let exchanges: Vec<_> = pairs
            .filter(|[peer, rank]| peer < rank)
            .map(|ranks| self.add_pair(ranks, ranks.map(|rank| &samples[rank])))
            .collect();
        let bandwidths = exchanges.iter().map(|exchange| self.mebibytes() / exchange.seconds);
        let bisection = bandwidths.reduce(|sum, bandwidth| sum + bandwidth);
        bisection.inspect(|&sum| self.bisection.add(sum, ()));
        let round = RoundRecord {
            number: self.rounds() + 1,
            bisection: bisection.map(|sum| sum as f32),
            seconds: spent.map(|time| time.as_secs_f32()),
        };
        self.rounds.offer(round, ROUNDS_KEPT, &mut self.random);
        exchanges
    }

    fn add_pair(&mut self, ranks @ [a, b]: [usize; 2], ends: [&Sample; 2]) -> PairExchange {
        let seconds = f64::from(ends[0].seconds + ends[1].seconds) / 2.0;
        let transport = String::from_utf8_lossy(&ends[0].transport).trim_end_matches('\0').into();
        let key = (transport, self.ranks[a].host == self.ranks[b].host);
        let index = self.kinds.iter().position(|kind| kind.key == key).unwrap_or_else(|| {
            self.kinds.push(Kind { key, seconds: Moments::default(), times: Times::default() });
            self.kinds.len() - 1
        });
        let capacity = (PAIR_SAMPLES / self.pair_count()).clamp(16, 4096);
        let kind = &mut self.kinds[index];
        let pair = &mut self.pairs[b][a];
        let usual = kind.seconds.mean();
        kind.seconds.add(seconds, ());
        kind.times.add(seconds, ends, KIND_SAMPLES, &mut self.random);
        pair.kind = index;
        pair.total_seconds += seconds;
        pair.wrong_messages += ends.map(|end| u64::from(end.wrong_messages)).iter().sum::<u64>();
        pair.times.add(seconds, ends, capacity, &mut self.random);
        PairExchange { ranks, seconds, usual }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::Hp2pOptions;
    use crate::pairing::Pairing;
    use crate::report::Statistics;
    use crate::report::{Ending, Hp2pReport, RunState};

    /// The report of ranks on `hosts` that exchange 1 MiB, at the `bandwidth` given for each pair.
    pub(crate) fn simulate(
        hosts: &[&str],
        (pairing, rounds): (Pairing, u64),
        mut bandwidth: impl FnMut([usize; 2]) -> f32,
    ) -> Hp2pReport {
        let settings = RunSettings { pairing, rounds, ..Hp2pOptions::default().settings };
        let mut accumulator = Accumulator::new(settings, RankLabel::all(hosts, false));
        for round in 0..rounds {
            let mut samples = vec![Sample::zeroed(); hosts.len()];
            for rank in 0..hosts.len() {
                let peer = pairing.peer(0, round, rank, hosts.len());
                samples[rank].peer = peer as u32;
                if peer < rank {
                    let seconds = 1.0 / bandwidth([peer, rank]);
                    for end in [peer, rank] {
                        samples[end].set_transport(if hosts[peer] == hosts[rank] {
                            "shm"
                        } else {
                            "socket"
                        });
                        (samples[end].seconds, samples[end].latencies) =
                            (seconds, [seconds / 64.0; _]);
                    }
                }
            }
            accumulator.add(&samples, [Duration::ZERO; 3]);
        }
        accumulator.report(Ending { state: RunState::Finished, cause: None })
    }

    #[test]
    fn an_exchange_is_held_against_the_earlier_ones_of_its_kind() {
        let mut accumulator =
            Accumulator::new(Hp2pOptions::default().settings, RankLabel::all(&["a", "a"], false));
        let rounds = [("shm", 1.0), ("shm", 3.0), ("socket", 9.0), ("shm", 8.0), ("socket", 1.0)];
        let usual = rounds.map(|(transport, seconds)| {
            let mut samples = [1, 0].map(|peer| Sample { peer, seconds, ..Sample::zeroed() });
            samples.iter_mut().for_each(|sample| sample.set_transport(transport));
            accumulator.add(&samples, [Duration::ZERO; 3])[0].usual
        });
        assert_eq!(usual, [None, Some(1.0), None, Some(2.0), Some(9.0)]);
    }

    #[test]
    fn the_statistics_follow_the_formulas_of_hp2p() {
        // Rounds of 1 + 2 and of 4 + 2 MiB/s. The fifth rank sits out, and the sums stay finite.
        let mut bandwidths = [1.0, 2.0, 4.0, 2.0].into_iter();
        let hosts = ["a", "b", "c", "d", "e"];
        let report = simulate(&hosts, (Pairing::Bisection, 2), |_| bandwidths.next().unwrap());
        let Statistics { bandwidth, exchange_time, bisection, efficiency, .. } =
            report.statistics.unwrap();
        assert_eq!((bandwidth.min, bandwidth.max, bandwidth.mean), (1.6, 2.0, 1.8));
        assert_eq!(bandwidth.pairs.unwrap(), [["a", "c"], ["b", "d"]]);
        assert_eq!((exchange_time.max, exchange_time.deviation), (625_000.0, 62_500.0));
        assert_eq!((bisection.min, bisection.max, bisection.mean), (3.0, 6.0, 4.5));
        assert_eq!(efficiency, [93.75, 150.0, 125.0]);

        assert_eq!(report.pairs.rounds[2], [2, 0]);
        assert_eq!(report.pairs.bandwidth[2], [Some(1.6), None]);
        assert_eq!(report.pairs.bandwidth_tail[2], [Some(1.0), None]);
        assert_eq!(report.pairs.latency_tail[2], [Some(15_625.0), None]);
        assert_eq!(report.verdict.unmeasured_pairs, 8);
    }

    #[test]
    fn a_round_with_no_pair_has_no_bisection() {
        let report = simulate(&["a", "b"], (Pairing::Shift, 2), |_| 4.0);
        assert_eq!(
            Vec::from_iter(report.rounds.iter().map(|round| round.bisection)),
            [Some(4.0), None]
        );
        assert_eq!(report.statistics.unwrap().bisection.min, 4.0);
    }

    #[test]
    fn a_long_run_is_charted_by_a_sample_of_its_rounds() {
        let report = simulate(&["a", "b"], (Pairing::All, 20_000), |_| 4.0);
        assert_eq!((report.rounds.len(), report.pairs.rounds[1][0]), (ROUNDS_KEPT, 20_000));
        assert!(report.rounds.is_sorted_by_key(|round| round.number));
        assert!(report.rounds[ROUNDS_KEPT - 1].number > 19_000);
    }
}
