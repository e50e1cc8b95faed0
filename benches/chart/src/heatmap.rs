//! A heat map of a square matrix, in colours that colour-blind readers and greyscale printers keep
//! in order.

use crate::canvas::{Anchor, Canvas, Color, GREY, LINE, MARGIN, NOTE_COLOR, Pen, TEXT_COLOR};
use crate::{figure, round_marks};

/// The minimum width of the matrix. A larger matrix gets at least one pixel for each cell.
const SIDE: usize = 640;
const LONGEST_LABEL: f32 = 220.0;
const LEGEND: f32 = 170.0;

/// A value for each pair of names.
pub struct Heatmap<'a> {
    /// The chart's title.
    pub title: &'a str,
    /// Lines under the title.
    pub notes: &'a [String],
    /// The names of the rows, and of the columns.
    pub labels: &'a [String],
    /// The figure at a row and a column, if it was measured.
    pub cell: &'a dyn Fn(usize, usize) -> Option<f64>,
    /// The figure with the brightest colour. The darkest is that of 0.
    pub top: f64,
    /// The figures' unit.
    pub unit: &'a str,
}

fn viridis(share: f64) -> Color {
    colorous::VIRIDIS.eval_continuous(share).into_array()
}

impl Heatmap<'_> {
    /// Renders the chart as a PNG file.
    pub fn png(&self) -> Vec<u8> {
        let pen = Pen::regular(TEXT_COLOR);
        let count = self.labels.len();
        let step = SIDE.div_ceil(count.max(1)) as f32;
        let side = step * count as f32;
        let shown = self.labels.iter().enumerate().step_by((LINE / step).ceil() as usize);
        let shown: Vec<_> = shown.map(|(at, label)| (at, pen.fit(label, LONGEST_LABEL))).collect();
        let gutter =
            shown.iter().map(|(_, label)| pen.width(label)).fold(0.0, f32::max).ceil() + 8.0;
        let left = MARGIN + gutter;
        let width = left + side + LEGEND;
        let height = side + gutter + MARGIN;
        let (mut canvas, top) = Canvas::with_heading(self.title, self.notes, width, height);
        for (row, column) in (0..count).flat_map(|row| (0..count).map(move |column| (row, column)))
        {
            self.draw_cell(&mut canvas, (left, top), step, row, column);
        }
        for (at, label) in &shown {
            let middle = (*at as f32 + 0.5) * step;
            canvas.text(&pen, label, (left - 8.0, top + middle), Anchor::End);
            canvas.text(&pen, label, (left + middle, top + side + 8.0), Anchor::Top);
        }
        self.draw_legend(&mut canvas, (left + side + MARGIN, top), side);
        canvas.into_png()
    }

    fn draw_cell(&self, canvas: &mut Canvas, at: (f32, f32), step: f32, row: usize, column: usize) {
        let x = at.0 + column as f32 * step;
        let y = at.1 + row as f32 * step;
        let value = (self.cell)(row, column);
        let inside = if step >= 12.0 { step - 1.0 } else { step };
        let color = value.map_or(GREY, |value| viridis(value / self.top));
        canvas.rectangle(x..x + inside, y..y + inside, color);
        if let Some(value) = value.filter(|_| step >= 52.0) {
            let pen = Pen::regular(if value < 0.6 * self.top { [0xff; 3] } else { TEXT_COLOR });
            canvas.text(&pen, &figure(value, 3), (x + step / 2.0, y + step / 2.0), Anchor::Middle);
        }
    }

    fn draw_legend(&self, canvas: &mut Canvas, (x, y): (f32, f32), side: f32) {
        let pen = Pen::regular(NOTE_COLOR);
        let bar = x..x + 20.0;
        let text = x + 28.0;
        let top = y + 1.5 * LINE;
        let height = side - 4.0 * LINE;
        canvas.text(&pen, self.unit, (x, y + 8.0), Anchor::Start);
        for row in (0..height as usize).map(|row| row as f32) {
            let color = viridis(f64::from(1.0 - row / height));
            canvas.rectangle(bar.clone(), top + row..top + row + 1.0, color);
        }
        for mark in round_marks(self.top) {
            let y = top + height * (1.0 - (mark / self.top) as f32);
            canvas.text(&pen, &figure(mark, 3), (text, y), Anchor::Start);
        }
        canvas.rectangle(bar, y + side - 21.0..y + side - 1.0, GREY);
        canvas.text(&pen, "not measured", (text, y + side - 11.0), Anchor::Start);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;

    #[test]
    fn each_of_many_cells_is_seen_and_no_gap_looks_like_zero() {
        let labels: Vec<_> = (0..700).map(|rank| format!("node{rank}")).collect();
        let cell = |row, column| match (row, column) {
            (333, 1) => Some(0.0),
            _ => (row != column).then_some(9.0),
        };
        let chart =
            Heatmap { title: "", notes: &[], labels: &labels, cell: &cell, top: 8.0, unit: "" };
        let mut reader = png::Decoder::new(Cursor::new(chart.png())).read_info().unwrap();
        let mut bytes = vec![0; reader.output_buffer_size().unwrap()];
        let width = reader.next_frame(&mut bytes).unwrap().width as usize;
        let pixels = bytes.as_chunks::<3>().0;
        let corner = pixels.iter().position(|&pixel| pixel == viridis(1.0)).unwrap() - 1;
        let at = |row: usize, column: usize| pixels[corner + row * width + column];
        assert_eq!([at(333, 0), at(333, 1), at(333, 333)], [viridis(1.0), viridis(0.0), GREY]);
    }
}
