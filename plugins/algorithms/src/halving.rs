//! Halving and doubling: ranks 1, 2, 4... apart swap halves of what they hold and reduce, until each
//! has one piece of the result, and an all-reduce then swaps the pieces back.
//!
//! Cost: 2 log n α for each segment + 2(n - 1)/n Bβ. For any n, the ranks form blocks whose sizes are
//! the powers of two in n, and each block hands its result to the next larger, which adds Bβ at
//! most. That is the reproducible order. Calls are limited to 2,048 / log n segments of 4 MiB.

use std::ops::Range;

use oxccl_sdk::{
    Algorithm, Builder, Call, Collective, Facts, ReduceOp, SCRATCH_LIMIT, Source, Span,
};

use crate::{
    cost::{Size, Work},
    ranks::in_order,
};

/// The most hops in a plan, over all its segments.
const MOST_HOPS: f64 = 4096.0;

pub(crate) struct Halving;

/// Elements in a segment: what is reduced at a time, so that scratch is bounded.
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
        let (true, 2..) = (call.collective.reduces(), facts.size()) else { return None };
        let size = Size::of(call, facts);
        let segments =
            (size.bytes / (segment_len(call) * call.element_size) as f64).ceil().max(1.0);
        // A small block sends a message to each rank of the next larger.
        let blocks: Vec<u32> =
            (0..usize::BITS).filter(|bit| facts.size() >> bit & 1 == 1).collect();
        let handovers: f64 =
            blocks.windows(2).map(|pair| 2_f64.powi((pair[1] - pair[0]) as i32)).sum();
        let handed = if blocks.len() > 1 { size.bytes / 2_f64.powi(blocks[0] as i32) } else { 0.0 };
        let (levels, joins) = (f64::from(facts.size().ilog2()), blocks.len() as f64 - 1.0);
        let halved = size.share() * size.bytes;
        let up = halved * (1.0 + size.widening) / 2.0 + handed / 2.0;
        let (hops, messages, down) = match call.collective {
            Collective::ALL_REDUCE => {
                (2.0 * (levels + joins), 2.0 * (levels + handovers), halved + handed / 2.0)
            }
            Collective::REDUCE => (levels + joins + 1.0, levels + handovers + size.peers, halved),
            _ => (
                levels + joins + 1.0,
                levels + handovers + 2.0,
                halved * (segments / size.ranks).max(1.0 - 1.0 / segments).min(1.0),
            ),
        };
        // The levels inside a host come first if its ranks are neighbours, and move the most.
        let far_bytes = if facts.is_contiguous() {
            (1.0 - 1.0 / size.hosts) / size.share()
        } else {
            size.per_host
        };
        let work = Work {
            hops: hops * segments,
            far_hops: hops * segments * size.far_log / size.log,
            messages: messages * segments,
            moved: up + down,
            crossing: size.far * (up + down) * far_bytes,
            touched: up,
            // Partners change at every level, so their flows meet in the network.
            fan: levels,
            ..Work::NONE
        };
        work.seconds(call, facts)
            .filter(|_| 2.0 * size.log * segments <= MOST_HOPS && work.messages <= 8.0 * MOST_HOPS)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let (call, input) = (plan.call(), plan.input());
        let longest = segment_len(&call).min(input.len());
        let half = longest.div_ceil(2);
        let scaled = plan.scratch(if call.op == ReduceOp::SCALED_SUM { longest } else { 0 });
        let result = plan.scratch(if call.collective == Collective::ALL_REDUCE { 0 } else { half });
        let (work, seat) = (plan.wide_scratch(half), Seat::of(plan.rank(), plan.size()));
        for start in (0..input.len().max(1)).step_by(longest.max(1)) {
            let range = start..(start + longest).min(input.len());
            let source = plan.scaled_into(input.slice(range.clone()), scaled);
            let segment = Segment { range, seat: &seat };
            let piece = segment.piece(seat.index, seat.own.len());
            let target = match call.collective {
                Collective::ALL_REDUCE => plan.output().slice(piece),
                _ => result.slice(0..piece.len().min(half)),
            };
            segment.reduce(plan, source, work, target);
            match call.collective {
                Collective::ALL_REDUCE => segment.double(plan),
                _ => segment.deliver(plan, target),
            }
        }
    }
}

/// A rank's block, and the blocks on either side, which are empty where there is none.
struct Seat {
    larger: Range<usize>,
    own: Range<usize>,
    smaller: Range<usize>,
    index: usize,
}

impl Seat {
    fn of(rank: usize, size: usize) -> Self {
        let block_at =
            |start: usize| start..start + (size - start).checked_ilog2().map_or(0, |log| 1 << log);
        let (mut larger, mut own) = (0..0, block_at(0));
        while !own.contains(&rank) {
            (larger, own) = (own.clone(), block_at(own.end));
        }
        Self { larger, smaller: block_at(own.end), index: rank - own.start, own }
    }

