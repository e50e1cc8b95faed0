//! Decides which hosts, ranks and links are slow.
//!
//! A *candidate* is a host, a rank or a link, with the pairs of one kind that involve it. A
//! candidate is an outlier if it passes two tests:
//!
//! 1. Most of its pairs are slower than the median of the other pairs, by more than the tolerance.
//! 2. Its rounds are slow significantly more often than the other pairs' rounds.
//!
//! The second test assumes nothing about the distribution of the noise, so a busy machine needs
//! more rounds but raises no false alarm. Candidates with a wider [`Scope`] are tested first, and
//! an outlier's pairs are not counted against any later candidate.

use std::collections::HashMap;
use std::f64::consts::TAU;

use crate::report::{Findings, Outlier, RankLabel, Subject};
use crate::statistics::percentile;

/// The accepted probability that noise makes any candidate of one scope an outlier.
const FALSE_ALARM: f64 = 1e-4;

/// The measurements of one pair.
#[derive(Clone)]
pub(crate) struct PairTimes<'a> {
    pub(crate) ranks: [usize; 2],
    /// The time of an exchange in its rounds, sorted.
    pub(crate) seconds: &'a [f32],
}

impl PairTimes<'_> {
    fn median(&self) -> f32 {
        percentile(self.seconds, 50)
    }
}

/// What a candidate is, from the widest to the narrowest.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Host,
    Rank,
    TwoHosts,
    TwoRanks,
}

pub(crate) struct OutlierTest<'a> {
    ranks: &'a [RankLabel],
    /// For each rank, the first rank on its host.
    hosts: Vec<usize>,
    mebibytes: f64,
    /// A time counts as slow if it exceeds the usual time by this factor.
    slowdown_limit: f32,
}

/// The pairs of one kind that no outlier explains yet, fastest first, and the sorted times of all
/// their rounds.
struct RemainingPairs<'a> {
    pairs: Vec<PairTimes<'a>>,
    rounds: Vec<f32>,
}

impl<'a> RemainingPairs<'a> {
    fn new(mut pairs: Vec<PairTimes<'a>>) -> Self {
        // The bits of positive numbers sort as the numbers do.
        pairs.sort_by_cached_key(|pair| pair.median().to_bits());
        let mut rounds: Vec<f32> = pairs.iter().flat_map(|pair| pair.seconds).copied().collect();
        rounds.sort_unstable_by_key(|seconds| seconds.to_bits());
        Self { pairs, rounds }
    }

    /// The median time of the pairs outside `group`, whose indices are ascending.
    fn median_without(&self, group: &[usize]) -> Option<f32> {
        let middle = (self.pairs.len() - group.len()).checked_sub(1)? / 2;
        let place =
            group.iter().fold(middle, |place, &skipped| place + usize::from(skipped <= place));
        Some(self.pairs[place].median())
    }

    /// Fisher's exact test: the probability that `group` would have this many rounds slower than
    /// `threshold` if the slow rounds were distributed at random.
    fn p_value(&self, group: &[usize], threshold: f32) -> f64 {
        let count = |sorted: &[f32]| {
            (sorted.len(), sorted.len() - sorted.partition_point(|&time| time <= threshold))
        };
        let own = group.iter().map(|&place| count(self.pairs[place].seconds));
        let (rounds, slow) = own.fold((0, 0), |sum, next| (sum.0 + next.0, sum.1 + next.1));
        let (all, all_slow) = count(&self.rounds);
        let exactly = |slow| {
            let ways = log_choose(all_slow, slow) + log_choose(all - all_slow, rounds - slow);
            (ways - log_choose(all, rounds)).exp()
        };
        (slow..=rounds.min(all_slow)).map(exactly).sum()
    }
}

/// The logarithm of the binomial coefficient, by Stirling's series.
fn log_choose(all: usize, some: usize) -> f64 {
    let log_factorial = |count: usize| match count as f64 {
        0.0 => 0.0,
        n => n * n.ln() - n + (TAU * n).ln() / 2.0 + 1.0 / (12.0 * n),
    };
    log_factorial(all) - log_factorial(some) - log_factorial(all - some)
}

impl<'a> OutlierTest<'a> {
    pub(crate) fn new(ranks: &'a [RankLabel], mebibytes: f64, tolerance: f64) -> Self {
        let mut firsts = HashMap::new();
        let hosts =
            ranks.iter().enumerate().map(|(rank, it)| *firsts.entry(&it.host).or_insert(rank));
        Self {
            ranks,
            hosts: hosts.collect(),
            mebibytes,
            slowdown_limit: (100.0 / (100.0 - tolerance)) as f32,
        }
    }

