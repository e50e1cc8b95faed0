//! Bruck's all-to-all. A block that must travel a distance d moves 2^k ranks for each set bit k of
//! d.
//!
//! Cost: log n (α + Bβ/2), and a copy of each block that moves. Suits small blocks among many
//! ranks. Every hop is packed in scratch.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, Span};

use crate::cost::{CallSize, CostTerms, PACKED_LIMIT};

/// A plan has a step for each block in each hop, which limits the number of ranks.
const MAX_RANKS: usize = 512;

/// The cost of one such step, as the bytes that could be copied in the same time.
const STEP_BYTES: f64 = 400.0;

pub(crate) struct Bruck;

impl Algorithm for Bruck {
    fn name(&self) -> &'static str {
        "bruck"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (Collective::ALL_TO_ALL, 2..=MAX_RANKS) = (call.collective, facts.size()) else {
            return None;
        };
        let size = CallSize::of(call, facts);
        let hops = size.log;
        let sent_bytes = size.log * size.bytes / 2.0;
        let local_bytes = (size.log / 2.0 + 1.0) * (size.bytes + size.ranks * STEP_BYTES);
        let far_hops = size.far * hops;
        let inter_host_bytes = size.far * sent_bytes * size.per_host;
        let terms = CostTerms {
            hops,
            far_hops,
            messages: hops,
            sent_bytes,
            inter_host_bytes,
            local_bytes,
            ..CostTerms::NONE
        };
        terms.seconds(call, facts).filter(|_| sent_bytes <= PACKED_LIMIT)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let rank = plan.rank();
        let size = plan.size();
        let count = plan.call().count;
        // `blocks[distance]` is the current location of the block with that total distance to
        // travel.
        let mut blocks: Vec<Span> =
            (0..size).map(|distance| plan.input_block((rank + distance) % size)).collect();

        // In each hop, pack the blocks whose distance has this bit and send them `bit` ranks ahead.
        // The blocks that arrive from behind take their places.
        for bit in (0..size.next_power_of_two().ilog2()).map(|level| 1 << level) {
            let moving: Vec<usize> = (0..size).filter(|distance| distance & bit != 0).collect();
            let [outgoing, incoming] = [(); 2].map(|()| plan.scratch(moving.len() * count));
            for (slot, &distance) in moving.iter().enumerate() {
                let slot = slot * count..(slot + 1) * count;
                plan.copy(blocks[distance], outgoing.slice(slot.clone()));
                blocks[distance] = incoming.slice(slot);
            }
            plan.send(outgoing, (rank + bit) % size);
            plan.receive((rank + size - bit) % size, incoming);
        }

        // The block that has travelled `distance` came from the rank that far behind.
        for (distance, block) in blocks.into_iter().enumerate() {
            plan.copy(block, plan.output_block((rank + size - distance) % size));
        }
    }
}