    /// The ranks of the larger block whose pieces make up this one's, with their indices.
    fn uppers(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.index..self.larger.len()).step_by(self.own.len()).map(|i| (self.larger.start + i, i))
    }

    /// The rank of the smaller block whose piece holds this one's.
    fn lower(&self) -> Option<usize> {
        Some(self.smaller.start + self.index.checked_rem(self.smaller.len())?)
    }

    /// The distance to the partner in each level of halving.
    fn distances(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.own.len().ilog2()).map(|level| 1 << level)
    }
}

struct Segment<'a> {
    range: Range<usize>,
    seat: &'a Seat,
}

fn within(span: Span, start: usize, range: Range<usize>) -> Span {
    span.slice(range.start - start..range.end - start)
}

impl Segment<'_> {
    /// What the rank at `index` of its block holds once the segment is cut into `pieces`.
    fn piece(&self, index: usize, pieces: usize) -> Range<usize> {
        (0..pieces.ilog2()).fold(self.range.clone(), |range, level| {
            let middle = range.start + range.len().div_ceil(2);
            if index >> level & 1 == 0 { range.start..middle } else { middle..range.end }
        })
    }

    /// Halves, and passes results up the blocks. The largest block's pieces end in `target`.
    fn reduce(&self, plan: &mut Builder<'_>, source: Span, work: Span, target: Span) {
        let Seat { larger, own, smaller, index } = self.seat;
        // What this rank holds, and the element at which that span starts.
        let (mut held, mut start) = (source, self.range.start);
        let work_start = self.piece(*index, 2).start;
        let combine = |plan: &mut Builder<'_>, sources, piece, is_last: bool| match is_last
            && larger.is_empty()
        {
            true => plan.finish(sources, target),
            false => plan.reduce(sources, within(work, work_start, piece)),
        };
        for distance in self.seat.distances() {
            let peer = own.start + (index ^ distance);
            let keep = self.piece(*index, 2 * distance);
            plan.send(within(held, start, self.piece(index ^ distance, 2 * distance)), peer);
            let sources =
                in_order(plan, within(held, start, keep.clone()), peer, held.like_from(peer));
            combine(plan, sources, keep, 2 * distance == own.len() && smaller.is_empty());
            (held, start) = (work, work_start);
        }
        if let Some(lower) = self.seat.lower() {
            let piece = self.piece(*index, own.len());
            let theirs =
                if smaller.len() == 1 { Source::peer(lower) } else { work.like_from(lower) };
            combine(plan, [within(held, start, piece.clone()).into(), theirs], piece, true);
        }
        for (upper, index) in self.seat.uppers() {
            plan.send(within(held, start, self.piece(index, larger.len())), upper);
        }
    }

    /// Passes the pieces down the blocks, and doubles them in each.
    fn double(&self, plan: &mut Builder<'_>) {
        let (Seat { larger, own, index, .. }, output) = (self.seat, plan.output());
        for (upper, index) in self.seat.uppers() {
            plan.receive(upper, output.slice(self.piece(index, larger.len())));
        }
        if let Some(lower) = self.seat.lower() {
            plan.send(output.slice(self.piece(*index, own.len())), lower);
        }
        for distance in self.seat.distances().rev() {
            let peer = own.start + (index ^ distance);
            plan.send(output.slice(self.piece(*index, 2 * distance)), peer);
            plan.receive(peer, output.slice(self.piece(index ^ distance, 2 * distance)));
        }
    }

    /// Sends each part of the largest block's pieces, here in `result`, to the rank that wants it.
    fn deliver(&self, plan: &mut Builder<'_>, result: Span) {
        let (call, rank, holders) = (plan.call(), plan.rank(), 1 << plan.size().ilog2());
        let wanted = |plan: &Builder<'_>, rank: usize| match call.collective.is_rooted()
            && rank != call.root
        {
            true => 0..0,
            false => plan.input_block(rank).range(),
        };
        let common = |a: Range<usize>, b: Range<usize>| {
            Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
        };
        let (piece, own) = (self.piece(rank, holders), wanted(plan, rank));
        for owner in (0..plan.size()).filter(|&owner| rank < holders && owner != rank) {
            common(piece.clone(), wanted(plan, owner))
                .inspect(|part| plan.send(within(result, piece.start, part.clone()), owner));
        }
        for holder in 0..holders {
            let Some(part) = common(self.piece(holder, holders), own.clone()) else { continue };
            let output = within(plan.output(), own.start, part.clone());
            if holder == rank {
                plan.copy(within(result, piece.start, part), output);
            } else {
                plan.receive(holder, output);
            }
        }
    }
}
