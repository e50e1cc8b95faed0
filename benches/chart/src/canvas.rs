//! A pixel buffer that can draw rectangles, lines and text.

use std::ops::Range;

use ab_glyph::{Font, FontRef, ScaleFont, point};

pub(crate) type Color = [u8; 3];

pub(crate) const TEXT_COLOR: Color = [0x1f, 0x29, 0x33];
pub(crate) const NOTE_COLOR: Color = [0x61, 0x6e, 0x7c];
pub(crate) const GREY: Color = [0xdd, 0xe1, 0xe6];

/// The height of a line of ordinary text.
pub(crate) const LINE: f32 = 20.0;
/// The space around a chart.
pub(crate) const MARGIN: f32 = 24.0;

/// Which point of a text is placed at the given position. Texts are centred vertically.
#[derive(Clone, Copy)]
pub(crate) enum Anchor {
    Start,
    Middle,
    End,
    /// The end of a text that reads upwards.
    Top,
}

/// A typeface, size and colour.
pub(crate) struct Pen {
    font: FontRef<'static>,
    size: f32,
    color: Color,
}

impl Pen {
    pub(crate) fn regular(color: Color) -> Self {
        Self::new(notosans::REGULAR_TTF, LINE, color)
    }

    pub(crate) fn bold(size: f32) -> Self {
        Self::new(notosans::BOLD_TTF, size, TEXT_COLOR)
    }

    fn new(font: &'static [u8], size: f32, color: Color) -> Self {
        Self { font: FontRef::try_from_slice(font).expect("the font is built in"), size, color }
    }

    fn advance(&self, character: char) -> f32 {
        self.font.as_scaled(self.size).h_advance(self.font.glyph_id(character))
    }

    pub(crate) fn width(&self, text: &str) -> f32 {
        text.chars().map(|character| self.advance(character)).sum()
    }

    /// Breaks `text` into at most four lines that each fit in `max_width`.
    fn wrap(&self, text: &str, max_width: f32) -> Vec<String> {
        let mut lines = Vec::<String>::new();
        for word in text.split(' ') {
            let is_last = lines.len() == 4;
            match lines.last_mut() {
                Some(line) if is_last || self.width(&format!("{line} {word}")) <= max_width => {
                    line.extend([" ", word]);
                }
                _ => lines.push(word.into()),
            }
        }
        lines.iter().map(|line| self.fit(line, max_width)).collect()
    }

    /// Shortens `text` to `max_width` by cutting out its middle, because host names may differ at
    /// either end.
    pub(crate) fn fit(&self, text: &str, max_width: f32) -> String {
        if self.width(text) <= max_width {
            return text.into();
        }
        let fitting = |characters: &mut dyn Iterator<Item = char>| -> Vec<char> {
            let mut left = (max_width - self.advance('…')) / 2.0;
            let fits = |character: &char| {
                left -= self.advance(*character);
                left >= 0.0
            };
            characters.take_while(fits).collect()
        };
        let start = fitting(&mut text.chars());
        let end = fitting(&mut text.chars().rev());
        start.iter().chain(&['…']).chain(end.iter().rev()).collect()
    }
}

pub(crate) struct Canvas {
    width: usize,
    pixels: Vec<Color>,
}

impl Canvas {
    /// Creates a canvas with a heading and `height` pixels below the heading. Also returns the y
    /// coordinate at which the heading ends.
    pub(crate) fn with_heading(
        title: &str,
        notes: &[String],
        width: f32,
        height: f32,
    ) -> (Self, f32) {
        let bold = Pen::bold(30.0);
        let regular = Pen::regular(NOTE_COLOR);
        let max_width = width - 2.0 * MARGIN;
        let lines = Vec::from_iter(notes.iter().flat_map(|note| regular.wrap(note, max_width)));
        let middle_of = |line: usize| MARGIN + 42.0 + (LINE + 2.0) * line as f32;
        let top = middle_of(lines.len()) + 10.0;
        let pixels = vec![[0xff; 3]; width as usize * (top + height) as usize];
        let mut canvas = Self { width: width as usize, pixels };
        canvas.text(&bold, &bold.fit(title, max_width), (MARGIN, MARGIN + 10.0), Anchor::Start);
        for (index, line) in lines.iter().enumerate() {
            canvas.text(&regular, line, (MARGIN, middle_of(index)), Anchor::Start);
        }
        (canvas, top)
    }

