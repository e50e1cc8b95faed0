//! Recursive halving and doubling (Rabenseifner's algorithm). Ranks at distances 1, 2, 4...
//! exchange halves of their data and reduce, until each has one piece of the result. An all-reduce
//! then gathers the pieces by doubling.
//!
//! If n is not a power of two, the ranks form *blocks* whose sizes are the powers of two in n. Each
//! block passes its result to the next larger block, which gives the reproducible order.
//!
//! Cost: 2 log n α per segment + 2(n - 1)/n Bβ, plus up to Bβ between blocks. Calls are limited to
//! 2,048 / log n segments of 4 MiB.

use std::ops::Range;

use oxccl_sdk::{
    Algorithm, Builder, Call, Collective, Facts, ReduceOp, SCRATCH_LIMIT, Source, Span,
};

use crate::{
    cost::{CallSize, CostTerms},
    ranks::in_order,
};

/// The most hops in a plan, over all its segments.
const MAX_HOPS: f64 = 4096.0;

pub(crate) struct Halving;

/// The elements in a segment. The buffer is reduced one segment at a time, which bounds scratch.
fn segment_len(call: &Call<'_>) -> usize {
    let widest =
        if call.data_type.is_narrow_float() { size_of::<f32>() } else { call.element_size };
    SCRATCH_LIMIT / if call.op == ReduceOp::SCALED_SUM { 4 } else { 2 } / widest
}

impl Algorithm for Halving {
    fn name(&self) -> &'static str {
        "halving"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let reduces_all_ranks = call.collective.reduces() && !call.collective.is_scan();
        let (true, 2..) = (reduces_all_ranks, facts.size()) else { return None };
        let size = CallSize::of(call, facts);
        let segments =
            (size.bytes / (segment_len(call) * call.element_size) as f64).ceil().max(1.0);
        // A smaller block sends a message to each rank of the next larger block.
        let blocks: Vec<u32> =
            (0..usize::BITS).filter(|bit| facts.size() >> bit & 1 == 1).collect();
        let block_messages: f64 =
            blocks.windows(2).map(|pair| 2_f64.powi((pair[1] - pair[0]) as i32)).sum();
        let block_bytes =
            if blocks.len() > 1 { size.bytes / 2_f64.powi(blocks[0] as i32) } else { 0.0 };
        let levels = f64::from(facts.size().ilog2());
        let joins = blocks.len() as f64 - 1.0;
        let halved = size.share() * size.bytes;
        let up = halved * (1.0 + size.widening) / 2.0 + block_bytes / 2.0;
        let (hops, messages, down) = match call.collective {
            Collective::ALL_REDUCE => (
                2.0 * (levels + joins),
                2.0 * (levels + block_messages),
                halved + block_bytes / 2.0,
            ),
            Collective::REDUCE => {
                (levels + joins + 1.0, levels + block_messages + size.peers, halved)
            }
            _ => (
                levels + joins + 1.0,
                levels + block_messages + 2.0,
                halved * (segments / size.ranks).max(1.0 - 1.0 / segments).min(1.0),
            ),
        };
        // If a host's ranks are consecutive, the levels within hosts come first and move the most
        // data.
        let far_bytes = if facts.is_contiguous() {
            (1.0 - 1.0 / size.hosts) / size.share()
        } else {
            size.per_host
        };
        let terms = CostTerms {
            hops: hops * segments,
            far_hops: hops * segments * size.far_log / size.log,
            messages: messages * segments,
            sent_bytes: up + down,
            inter_host_bytes: size.far * (up + down) * far_bytes,
            local_bytes: up,
            // Partners change at every level, so their flows contend in the network.
            fan_in: levels,
            ..CostTerms::NONE
        };
        terms
            .seconds(call, facts)
            .filter(|_| 2.0 * size.log * segments <= MAX_HOPS && terms.messages <= 8.0 * MAX_HOPS)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let call = plan.call();
        let input = plan.input();
        let longest = segment_len(&call).min(input.len());
        let half = longest.div_ceil(2);
        let scaled = plan.scratch(if call.op == ReduceOp::SCALED_SUM { longest } else { 0 });
        let result = plan.scratch(if call.collective == Collective::ALL_REDUCE { 0 } else { half });
        let scratch = plan.wide_scratch(half);
        let position = BlockPosition::of(plan.rank(), plan.size());
        for start in (0..input.len().max(1)).step_by(longest.max(1)) {
            let range = start..(start + longest).min(input.len());
            let source = plan.scaled_into(input.slice(range.clone()), scaled);
            let segment = Segment { range, position: &position };
            let piece = segment.piece(position.index, position.own.len());
            let target = match call.collective {
                Collective::ALL_REDUCE => plan.output().slice(piece),
                _ => result.slice(0..piece.len().min(half)),
            };

            // Reduce-scatter the segment, then gather the pieces or send them to their owners.
            segment.reduce_scatter(plan, source, scratch, target);
            match call.collective {
                Collective::ALL_REDUCE => segment.all_gather(plan),
                _ => segment.deliver(plan, target),
            }
        }
    }
}

/// A rank's block, its index in that block, and the adjacent blocks, which may be empty.
struct BlockPosition {
    larger: Range<usize>,
    own: Range<usize>,
    smaller: Range<usize>,
    index: usize,
}

