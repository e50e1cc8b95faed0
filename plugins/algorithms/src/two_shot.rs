//! Each rank takes charge of one part of the buffer: that part comes straight to it, and it sends
//! the result straight on.
//!
//! Cost: 2α + 2(n - 1)/n Bβ, and 2(n - 1) messages. The fewest bytes, with nothing rounded on the
//! way, for large calls among ranks that can all talk at once.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts};

use crate::{
    cost::{Size, Work},
    ranks::{everyone, others},
};

pub(crate) struct TwoShot;

impl Algorithm for TwoShot {
    fn name(&self) -> &'static str {
        "twoshot"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (Collective::ALL_REDUCE | Collective::REDUCE) = call.collective else { return None };
        let size = Size::of(call, facts);
        // Between two ranks, a reduce would only send half of the work away to get it back.
        let pointless = call.collective == Collective::REDUCE && facts.size() < 3;
        let one = size.scattering(size.bytes / size.ranks, size.per_host);
        let both = Work {
            hops: 2.0,
            far_hops: 2.0 * one.far_hops,
            messages: 2.0 * one.messages,
            // In a reduce the second hop is one-way, and only the root has much of it to do.
            moved: one.moved * if call.collective.is_rooted() { 1.25 } else { 2.0 },
            crossing: 2.0 * one.crossing,
            touched: one.moved,
            ..one
        };
        both.seconds(call, facts).filter(|_| !pointless)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let (call, rank, size) = (plan.call(), plan.rank(), plan.size());
        let wants_result = |rank| call.collective == Collective::ALL_REDUCE || rank == call.root;
        plan.pipeline(size);
        for peer in others(plan) {
            plan.send(plan.input().part(peer, size), peer);
        }
        let own = plan.input().part(rank, size);
        let result = if wants_result(rank) {
            plan.output().part(rank, size)
        } else {
            plan.scratch(own.len())
        };
        plan.finish(everyone(plan, own), result);
        for peer in others(plan).filter(|&peer| wants_result(peer)) {
            plan.send(result, peer);
        }
        for peer in others(plan).rev().filter(|_| wants_result(rank)) {
            plan.receive(peer, plan.output().part(peer, size));
        }
    }
}
