//! Every rank sends its whole input to each rank that needs the result, and that rank reduces all
//! the inputs.
//!
//! Cost: α + (n - 1) Bβ, and n - 1 messages. It has the fewest hops, and suits small calls among
//! few ranks. Between two ranks it sends no more bytes than a ring, so it can suit any size.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts};

use crate::{
    cost::{CallSize, CostTerms, root_or_all_ranks},
    ranks::{all_sources, other_ranks},
};

pub(crate) struct OneShot;

impl Algorithm for OneShot {
    fn name(&self) -> &'static str {
        "oneshot"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (Collective::ALL_REDUCE | Collective::REDUCE | Collective::BARRIER) = call.collective
        else {
            return None;
        };
        let size = CallSize::of(call, facts);
        let terms = match call.collective {
            Collective::REDUCE => size.rooted(size.bytes),
            _ => size.scattering(size.bytes, size.per_host),
        };
        CostTerms { local_bytes: size.peers * size.bytes, ..terms }.seconds(call, facts)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn ranks_on_network(&self, call: &Call<'_>, facts: &Facts<'_>) -> usize {
        root_or_all_ranks(call, facts)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let call = plan.call();
        plan.pipeline(plan.size());

        // Phase 1: send the input. In place, `kept` copies it first, because phase 2 overwrites it.
        if call.collective == Collective::REDUCE {
            if plan.rank() != call.root {
                return plan.send(plan.input(), call.root);
            }
        } else if plan.size() > 1 {
            let input = plan.kept(plan.input());
            other_ranks(plan).for_each(|peer| plan.send(input, peer));
        }

        // Phase 2: reduce all inputs in rank order, so that every rank gets the same bits. A
        // barrier only waits for the empty messages.
        if call.collective == Collective::BARRIER {
            other_ranks(plan).rev().for_each(|peer| plan.receive(peer, plan.output()));
        } else {
            plan.finish(all_sources(plan, plan.input()), plan.output());
        }
    }
}