    /// Adds the outliers among the `pairs` of one kind to `verdict`.
    pub(crate) fn find_outliers(&self, kind: &str, pairs: Vec<PairTimes>, verdict: &mut Findings) {
        let mut remaining = RemainingPairs::new(pairs);
        for scope in [Scope::Host, Scope::Rank, Scope::TwoHosts, Scope::TwoRanks] {
            let candidates = self.candidates(scope, &remaining);
            let groups = || candidates.chunk_by(|a, b| a.0 == b.0);

            // The Bonferroni correction: divide the false alarm rate among the candidates.
            let significance = FALSE_ALARM / groups().count() as f64;
            let mut is_explained = vec![false; remaining.pairs.len()];
            for candidates in groups() {
                let group = Vec::from_iter(candidates.iter().map(|candidate| candidate.1));
                let Some(usual) = remaining.median_without(&group) else { continue };
                let threshold = usual * self.slowdown_limit;
                let median = |at: usize| remaining.pairs[group[at]].median();
                // Test 1: three quarters of the candidate's pairs must be slow.
                if median(group.len() / 4) <= threshold
                    || !self.is_distinguishable(scope, &remaining, &group)
                {
                    continue;
                }

                // Test 2: the slowness must be significant.
                if remaining.p_value(&group, threshold) > significance {
                    verdict.doubtful_pairs += usize::from(scope == Scope::TwoRanks);
                    continue;
                }
                let (subject, names) = self.name(scope, candidates[0].0);
                let [bandwidth, expected] =
                    [median(group.len() / 2), usual].map(|time| self.mebibytes / f64::from(time));
                let kind = kind.into();
                let pairs = group.len();
                verdict.outliers.push(Outlier { subject, names, kind, pairs, bandwidth, expected });
                group.iter().for_each(|&place| is_explained[place] = true);
            }

            // Remove the pairs that this scope's outliers explain.
            if is_explained.contains(&true) {
                let rest = remaining.pairs.into_iter().zip(is_explained).filter(|pair| !pair.1);
                remaining = RemainingPairs::new(rest.map(|pair| pair.0).collect());
            }
        }
    }

    /// Lists `(candidate, pair index)` for every candidate of `scope`, sorted by candidate.
    fn candidates(&self, scope: Scope, remaining: &RemainingPairs) -> Vec<([usize; 2], usize)> {
        let mut candidates = Vec::new();
        for (place, &PairTimes { ranks, .. }) in remaining.pairs.iter().enumerate() {
            let hosts @ [a, b] = ranks.map(|rank| self.hosts[rank]);
            match scope {
                Scope::Host => candidates.extend(hosts.map(|host| ([host; 2], place))),
                Scope::Rank => candidates.extend(ranks.map(|rank| ([rank; 2], place))),
                Scope::TwoHosts if a == b => {}
                Scope::TwoHosts => candidates.push(([a.min(b), a.max(b)], place)),
                Scope::TwoRanks => candidates.push((ranks, place)),
            }
        }
        candidates.sort_unstable();
        candidates.dedup();
        candidates
    }

    /// Whether `group` distinguishes its candidate from a narrower one. If a host was paired with
    /// only one other host, the link between them could be at fault instead. The same holds for a
    /// rank.
    fn is_distinguishable(
        &self,
        scope: Scope,
        remaining: &RemainingPairs,
        group: &[usize],
    ) -> bool {
        let hosts = |&place: &usize| remaining.pairs[place].ranks.map(|rank| self.hosts[rank]);
        let first = hosts(&group[0]);
        match scope {
            Scope::Host => {
                first[0] == first[1]
                    || group.iter().flat_map(hosts).any(|host| !first.contains(&host))
            }
            Scope::Rank => group.len() > 1,
            Scope::TwoHosts | Scope::TwoRanks => true,
        }
    }

