//! Every rank sends its whole input to each higher rank, and reduces the inputs of the lower ranks
//! in one step.
//!
//! Cost: α + (n - 1) Bβ, and n - 1 messages. It has the fewest hops, and suits small calls among
//! few ranks. Between two ranks the input travels once, so it suits any size.

use oxccl_sdk::{Algorithm, Builder, Call, Facts};

use super::{finish_first_rank, is_inclusive};
use crate::{
    cost::{CallSize, CostTerms},
    ranks::all_sources,
};

pub(crate) struct ScanOneShot;

impl Algorithm for ScanOneShot {
    fn name(&self) -> &'static str {
        "scan_oneshot"
    }

    fn supports_scans(&self) -> bool {
        true
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        if !call.collective.is_scan() {
            return None;
        }
        let size = CallSize::of(call, facts);
        let both_ways = size.scattering(size.bytes, size.per_host);
        // Each link carries traffic one way, which costs half, as in `CallSize::rooted`.
        let sent_bytes = both_ways.sent_bytes / 2.0;
        CostTerms { sent_bytes, local_bytes: size.peers * size.bytes, ..both_ways }
            .seconds(call, facts)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let rank = plan.rank();
        let higher_ranks = rank + 1..plan.size();
        plan.pipeline(plan.size());

        // Phase 1: send the input. In place, phase 2 must wait for these sends, so a rank in the
        // middle sends a copy. Otherwise the ranks would finish one by one, from the last.
        let is_middle = rank > 0 && !higher_ranks.is_empty();
        let input = if is_middle { plan.kept(plan.input()) } else { plan.input() };
        higher_ranks.for_each(|peer| plan.send(input, peer));

        // Phase 2: reduce the inputs of the prefix in rank order.
        if rank == 0 {
            return finish_first_rank(plan);
        }
        let inputs = rank + usize::from(is_inclusive(plan));
        plan.finish(all_sources(plan, plan.input()).take(inputs), plan.output());
    }
}
