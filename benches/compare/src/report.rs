//! Formats a row's results as Markdown.

use oxccl_perf::median;

use crate::cell::BenchCase;
use crate::results::{Dropped, LibraryTimes, RatioSummary, Results, Role};

/// The results of one row.
#[derive(Default)]
pub(crate) struct Section {
    pub(crate) text: String,
    pub(crate) target_results: Vec<TargetResult>,
    pub(crate) dropped: Vec<Dropped>,
    /// The peers that should have been measured and were not, each with the reason.
    pub(crate) missing_peers: Vec<String>,
    /// For the chart: each size, and the lowest speedup of oxccl's columns at that size.
    pub(crate) speedups: Vec<(String, Option<f64>)>,
}

/// A measured figure and its target.
pub(crate) struct TargetResult {
    pub(crate) subject: String,
    pub(crate) figure: String,
    pub(crate) target: String,
    /// `None` if there is no target, or no figure.
    pub(crate) met: Option<bool>,
}

/// Turns the microseconds of a call into the figure that a table shows.
pub(crate) type Conversion = fn(BenchCase, f64) -> f64;

impl Section {
    /// The table of `results`, without any target.
    pub(crate) fn of(results: &Results) -> Self {
        Self::in_unit(results, "Microseconds a call on the slowest rank", |_, time| time)
    }

    /// Like [`Self::of`], with each time of a call converted to `unit`.
    pub(crate) fn in_unit(results: &Results, unit: &str, convert: Conversion) -> Self {
        let mut text = format!(
            "{unit}, median of {} rounds; ranks are {}.\n",
            results.rounds,
            if results.oversubscribed { "pinned, several to a core" } else { "pinned" },
        );
        let mut ratios = Vec::new();
        if results.with_role(Role::Peer).next().is_some() {
            text += "Ratio: the best peer's time over oxccl's, median of paired rounds.\n";
            let columns = results.columns.iter().filter(|column| column.role != Role::Peer);
            let title = |it: &LibraryTimes| match it.role {
                Role::Floor => "Ratio, floor".into(),
                _ => it.name.replacen("oxccl", "Ratio", 1),
            };
            ratios.extend(columns.map(|it| (title(it), results.speedups(it))));
        }
        if results.with_role(Role::Variant).next().is_some() {
            text += "Gain: plain oxccl's time over its variant's, median of paired rounds.\n";
            let columns = results.with_role(Role::Variant);
            ratios.extend(
                columns.map(|it| (it.name.replacen("oxccl", "Gain", 1), results.gains(it))),
            );
        }
        text += &format!("\n{}", table(&lines(results, convert, &ratios), 1));
        let missing_peers =
            results.dropped.iter().map(|it| format!("{} (dropped)", it.name)).collect();
        Self { text, dropped: results.dropped.clone(), missing_peers, ..Self::default() }
    }

    /// Appends `part` under a heading.
    pub(crate) fn append(&mut self, heading: &str, part: Self) {
        self.text += &format!("### {heading}\n\n{}\n", part.text);
        self.target_results.extend(part.target_results);
        self.dropped.extend(part.dropped);
        for peer in part.missing_peers {
            if !self.missing_peers.contains(&peer) {
                self.missing_peers.push(peer);
            }
        }
    }
}

/// The table's lines: the titles, one line for each cell, and a summary of the `ratios`.
fn lines(
    results: &Results,
    convert: Conversion,
    ratios: &[(String, Vec<Option<f64>>)],
) -> Vec<Vec<String>> {
    let Results { cells, columns, .. } = results;
    let names = columns.iter().map(|it| &it.name).chain(ratios.iter().map(|it| &it.0));
    let mut lines = vec![[String::new()].into_iter().chain(names.cloned()).collect()];
    for (at, cell) in cells.iter().enumerate() {
        let figure = |time| microseconds(convert(*cell, time));
        let times = columns.iter().map(|it| or_dash(median(&it.times[at]).map(figure)));
        let ratios = ratios.iter().map(|it| or_dash(it.1[at].map(times_as_fast)));
        lines.push([cell.to_string()].into_iter().chain(times).chain(ratios).collect());
    }
    let mut sum_up = |label: &str, pick: fn(RatioSummary) -> f64| {
        let mut line = vec![label.to_owned()];
        line.resize(1 + columns.len(), String::new());
        line.extend(
            ratios.iter().map(|it| or_dash(RatioSummary::of(&it.1).map(pick).map(times_as_fast))),
        );
        lines.push(line);
    };
    if !ratios.is_empty() && cells.len() > 1 {
        sum_up("geometric mean", |summary| summary.geometric_mean);
        sum_up("lowest", |summary| summary.lowest);
    }
    lines
}

