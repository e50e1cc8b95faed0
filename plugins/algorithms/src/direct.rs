//! Every block goes straight to the rank that needs it.
//!
//! Cost: α + (n - 1)/n Bβ, and n - 1 messages; a broadcast moves (n - 1) B.
//! It serves any size, any operator, and the uneven calls whose counts only the root knows.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts};

use crate::{
    cost::{Size, Work},
    ranks::{everyone, others},
};

pub(crate) struct Direct;

impl Algorithm for Direct {
    fn name(&self) -> &'static str {
        "direct"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let size = Size::of(call, facts);
        let block = size.bytes / size.ranks;
        let work = match call.collective.even() {
            Collective::BROADCAST => size.rooted(size.bytes),
            Collective::GATHER | Collective::SCATTER => size.rooted(block),
            Collective::ALL_GATHER | Collective::REDUCE_SCATTER => {
                size.scattering(block, size.per_host)
            }
            _ => return None,
        };
        Work { touched: size.share() * size.reduced, ..work }.seconds(call, facts)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let (call, rank) = (plan.call(), plan.rank());
        let collective = call.collective.even();
        plan.pipeline(if collective.reduces() { plan.size() } else { 0 });

        let (sends, receives) = match collective {
            Collective::GATHER if rank != call.root => return plan.send(plan.input(), call.root),
            Collective::GATHER => (false, true),
            _ if !collective.is_rooted() => (true, true),
            _ if rank != call.root => return plan.receive(call.root, plan.output()),
            _ => (true, false),
        };
        for peer in others(plan).filter(|_| sends) {
            plan.send(plan.input_block(peer), peer);
        }
        if collective.reduces() {
            return plan.finish(everyone(plan, plan.input_block(rank)), plan.output());
        }
        plan.copy(plan.input_block(rank), plan.output_block(rank));
        for peer in others(plan).rev().filter(|_| receives) {
            plan.receive(peer, plan.output_block(peer));
        }
    }
}
