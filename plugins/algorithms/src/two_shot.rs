//! A direct reduce-scatter followed by a direct all-gather. Each rank reduces one part of the
//! buffer.
//!
//! Cost: 2α + 2(n - 1)/n Bβ, and 2(n - 1) messages. It sends the fewest bytes and no partial
//! results, and suits large calls among ranks that can all communicate at once.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts};

use crate::{
    cost::{CACHED_BYTES, CallSize, CostTerms, root_or_all_ranks},
    ranks::{all_sources, other_ranks},
};

/// The bytes of all the parts in a round that stay in a core's cache.
const ROUND_BYTES: f64 = (512 << 10) as f64;

pub(crate) struct TwoShot;

impl Algorithm for TwoShot {
    fn name(&self) -> &'static str {
        "twoshot"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (Collective::ALL_REDUCE | Collective::REDUCE) = call.collective else { return None };
        let size = CallSize::of(call, facts);
        // With two ranks, a reduce would send half of the work away only to get it back.
        let is_wasteful = call.collective == Collective::REDUCE && facts.size() < 3;
        let one = size.scattering(size.bytes / size.ranks, size.per_host);
        let both = CostTerms {
            hops: 2.0,
            far_hops: 2.0 * one.far_hops,
            messages: 2.0 * one.messages,
            // In a reduce the second hop goes one way, and only the root has much to do.
            sent_bytes: one.sent_bytes * if call.collective.is_rooted() { 1.25 } else { 2.0 },
            inter_host_bytes: 2.0 * one.inter_host_bytes,
            local_bytes: one.sent_bytes,
            // Each round waits for a reply, so few ranks gain by rounds as large as the cache
            // holds.
            cached_bytes: (ROUND_BYTES / size.ranks).max(CACHED_BYTES),
            ..one
        };
        both.seconds(call, facts).filter(|_| !is_wasteful)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn ranks_on_network(&self, call: &Call<'_>, facts: &Facts<'_>) -> usize {
        root_or_all_ranks(call, facts)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let call = plan.call();
        let rank = plan.rank();
        let size = plan.size();
        let wants_result = |rank| call.collective == Collective::ALL_REDUCE || rank == call.root;
        plan.pipeline(size);

        // Phase 1: send part `peer` of the input to each peer, and reduce this rank's part of all
        // inputs in rank order.
        for peer in other_ranks(plan) {
            plan.send(plan.input().part(peer, size), peer);
        }
        let own = plan.input().part(rank, size);
        let result = if wants_result(rank) {
            plan.output().part(rank, size)
        } else {
            plan.scratch(own.len())
        };
        plan.finish(all_sources(plan, own), result);

        // Phase 2: exchange the reduced parts.
        for peer in other_ranks(plan).filter(|&peer| wants_result(peer)) {
            plan.send(result, peer);
        }
        for peer in other_ranks(plan).rev().filter(|_| wants_result(rank)) {
            plan.receive(peer, plan.output().part(peer, size));
        }
    }
}
