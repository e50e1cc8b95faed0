//! The matrix of bandwidths as a PNG.

use oxccl_chart::Heatmap;

use super::binary::Matrix;
use crate::report::Hp2pReport;
use crate::summary;

/// How many outliers are named above the matrix.
const NAMED: usize = 4;

pub(super) fn of_report(report: &Hp2pReport) -> Vec<u8> {
    let labels = Vec::from_iter(report.ranks.iter().map(|rank| rank.label.clone()));
    let mut notes = vec![summary::plan(&report.settings, &report.ranks), summary::progress(report)];
    notes.extend(report.verdict.outliers.iter().take(NAMED).map(summary::finding));
    let title = format!("Bandwidth of each pair. {}", summary::headline(report));
    draw(&title, notes, &labels, &|row, column| Some(report.pairs.between(row, column)?.1))
}

pub(super) fn of_matrix(matrix: &Matrix) -> Vec<u8> {
    let cell = |row, column| matrix.bandwidth(row, column);
    draw("Bandwidth of each pair", Vec::new(), &matrix.labels, &cell)
}

fn draw(
    title: &str,
    mut notes: Vec<String>,
    labels: &[String],
    cell: &dyn Fn(usize, usize) -> Option<f64>,
) -> Vec<u8> {
    let count = labels.len();
    let figures = (0..count * count).filter_map(|at| cell(at / count, at % count));
    let mut figures = Vec::from_iter(figures.filter(|figure| (1e-30..1e30).contains(figure)));
    let most = figures.iter().copied().reduce(f64::max).unwrap_or(1.0);
    // A few pairs in shared memory would otherwise leave the whole network dark.
    let top = match figures.len() {
        0 => most,
        len => most.min(2.0 * *figures.select_nth_unstable_by(len / 2, f64::total_cmp).1),
    };
    if top < most {
        notes.push(
            "The scale ends at twice the median, and faster pairs share its last colour.".into(),
        );
    }
    Heatmap { title, notes: &notes, labels, cell, top, unit: "MiB/s" }.png()
}
