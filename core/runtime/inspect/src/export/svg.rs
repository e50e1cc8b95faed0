//! Renders a report as a picture, with a lane for each rank along the simulated time axis.
//!
//! Each lane has a row for receiving, a row for local work and a row for sending. A step's position
//! therefore shows its kind, as its colour does.

use std::fmt::{self, Write};

use super::{COLOURS, RankReport, Report, StepReport, plural, unit};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 16.0;
/// Where the lanes start, and how long they are.
const LEFT: f64 = 120.0;
const LENGTH: f64 = WIDTH - LEFT - 40.0;
const LINE: f64 = 20.0;
const ROW: f64 = 12.0;
const LANE: f64 = 3.0 * ROW + 12.0;
/// The narrowest bar. Rounds that are closer together share a bar, which bounds the file's size.
const MIN_BAR_WIDTH: f64 = 2.0;
/// The most messages that are drawn.
const MAX_ARROWS: usize = 512;
/// The most characters in a line of the heading.
const LINE_LENGTH: usize = 140;

struct Canvas<'a> {
    report: &'a Report,
    top: f64,
    /// The time at the end of the axis; without a simulation, the number of steps.
    extent: f64,
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn label(out: &mut String, (x, y): (f64, f64), style: &str, text: &str) -> fmt::Result {
    writeln!(out, r#"<text x="{x:.1}" y="{y:.1}" {style}>{}</text>"#, escape(text))
}

fn rect(out: &mut String, [x, y, width, height]: [f64; 4], fill: &str, tip: &str) -> fmt::Result {
    write!(out, r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" "#)?;
    writeln!(out, r#"fill="{fill}"><title>{}</title></rect>"#, escape(tip))
}

fn line(out: &mut String, from: (f64, f64), to: (f64, f64), style: &str) -> fmt::Result {
    writeln!(out, r#"<path d="M{:.1} {:.1}L{:.1} {:.1}" {style}/>"#, from.0, from.1, to.0, to.1)
}

fn row(step: &StepReport) -> usize {
    match step.kind {
        "receive" => 0,
        "send" => 2,
        _ => 1,
    }
}

pub(super) fn write(report: &Report, out: &mut String) -> fmt::Result {
    let mut heading = Vec::new();
    for line in report.heading() {
        let characters = Vec::from_iter(line.chars());
        heading.extend(characters.chunks(LINE_LENGTH).map(String::from_iter));
    }
    let steps = report.plans.iter().map(|plan| plan.steps.len()).fold(1, usize::max);
    let is_timed = report.unsimulated.is_none() && report.predicted_seconds > 0.0;
    let canvas = Canvas {
        report,
        top: (heading.len() + 3) as f64 * LINE,
        extent: if is_timed { report.predicted_seconds } else { steps as f64 },
    };
    let height = canvas.lane(report.plans.len()) + 3.0 * LINE;
    write!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" "#)?;
    writeln!(out, r#"width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">"#)?;
    write!(out, r#"<marker id="tip" refX="6" refY="3" markerWidth="6" markerHeight="6" "#)?;
    writeln!(
        out,
        r#"markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0L6 3L0 6z"/></marker>"#
    )?;
    rect(out, [0.0, 0.0, WIDTH, height], "white", &heading[0])?;
    for (index, text) in heading.iter().enumerate() {
        let style = if index == 0 { r#"font-weight="bold""# } else { "" };
        label(out, (MARGIN, (index as f64 + 1.2) * LINE), style, text)?;
    }
    canvas.lanes(out)?;
    canvas.axis(out, is_timed)?;
    for (position, plan) in report.plans.iter().enumerate() {
        let in_order = || (0..plan.steps.len()).map(|step| (step, step as f64, step as f64 + 1.0));
        match is_timed {
            true => canvas.bars(out, position, plan, plan.work.iter().copied())?,
            false => canvas.bars(out, position, plan, in_order())?,
        }
    }
    let messages = if is_timed { canvas.arrows(out)? } else { 0 };
    canvas.legend(out, messages)?;
    writeln!(out, "</svg>")
}

impl Canvas<'_> {
    fn x(&self, time: f64) -> f64 {
        LEFT + time / self.extent * LENGTH
    }

    fn lane(&self, position: usize) -> f64 {
        self.top + position as f64 * LANE
    }

    /// The top of a row of a lane.
    fn y(&self, position: usize, row: usize) -> f64 {
        self.lane(position) + 6.0 + row as f64 * ROW
    }

    fn legend(&self, out: &mut String, messages: usize) -> fmt::Result {
        let y = self.top - LINE;
        let x = |index: usize| LEFT + 110.0 * index as f64;
        for (index, (kind, colour)) in COLOURS.iter().enumerate() {
            rect(out, [x(index), y - 11.0, 18.0, ROW], colour, kind)?;
            label(out, (x(index) + 24.0, y), "", kind)?;
        }
        let text = match messages {
            0 => return Ok(()),
            1..=MAX_ARROWS => "a step's first message".into(),
            _ => format!("a step's first message (the earliest {MAX_ARROWS} of {messages})"),
        };
        let style = r#"stroke="black" marker-end="url(#tip)""#;
        line(out, (x(4) + 30.0, y - 5.0), (x(4) + 54.0, y - 5.0), style)?;
        label(out, (x(4) + 60.0, y), "", &text)
    }

    fn lanes(&self, out: &mut String) -> fmt::Result {
        for (position, plan) in self.report.plans.iter().enumerate() {
            let top = self.lane(position);
            let name = format!("rank {}", plan.rank);
            rect(out, [MARGIN, top + 2.0, WIDTH - 2.0 * MARGIN, LANE - 4.0], "#f3f3f3", &name)?;
            label(out, (MARGIN + 6.0, top + 21.0), "", &name)?;
            let small = r##"font-size="11" fill="#555""##;
            label(out, (MARGIN + 6.0, top + 36.0), small, &format!("host {}", plan.host))?;
            if plan.steps_left_out > 0 {
                let note = format!("{} left out", plural(plan.steps_left_out, "step"));
                label(out, (WIDTH - MARGIN, top - 2.0), r#"text-anchor="end""#, &note)?;
            }
        }
        Ok(())
    }

    fn axis(&self, out: &mut String, is_timed: bool) -> fmt::Result {
        let (unit, scale) = if is_timed { unit(self.extent) } else { ("", 1.0) };
        // At most ten ticks, at 1, 2 or 5 times a power of ten.
        let least = (self.extent * scale / 10.0).max(if is_timed { 0.0 } else { 1.0 });
        let power = least.log10().floor();
        let gaps = [1.0, 2.0, 5.0].map(|factor| factor * 10_f64.powf(power));
        let gap = gaps.into_iter().find(|&gap| gap >= least).unwrap_or(gaps[0] * 10.0);
        let bottom = self.lane(self.report.plans.len());
        let middle = r#"text-anchor="middle""#;
        for tick in 0..=(self.extent * scale / gap) as usize {
            let value = tick as f64 * gap;
            let digits = (-gap.log10().floor()).max(0.0) as usize;
            let x = self.x(value / scale);
            line(out, (x, self.top), (x, bottom + 4.0), r##"stroke="#d0d0d0""##)?;
            label(out, (x, bottom + LINE), middle, &format!("{value:.digits$}"))?;
        }
        let title = match is_timed {
            true => format!("simulated time in {unit}; a bar is a rank's processor at work"),
            false => "position in the plan".into(),
        };
        label(out, (LEFT + LENGTH / 2.0, bottom + 2.2 * LINE), middle, &title)
    }

    fn bars(
        &self,
        out: &mut String,
        position: usize,
        plan: &RankReport,
        work: impl Iterator<Item = (usize, f64, f64)>,
    ) -> fmt::Result {
        let mut rows: [Vec<(usize, f64, f64)>; 3] = Default::default();
        for (step, start, end) in work {
            let bars = &mut rows[row(&plan.steps[step])];
            let left = self.x(start);
            let right = self.x(end);
            match bars.last_mut() {
                Some(last)
                    if left < last.1 + 2.0 * MIN_BAR_WIDTH
                        && right < last.2 + 2.0 * MIN_BAR_WIDTH =>
                {
                    last.2 = right;
                }
                _ => bars.push((step, left, right)),
            }
        }
        for (row, bars) in rows.iter().enumerate() {
            for &(index, left, right) in bars {
                let step = &plan.steps[index];
                let top = self.y(position, row);
                let width = right - left;
                let tip = format!("{index}: {} {}", step.kind, step.flow());
                rect(out, [left, top, (width - 0.5).max(MIN_BAR_WIDTH), ROW], step.colour(), &tip)?;
                let text = match (step.kind, &step.peers[..]) {
                    ("send", [peer]) => format!("to {peer}"),
                    (_, [peer]) => format!("from {peer}"),
                    (kind, _) => kind.into(),
                };
                if width > 6.5 * text.len() as f64 + 4.0 {
                    let style = r#"font-size="10" text-anchor="middle""#;
                    label(out, (left + width / 2.0, top + 9.5), style, &text)?;
                }
            }
        }
        Ok(())
    }

    /// Draws each step's first messages, and returns how many such messages there are.
    fn arrows(&self, out: &mut String) -> Result<usize, fmt::Error> {
        let first_ends = |plan: &RankReport| {
            let mut ends = vec![0.0; plan.steps.len()];
            plan.work.iter().rev().for_each(|&(step, _, end)| ends[step] = end);
            ends
        };
        let ends: Vec<_> = self.report.plans.iter().map(first_ends).collect();
        let mut arrows = Vec::new();
        for (position, plan) in self.report.plans.iter().enumerate() {
            for step in &plan.steps {
                for &sender in &step.senders {
                    let Some(((origin, send), (start, _))) =
                        self.report.find(sender).zip(step.seconds)
                    else {
                        continue;
                    };
                    let from =
                        (self.x(ends[origin][sender.1]), self.y(origin, row(send)) + ROW / 2.0);
                    arrows.push((from, (self.x(start), self.y(position, row(step)) + ROW / 2.0)));
                }
            }
        }
        arrows.sort_by(|a, b| a.0.0.total_cmp(&b.0.0));
        let style = r#"stroke="black" stroke-width="0.7" opacity="0.55" marker-end="url(#tip)""#;
        arrows.iter().take(MAX_ARROWS).try_for_each(|&(from, to)| line(out, from, to, style))?;
        Ok(arrows.len())
    }
}
