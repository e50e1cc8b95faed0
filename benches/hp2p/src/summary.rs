//! Turns a report into sentences and tables, for both the terminal and the HTML page.

use std::{collections::HashSet, fmt};

use oxccl_chart::figure;
use oxccl_log::printable;
use serde::Serialize;

use crate::{
    options::RunSettings,
    report::{Hp2pReport, Outlier, RankLabel, RunState, Statistics, Subject},
    statistics::Spread,
};

/// The maximum number of findings of one type that are listed.
const SHOWN: usize = 20;

#[derive(Serialize)]
pub(crate) struct Summary {
    plan: String,
    progress: String,
    headline: String,
    findings: Vec<String>,
    /// What the outlier test could not cover.
    caveats: Vec<String>,
    tables: Vec<Table>,
}

/// Rows of cells, the heading first. Columns from 1 to `figures` hold numbers.
#[derive(Serialize)]
struct Table {
    rows: Vec<Vec<String>>,
    figures: usize,
}

fn counted(count: impl fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

fn host_count(ranks: &[RankLabel]) -> usize {
    ranks.iter().map(|rank| &rank.host).collect::<HashSet<_>>().len()
}

pub(crate) fn plan(settings: &RunSettings, ranks: &[RankLabel]) -> String {
    let memory = match &settings.device {
        Some(plugin) => format!("on {} devices", printable(plugin)),
        None => format!("aligned to {}", settings.alignment),
    };
    format!(
        "{} on {}; {} of {} of {}, {memory}; pairing: {}, seed {}",
        counted(ranks.len(), "rank"),
        counted(host_count(ranks), "host"),
        counted(settings.rounds, "round"),
        counted(settings.messages, "exchange"),
        counted(settings.message_bytes, "byte"),
        settings.pairing.name(),
        settings.seed,
    )
}

pub(crate) fn progress(report: &Hp2pReport) -> String {
    let Hp2pReport { rounds_done, settings, started, seconds, ending, .. } = report;
    let state = match ending.state {
        RunState::Running => "Still running",
        RunState::Finished => "Finished",
        RunState::OutOfTime => "Reached the time limit",
        RunState::Stopped => "Stopped",
        RunState::Failed => "Failed",
    };
    let cause = ending.cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default();
    let planned = counted(settings.rounds, "round");
    let seconds = figure(*seconds, 3);
    format!("{state} after {rounds_done} of {planned}, in {seconds} s from {started}{cause}.")
}

pub(crate) fn headline(Hp2pReport { verdict, kinds, .. }: &Hp2pReport) -> String {
    let outliers = match verdict.outlier_count {
        0 if kinds.is_empty() => "Nothing was measured".into(),
        0 if kinds.iter().all(|kind| kind.pairs < 2) => "Too few pairs to compare".into(),
        0 => "No outliers".into(),
        count => counted(count, "outlier"),
    };
    match verdict.wrong_messages {
        0 => format!("{outliers}."),
        wrong => format!("{} arrived damaged. {outliers}.", counted(wrong, "message")),
    }
}

pub(crate) fn finding(outlier: &Outlier) -> String {
    let Outlier { subject, names, kind, pairs, bandwidth, expected } = outlier;
    let subject = match subject {
        Subject::Host => "Host",
        Subject::Rank => "Rank",
        Subject::Link => "The link between",
    };
    format!(
        "{subject} {} is {:.0}% slower: {} MiB/s in {}, against {} in the others ({kind}).",
        names.join(" and "),
        100.0 * (1.0 - bandwidth / expected),
        figure(*bandwidth, 3),
        counted(pairs, "pair"),
        figure(*expected, 3),
    )
}

fn first_few(all: impl Iterator<Item = String>, count: usize) -> impl Iterator<Item = String> {
    let rest = (count > SHOWN).then(|| format!("And {} more: see the JSON report.", count - SHOWN));
    all.take(SHOWN).chain(rest)
}

fn caveats(Hp2pReport { verdict, kinds, settings, ranks, .. }: &Hp2pReport) -> Vec<String> {
    let mut caveats = Vec::new();
    if verdict.doubtful_pairs > 0 {
        caveats.push(format!(
            "{} fell short by over {}%, but that could be chance. More rounds would tell.",
            counted(verdict.doubtful_pairs, "pair"),
            settings.tolerance
        ));
    }
    if verdict.unmeasured_pairs > 0 {
        let pairs = counted(verdict.unmeasured_pairs, "pair");
        caveats.push(format!(
            "{pairs} never ran. Pairing 3 (all) covers every pair in the fewest rounds."
        ));
    }
    if host_count(ranks) == 2 && ranks.len() > 2 {
        caveats.push(
            "There are only two hosts, so their link cannot be compared with another link.".into(),
        );
    }
    let unpaired = kinds.iter().filter(|kind| kind.pairs == 1);
    caveats.extend(unpaired.map(|kind| {
        format!("One pair ({}) is the only pair of its kind, so it cannot be compared.", kind.name)
    }));
    caveats
}

impl Table {
    fn new(heading: &[&str], figures: usize) -> Self {
        Self { rows: vec![heading.iter().map(|&cell| cell.into()).collect()], figures }
    }

    fn add(&mut self, name: &str, figures: &[f64], words: impl IntoIterator<Item = String>) {
        let figures = figures.iter().map(|&value| figure(value, 4));
        self.rows.push([name.into()].into_iter().chain(figures).chain(words).collect());
    }

    fn of_kinds(report: &Hp2pReport) -> Self {
        let heading =
            ["Kind of pair", "Pairs", "Median MiB/s", "Worst 1%", "Median latency, µs", "Worst 1%"];
        let mut table = Self::new(&heading, 5);
        for it in &report.kinds {
            let figures =
                [it.pairs as f64, it.bandwidth, it.bandwidth_tail, it.latency, it.latency_tail];
            table.add(&it.name, &figures, None);
        }
        table
    }

    fn of_statistics(statistics: &Statistics) -> Self {
        let mut table =
            Self::new(&["", "Min", "Max", "Mean", "Std dev", "Min between", "Max between"], 4);
        for (name, Spread { min, max, mean, deviation, pairs }) in [
            ("Bandwidth, MiB/s", &statistics.bandwidth),
            ("Time of an exchange, µs", &statistics.exchange_time),
            ("Latency of 8 bytes, µs", &statistics.latency),
            ("Bisection bandwidth, MiB/s", &statistics.bisection),
        ] {
            let pairs = pairs.iter().flatten().map(|labels| labels.join(", "));
            table.add(name, &[*min, *max, *mean, *deviation], pairs);
        }
        table
    }

    /// These are three separate ratios, and not the extremes and the mean of one figure.
    fn of_efficiency(statistics: &Statistics) -> Self {
        let mut table = Self::new(&["", "Min / min", "Max / max", "Mean / mean"], 3);
        table.add("Bisection efficiency, %", &statistics.efficiency, None);
        table
    }
}

impl Summary {
    pub(crate) fn of(report: &Hp2pReport) -> Self {
        let verdict = &report.verdict;
        let damage = |[a, b]: &[String; 2]| format!("Messages between {a} and {b} were damaged.");
        let damaged = first_few(verdict.wrong_pairs.iter().map(damage), verdict.wrong_pairs.len());
        let slow = first_few(verdict.outliers.iter().map(finding), verdict.outlier_count);
        let tables =
            |it| [Table::of_kinds(report), Table::of_statistics(it), Table::of_efficiency(it)];
        Self {
            plan: plan(&report.settings, &report.ranks),
            progress: progress(report),
            headline: headline(report),
            findings: damaged.chain(slow).collect(),
            caveats: caveats(report),
            tables: report.statistics.iter().flat_map(tables).collect(),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for row in &self.rows {
            let cells = row.iter().enumerate().map(|(column, cell)| {
                let cells = self.rows.iter().filter_map(|row| row.get(column));
                let width = cells.map(|cell| cell.chars().count()).max().unwrap_or(0);
                let is_figure = (1..=self.figures).contains(&column);
                if is_figure { format!("{cell:>width$}") } else { format!("{cell:width$}") }
            });
            writeln!(f, "{}", Vec::from_iter(cells).join("   ").trim_end())?;
        }
        Ok(())
    }
}

/// Prints everything except the plan, which was shown at the start. The verdict comes last, where
/// it is easiest to find.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", printable(&self.progress))?;
        self.tables.iter().try_for_each(|table| writeln!(f, "{table}"))?;
        writeln!(f, "Verdict: {}", self.headline)?;
        self.findings.iter().chain(&self.caveats).try_for_each(|line| writeln!(f, "  {line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accumulator::tests::simulate;
    use crate::pairing::Pairing;

    #[test]
    fn a_figure_under_mean_lies_between_those_under_min_and_max() {
        let mut bandwidths = [1.0, 1.0, 100.0, 30.0, 1.0, 1.0, 1.0, 30.0].into_iter().cycle();
        let hosts = ["a", "b", "c", "d"];
        let report = simulate(&hosts, (Pairing::All, 4), |_| bandwidths.next().unwrap());
        let [_, of_maximums, of_means] = report.statistics.as_ref().unwrap().efficiency;
        assert!(of_means > of_maximums, "{of_means} {of_maximums}");
        let tables = Summary::of(&report).tables;
        let spreads = tables.iter().find(|table| table.rows[0][1..4] == ["Min", "Max", "Mean"]);
        for row in &spreads.unwrap().rows[1..] {
            let [min, max, mean] = [1, 2, 3].map(|at| row[at].replace(',', "").parse::<f64>());
            assert!((min.unwrap()..=max.unwrap()).contains(&mean.unwrap()), "{row:?}");
        }
    }

    #[test]
    fn the_verdict_says_when_it_could_not_judge_the_network() {
        let of = |hosts: &[&str]| caveats(&simulate(hosts, (Pairing::All, 5), |_| 4.0));
        assert!(of(&["a", "a", "b", "b"])[0].contains("only two hosts"));
        assert_eq!(of(&["a", "a", "b", "b", "c", "c"]), [""; 0]);
    }
}
