//! All-reduce by recursive doubling: ranks at distances 1, 2, 4... exchange and combine their
//! partial results.
//!
//! Cost: log n (α + Bβ), plus two hops unless n is a power of two. Suits small calls among many
//! ranks.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, Source};

use crate::{
    cost::{CallSize, CostTerms},
    ranks::in_order,
};

pub(crate) struct Doubling;

impl Algorithm for Doubling {
    fn name(&self) -> &'static str {
        "doubling"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (Collective::ALL_REDUCE, 2..) = (call.collective, facts.size()) else { return None };
        let size = CallSize::of(call, facts);
        let hops = size.log + if facts.size().is_power_of_two() { 0.0 } else { 1.0 };
        let sent_bytes = hops * size.bytes * size.widening;
        let far_hops = hops * size.far_log / size.log;
        let inter_host_bytes = sent_bytes * far_hops / hops * size.per_host;
        let messages = hops;
        let pipelined_bytes = size.bytes;
        let local_bytes = sent_bytes;
        let average = f64::from(1 << facts.size().ilog2()) / size.ranks;
        CostTerms {
            hops,
            far_hops,
            messages,
            pipelined_bytes,
            sent_bytes,
            inter_host_bytes,
            local_bytes,
            average,
            ..CostTerms::NONE
        }
        .seconds(call, facts)
    }

    fn keeps_order(&self, _: &Call<'_>, facts: &Facts<'_>) -> bool {
        facts.size().is_power_of_two()
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let rank = plan.rank();
        let levels = plan.size().ilog2();
        let extra = plan.size() - (1 << levels);
        let is_paired = rank < 2 * extra;
        plan.pipeline(levels as usize + 2);

        // Phase 1: reduce to a power of two. The first `2 * extra` ranks pair up. The odd rank of
        // each pair gives its input to the even rank, and only waits for the result.
        if is_paired && rank % 2 == 1 {
            plan.send(plan.input(), rank - 1);
            return plan.receive(rank - 1, plan.output());
        }
        let mut partial = if is_paired {
            let both = plan.wide_scratch(plan.input().len());
            plan.reduce([plan.input().into(), Source::peer(rank + 1)], both);
            both
        } else {
            plan.widened(plan.input())
        };

        // Phase 2: the remaining ranks get consecutive virtual ranks, and exchange with the virtual
        // rank that differs in one bit at each level. Both partners combine in rank order, so they
        // get the same bits.
        let vrank = if is_paired { rank / 2 } else { rank - extra };
        for level in 0..levels {
            let peer_vrank = vrank ^ (1 << level);
            let peer = peer_vrank + peer_vrank.min(extra);
            let sources = in_order(plan, partial, peer, partial.like_from(peer));
            if level + 1 < levels {
                plan.send(partial, peer);
                partial = plan.wide_scratch(partial.len());
                plan.reduce(sources, partial);
            } else {
                // The last step writes the output. In place, that may be the buffer being sent, so
                // send a copy.
                let kept = plan.kept(partial);
                plan.send(kept, peer);
                plan.finish(sources, plan.output());
            }
        }

        // Phase 3: return the result to the odd rank of the pair.
        if is_paired {
            plan.send(plan.output(), rank + 1);
        }
    }
}
