//! Line charts of results by message size, in two panels side by side.

use crate::canvas::{Anchor, Canvas, Color, GREY, LINE, MARGIN, NOTE_COLOR, Pen, TEXT_COLOR};
use crate::{figure, round_marks};

const WIDTH: f32 = 520.0;
const HEIGHT: f32 = 380.0;
/// The width reserved for a panel's y axis.
const GUTTER: f32 = 72.0;
const LEGEND_COLUMN: f32 = 290.0;

/// The Okabe-Ito palette, which colour-blind readers can tell apart.
const COLORS: [Color; 6] =
    [[0, 114, 178], [230, 159, 0], [0, 158, 115], [213, 94, 0], [86, 180, 233], [204, 121, 167]];

/// A chart of the same curves in each of its panels.
pub struct Curves<'a> {
    /// The chart's title.
    pub title: &'a str,
    /// Lines under the title.
    pub notes: &'a [String],
    /// Time and bandwidth, for instance.
    pub panels: [Panel<'a>; 2],
    /// The curves, which appear in both panels.
    pub curves: &'a [Curve],
}

/// The y axis of one panel.
pub struct Panel<'a> {
    /// The quantity's name and unit.
    pub title: &'a str,
    /// Whether the axis is logarithmic. A linear axis starts at 0.
    pub logarithmic: bool,
}

/// One line in the chart.
pub struct Curve {
    /// The name in the legend.
    pub name: String,
    /// Message sizes in ascending order, each with its value in both panels. Size 0 is skipped,
    /// because the x axis is logarithmic.
    pub points: Vec<(usize, [f64; 2])>,
}

/// The labelled ticks of an axis. The first and last tick are the ends of the axis.
struct Scale {
    marks: Vec<(f64, String)>,
    logarithmic: bool,
}

impl Scale {
    /// The powers of `base` around `values`, thinned to about eight.
    fn powers(base: f64, values: &[f64], label: fn(f64) -> String) -> Self {
        let exponents = || values.iter().filter(|v| v.is_normal()).map(|v| v.log2() / base.log2());
        let low = exponents().reduce(f64::min).unwrap_or(0.0).floor() as i32;
        let span = (exponents().reduce(f64::max).unwrap_or(0.0).ceil() as i32 - low).max(1) as u32;
        let stride = span.div_ceil(8);
        let marks = (0..=span.div_ceil(stride)).map(|step| base.powi(low + (step * stride) as i32));
        Self { marks: marks.map(|mark| (mark, label(mark))).collect(), logarithmic: true }
    }

    fn from_zero(values: &[f64]) -> Self {
        let top = values.iter().copied().filter(|v| v.is_normal()).reduce(f64::max).unwrap_or(1.0);
        let mut marks = round_marks(top);
        marks.push(marks[1] * marks.len() as f64);
        let marks = marks.into_iter().map(|mark| (mark, figure(mark, 3))).collect();
        Self { marks, logarithmic: false }
    }

    /// The position of `value` along the axis, from 0 to 1.
    fn share(&self, value: f64) -> f32 {
        let ends = [self.marks[0].0, self.marks[self.marks.len() - 1].0, value];
        let [low, high, value] = if self.logarithmic { ends.map(f64::ln) } else { ends };
        ((value - low) / (high - low)).clamp(0.0, 1.0) as f32
    }
}

fn size_label(bytes: f64) -> String {
    let power = (bytes.log2() as usize / 10).min(4);
    format!("{}{}", bytes / 1024f64.powi(power as i32), ["", "K", "M", "G", "T"][power])
}

