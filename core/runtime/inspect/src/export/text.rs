//! Renders a report as a table of steps for each rank.

use std::fmt::{self, Write};

use super::{Report, StepReport, list, plural, unit};

const COLUMNS: [&str; 10] =
    ["step", "kind", "data", "count", "rounds", "lag", "after", "sent by", "start", "end"];

pub(super) fn write(report: &Report, out: &mut String) -> fmt::Result {
    report.heading().iter().try_for_each(|line| writeln!(out, "{line}"))?;
    for plan in &report.plans {
        let to = list(&plan.sends_to);
        let from = list(&plan.receives_from);
        writeln!(
            out,
            "\nrank {} on host {}: sends to {to}; receives from {from}",
            plan.rank, plan.host
        )?;
        let mut rows = vec![COLUMNS.map(String::from)];
        rows.extend(plan.steps.iter().enumerate().map(|(index, step)| row(report, index, step)));
        let widths: [usize; COLUMNS.len()] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].len()).fold(0, usize::max)
        });
        for row in &rows {
            for ((cell, width), column) in row.iter().zip(widths).zip(COLUMNS) {
                match column {
                    "kind" | "data" | "after" | "sent by" => write!(out, "  {cell:width$}")?,
                    _ => write!(out, "  {cell:>width$}")?,
                }
            }
            writeln!(out)?;
        }
        if plan.steps_left_out > 0 {
            writeln!(out, "  and {}", plural(plan.steps_left_out, "more step"))?;
        }
    }
    Ok(())
}

fn row(report: &Report, index: usize, step: &StepReport) -> [String; COLUMNS.len()] {
    let (unit, scale) = unit(report.predicted_seconds);
    let time =
        |time: Option<f64>| time.map_or("-".into(), |it| format!("{:.2} {unit}", it * scale));
    let senders: Vec<_> =
        step.senders.iter().map(|(rank, step)| format!("{rank}:{step}")).collect();
    [
        index.to_string(),
        step.kind.into(),
        step.flow(),
        step.count.to_string(),
        step.rounds.to_string(),
        step.lag.to_string(),
        list(&step.after),
        list(&senders),
        time(step.seconds.map(|times| times.0)),
        time(step.seconds.map(|times| times.1)),
    ]
}
