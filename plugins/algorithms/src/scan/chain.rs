//! A pipelined chain in rank order: each rank adds its input to the reduction of the lower ranks,
//! and passes the result to the next rank.
//!
//! Cost: (n - 1)(α + Cβ) + Bβ. A rank receives and sends the buffer once, so the chain suits large
//! calls. Partial results of narrow floats are sent as f32.

use oxccl_sdk::{Algorithm, Builder, Call, Facts};

use super::{finish_first_rank, is_inclusive};
use crate::{
    cost::{CallSize, CostTerms},
    partials,
};

pub(crate) struct ScanChain;

impl Algorithm for ScanChain {
    fn name(&self) -> &'static str {
        "scan_chain"
    }

    fn supports_scans(&self) -> bool {
        true
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (true, 2..) = (call.collective.is_scan(), facts.size()) else { return None };
        let size = CallSize::of(call, facts);
        let sent_bytes = size.bytes * partials::widening(call, &size);
        // The chain cannot be ordered by host, so it may leave a host several times.
        let far_hops = facts.hosts().windows(2).filter(|pair| pair[0] != pair[1]).count() as f64;
        CostTerms {
            hops: size.peers,
            far_hops,
            messages: 1.0,
            pipelined_bytes: size.bytes,
            fill_hops: size.peers - 1.0,
            sent_bytes,
            inter_host_bytes: (far_hops / size.hosts).ceil() * sent_bytes,
            local_bytes: size.bytes,
            ..CostTerms::NONE
        }
        .seconds(call, facts)
    }

    fn ranks_on_network(&self, _: &Call<'_>, facts: &Facts<'_>) -> usize {
        // Each rank sends only to the next.
        if facts.is_contiguous() { 1 } else { facts.most_per_host() }
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let call = plan.call();
        let rank = plan.rank();
        let input = plan.input();
        let output = plan.output();
        let is_wide = call.widens() && partials::travels_wide(&call);
        plan.pipeline(3);

        // Rank 0 starts the chain with its input. Every later message is a partial result.
        if rank == 0 {
            plan.send(input, 1);
            return finish_first_rank(plan);
        }
        let scratch_for_message = |plan: &mut Builder<'_>, len| match rank {
            1 => plan.scratch(len),
            _ => partials::scratch(plan, len),
        };
        let message = scratch_for_message(plan, 0).like_from(rank - 1);
        let is_last = rank + 1 == plan.size();

        // A scan outputs what it passes on, so the output is sent unless it has been rounded.
        if is_inclusive(plan) {
            if is_last || !is_wide {
                plan.finish([message, input.into()], output);
                if !is_last {
                    plan.send(output, rank + 1);
                }
            } else {
                let partial = partials::scratch(plan, input.len());
                plan.reduce([message, input.into()], partial);
                plan.send(partial, rank + 1);
                plan.finish([partial.into()], output);
            }
            return;
        }

        // An exscan outputs what it receives. The message goes straight to the output, unless
        // that would round a partial result, or overwrite the input, before the next step.
        if is_last {
            return plan.finish([message], output);
        }
        let needs_scratch = is_wide || call.in_place;
        let prefix = if needs_scratch { scratch_for_message(plan, input.len()) } else { output };
        match needs_scratch {
            true => plan.receive(rank - 1, prefix),
            false => plan.finish([message], prefix),
        }
        let partial = partials::scratch(plan, input.len());
        plan.reduce([prefix.into(), input.into()], partial);
        plan.send(partial, rank + 1);
        if needs_scratch {
            plan.finish([prefix.into()], output);
        }
    }
}
