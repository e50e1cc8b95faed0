//! All-gather, reduce-scatter and barrier in log n hops for any n, based on Träff's circulant
//! schedules. The distance between partners halves, rounding up, from n down to 1.
//!
//! Cost: log n α + (n - 1)/n Bβ. The blocks are packed in scratch, so calls must be small.
//! Reduce-scatter needs a commutative operator.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, ReduceOp, Span};

use crate::cost::{CallSize, CostTerms, PACKED_LIMIT};

pub(crate) struct Circulant;

/// One hop. A rank's blocks `near..far` (`outer`) are the same blocks as `0..far - near` (`inner`)
/// of the rank that is `near` places ahead.
struct CirculantHop {
    ahead: usize,
    behind: usize,
    inner: Span,
    outer: Span,
}

impl Algorithm for Circulant {
    fn name(&self) -> &'static str {
        "circulant"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (Collective::ALL_GATHER | Collective::REDUCE_SCATTER | Collective::BARRIER) =
            call.collective.even()
        else {
            return None;
        };
        let size = CallSize::of(call, facts);
        let is_supported =
            size.bytes <= PACKED_LIMIT && call.op != ReduceOp::ORDERED && facts.size() > 1;
        let hops = size.log;
        let sent_bytes = size.share() * size.bytes * size.widening;
        let local_bytes = (size.bytes + size.reduced) * size.widening;
        let far_hops = size.far * hops;
        let inter_host_bytes = size.far * sent_bytes * size.per_host;
        let terms = CostTerms {
            hops,
            far_hops,
            messages: hops,
            sent_bytes,
            inter_host_bytes,
            local_bytes,
            ..CostTerms::NONE
        };
        // Partners change at every hop, so their flows contend in the network.
        CostTerms { fan_in: hops.max(1.0), ..terms }.seconds(call, facts).filter(|_| is_supported)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let rank = plan.rank();
        let size = plan.size();
        let reduces = plan.call().collective.reduces();
        let whole = if reduces { plan.input() } else { plan.output() };
        let block = |r| if reduces { plan.input_block(r) } else { plan.output_block(r) }.len();

        // Scratch holds the blocks rotated, so that this rank's block comes first.
        let mut starts = vec![0];
        (0..size).for_each(|i| starts.push(starts[i] + block((rank + i) % size)));
        let all = whole.len();
        let wrap = starts[size - rank];
        let buffer = plan.wide_scratch(all);
        let halves = [
            (whole.slice(all - wrap..all), buffer.slice(0..wrap)),
            (whole.slice(0..all - wrap), buffer.slice(wrap..all)),
        ];
        let own = buffer.slice(0..starts[1]);
        let distances = std::iter::successors(Some(size), |far| Some(far.div_ceil(2)));
        let hop = |far: usize| {
            let near = far.div_ceil(2);
            CirculantHop {
                ahead: (rank + near) % size,
                behind: (rank + size - near) % size,
                inner: buffer.slice(0..starts[far - near]),
                outer: buffer.slice(starts[near]..starts[far]),
            }
        };
        let hops: Vec<CirculantHop> = distances.take_while(|&far| far > 1).map(hop).collect();

        if reduces {
            // Reduce-scatter: each hop sends the outer blocks ahead, and folds the blocks from
            // behind into the inner ones, until only this rank's block remains.
            halves.into_iter().for_each(|(input, buffer)| plan.reduce([input.into()], buffer));
            for CirculantHop { ahead, behind, inner, outer } in hops {
                plan.send(outer, ahead);
                plan.reduce([inner.like_from(behind), inner.into()], inner);
            }
            plan.finish([own.into()], plan.output());
        } else {
            // All-gather and barrier: run the hops in reverse, so that the known blocks double. The
            // fence orders the hops even when the blocks are empty, as a barrier needs.
            plan.copy(plan.input(), own);
            for CirculantHop { ahead, behind, inner, outer } in hops.into_iter().rev() {
                plan.send(inner, behind);
                plan.receive(ahead, outer);
                plan.fence();
            }
            halves.into_iter().for_each(|(output, buffer)| plan.copy(buffer, output));
        }
    }
}