    fn name(&self, scope: Scope, ends: [usize; 2]) -> (Subject, Vec<String>) {
        let hosts = ends.map(|rank| self.ranks[rank].host.clone());
        let labels = ends.map(|rank| self.ranks[rank].label.clone());
        match scope {
            Scope::Host => (Subject::Host, hosts[..1].into()),
            Scope::Rank => (Subject::Rank, labels[..1].into()),
            Scope::TwoHosts => (Subject::Link, hosts.into()),
            Scope::TwoRanks => (Subject::Link, labels.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::accumulator::tests::simulate;
    use crate::pairing::Pairing::{self, All, Bisection, Random};

    /// The outliers among ranks on the hosts with these one-letter names, where pairs get a `share`
    /// of 1000 MiB/s between hosts, or of 9000 within one.
    fn outliers(
        hosts: &str,
        run: (Pairing, u64),
        mut share: impl FnMut([usize; 2]) -> f32,
    ) -> Vec<String> {
        let hosts = Vec::from_iter(hosts.matches(char::is_alphabetic));
        let full = |[a, b]: [usize; 2]| if hosts[a] == hosts[b] { 9000.0 } else { 1000.0 };
        let report = simulate(&hosts, run, |pair| full(pair) * share(pair));
        let outliers = report.verdict.outliers.iter();
        outliers.map(|it| format!("{:?} {}", it.subject, it.names.join(" "))).collect()
    }

    fn slow_if(is_slow: impl Fn([usize; 2]) -> bool) -> impl Fn([usize; 2]) -> f32 {
        move |pair| if is_slow(pair) { 0.5 } else { 1.0 }
    }

    #[test]
    fn a_slow_host_is_one_finding_that_says_by_how_much() {
        let hosts = ["a", "b", "c", "d", "e", "f", "g", "h"];
        let report = simulate(&hosts, (All, 7), |pair| if pair.contains(&3) { 2.0 } else { 8.0 });
        let [outlier] = &report.verdict.outliers[..] else { panic!("{:?}", report.verdict) };
        assert_eq!((&*outlier.names[0], outlier.pairs), ("d", 7));
        assert_eq!((outlier.bandwidth, outlier.expected), (2.0, 8.0));
        assert_eq!(outliers("abc", (All, 30), slow_if(|pair| pair.contains(&0))), ["Host a"]);
    }

    #[test]
    fn several_faults_are_told_apart_with_the_worst_first() {
        let share = |pair: [usize; 2]| match pair {
            [2, 4] => 0.1,
            [_, 7] => 0.3,
            [0, _] => 0.5,
            _ => 1.0,
        };
        assert_eq!(outliers("abcdefgh", (Random, 100), share), ["Link c e", "Host h", "Host a"]);
    }

    #[test]
    fn hosts_with_several_ranks_are_blamed_as_widely_as_they_deserve() {
        let found =
            |is_slow: fn([usize; 2]) -> bool| outliers("aabbccdd", (All, 70), slow_if(is_slow));
        assert_eq!(found(|_| false), [""; 0]);
        assert_eq!(found(|[a, b]| a < 2 && b >= 2), ["Host a"]);
        assert_eq!(found(|[a, b]| a != 2 && b == 3 || a == 3), ["Rank b:1"]);
        assert_eq!(found(|[a, b]| a < 2 && b >= 6), ["Link a d"]);
        assert_eq!(found(|pair| pair == [1, 6]), ["Link a:1 d:0"]);
        assert_eq!(found(|pair| pair == [4, 5]), ["Host c"]);
    }

    #[test]
    fn a_host_that_only_met_one_other_is_not_blamed_for_their_link() {
        assert_eq!(
            outliers("abcdefgh", (Bisection, 20), slow_if(|pair| pair[0] == 1)),
            ["Link b f"]
        );
    }

    #[test]
    fn a_shortfall_within_the_tolerance_or_in_one_round_is_no_outlier() {
        assert_eq!(
            outliers("abcdef", (All, 500), |pair| if pair[0] == 0 { 0.75 } else { 1.0 }),
            [""; 0]
        );
        let hosts = ["a", "b", "c", "d", "e", "f"];
        let once = simulate(&hosts, (All, 5), slow_if(|pair| pair == [1, 2])).verdict;
        assert_eq!((once.outlier_count, once.doubtful_pairs), (0, 1));
    }

    #[test]
    fn four_pairings_show_a_slow_link_on_a_quiet_network() {
        let found = |rounds| outliers("abcdefgh", (All, rounds), slow_if(|pair| pair == [1, 2]));
        assert_eq!((found(21), found(28)), (vec![], vec!["Link b c".into()]));
    }

    #[test]
    fn heavy_noise_raises_no_alarm_and_hides_no_fault_for_long() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut noise = || (-4.0 * random.f32().powi(2)).exp();
        for rounds in (1..60).chain([200, 1000]) {
            for hosts in ["abcdefgh", "aaaabbbb", "abc"] {
                assert_eq!(outliers(hosts, (Random, rounds), |_| noise()), [""; 0], "{rounds}");
            }
        }
        let share = |pair| noise() * if pair == [3, 5] { 0.1 } else { 1.0 };
        assert_eq!(outliers("abcdefgh", (All, 280), share), ["Link d f"]);
    }
}
