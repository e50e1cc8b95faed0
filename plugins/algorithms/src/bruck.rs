//! Bruck's all-to-all: a block that must travel d places moves 2^k places for each bit k of d.
//!
//! Cost: log n (α + Bβ/2), and a copy for every block that moves. For small blocks among many
//! ranks; every hop is packed in scratch.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, Span};

use crate::cost::{PACKED_LIMIT, Size, Work};

/// A plan has a step for each block in each hop, which limits the number of ranks.
const MOST_RANKS: usize = 512;

/// What one such step costs, in bytes that could be copied meanwhile.
const STEP_BYTES: f64 = 400.0;

pub(crate) struct Bruck;

impl Algorithm for Bruck {
    fn name(&self) -> &'static str {
        "bruck"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (Collective::ALL_TO_ALL, 2..=MOST_RANKS) = (call.collective, facts.size()) else {
            return None;
        };
        let size = Size::of(call, facts);
        let (hops, moved) = (size.log, size.log * size.bytes / 2.0);
        let touched = (size.log / 2.0 + 1.0) * (size.bytes + size.ranks * STEP_BYTES);
        let (far_hops, crossing) = (size.far * hops, size.far * moved * size.per_host);
        let work = Work { hops, far_hops, messages: hops, moved, crossing, touched, ..Work::NONE };
        work.seconds(call, facts).filter(|_| moved <= PACKED_LIMIT)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let (rank, size, count) = (plan.rank(), plan.size(), plan.call().count);
        // Where the block is that has, in all, `distance` places to travel.
        let mut blocks: Vec<Span> =
            (0..size).map(|distance| plan.input_block((rank + distance) % size)).collect();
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
        for (distance, block) in blocks.into_iter().enumerate() {
            plan.copy(block, plan.output_block((rank + size - distance) % size));
        }
    }
}
