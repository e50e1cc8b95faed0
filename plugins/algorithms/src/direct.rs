//! Every block goes directly to the rank that needs it.
//!
//! Cost: α + (n - 1)/n Bβ, and n - 1 messages. A broadcast moves (n - 1) B. It supports any size,
//! any operator, and the uneven calls whose counts only the root knows.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts};

use crate::{
    cost::{CallSize, CostTerms, root_or_all_ranks},
    ranks::{all_sources, other_ranks},
};

pub(crate) struct Direct;

impl Algorithm for Direct {
    fn name(&self) -> &'static str {
        "direct"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let size = CallSize::of(call, facts);
        let block = size.bytes / size.ranks;
        let terms = match call.collective.even() {
            Collective::BROADCAST => size.rooted(size.bytes),
            Collective::GATHER | Collective::SCATTER => size.rooted(block),
            Collective::ALL_GATHER | Collective::REDUCE_SCATTER => {
                size.scattering(block, size.per_host)
            }
            _ => return None,
        };
        CostTerms { local_bytes: size.share() * size.reduced, ..terms }.seconds(call, facts)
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
        let collective = call.collective.even();
        plan.pipeline(if collective.reduces() { plan.size() } else { 0 });

        // A rank other than the root has a single step. Otherwise, decide which phases to run.
        let (sends, receives) = match collective {
            Collective::GATHER if rank != call.root => return plan.send(plan.input(), call.root),
            Collective::GATHER => (false, true),
            _ if !collective.is_rooted() => (true, true),
            _ if rank != call.root => return plan.receive(call.root, plan.output()),
            _ => (true, false),
        };

        // Send each peer its block, then either reduce the blocks that arrive or store them.
        for peer in other_ranks(plan).filter(|_| sends) {
            plan.send(plan.input_block(peer), peer);
        }
        if collective.reduces() {
            return plan.finish(all_sources(plan, plan.input_block(rank)), plan.output());
        }
        plan.copy(plan.input_block(rank), plan.output_block(rank));
        for peer in other_ranks(plan).rev().filter(|_| receives) {
            plan.receive(peer, plan.output_block(peer));
        }
    }
}
