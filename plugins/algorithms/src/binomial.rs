//! A binomial tree over ranges of ranks, which keeps rank order for any root.
//!
//! Cost: log n (α + Bβ) for broadcast and reduce, twice that for all-reduce, and log n α + (n -
//! 1)/n Bβ for gather and scatter. Gather, scatter and reduce-scatter must fit in scratch.

use std::ops::Range;

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, Source, Span};

use crate::{
    cost::{CallSize, CostTerms, PACKED_LIMIT},
    ranks::in_order,
};

pub(crate) struct Binomial;

/// A rank's position in the tree. At each level, adjacent ranges of 1, 2, 4... ranks merge. A
/// range's leader is the root if the range contains it, and otherwise the range's first rank.
struct BinomialNode {
    /// Each child with the range that it leads, smallest range first.
    children: Vec<(usize, Range<usize>)>,
    /// The range that this rank leads.
    range: Range<usize>,
    parent: Option<usize>,
}

impl BinomialNode {
    fn new(plan: &Builder<'_>) -> Self {
        let rank = plan.rank();
        let size = plan.size();
        let root = plan.call().root;
        let leader = |range: &Range<usize>| if range.contains(&root) { root } else { range.start };
        let mut node = Self { children: Vec::new(), range: rank..rank + 1, parent: None };

        // Merge with the sibling range at each level. While this rank leads the merged range, the
        // sibling's leader is a child. The first other leader is the parent.
        for width in (0..size.next_power_of_two().ilog2()).map(|level| 1 << level) {
            let start = node.range.start ^ width;
            let sibling = start..(start + width).min(size);
            if sibling.is_empty() {
                continue;
            }
            let merged = node.range.start.min(start)..node.range.end.max(sibling.end);
            if leader(&merged) != rank {
                node.parent = Some(leader(&merged));
                break;
            }
            node.children.push((leader(&sibling), sibling));
            node.range = merged;
        }
        node
    }

    /// The blocks of `ranks`, within a span that holds the blocks of this node's range.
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
        let size = CallSize::of(call, facts);
        let up = size.log * size.bytes * size.widening;
        let down = size.log * size.bytes;
        let blocks = size.share() * size.bytes;
        let fits = size.bytes <= PACKED_LIMIT;
        let (hops, sent_bytes, local_bytes, pipelined_bytes) = match call.collective {
            Collective::BROADCAST => (size.log, down, 0.0, size.bytes),
            Collective::REDUCE => (size.log, up, up, size.bytes),
            Collective::ALL_REDUCE => (2.0 * size.log, up + down, up, size.bytes),
            Collective::GATHER | Collective::SCATTER if fits => {
                (size.log, blocks, size.bytes / 2.0, 0.0)
            }
            Collective::REDUCE_SCATTER if fits => (2.0 * size.log, up + blocks, up, 0.0),
            _ => return None,
        };
        let far_share = size.far_log / size.log;
        let average = size.share() / size.log;
        let far_hops = hops * far_share;
        let inter_host_bytes = sent_bytes * far_share;
        let messages = hops;
        let terms = CostTerms {
            hops,
            far_hops,
            messages,
            pipelined_bytes,
            sent_bytes,
            inter_host_bytes,
            local_bytes,
            average,
            ..CostTerms::NONE
        };
        terms.seconds(call, facts).filter(|_| facts.size() > 1)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn ranks_on_network(&self, _: &Call<'_>, _: &Facts<'_>) -> usize {
        // The root carries the most.
        1
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let collective = plan.call().collective;
        let node = BinomialNode::new(plan);
        match collective {
            Collective::GATHER => return gather(plan, &node),
            Collective::SCATTER => return scatter(plan, &node, plan.input()),
            Collective::REDUCE_SCATTER => {
                // Reduce everything to the root, which then scatters the blocks.
                let all = plan.scratch(if node.parent.is_none() { plan.input().len() } else { 0 });
                reduce(plan, &node, all);
                return scatter(plan, &node, all);
            }
            _ => plan.pipeline(2),
        }

        // Phase 1, for reduce and all-reduce: reduce up the tree.
        if collective != Collective::BROADCAST {
            reduce(plan, &node, plan.output());
        }

        // Phase 2, for broadcast and all-reduce: broadcast down the tree, largest subtree first.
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
fn reduce(plan: &mut Builder<'_>, node: &BinomialNode, result: Span) {
    let mut partial = plan.input();
    let wide = plan.wide_scratch(partial.len());

    // Fold in one child per level. A leaf sends its narrow input, and any other child sends a wide
    // partial result. The root's last step writes the final result.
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

/// Each rank collects the blocks of its range, and sends them to its parent in one message.
fn gather(plan: &mut Builder<'_>, node: &BinomialNode) {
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
fn scatter(plan: &mut Builder<'_>, node: &BinomialNode, blocks: Span) {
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
