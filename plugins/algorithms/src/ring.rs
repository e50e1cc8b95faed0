//! Blocks pass from each rank to the next, in a pipeline.
//!
//! Cost: (n - 1)(α + Bβ/n) for all-gather and reduce-scatter, twice that for all-reduce, and
//! (n - 1)(α + Cβ) + Bβ for broadcast and reduce in chunks of C. A rank talks to two peers only,
//! so it suits large calls among many ranks. It needs a commutative operator.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, ReduceOp, Span};

use crate::cost::{Size, Work};

pub(crate) struct Ring;

/// Whether partial results travel wide. Narrow ones halve the bytes of an f16 or bf16 sum, but
/// fp8 has too few bits for that, and the sum inside an average could overflow.
fn travels_wide(call: &Call<'_>) -> bool {
    let selects = matches!(call.op, ReduceOp::MIN | ReduceOp::MAX);
    !selects && (call.op == ReduceOp::AVERAGE || call.element_size == 1)
}

impl Algorithm for Ring {
    fn name(&self) -> &'static str {
        "ring"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let size = Size::of(call, facts);
        let widening = if travels_wide(call) { size.widening } else { 1.0 };
        // Uneven blocks move at the pace of the largest.
        let largest = call.input_counts().iter().chain(call.output_counts()).max();
        let block =
            largest.map_or(size.bytes / size.ranks, |&n| n as f64 * call.element_size as f64);
        let chain = size.bytes + (size.peers - 1.0) * size.bytes.min(facts.chunk_bytes as f64);
        let (hops, moved) = match call.collective.even() {
            Collective::ALL_GATHER | Collective::REDUCE_SCATTER => {
                (size.peers, size.peers * block * widening)
            }
            Collective::ALL_REDUCE => (2.0 * size.peers, size.peers * block * (widening + 1.0)),
            Collective::BROADCAST | Collective::REDUCE => (size.peers, chain * widening),
            _ => return None,
        };
        let touched = size.reduced * if call.collective.is_rooted() { 1.0 } else { size.share() };
        let work = Work { hops, messages: hops, moved, touched, fan: 1.0 };
        work.seconds(facts).filter(|_| facts.size() > 1 && call.op != ReduceOp::ORDERED)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let (call, rank, size) = (plan.call(), plan.rank(), plan.size());
        plan.pipeline(3);
        let (input, output) = (plan.input(), plan.output());
        let ring = Neighbours { next: (rank + 1) % size, previous: (rank + size - 1) % size };
        // The owners of the blocks that pass through this rank, its own first.
        let owners = (0..size).map(|back| (rank + size - back) % size);
        let blocks = |block: &dyn Fn(usize) -> Span| owners.clone().map(block).collect::<Vec<_>>();
        match call.collective.even() {
            Collective::ALL_GATHER => {
                let blocks = blocks(&|owner| plan.output_block(owner));
                plan.copy(input, blocks[0]);
                ring.all_gather(plan, &blocks);
            }
            Collective::REDUCE_SCATTER => {
                let blocks = blocks(&|owner| plan.input_block(owner));
                ring.reduce_scatter(plan, &blocks, output);
            }
            Collective::ALL_REDUCE => {
                let results = blocks(&|owner| output.part(owner, size));
                ring.reduce_scatter(plan, &blocks(&|owner| input.part(owner, size)), results[0]);
                ring.all_gather(plan, &results);
            }
            Collective::BROADCAST if rank == call.root => {
                plan.send(input, ring.next);
                plan.copy(input, output);
            }
            Collective::BROADCAST => {
                plan.receive(ring.previous, output);
                if ring.next != call.root {
                    plan.send(output, ring.next);
                }
            }
            _ if ring.previous == call.root => plan.send(input, ring.next),
            _ => {
                let partial = partial_scratch(plan, input.len());
                let hops = (rank + size - 1 - call.root) % size;
                let arriving = if hops == 1 { input } else { partial };
                let sources = [arriving.like_from(ring.previous), input.into()];
                if rank == call.root {
                    return plan.finish(sources, output);
                }
                plan.reduce(sources, partial);
                plan.send(partial, ring.next);
            }
        }
    }
}

fn partial_scratch(plan: &mut Builder<'_>, len: usize) -> Span {
    if travels_wide(&plan.call()) { plan.wide_scratch(len) } else { plan.scratch(len) }
}

struct Neighbours {
    next: usize,
    previous: usize,
}

impl Neighbours {
    fn all_gather(&self, plan: &mut Builder<'_>, blocks: &[Span]) {
        for pair in blocks.windows(2) {
            plan.send(pair[0], self.next);
            plan.receive(self.previous, pair[1]);
        }
    }

    fn reduce_scatter(&self, plan: &mut Builder<'_>, blocks: &[Span], result: Span) {
        let longest = blocks.iter().map(|block| block.len()).max().unwrap_or(0);
        // One is filled while the other is sent.
        let slots = [(); 2].map(|()| partial_scratch(plan, longest));
        let mut partial = blocks[1];
        for (hop, &block) in blocks[2..].iter().enumerate() {
            plan.send(partial, self.next);
            let sources = [partial.like_from(self.previous), block.into()];
            partial = slots[hop % 2].slice(0..block.len());
            plan.reduce(sources, partial);
        }
        plan.send(partial, self.next);
        plan.finish([partial.like_from(self.previous), blocks[0].into()], result);
    }
}