/// The final table of a run, which compares each row with its targets.
pub(crate) fn targets(rows: &[(String, Section)]) -> String {
    let mut lines = vec![["Row", "Of", "Measured", "Target", ""].map(String::from).to_vec()];
    for (row, Section { target_results, missing_peers, .. }) in rows {
        let caveat =
            (!missing_peers.is_empty()).then(|| format!("without {}", missing_peers.join(", ")));
        for TargetResult { subject, figure, target, met } in target_results {
            let word = met.map(|met| if met { "met" } else { "MISSED" });
            let outcome = word.into_iter().chain(caveat.as_deref()).collect::<Vec<_>>().join(" ");
            lines.push([row, subject, figure, target, &outcome].map(String::from).to_vec());
        }
    }
    table(&lines, 5)
}

pub(crate) fn or_dash(figure: Option<String>) -> String {
    figure.unwrap_or("-".into())
}

pub(crate) fn times_as_fast(ratio: f64) -> String {
    format!("{ratio:.2}x")
}

/// At least three significant digits.
pub(crate) fn microseconds(time: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|&&bound| time < bound).count();
    format!("{time:.decimals$}")
}

/// The first row holds the titles, and the first `labels` columns hold words.
pub(crate) fn table(rows: &[Vec<String>], labels: usize) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
    let line = |cell: &dyn Fn(usize, usize) -> String| {
        let cells: Vec<_> = (0..rows[0].len()).map(|column| cell(column, width(column))).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let row = |row: &Vec<String>| {
        line(&|column, width| match column < labels {
            true => format!("{:<width$}", row[column]),
            false => format!("{:>width$}", row[column]),
        })
    };
    let rule =
        line(&|column, width| format!("{:->width$}", if column < labels { "" } else { ":" }));
    [row(&rows[0]), rule].into_iter().chain(rows[1..].iter().map(row)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::results;

    #[test]
    fn a_target_names_the_peers_that_its_own_row_lacks() {
        let row = |dropped| {
            let results = Results { dropped, ..results(&[(Role::Own, &[&[1.0]])]) };
            let [subject, figure, target] = ["oxccl", "2x", "1x"].map(String::from);
            let target_results = vec![TargetResult { subject, figure, target, met: Some(true) }];
            ("row".to_owned(), Section { target_results, ..Section::of(&results) })
        };
        let dropped = Dropped { name: "MPICH".into(), cause: "at its start".into() };
        let table = targets(&[row(vec![dropped]), row(vec![])]);
        let outcomes = table.lines().skip(2).filter_map(|line| line.split('|').nth(5));
        assert_eq!(
            outcomes.map(str::trim).collect::<Vec<_>>(),
            ["met without MPICH (dropped)", "met"]
        );
    }

    #[test]
    fn a_table_ends_with_the_mean_and_the_lowest_of_its_ratios() {
        let results = results(&[
            (Role::Peer, &[&[8.0], &[100.0], &[]]),
            (Role::Own, &[&[1.0], &[200.0], &[0.25]]),
        ]);
        let table = "\
|                   | peer | oxccl | Ratio |
| ----------------- | ---: | ----: | ----: |
| all_reduce 8 B    | 8.00 |  1.00 | 8.00x |
| all_reduce 1 KiB  |  100 |   200 | 0.50x |
| all_reduce 64 KiB |    - | 0.250 |     - |
| geometric mean    |      |       | 2.00x |
| lowest            |      |       | 0.50x |
";
        assert_eq!(Section::of(&results).text.split_once("\n\n").unwrap().1, table);
    }
}
