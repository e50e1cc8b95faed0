//! A binomial tree over ranges of ranks, which keeps rank order for any root.
//!
//! Cost: log n (α + Bβ) for broadcast and reduce, twice that for all-reduce, and
//! log n α + (n - 1)/n Bβ for gather and scatter. Those two, and reduce-scatter, must fit in scratch.

use std::ops::Range;

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, Source, Span};

use crate::{
    cost::{PACKED_LIMIT, Size, Work},
    ranks::in_order,
};

pub(crate) struct Binomial;

/// A rank's place in the tree. Neighbouring ranges of 1, 2, 4... ranks merge, and the root, or
/// failing that the first rank, speaks for each range.
struct Node {
    /// Each child and the ranks that it speaks for, smallest range first.
    children: Vec<(usize, Range<usize>)>,
    /// The ranks that this one speaks for.
    range: Range<usize>,
    parent: Option<usize>,
}

impl Node {
    fn new(plan: &Builder<'_>) -> Self {
        let (rank, size, root) = (plan.rank(), plan.size(), plan.call().root);
        let speaker = |range: &Range<usize>| if range.contains(&root) { root } else { range.start };
        let mut node = Self { children: Vec::new(), range: rank..rank + 1, parent: None };
        for width in (0..size.next_power_of_two().ilog2()).map(|level| 1 << level) {
            let start = node.range.start ^ width;
            let sibling = start..(start + width).min(size);
            if sibling.is_empty() {
                continue;
            }
            let merged = node.range.start.min(start)..node.range.end.max(sibling.end);
            if speaker(&merged) != rank {
                node.parent = Some(speaker(&merged));
                break;
            }
            node.children.push((speaker(&sibling), sibling));
            node.range = merged;
        }
        node
    }

    /// The blocks of `ranks` in a span that holds those of this node's range.
    fn blocks(&self, span: Span, ranks: &Range<usize>) -> Span {
        let count = span.len() / self.range.len();
        span.slice((ranks.start - self.range.start) * count..(ranks.end - self.range.start) * count)
    }
}

impl Algorithm for Binomial {
    fn name(&self) -> &'static str {
        "binomial"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let size = Size::of(call, facts);
        let (up, down) = (size.log * size.bytes * size.widening, size.log * size.bytes);
        let (blocks, fits) = (size.share() * size.bytes, size.bytes <= PACKED_LIMIT);
        let (hops, moved, touched, pipelined) = match call.collective {
            Collective::BROADCAST => (size.log, down, 0.0, size.bytes),
            Collective::REDUCE => (size.log, up, up, size.bytes),
            Collective::ALL_REDUCE => (2.0 * size.log, up + down, up, size.bytes),
            Collective::GATHER | Collective::SCATTER if fits => {
                (size.log, blocks, size.bytes / 2.0, 0.0)
            }
            Collective::REDUCE_SCATTER if fits => (2.0 * size.log, up + blocks, up, 0.0),
            _ => return None,
        };
        let (far_share, average) = (size.far_log / size.log, size.share() / size.log);
        let (far_hops, crossing, messages) = (hops * far_share, moved * far_share, hops);
        let work = Work {
            hops,
            far_hops,
            messages,
            pipelined,
            moved,
            crossing,
            touched,
            average,
            ..Work::NONE
        };
        work.seconds(call, facts).filter(|_| facts.size() > 1)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let (collective, node) = (plan.call().collective, Node::new(plan));
        match collective {
            Collective::GATHER => return gather(plan, &node),
            Collective::SCATTER => return scatter(plan, &node, plan.input()),
            Collective::REDUCE_SCATTER => {
                let all = plan.scratch(if node.parent.is_none() { plan.input().len() } else { 0 });
                reduce(plan, &node, all);
                return scatter(plan, &node, all);
            }
            _ => plan.pipeline(2),
        }
        if collective != Collective::BROADCAST {
            reduce(plan, &node, plan.output());
        }
        if collective != Collective::REDUCE {
            let from_input = collective == Collective::BROADCAST && node.parent.is_none();
            let data = if from_input { plan.input() } else { plan.output() };
            node.parent.inspect(|&parent| plan.receive(parent, data));
            node.children.iter().rev().for_each(|(child, _)| plan.send(data, *child));
            plan.copy(data, plan.output());
        }
    }
}

/// Reduces all inputs into the root's `result`.
fn reduce(plan: &mut Builder<'_>, node: &Node, result: Span) {
    let mut partial = plan.input();
    let wide = plan.wide_scratch(partial.len());
    for (level, (child, ranks)) in node.children.iter().enumerate() {
        let theirs = if ranks.len() == 1 { Source::peer(*child) } else { wide.like_from(*child) };
        let sources = in_order(plan, partial, *child, theirs);
        if node.parent.is_none() && level + 1 == node.children.len() {
            plan.finish(sources, result);
        } else {
            plan.reduce(sources, wide);
            partial = wide;
        }
    }
    node.parent.inspect(|&parent| plan.send(partial, parent));
}

fn gather(plan: &mut Builder<'_>, node: &Node) {
    let all = match node.parent {
        Some(parent) if node.children.is_empty() => return plan.send(plan.input(), parent),
        Some(_) => plan.scratch(node.range.len() * plan.call().count),
        None => plan.output(),
    };
    plan.copy(plan.input(), node.blocks(all, &(plan.rank()..plan.rank() + 1)));
    node.children.iter().for_each(|(child, ranks)| plan.receive(*child, node.blocks(all, ranks)));
    node.parent.inspect(|&parent| plan.send(all, parent));
}

/// Gives each rank its block of the root's `blocks`.
fn scatter(plan: &mut Builder<'_>, node: &Node, blocks: Span) {
    let all = match node.parent {
        Some(parent) if node.children.is_empty() => return plan.receive(parent, plan.output()),
        Some(_) => plan.scratch(node.range.len() * plan.call().count),
        None => blocks,
    };
    node.parent.inspect(|&parent| plan.receive(parent, all));
    for (child, ranks) in node.children.iter().rev() {
        plan.send(node.blocks(all, ranks), *child);
    }
    plan.copy(node.blocks(all, &(plan.rank()..plan.rank() + 1)), plan.output());
}