impl BlockPosition {
    fn of(rank: usize, size: usize) -> Self {
        let block_at =
            |start: usize| start..start + (size - start).checked_ilog2().map_or(0, |log| 1 << log);
        let mut larger = 0..0;
        let mut own = block_at(0);
        while !own.contains(&rank) {
            larger = own.clone();
            own = block_at(own.end);
        }
        Self { larger, smaller: block_at(own.end), index: rank - own.start, own }
    }

    /// The ranks of the larger block whose pieces make up this rank's piece, with their indices.
    fn peers_in_larger(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.index..self.larger.len()).step_by(self.own.len()).map(|i| (self.larger.start + i, i))
    }

    /// The rank of the smaller block whose piece contains this rank's piece.
    fn peer_in_smaller(&self) -> Option<usize> {
        Some(self.smaller.start + self.index.checked_rem(self.smaller.len())?)
    }

    /// The distance to the partner in each level of halving.
    fn distances(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.own.len().ilog2()).map(|level| 1 << level)
    }
}

struct Segment<'a> {
    range: Range<usize>,
    position: &'a BlockPosition,
}

fn sub_span(span: Span, start: usize, range: Range<usize>) -> Span {
    span.slice(range.start - start..range.end - start)
}

impl Segment<'_> {
    /// The range that the rank at `index` of its block holds once the segment is cut into `pieces`.
    fn piece(&self, index: usize, pieces: usize) -> Range<usize> {
        (0..pieces.ilog2()).fold(self.range.clone(), |range, level| {
            let middle = range.start + range.len().div_ceil(2);
            if index >> level & 1 == 0 { range.start..middle } else { middle..range.end }
        })
    }

    /// Reduce-scatters the segment. The final pieces end up in `target` on the largest block's
    /// ranks.
    fn reduce_scatter(&self, plan: &mut Builder<'_>, source: Span, scratch: Span, target: Span) {
        let BlockPosition { larger, own, smaller, index } = self.position;
        // The span that this rank currently holds, and the index of its first element.
        let mut held = source;
        let mut start = self.range.start;
        let work_start = self.piece(*index, 2).start;
        let combine = |plan: &mut Builder<'_>, sources, piece, is_last: bool| match is_last
            && larger.is_empty()
        {
            true => plan.finish(sources, target),
            false => plan.reduce(sources, sub_span(scratch, work_start, piece)),
        };

        // Phase 1: within the block, send half of the held range to the partner, and reduce the
        // other half with the partner's copy.
        for distance in self.position.distances() {
            let peer = own.start + (index ^ distance);
            let keep = self.piece(*index, 2 * distance);
            plan.send(sub_span(held, start, self.piece(index ^ distance, 2 * distance)), peer);
            let sources =
                in_order(plan, sub_span(held, start, keep.clone()), peer, held.like_from(peer));
            combine(plan, sources, keep, 2 * distance == own.len() && smaller.is_empty());
            held = scratch;
            start = work_start;
        }

        // Phase 2: add the smaller block's result for this piece.
        if let Some(peer_in_smaller) = self.position.peer_in_smaller() {
            let piece = self.piece(*index, own.len());
            let theirs = if smaller.len() == 1 {
                Source::peer(peer_in_smaller)
            } else {
                scratch.like_from(peer_in_smaller)
            };
            combine(plan, [sub_span(held, start, piece.clone()).into(), theirs], piece, true);
        }

        // Phase 3: pass the result on to the larger block.
        for (larger_peer, index) in self.position.peers_in_larger() {
            plan.send(sub_span(held, start, self.piece(index, larger.len())), larger_peer);
        }
    }

    /// The reverse of [`Self::reduce_scatter`]: passes the pieces down to the smaller blocks, and
    /// doubles them within each block.
    fn all_gather(&self, plan: &mut Builder<'_>) {
        let BlockPosition { larger, own, index, .. } = self.position;
        let output = plan.output();
        for (larger_peer, index) in self.position.peers_in_larger() {
            plan.receive(larger_peer, output.slice(self.piece(index, larger.len())));
        }
        if let Some(peer_in_smaller) = self.position.peer_in_smaller() {
            plan.send(output.slice(self.piece(*index, own.len())), peer_in_smaller);
        }
        for distance in self.position.distances().rev() {
            let peer = own.start + (index ^ distance);
            plan.send(output.slice(self.piece(*index, 2 * distance)), peer);
            plan.receive(peer, output.slice(self.piece(index ^ distance, 2 * distance)));
        }
    }

    /// For reduce and reduce-scatter: sends each part of the largest block's pieces, held in
    /// `result`, to the rank whose output needs it.
    fn deliver(&self, plan: &mut Builder<'_>, result: Span) {
        let call = plan.call();
        let rank = plan.rank();
        let holders = 1 << plan.size().ilog2();
        let wanted = |plan: &Builder<'_>, rank: usize| match call.collective.is_rooted()
            && rank != call.root
        {
            true => 0..0,
            false => plan.input_block(rank).range(),
        };
        let common = |a: Range<usize>, b: Range<usize>| {
            Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
        };
        let piece = self.piece(rank, holders);
        let own = wanted(plan, rank);
        for owner in (0..plan.size()).filter(|&owner| rank < holders && owner != rank) {
            common(piece.clone(), wanted(plan, owner))
                .inspect(|part| plan.send(sub_span(result, piece.start, part.clone()), owner));
        }
        for holder in 0..holders {
            let Some(part) = common(self.piece(holder, holders), own.clone()) else { continue };
            let output = sub_span(plan.output(), own.start, part.clone());
            if holder == rank {
                plan.copy(sub_span(result, piece.start, part), output);
            } else {
                plan.receive(holder, output);
            }
        }
    }
}
