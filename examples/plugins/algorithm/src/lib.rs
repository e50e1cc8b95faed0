//! An algorithm for oxccl: all-reduce through rank 0, which reduces every input and sends the
//! result to each rank.
//!
//! For n ranks and B bytes it takes 2α + 2(n - 1)Bβ, where α is a link's latency and β its time
//! for a byte.

#![forbid(unsafe_code)]

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, Plugin, Source};

/// The name for `NCCL_ALGO`.
const NAME: &str = "star";

const HUB: usize = 0;

oxccl_sdk::plugin!(Plugin::new(NAME).algorithms(|_host| Ok(vec![Box::new(Star)])));

/// The algorithm.
pub struct Star;

impl Algorithm for Star {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        if call.collective != Collective::ALL_REDUCE {
            return None;
        }
        let link = if facts.host_count() > 1 { facts.far } else { facts.near };
        let message = link.overhead + call.bytes(facts.size()) as f64 / link.bandwidth;
        Some(2.0 * (link.latency + (facts.size() - 1) as f64 * message))
    }

    // The hub combines all inputs in one step, in rank order.
    fn keeps_order(&self, _call: &Call<'_>, _facts: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let (input, output) = (plan.input(), plan.output());
        // Pipeline large buffers in chunks, so that the hub's memory is bounded.
        plan.pipeline(plan.size());
        if plan.rank() != HUB {
            plan.send(input, HUB);
            plan.receive(HUB, output);
            return;
        }
        let peers = 1..plan.size();
        plan.finish([input.into()].into_iter().chain(peers.clone().map(Source::peer)), output);
        peers.for_each(|peer| plan.send(output, peer));
    }
}

#[test]
fn it_passes_the_conformance_check() {
    oxccl_sdk::check::Check::linked(&ENTRY).assert();
}
