//! What a run found, in the layout of its JSON. Bandwidths are in MiB/s and one direction, and
//! times in microseconds unless they are called seconds.

use std::collections::HashMap;

use oxccl_log::printable;
use serde::{Deserialize, Serialize};

use crate::{options::RunSettings, statistics::Spread};

pub(crate) const FORMAT: &str = "oxccl-hp2p";
/// Incremented when a field is removed or changes its meaning.
pub(crate) const VERSION: u32 = 1;

pub(crate) const MEBIBYTE: f64 = (1 << 20) as f64;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hp2pReport {
    pub(crate) format: String,
    pub(crate) version: u32,
    /// In the form of RFC 3339.
    pub(crate) started: String,
    pub(crate) seconds: f64,
    pub(crate) settings: RunSettings,
    pub(crate) rounds_done: u64,
    pub(crate) ending: Ending,
    pub(crate) verdict: Findings,
    pub(crate) kinds: Vec<Kind>,
    /// `None` if no pair was measured.
    pub(crate) statistics: Option<Statistics>,
    pub(crate) ranks: Vec<RankLabel>,
    pub(crate) pairs: Pairs,
    pub(crate) rounds: Vec<RoundRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub(crate) state: RunState,
    pub(crate) cause: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunState {
    Running,
    Finished,
    OutOfTime,
    Stopped,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankLabel {
    pub(crate) label: String,
    pub(crate) host: String,
}

impl RankLabel {
    /// Labels the ranks on `hosts`. A label is the host name, plus the local rank if the host has
    /// several ranks.
    pub(crate) fn all(hosts: &[&str], anonymous: bool) -> Vec<Self> {
        let mut ranks_by_host = HashMap::<&str, (usize, usize)>::new();
        let mut place_on_host = |host| {
            let next = ranks_by_host.len();
            let (number, count) = ranks_by_host.entry(host).or_insert((next, 0));
            *count += 1;
            (*number, *count - 1)
        };
        let places: Vec<_> = hosts.iter().map(|&host| place_on_host(host)).collect();
        let name = |(rank, (&host, (number, place))): (usize, (&&str, _))| match ranks_by_host[host]
        {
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
pub(crate) struct Findings {
    pub(crate) outlier_count: usize,
    /// The worst outliers first, at most [`Findings::LISTED`].
    pub(crate) outliers: Vec<Outlier>,
    /// Other pairs that are beyond the tolerance, but not significantly.
    pub(crate) doubtful_pairs: usize,
    pub(crate) unmeasured_pairs: usize,
    pub(crate) wrong_messages: u64,
    /// The labels of the pairs that received wrong messages, at most [`Findings::LISTED`].
    pub(crate) wrong_pairs: Vec<[String; 2]>,
}

impl Findings {
    pub(crate) const LISTED: usize = 1000;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outlier {
    pub(crate) subject: Subject,
    /// The name of the host or rank, or the names of the link's two ends.
    pub(crate) names: Vec<String>,
    pub(crate) kind: String,
    /// How many pairs the outlier explains.
    pub(crate) pairs: usize,
    /// The median bandwidth of those pairs, and the median of the other pairs of their kind.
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
    /// Each median is followed by the threshold of the worst 1%.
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
    /// Bisection efficiency in percent, from the minimum, maximum and mean.
    pub(crate) efficiency: [f64; 3],
}

/// A value for each pair of ranks: row `i` holds the pairs of rank `i` with ranks 0 to `i - 1`.
pub(crate) type Triangle<T> = Vec<Vec<T>>;

/// Every field except `rounds` is `None` for a pair that never ran.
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
    /// Whether every triangle has the right shape for `ranks` ranks.
    pub(crate) fn fits(&self, ranks: usize) -> bool {
        fn fits<T>(triangle: &Triangle<T>, ranks: usize) -> bool {
            triangle.iter().map(Vec::len).eq(0..ranks)
        }
        let figures = [&self.bandwidth, &self.bandwidth_tail, &self.latency, &self.latency_tail];
        fits(&self.rounds, ranks)
            && fits(&self.kind, ranks)
            && figures.iter().all(|t| fits(t, ranks))
    }

    /// The round count and the bandwidth of two ranks, given in either order, if they were ever
    /// paired.
    pub(crate) fn between(&self, a: usize, b: usize) -> Option<(u64, f64)> {
        let row = a.max(b);
        let column = a.min(b);
        let bandwidth = (*self.bandwidth[row].get(column)?)?;
        Some((self.rounds[row][column], bandwidth.into()))
    }
}

/// One of the run's rounds, as rank 0 saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RoundRecord {
    pub(crate) number: u64,
    /// The sum of its pairs' bandwidths, if it had any pair.
    pub(crate) bisection: Option<f32>,
    /// Spent on pairing, on communication, and on a snapshot before it.
    pub(crate) seconds: [f32; 3],
}

#[cfg(test)]
mod tests {
    use super::RankLabel;

    #[test]
    fn ranks_are_labelled_by_host_and_place_or_by_number() {
        let names = |anonymous| -> Vec<String> {
            let ranks = RankLabel::all(&["ash", "\x1b[2J", "ash"], anonymous);
            ranks.iter().map(|rank| format!("{} {}", rank.label, rank.host)).collect()
        };
        assert_eq!(names(false), ["ash:0 ash", r"\u{1b}[2J \u{1b}[2J", "ash:1 ash"]);
        assert_eq!(names(true), ["rank_0 host_0", "rank_1 host_1", "rank_2 host_0"]);
    }
}
