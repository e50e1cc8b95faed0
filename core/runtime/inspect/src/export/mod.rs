//! Renders the plans of a call as text, JSON, a Graphviz graph or an SVG picture.

mod dot;
mod svg;
mod text;

use std::{collections::BTreeSet, fmt};

use oxccl_abi::{Action, Call, Facts, Operand, Plan, Step};
use oxccl_select::Choice;
use serde::Serialize;

use crate::Timeline;

/// How to render a [`Report`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A table of steps for each rank.
    Text,
    /// The report's fields.
    Json,
    /// Steps, dependencies and messages, as a graph for Graphviz.
    Dot,
    /// What each rank does over time, as a picture.
    Svg,
}

/// What a call would do, and how long it would take. Times are in seconds.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The collective.
    pub collective: &'static str,
    /// The type of an element.
    #[serde(rename = "type")]
    pub data_type: &'static str,
    /// The operator, if the collective takes one.
    pub op: Option<&'static str>,
    /// The root, if the collective takes one.
    pub root: Option<usize>,
    /// Bytes in the larger buffer.
    pub bytes: usize,
    /// The number of ranks.
    pub ranks: usize,
    /// The number of hosts.
    pub hosts: usize,
    /// The algorithm that would run.
    pub algorithm: String,
    /// The protocol that would be used.
    pub protocol: String,
    /// The warning that the call would print, if the forced choice cannot run it.
    pub fallback: Option<String>,
    /// Bytes that a step handles in a round.
    pub chunk_bytes: usize,
    /// The simulated time, or `formula_seconds` if the plans were not simulated.
    pub predicted_seconds: f64,
    /// The time by the algorithm's own cost formula.
    pub formula_seconds: f64,
    /// Why the plans were not simulated, if they were not.
    pub unsimulated: Option<String>,
    /// The plans of some of the ranks, or of all.
    pub plans: Vec<RankReport>,
}

/// One rank's plan.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RankReport {
    /// The rank.
    pub rank: usize,
    /// The rank's host number, from 0.
    pub host: u32,
    /// The ranks that this rank sends to.
    pub sends_to: Vec<usize>,
    /// The ranks that this rank receives from.
    pub receives_from: Vec<usize>,
    /// The plan's steps, in order.
    pub steps: Vec<StepReport>,
    /// The number of further steps that the report omits.
    pub steps_left_out: usize,
    /// The step, start time and end time of each round that the rank works on.
    #[serde(skip)]
    work: Vec<(usize, f64, f64)>,
}

/// One step of a plan.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// `send`, `receive`, `copy`, `reduce` or `scale`. A reduction may receive its inputs.
    pub kind: &'static str,
    /// The operands that the step reads, such as `input[256..]` or `rank 3`.
    pub inputs: Vec<String>,
    /// The operand that the step writes.
    pub output: String,
    /// The ranks that the step receives from, or the rank that it sends to.
    pub peers: Vec<usize>,
    /// Elements in each operand, over all rounds.
    pub count: usize,
    /// The number of rounds.
    pub rounds: usize,
    /// How many rounds the step runs behind a step with no lag.
    pub lag: usize,
    /// The steps of the same rank that this step waits for.
    pub after: Vec<usize>,
    /// If simulated, the rank and step that send each message of the first round.
    pub senders: Vec<(usize, usize)>,
    /// If simulated, the start of the first round and the completion of the last round.
    pub seconds: Option<(f64, f64)>,
}

impl Report {
    /// Starts a report for `choice`, with the formula's time and no plans.
    #[doc(hidden)]
    pub fn new(call: &Call<'_>, facts: &Facts<'_>, algorithm: &str, choice: &Choice) -> Self {
        Self {
            collective: call.collective.name(),
            data_type: call.data_type.name(),
            op: call.collective.reduces().then_some(call.op.name()),
            root: call.collective.is_rooted().then_some(call.root),
            bytes: call.bytes(facts.size()),
            ranks: facts.size(),
            hosts: facts.host_count(),
            algorithm: algorithm.into(),
            protocol: choice.protocol.to_string(),
            fallback: choice.fallback.clone(),
            chunk_bytes: choice.chunk_bytes,
            predicted_seconds: choice.seconds,
            formula_seconds: choice.seconds,
            unsimulated: None,
            plans: Vec::new(),
        }
    }

    /// Renders the report.
    pub fn render(&self, format: Format) -> String {
        let mut out = String::new();
        let written = match format {
            Format::Text => text::write(self, &mut out),
            Format::Dot => dot::write(self, &mut out),
            Format::Svg => svg::write(self, &mut out),
            Format::Json => {
                return serde_json::to_string(self).expect("a report has no maps") + "\n";
            }
        };
        written.map(|()| out).expect("a string takes any text")
    }