    fn blend(&mut self, x: i32, y: i32, color: Color, cover: f32) {
        let column = usize::try_from(x).ok().filter(|&x| x < self.width);
        let index = column.zip(usize::try_from(y).ok()).map(|(x, y)| y * self.width + x);
        if let Some(pixel) = index.and_then(|index| self.pixels.get_mut(index)) {
            let cover = cover.clamp(0.0, 1.0);
            for (old, new) in pixel.iter_mut().zip(color) {
                *old = (f32::from(*old) * (1.0 - cover) + f32::from(new) * cover).round() as u8;
            }
        }
    }

    pub(crate) fn rectangle(&mut self, across: Range<f32>, down: Range<f32>, color: Color) {
        for y in down.start as i32..down.end as i32 {
            (across.start as i32..across.end as i32).for_each(|x| self.blend(x, y, color, 1.0));
        }
    }

    /// Draws a line with round ends, or a dot if `from` equals `to`.
    pub(crate) fn line(&mut self, from: (f32, f32), to: (f32, f32), width: f32, color: Color) {
        let around = |a: f32, b: f32| (a.min(b) - width) as i32..=(a.max(b) + width) as i32;
        let dx = to.0 - from.0;
        let dy = to.1 - from.1;
        for y in around(from.1, to.1) {
            for x in around(from.0, to.0) {
                let px = x as f32 - from.0;
                let py = y as f32 - from.1;
                let along = ((px * dx + py * dy) / (dx * dx + dy * dy).max(1e-6)).clamp(0.0, 1.0);
                let distance = (px - along * dx).hypot(py - along * dy);
                self.blend(x, y, color, width / 2.0 + 0.5 - distance);
            }
        }
    }

    pub(crate) fn text(&mut self, pen: &Pen, text: &str, (x, y): (f32, f32), anchor: Anchor) {
        let mut caret = match anchor {
            Anchor::Start => 0.0,
            Anchor::Middle => -pen.width(text) / 2.0,
            Anchor::End | Anchor::Top => -pen.width(text),
        };
        for character in text.chars() {
            let place = point(caret, (pen.size * 0.26).round());
            let glyph = pen.font.glyph_id(character).with_scale_and_position(pen.size, place);
            caret += pen.advance(character);
            let Some(outline) = pen.font.outline_glyph(glyph) else { continue };
            let corner = outline.px_bounds().min;
            outline.draw(|along, down, cover| {
                let along = corner.x as i32 + along as i32;
                let down = corner.y as i32 + down as i32;
                let (dx, dy) =
                    if let Anchor::Top = anchor { (down, -along) } else { (along, down) };
                self.blend(x as i32 + dx, y as i32 + dy, pen.color, cover);
            });
        }
    }

    pub(crate) fn into_png(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let height = self.pixels.len() / self.width;
        let mut encoder = png::Encoder::new(&mut bytes, self.width as u32, height as u32);
        encoder.set_color(png::ColorType::Rgb);
        let written = encoder.write_header().and_then(|mut image| {
            image.write_image_data(self.pixels.as_flattened())?;
            image.finish()
        });
        written.expect("the pixels fill the picture, and memory takes any bytes");
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_keeps_both_its_ends() {
        let pen = Pen::regular(TEXT_COLOR);
        assert_eq!(pen.fit("node7", 200.0), "node7");
        let fitted = pen.fit("node7.rack12.hall-b.cluster.example.org:3", 150.0);
        assert!(fitted.starts_with("node7") && fitted.ends_with("org:3"), "{fitted}");
        assert!(pen.width(&fitted) <= 150.0);
        assert_eq!(pen.wrap("one two three", pen.width("one two")), ["one two", "three"]);
    }
}
