//! The table. Its columns, widths and labelled lines are those that parsers of nccl-tests expect.

use std::io::{self, Write};

use crate::PerfOptions;
use crate::results::{Measurement, RankProcessInfo, RunSummary, SizeResult};

const WIDTHS: [usize; 13] = [12, 12, 8, 6, 6, 7, 6, 6, 6, 7, 6, 6, 6];

pub(crate) fn header(
    out: &mut dyn Write,
    options: &PerfOptions,
    ranks: &[RankProcessInfo],
) -> io::Result<()> {
    let PerfOptions {
        collective, min_bytes, max_bytes, warmup_iterations, iterations, checks, ..
    } = options;
    let step = match options.step_factor.get() {
        1 => format!("{}(bytes)", options.step_bytes),
        factor => format!("{factor}(factor)"),
    };
    writeln!(out, "# oxccl perf version {}", env!("CARGO_PKG_VERSION"))?;
    writeln!(out, "# Collective test starting: {collective}_perf")?;
    writeln!(
        out,
        "# nThread 1 nGpus 1 minBytes {min_bytes} maxBytes {max_bytes} step: {step} warmup iters: \
         {warmup_iterations} iters: {iterations} agg iters: 1 validation: {checks} graph: {}",
        options.graph_launches
    )?;
    writeln!(out, "#\n# Using devices")?;
    for (rank, RankProcessInfo { pid, host, device: (number, bus_id, name) }) in
        ranks.iter().enumerate()
    {
        writeln!(
            out,
            "#  Rank {rank:2} Group  0 Pid {pid:6} on {host:>10} device {number:2} [{bus_id}] \
             {name}"
        )?;
    }
    writeln!(out, "#\n#{:62}{:35}in-place", "", "out-of-place")?;
    let algorithm = if options.shows_algorithms { "  algorithm" } else { "" };
    let titles = [
        (
            ["size", "count", "type", "redop", "root"],
            ["time", "algbw", "busbw", "#wrong"],
            algorithm,
        ),
        (["(B)", "(elements)", "", "", ""], ["(us)", "(GB/s)", "(GB/s)", ""], ""),
    ];
    for (case, figures, last) in titles {
        writeln!(out, "#{}{last}", &line(&[&case[..], &figures, &figures].concat())[1..])?;
    }
    out.flush()
}

pub(crate) fn row(out: &mut dyn Write, options: &PerfOptions, row: &SizeResult) -> io::Result<()> {
    let case = [
        row.bytes.to_string(),
        row.count.to_string(),
        row.series.data_type.to_string(),
        row.operator_name().to_owned(),
        row.root().to_string(),
    ];
    let mut text = line(&[&case[..], &cells(&row.out_of_place), &cells(&row.in_place)].concat());
    if options.shows_algorithms {
        text.extend(["  ", row.algorithm.as_deref().unwrap_or("N/A")]);
    }
    writeln!(out, "{text}")?;
    out.flush()
}

pub(crate) fn footer(
    out: &mut dyn Write,
    options: &PerfOptions,
    summary: &RunSummary,
) -> io::Result<()> {
    let failures = summary.wrong.outputs;
    let outcome = if failures == 0 { "OK" } else { "FAILED" };
    writeln!(out, "# Out of bounds values : {failures} {outcome}")?;
    writeln!(out, "# Avg bus bandwidth    : {} ", general(summary.average_bus_bandwidth()))?;
    if options.shows_algorithms {
        let names = summary.transports.join(", ");
        writeln!(
            out,
            "# Transport            : {}",
            if names.is_empty() { "N/A" } else { &names }
        )?;
    }
    writeln!(out, "#\n# Collective test concluded: {}_perf\n#", options.collective)?;
    out.flush()
}

fn line(cells: &[impl AsRef<str>]) -> String {
    let padded = cells.iter().zip(WIDTHS).map(|(cell, width)| format!("{:>width$}", cell.as_ref()));
    padded.collect::<Vec<_>>().join("  ")
}

fn cells(figures: &Measurement) -> [String; 4] {
    [
        fitted(figures.microseconds, 7),
        fitted(figures.algorithm_bandwidth, 6),
        fitted(figures.bus_bandwidth, 6),
        figures.wrong.map_or("N/A".to_owned(), |wrong| general(wrong.elements as f64)),
    ]
}

/// As many decimals, up to two, as fit in `width`; failing that, an exponent.
fn fitted(value: f64, width: usize) -> String {
    let mut fixed = (0..=2).rev().map(|decimals| format!("{value:.decimals$}"));
    fixed.find(|text| text.len() <= width).unwrap_or_else(|| {
        let (digits, exponent) = scientific(value, usize::from(width >= 7));
        format!("{digits}e{exponent:+03}")
    })
}

/// C's `%g`.
fn general(value: f64) -> String {
    let trim = |text: String| match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text,
    };
    match scientific(value, 5) {
        (_, exponent @ -4..6) => trim(format!("{value:.*}", (5 - exponent) as usize)),
        (digits, exponent) => format!("{}e{exponent:+03}", trim(digits)),
    }
}

fn scientific(value: f64, decimals: usize) -> (String, i32) {
    let text = format!("{value:.decimals$e}");
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (digits.to_owned(), exponent.parse().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_give_up_decimals_to_fit() {
        let values = [0.004, 9999.99, 9999.999, 123456.7, 12345678.0];
        let texts = ["0.00", "9999.99", "10000.0", "123457", "1.2e+07"];
        assert_eq!(values.map(|value| fitted(value, 7)), texts);
        assert_eq!(fitted(2345678.0, 6), "2e+06");
    }

    #[test]
    fn general_numbers_read_as_in_c() {
        let values = [0.0, 100.0, 999999.0, 1234567.0, 12.3456789, 0.00012, 0.000012];
        let texts = ["0", "100", "999999", "1.23457e+06", "12.3457", "0.00012", "1.2e-05"];
        assert_eq!(values.map(general), texts);
    }
}
