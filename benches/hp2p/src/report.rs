//! What a run found, in the layout of its JSON. Bandwidths are in MiB/s and one direction, and
//! times in microseconds unless they are called seconds.

use std::collections::HashMap;

use oxccl_log::printable;
use serde::{Deserialize, Serialize};

use crate::{options::Settings, statistics::Spread};

pub(crate) const FORMAT: &str = "oxccl-hp2p";
/// Rises when a field goes, or changes its meaning.
pub(crate) const VERSION: u32 = 1;

pub(crate) const MEBIBYTE: f64 = (1 << 20) as f64;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) format: String,
    pub(crate) version: u32,
    /// In the form of RFC 3339.
    pub(crate) started: String,
    pub(crate) seconds: f64,
    pub(crate) settings: Settings,
    pub(crate) rounds_done: u64,
    pub(crate) ending: Ending,
    pub(crate) verdict: Verdict,
    pub(crate) kinds: Vec<Kind>,
    /// `None` if no pair was measured.
    pub(crate) statistics: Option<Statistics>,
    pub(crate) ranks: Vec<Rank>,
    pub(crate) pairs: Pairs,
    pub(crate) rounds: Vec<Round>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub(crate) state: State,
    pub(crate) cause: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Running,
    Finished,
    OutOfTime,
    Stopped,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rank {
    pub(crate) label: String,
    pub(crate) host: String,
}

impl Rank {
    /// The ranks on `hosts`. Each is labelled by its host, and by its place there if it shares it.
    pub(crate) fn all(hosts: &[&str], anonymous: bool) -> Vec<Self> {
        let mut residents = HashMap::<&str, (usize, usize)>::new();
        let mut settle = |host| {
            let next = residents.len();
            let (number, count) = residents.entry(host).or_insert((next, 0));
            *count += 1;
            (*number, *count - 1)
        };
        let places: Vec<_> = hosts.iter().map(|&host| settle(host)).collect();
        let name = |(rank, (&host, (number, place))): (usize, (&&str, _))| match residents[host] {
            _ if anonymous => {
                Self { label: format!("rank_{rank}"), host: format!("host_{number}") }
            }
            (_, 1) => Self { label: printable(host), host: printable(host) },
            _ => Self { label: format!("{}:{place}", printable(host)), host: printable(host) },
        };
        hosts.iter().zip(places).enumerate().map(name).collect()
    }
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub(crate) outlier_count: usize,
    /// The worst of them first, and at most [`Verdict::LISTED`].
    pub(crate) outliers: Vec<Outlier>,
    /// Other pairs that are beyond the tolerance, but could be so by chance.
    pub(crate) doubtful_pairs: usize,
    pub(crate) unmeasured_pairs: usize,
    pub(crate) wrong_messages: u64,
    /// The labels of the pairs that those passed between, at most [`Verdict::LISTED`].
    pub(crate) wrong_pairs: Vec<[String; 2]>,
}

impl Verdict {
    pub(crate) const LISTED: usize = 1000;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outlier {
    pub(crate) subject: Subject,
    /// That of a host or a rank, or those of a link's ends.
    pub(crate) names: Vec<String>,
    pub(crate) kind: String,
    /// How many pairs it accounts for.
    pub(crate) pairs: usize,
    /// The median of those pairs, and that of the others of their kind.
    pub(crate) bandwidth: f64,
    pub(crate) expected: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Subject {
    Host,
    Rank,
    Link,
}

/// Pairs that can be compared: those of one transport, either within hosts or between them.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Kind {
    pub(crate) name: String,
    pub(crate) pairs: usize,
    /// Medians, and what the worst 1% did not beat.
    pub(crate) bandwidth: f64,
    pub(crate) bandwidth_tail: f64,
    pub(crate) latency: f64,
    pub(crate) latency_tail: f64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Statistics {
    /// Over pairs.
    pub(crate) bandwidth: Spread,
    /// What HP2P calls latency.
    pub(crate) exchange_time: Spread,
    pub(crate) latency: Spread,
    /// Over rounds.
    pub(crate) bisection: Spread,
    /// Percentages, from the least, greatest and mean bisection and bandwidth.
    pub(crate) efficiency: [f64; 3],
}

/// A value for each two ranks: row `i` has those of rank `i` with ranks 0 to `i - 1`.
pub(crate) type Triangle<T> = Vec<Vec<T>>;

/// All but `rounds` are `None` for a pair that never met.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pairs {
    pub(crate) rounds: Triangle<u64>,
    /// An index into the report's kinds.
    pub(crate) kind: Triangle<Option<usize>>,
    /// The size of a message over the mean time of an exchange.
    pub(crate) bandwidth: Triangle<Option<f32>>,
    pub(crate) bandwidth_tail: Triangle<Option<f32>>,
    pub(crate) latency: Triangle<Option<f32>>,
    pub(crate) latency_tail: Triangle<Option<f32>>,
}

impl Pairs {
    /// Whether every triangle is that of so many `ranks`.
    pub(crate) fn fits(&self, ranks: usize) -> bool {
        fn fits<T>(triangle: &Triangle<T>, ranks: usize) -> bool {
            triangle.iter().map(Vec::len).eq(0..ranks)
        }
        let figures = [&self.bandwidth, &self.bandwidth_tail, &self.latency, &self.latency_tail];
        fits(&self.rounds, ranks)
            && fits(&self.kind, ranks)
            && figures.iter().all(|t| fits(t, ranks))
    }

    /// The rounds and the bandwidth of two ranks, in either order, if they met.
    pub(crate) fn between(&self, a: usize, b: usize) -> Option<(u64, f64)> {
        let (row, column) = (a.max(b), a.min(b));
        let bandwidth = (*self.bandwidth[row].get(column)?)?;
        Some((self.rounds[row][column], bandwidth.into()))
    }
}

/// One of the run's rounds, as rank 0 saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Round {
    pub(crate) number: u64,
    /// The sum of its pairs' bandwidths, if it had any pair.
    pub(crate) bisection: Option<f32>,
    /// Spent on pairing, on communication, and on a snapshot before it.
    pub(crate) seconds: [f32; 3],
}

#[cfg(test)]
mod tests {
    use super::Rank;

    #[test]
    fn ranks_are_labelled_by_host_and_place_or_by_number() {
        let names = |anonymous| -> Vec<String> {
            let ranks = Rank::all(&["ash", "\x1b[2J", "ash"], anonymous);
            ranks.iter().map(|rank| format!("{} {}", rank.label, rank.host)).collect()
        };
        assert_eq!(names(false), ["ash:0 ash", r"\u{1b}[2J \u{1b}[2J", "ash:1 ash"]);
        assert_eq!(names(true), ["rank_0 host_0", "rank_1 host_1", "rank_2 host_0"]);
    }
}
