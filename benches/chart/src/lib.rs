//! Draws the benchmarks' charts as PNG files. It needs no browser and no installed fonts.
//!
//! [`Curves`] plots results by message size, [`Heatmap`] plots a matrix of rank pairs, and
//! [`file`](mod@file) saves a file atomically.

#![forbid(unsafe_code)]

mod canvas;
mod curves;
pub mod file;
mod heatmap;

pub use curves::{Curve, Curves, Panel};
pub use heatmap::Heatmap;

/// Formats `value` with `digits` significant digits and no trailing zeros. Digits before the
/// decimal point are never dropped.
pub fn figure(value: f64, digits: i32) -> String {
    let magnitude = if value.is_normal() { value.abs().log10().floor() as i32 } else { 0 };
    let decimals = (digits - 1 - magnitude).max(0) as usize;
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

/// Returns 3 to 6 axis ticks from 0 to at most `top`, at multiples of a round step.
fn round_marks(top: f64) -> Vec<f64> {
    let power = 10f64.powf((top / 5.0).log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|factor| factor * power);
    let step = steps.into_iter().find(|step| top / step < 6.0).unwrap_or(10.0 * power);
    (0..=(top / step) as usize).map(|index| index as f64 * step).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_their_leading_digits() {
        let figures = [0.0, 0.012_345, 2.5, 99.96, 1200.0, 123_456.7].map(|v| figure(v, 3));
        assert_eq!(figures, ["0", "0.0123", "2.5", "100", "1200", "123457"]);
    }

    #[test]
    fn marks_are_round_and_within_the_scale() {
        assert_eq!(round_marks(11.4), [0.0, 2.0, 4.0, 6.0, 8.0, 10.0]);
        assert_eq!(round_marks(3400.0), [0.0, 1000.0, 2000.0, 3000.0]);
    }
}