    /// The heading of every format except JSON. Control characters are replaced by spaces.
    fn heading(&self) -> Vec<String> {
        let Self { collective, data_type, algorithm, protocol, .. } = self;
        let mut call = format!("{collective}, {} of {data_type}", size(self.bytes));
        call.extend(self.op.map(|op| format!(", {op}")));
        call.extend(self.root.map(|root| format!(", root {root}")));
        let predicted = time(self.predicted_seconds);
        let formula = time(self.formula_seconds);
        let mut lines = vec![
            format!("{call}: {} on {}", plural(self.ranks, "rank"), plural(self.hosts, "host")),
            format!("algorithm {algorithm}, protocol {protocol}, chunk {}", size(self.chunk_bytes)),
            match &self.unsimulated {
                None => format!("predicted {predicted} by simulation ({formula} by its formula)"),
                Some(why) => format!("predicted {predicted} by its formula alone: {why}"),
            },
        ];
        lines.extend(self.fallback.iter().map(|why| format!("warning: {why}")));
        if self.plans.len() < self.ranks {
            lines.push(format!("showing {} of the {} ranks", self.plans.len(), self.ranks));
        }
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        lines.iter().map(|line| line.chars().map(printable).collect()).collect()
    }

    /// Finds a step by rank and index. Returns the rank's index in `plans` and the step, if shown.
    fn find(&self, (rank, step): (usize, usize)) -> Option<(usize, &StepReport)> {
        let position = self.plans.iter().position(|plan| plan.rank == rank)?;
        Some((position, self.plans[position].steps.get(step)?))
    }
}

impl RankReport {
    /// Describes the first `limit` steps of a rank's plan, with their times if it was simulated.
    #[doc(hidden)]
    pub fn new(
        rank: usize,
        host: u32,
        plan: &Plan,
        timeline: Option<Timeline>,
        limit: usize,
    ) -> Self {
        let inputs = plan.steps.iter().flat_map(|step| &step.inputs);
        let receives_from: BTreeSet<_> = inputs.filter_map(Operand::peer).collect();
        let sends_to: BTreeSet<_> = plan.steps.iter().filter_map(|s| s.output.peer()).collect();
        let mut steps: Vec<_> =
            plan.steps.iter().take(limit).map(|step| StepReport::new(step, plan)).collect();
        let Timeline { steps: times, mut work, messages } = timeline.unwrap_or_default();
        steps.iter_mut().zip(times).for_each(|(step, times)| step.seconds = Some(times));
        for message in messages.iter().filter(|message| message.step < limit) {
            steps[message.step].senders.push((message.peer, message.peer_step));
        }
        work.retain(|&(step, ..)| step < limit);
        Self {
            rank,
            host,
            sends_to: Vec::from_iter(sends_to),
            receives_from: Vec::from_iter(receives_from),
            steps_left_out: plan.steps.len() - steps.len(),
            steps,
            work,
        }
    }
}

impl StepReport {
    fn new(step: &Step, plan: &Plan) -> Self {
        let name = |operand: &Operand| match (operand.peer(), operand.wide) {
            (Some(peer), false) => format!("rank {peer}"),
            (Some(peer), true) => format!("rank {peer} (wide)"),
            (None, false) => format!("{}[{}..]", operand.place, operand.at),
            (None, true) => format!("wide[{}..]", operand.at),
        };
        let operands = step.inputs.iter().chain([&step.output]);
        let peers: Vec<_> = operands.filter_map(Operand::peer).collect();
        let kind = match step.action {
            Action::COPY if step.output.peer().is_some() => "send",
            Action::COPY if !peers.is_empty() => "receive",
            Action::FINISH => Action::REDUCE.name(),
            action => action.name(),
        };
        Self {
            kind,
            inputs: step.inputs.iter().map(name).collect(),
            output: name(&step.output),
            peers,
            count: step.count,
            rounds: plan.rounds_of(step.count),
            lag: step.lag,
            after: step.after.to_vec(),
            senders: Vec::new(),
            seconds: None,
        }
    }

    /// Formats the step's inputs and output.
    fn flow(&self) -> String {
        format!("{} -> {}", list(&self.inputs), self.output)
    }

    /// The colour for the step's kind, from Okabe and Ito's palette for colour-blind readers.
    fn colour(&self) -> &'static str {
        COLOURS.iter().find(|(kind, _)| *kind == self.kind).unwrap_or(&COLOURS[3]).1
    }
}

const COLOURS: [(&str, &str); 4] = [
    ("receive", "#56b4e9"),
    ("reduce", "#009e73"),
    ("send", "#e69f00"),
    ("copy or scale", "#999999"),
];

/// Lists the first few items, and says how many more there are.
fn list(items: &[impl fmt::Display]) -> String {
    const MAX_SHOWN: usize = 8;
    let mut words: Vec<String> = items.iter().take(MAX_SHOWN).map(ToString::to_string).collect();
    words
        .extend((items.len() > MAX_SHOWN).then(|| format!("and {} more", items.len() - MAX_SHOWN)));
    if words.is_empty() { "-".into() } else { words.join(", ") }
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats bytes in the largest unit that divides them.
fn size(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power])
}

/// The best unit for a time: its name, and the number of such units in a second.
fn unit(seconds: f64) -> (&'static str, f64) {
    [("s", 1.0), ("ms", 1e3)]
        .into_iter()
        .find(|unit| seconds * unit.1 >= 1.0)
        .unwrap_or(("us", 1e6))
}

fn time(seconds: f64) -> String {
    let (name, scale) = unit(seconds);
    format!("{:.2} {name}", seconds * scale)
}
