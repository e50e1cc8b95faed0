//! All-to-all as n exchanges. In exchange k, ranks r and k - r (mod n) swap blocks.
//!
//! Cost: α + (n - 1)/n Bβ, and n - 1 messages. Out of place, the exchanges overlap freely. In
//! place, each exchange needs only one chunk of scratch.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts};

use crate::cost::CallSize;

pub(crate) struct Pairwise;

impl Algorithm for Pairwise {
    fn name(&self) -> &'static str {
        "pairwise"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let Collective::ALL_TO_ALL = call.collective.even() else { return None };
        let size = CallSize::of(call, facts);
        size.scattering(size.bytes / size.ranks, size.per_host).seconds(call, facts)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let rank = plan.rank();
        let size = plan.size();
        plan.pipeline(2);
        let partners = (0..size).map(|k| (k + size - rank) % size).filter(|&peer| peer != rank);
        let own =
            |plan: &mut Builder<'_>| plan.copy(plan.input_block(rank), plan.output_block(rank));
        for (exchange, peer) in partners.enumerate() {
            let block = plan.kept(plan.input_block(peer));
            plan.send(block, peer);
            // Copy this rank's own block while the first message is in flight.
            if exchange == 0 {
                own(plan);
            }
            plan.receive(peer, plan.output_block(peer));
        }
        if size == 1 {
            own(plan);
        }
    }
}
