//! All-reduce by recursive doubling: ranks 1, 2, 4... apart swap and combine what they hold.
//!
//! Cost: log n (α + Bβ), and two more hops unless n is a power of two: the first ranks then pair
//! up, and one of each pair sits the doubling out. For small calls among many ranks.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, Source};

use crate::{
    cost::{Size, Work},
    ranks::in_order,
};

pub(crate) struct Doubling;

impl Algorithm for Doubling {
    fn name(&self) -> &'static str {
        "doubling"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (Collective::ALL_REDUCE, 2..) = (call.collective, facts.size()) else { return None };
        let size = Size::of(call, facts);
        let hops = size.log + if facts.size().is_power_of_two() { 0.0 } else { 1.0 };
        let moved = hops * size.bytes * size.widening;
        let far_hops = hops * size.far_log / size.log;
        let crossing = moved * far_hops / hops * size.per_host;
        let (messages, pipelined, touched) = (hops, size.bytes, moved);
        let average = f64::from(1 << facts.size().ilog2()) / size.ranks;
        Work {
            hops,
            far_hops,
            messages,
            pipelined,
            moved,
            crossing,
            touched,
            average,
            ..Work::NONE
        }
        .seconds(call, facts)
    }

    fn keeps_order(&self, _: &Call<'_>, facts: &Facts<'_>) -> bool {
        facts.size().is_power_of_two()
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let (rank, levels) = (plan.rank(), plan.size().ilog2());
        let pairs = plan.size() - (1 << levels);
        let paired = rank < 2 * pairs;
        plan.pipeline(levels as usize + 2);
        if paired && rank % 2 == 1 {
            plan.send(plan.input(), rank - 1);
            return plan.receive(rank - 1, plan.output());
        }
        let mut partial = if paired {
            let both = plan.wide_scratch(plan.input().len());
            plan.reduce([plan.input().into(), Source::peer(rank + 1)], both);
            both
        } else {
            plan.widened(plan.input())
        };
        let seat = if paired { rank / 2 } else { rank - pairs };
        for level in 0..levels {
            let other = seat ^ (1 << level);
            let peer = other + other.min(pairs);
            let sources = in_order(plan, partial, peer, partial.like_from(peer));
            if level + 1 < levels {
                plan.send(partial, peer);
                partial = plan.wide_scratch(partial.len());
                plan.reduce(sources, partial);
            } else {
                let kept = plan.kept(partial);
                plan.send(kept, peer);
                plan.finish(sources, plan.output());
            }
        }
        if paired {
            plan.send(plan.output(), rank + 1);
        }
    }
}
