//! Every rank sends all of its input to each rank that wants the result, which reduces it all.
//!
//! Cost: α + (n - 1) Bβ, and n - 1 messages. The fewest hops, for small calls among few ranks.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts};

use crate::{
    cost::{Size, Work},
    ranks::{everyone, others},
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
        let size = Size::of(call, facts);
        let work = match call.collective {
            Collective::REDUCE => size.rooted(size.bytes),
            _ => size.scattering(size.bytes, size.per_host),
        };
        Work { touched: size.peers * size.bytes, ..work }.seconds(call, facts)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let call = plan.call();
        plan.pipeline(plan.size());
        if call.collective == Collective::REDUCE {
            if plan.rank() != call.root {
                return plan.send(plan.input(), call.root);
            }
        } else if plan.size() > 1 {
            let input = plan.kept(plan.input());
            others(plan).for_each(|peer| plan.send(input, peer));
        }
        if call.collective == Collective::BARRIER {
            others(plan).rev().for_each(|peer| plan.receive(peer, plan.output()));
        } else {
            plan.finish(everyone(plan, plan.input()), plan.output());
        }
    }
}