impl Curves<'_> {
    /// Renders the chart as a PNG file.
    pub fn png(&self) -> Vec<u8> {
        let width = 2.0 * (GUTTER + WIDTH + MARGIN) + MARGIN;
        let columns = (width / LEGEND_COLUMN) as usize;
        let height =
            HEIGHT + (5 + self.curves.len().div_ceil(columns)) as f32 * LINE + MARGIN / 2.0;
        let (mut canvas, top) = Canvas::with_heading(self.title, self.notes, width, height);
        let (top, legend) = (top + 1.5 * LINE, top + HEIGHT + 5.0 * LINE);
        for panel in 0..2 {
            let left = GUTTER + panel as f32 * (GUTTER + WIDTH + MARGIN);
            self.draw_panel(&mut canvas, panel, (left, top));
        }
        let pen = Pen::regular(TEXT_COLOR);
        for (index, (curve, color)) in self.colored().enumerate() {
            let x = GUTTER + (index % columns) as f32 * LEGEND_COLUMN;
            let y = legend + (index / columns) as f32 * LINE;
            canvas.line((x, y), (x + 22.0, y), 3.0, color);
            let name = pen.fit(&curve.name, LEGEND_COLUMN - 36.0);
            canvas.text(&pen, &name, (x + 30.0, y), Anchor::Start);
        }
        canvas.into_png()
    }

    fn colored(&self) -> impl Iterator<Item = (&Curve, Color)> {
        self.curves.iter().zip(COLORS.into_iter().cycle())
    }

    fn draw_panel(&self, canvas: &mut Canvas, panel: usize, (left, top): (f32, f32)) {
        let points = |curve: &Curve| -> Vec<(f64, f64)> {
            let placed = curve.points.iter().filter(|(bytes, _)| *bytes > 0);
            placed.map(|(bytes, figures)| (*bytes as f64, figures[panel])).collect()
        };
        let (sizes, figures): (Vec<_>, Vec<_>) = self.curves.iter().flat_map(points).unzip();
        let Panel { title, logarithmic } = self.panels[panel];
        let across = Scale::powers(2.0, &sizes, size_label);
        let up = match logarithmic {
            true => Scale::powers(10.0, &figures, |mark| figure(mark, 3)),
            false => Scale::from_zero(&figures),
        };
        let right = left + WIDTH;
        let bottom = top + HEIGHT;
        let x = |size| left + WIDTH * across.share(size);
        let y = |figure| bottom - HEIGHT * up.share(figure);

        let pen = Pen::regular(NOTE_COLOR);
        canvas.text(&Pen::bold(LINE + 2.0), title, (left, top - LINE), Anchor::Start);
        canvas.text(
            &pen,
            "Size (bytes)",
            (left + WIDTH / 2.0, bottom + 2.0 * LINE),
            Anchor::Middle,
        );
        for (size, label) in &across.marks {
            canvas.rectangle(x(*size)..x(*size) + 1.0, top..bottom, GREY);
            canvas.text(&pen, label, (x(*size), bottom + 16.0), Anchor::Middle);
        }
        for (figure, label) in &up.marks {
            canvas.rectangle(left..right, y(*figure)..y(*figure) + 1.0, GREY);
            canvas.text(&pen, label, (left - 8.0, y(*figure)), Anchor::End);
        }
        for (curve, color) in self.colored() {
            let places: Vec<_> = points(curve).into_iter().map(|(a, b)| (x(a), y(b))).collect();
            places.windows(2).for_each(|ends| canvas.line(ends[0], ends[1], 2.0, color));
            places.iter().for_each(|&place| canvas.line(place, place, 7.0, color));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(scale: &Scale) -> Vec<&str> {
        scale.marks.iter().map(|mark| mark.1.as_str()).collect()
    }

    #[test]
    fn scales_hold_their_values() {
        let sizes = Scale::powers(2.0, &[8.0, 16e6], size_label);
        assert_eq!(labels(&sizes), ["8", "64", "512", "4K", "32K", "256K", "2M", "16M"]);
        assert_eq!([8.0, 4096.0].map(|size| (sizes.share(size) * 7.0).round()), [0.0, 3.0]);
        assert_eq!(labels(&Scale::from_zero(&[0.0, 3.4])), ["0", "1", "2", "3", "4"]);
    }

    #[test]
    fn one_value_or_none_still_makes_a_scale() {
        assert_eq!(labels(&Scale::powers(2.0, &[1024.0], size_label)), ["1K", "2K"]);
        assert_eq!(labels(&Scale::powers(2.0, &[], size_label)), ["1", "2"]);
        assert_eq!(Scale::from_zero(&[0.0]).share(0.0), 0.0);
    }
}
