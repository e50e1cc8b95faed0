//! Renders a report as a Graphviz graph: a box for each rank, solid edges for dependencies, and
//! dashed edges for messages.

use std::{
    collections::BTreeSet,
    fmt::{self, Write},
};

use super::{Report, plural, time};

/// The most messages of one step that get an edge.
const MAX_EDGES: usize = 32;

/// Formats lines as a quoted label. Graphviz interprets HTML entities as well as escapes in labels.
fn label(lines: &[String]) -> String {
    let escape =
        |line: &String| line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", lines.iter().map(escape).collect::<Vec<_>>().join("\\n"))
}

pub(super) fn write(report: &Report, out: &mut String) -> fmt::Result {
    writeln!(out, "digraph plan {{\n  label={};", label(&report.heading()))?;
    writeln!(out, "  labelloc=t; newrank=true; fontname=\"sans-serif\";")?;
    writeln!(out, "  node [shape=box, penwidth=2, fontname=\"sans-serif\", fontsize=10];")?;
    for plan in &report.plans {
        let rank = plan.rank;
        let mut title = vec![format!("rank {rank} on host {}", plan.host)];
        let left_out = Some(plan.steps_left_out).filter(|&steps| steps > 0);
        title.extend(left_out.map(|steps| format!("{} left out", plural(steps, "step"))));
        writeln!(out, "  subgraph cluster_{rank} {{\n    label={};", label(&title))?;
        for (index, step) in plan.steps.iter().enumerate() {
            let mut lines = vec![
                format!("{index}: {}", step.kind),
                step.flow(),
                format!("{} in {}", plural(step.count, "element"), plural(step.rounds, "round")),
            ];
            lines.extend(
                step.seconds.map(|(start, end)| format!("{} to {}", time(start), time(end))),
            );
            let label = label(&lines);
            let colour = step.colour();
            writeln!(out, "    r{rank}s{index} [label={label}, color=\"{colour}\"];")?;
            for earlier in &step.after {
                writeln!(out, "    r{rank}s{earlier} -> r{rank}s{index};")?;
            }
        }
        writeln!(out, "  }}")?;
    }
    writeln!(out, "  edge [style=dashed, color=\"#0072b2\"];")?;
    write_messages(report, out)?;
    writeln!(out, "}}")
}

/// Draws the messages. If the step at the other end is hidden or unknown, the edge goes to a node
/// for that step's rank.
fn write_messages(report: &Report, out: &mut String) -> fmt::Result {
    let steps = || {
        report.plans.iter().flat_map(|plan| {
            plan.steps.iter().enumerate().map(|(index, step)| ((plan.rank, index), step))
        })
    };
    let received: BTreeSet<_> = steps().flat_map(|(_, step)| &step.senders).collect();
    let mut others = BTreeSet::new();
    for ((rank, index), step) in steps() {
        for (position, &peer) in step.peers.iter().enumerate().take(MAX_EDGES) {
            let sender = step.senders.get(position).filter(|&&it| report.find(it).is_some());
            match (step.kind, sender) {
                ("send", _) if received.contains(&(rank, index)) => continue,
                ("send", _) => writeln!(out, "  r{rank}s{index} -> r{peer};")?,
                (_, None) => writeln!(out, "  r{peer} -> r{rank}s{index};")?,
                (_, Some((_, sent))) => {
                    writeln!(out, "  r{peer}s{sent} -> r{rank}s{index};")?;
                    continue;
                }
            }
            others.insert(peer);
        }
    }
    others
        .iter()
        .try_for_each(|rank| writeln!(out, "  r{rank} [label=\"rank {rank}\", shape=oval];"))
}
