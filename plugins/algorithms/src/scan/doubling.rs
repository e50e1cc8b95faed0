//! A scan by recursive doubling. At each level, aligned blocks of 1, 2, 4... ranks merge in pairs.
//! Partners exchange the *totals* of their blocks, and a rank of the upper block puts the lower
//! block's total on the left of its prefix. That gives the reproducible order for any n.
//!
//! Cost: log n (α + Bβ). Suits small calls among many ranks.

use oxccl_sdk::{Algorithm, Builder, Call, Facts, Source, Span};

use super::{finish_first_rank, is_inclusive};
use crate::cost::{CallSize, CostTerms};

pub(crate) struct ScanDoubling;

impl Algorithm for ScanDoubling {
    fn name(&self) -> &'static str {
        "scan_doubling"
    }

    fn supports_scans(&self) -> bool {
        true
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (true, 2..) = (call.collective.is_scan(), facts.size()) else { return None };
        let size = CallSize::of(call, facts);
        // The first level carries inputs, and the later levels carry wide totals.
        let sent_bytes = size.bytes * (1.0 + (size.log - 1.0) * size.widening);
        CostTerms {
            hops: size.log,
            far_hops: size.far_log,
            messages: size.log,
            pipelined_bytes: size.bytes,
            sent_bytes,
            inter_host_bytes: size.far * sent_bytes * size.far_log / size.log * size.per_host,
            local_bytes: 2.0 * sent_bytes,
            ..CostTerms::NONE
        }
        .seconds(call, facts)
    }

    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let rank = plan.rank();
        let size = plan.size();
        let levels = size.next_power_of_two().ilog2() as usize;
        // A level takes scratch for the partner's total, the merged total and the prefix.
        plan.pipeline(3 * levels + 1);
        let mut total = plan.input();
        let mut prefix = is_inclusive(plan).then_some(total);

        for distance in (0..levels).map(|level| 1 << level) {
            // This rank's copy of a block's total reaches only the ranks that are a multiple of
            // the block's length above this rank. Without such a rank, the total is not needed.
            let peer = rank ^ distance;
            let needs_merged_total = rank + 2 * distance < size;
            if rank + distance < size {
                plan.send(total, peer);
            }
            let scratch = |plan: &mut Builder<'_>, len| match distance {
                1 => plan.scratch(len),
                _ => plan.wide_scratch(len),
            };
            let message = scratch(plan, 0).like_from(peer);

            // In the lower block, the partner's total changes only this rank's total.
            if rank < peer {
                if needs_merged_total {
                    total = partial_result(plan, [total.into(), message]);
                }
                continue;
            }

            // In the upper block, the partner's total may be used twice, and is then stored. The
            // merged total comes first, because the next level's partner waits for that total.
            let mut lower_total = message;
            if needs_merged_total {
                let stored = scratch(plan, total.len());
                plan.receive(peer, stored);
                lower_total = stored.into();
                total = partial_result(plan, [lower_total, total.into()]);
            }
            let sources = [lower_total].into_iter().chain(prefix.map(Source::from));
            if rank < 2 * distance {
                // The merged block starts at rank 0, so the prefix is complete.
                plan.finish(sources, plan.output());
            } else {
                prefix = Some(partial_result(plan, sources));
            }
        }
        if rank == 0 {
            finish_first_rank(plan);
        }
    }
}

/// Combines `sources` into new wide scratch.
fn partial_result(plan: &mut Builder<'_>, sources: impl IntoIterator<Item = Source>) -> Span {
    let result = plan.wide_scratch(plan.input().len());
    plan.reduce(sources, result);
    result
}
