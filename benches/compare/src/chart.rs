//! Draws oxccl's speedups as an SVG file, in colours that suit both light and dark pages.

use std::collections::BTreeMap;

use crate::{options::Row, report::Section};

/// The rows that are drawn, and the headings of their panels.
pub(crate) const PANELS: [(Row, &str); 4] = [
    (Row::AllReduce, "2 ranks, shared memory"),
    (Row::Shared, "2 ranks, shared buffers"),
    (Row::Tcp, "2 ranks, loopback TCP"),
    (Row::Crowded, "8 ranks on 2 cores"),
];

const INK: &str = "#717b87";
const AHEAD: &str = "#2f81d6";
const BEHIND: &str = "#d5691e";

/// The distance between two bars, and the width of a bar.
const PITCH: f64 = 44.0;
const BAR: f64 = 30.0;
const GAP: f64 = 26.0;
/// The y coordinates of the tallest bar's top and of the baseline.
const TOP: f64 = 78.0;
const BASE: f64 = 248.0;

/// The height of a line of the caption.
const LINE: f64 = 16.0;

/// A panel's heading and results.
pub(crate) type Panel<'a> = (&'static str, &'a Section);

pub(crate) fn svg(panels: &[Panel]) -> String {
    let speedups = panels.iter().flat_map(|(_, section)| &section.speedups).filter_map(|bar| bar.1);
    let highest = speedups.fold(1.0, f64::max);
    let y = |speedup: f64| BASE - (BASE - TOP) * speedup / highest;

    let mut shapes = String::new();
    let mut left = 4.0;
    for (heading, Section { speedups: bars, .. }) in panels {
        let width = PITCH * bars.len() as f64;
        shapes += &format!(
            "<path d='M{left} {:.1}h{width}' stroke='{INK}' stroke-dasharray='4 3'/>\n",
            y(1.0)
        );
        for (place, (size, speedup)) in bars.iter().enumerate() {
            let middle = left + PITCH * (place as f64 + 0.5);
            shapes += &text((middle, BASE + 16.0), "font-size='11'", size);
            let Some(speedup) = *speedup else { continue };
            let color = if speedup >= 1.0 { AHEAD } else { BEHIND };
            let x = middle - BAR / 2.0;
            let top = y(speedup);
            shapes += &format!("<path d='M{x} {BASE}V{top:.1}h{BAR}V{BASE}z' fill='{color}'/>\n");
            // Put the label of a short bar above the dashed line.
            let place = (middle, y(speedup.max(1.0)) - 6.0);
            shapes += &text(place, "font-size='12' font-weight='600'", &format!("{speedup:.2}"));
        }
        shapes +=
            &text((left + width / 2.0, BASE + 38.0), "font-size='12' font-weight='600'", heading);
        left += width + GAP;
    }

    let width = (left - GAP + 4.0).max(640.0);
    let mut height = BASE + 50.0;
    for line in caption(panels) {
        height += LINE;
        shapes += &text((4.0, height - 6.0), "text-anchor='start' font-size='11'", &line);
    }
    let title = "All-reduce: how many times as fast oxccl is as the best MPI library";
    let note = "The dashed line is the best peer at each size. A bar is the slower of the Rust \
                and C APIs.";
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='0 0 {width} {height}' font-family='system-ui, sans-serif' font-size='13' \
         text-anchor='middle' fill='{INK}'>\n<title>{title}</title>\n{}{}{shapes}</svg>\n",
        text((4.0, 20.0), "text-anchor='start' font-size='16' font-weight='600'", title),
        text((4.0, 40.0), "text-anchor='start'", note),
    )
}

/// One caption line for each peer that is missing from a panel.
fn caption(panels: &[Panel]) -> impl Iterator<Item = String> {
    let mut missing_peers = BTreeMap::<_, Vec<_>>::new();
    for (heading, section) in panels {
        section
            .missing_peers
            .iter()
            .for_each(|peer| missing_peers.entry(peer).or_default().push(*heading));
    }
    missing_peers.into_iter().map(|(peer, headings)| match headings.len() == panels.len() {
        true => format!("Without {peer}"),
        false => format!("Without {peer} for {}", headings.join("; ")),
    })
}

fn text((x, y): (f64, f64), style: &str, words: &str) -> String {
    format!("<text x='{x}' y='{y:.1}' {style}>{words}</text>\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_to_scale_a_loss_stands_out_and_a_missing_lead_has_none() {
        let bars = [Some(2.0), Some(0.5), None].map(|speedup| ("8 B".to_owned(), speedup));
        let picture =
            svg(&[("heading", &Section { speedups: bars.to_vec(), ..Section::default() })]);
        let bars: Vec<_> = picture.lines().filter(|line| line.contains("z' fill")).collect();
        assert_eq!(bars.len(), 2);
        assert!(bars[0].contains("V78.0h") && bars[0].contains(AHEAD), "{picture}");
        assert!(bars[1].contains("V205.5h") && bars[1].contains(BEHIND), "{picture}");
        assert!(picture.contains("M4 163.0h132"), "{picture}");
        assert!(!picture.contains("Without"), "{picture}");
    }

    #[test]
    fn the_caption_names_each_lacking_peer_and_where() {
        let without = |peers: &[&str]| Section {
            missing_peers: peers.iter().map(|&peer| peer.into()).collect(),
            ..Section::default()
        };
        let picture = svg(&[("one", &without(&["A"])), ("two", &without(&["A", "B"]))]);
        assert!(
            picture.contains(">Without A<") && picture.contains(">Without B for two<"),
            "{picture}"
        );
        assert!(picture.contains("height='330'"), "{picture}");
    }
}
