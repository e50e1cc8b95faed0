//! Blocks pass from each rank to the next, in a pipeline.
//!
//! Cost: (n - 1)(α + Bβ/n) for all-gather and reduce-scatter, twice that for all-reduce, and
//! (n - 1)(α + Cβ) + Bβ for broadcast and reduce in chunks of C. A rank talks to two peers only,
//! so it suits large calls among many ranks. The ranks of a host are neighbours. It needs a
//! commutative operator. Partial results of narrow floats travel as f32.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, ReduceOp, Span};

use crate::{
    cost::{Size, Work},
    partials,
};

pub(crate) struct Ring;

/// A plan has steps for each rank, which limits their number.
const MOST_RANKS: usize = 8192;

/// The same part of each block, starting with this rank's own and going backwards round the ring.
type Strand = Vec<Span>;

/// How many strands a call has.
///
/// A block cannot leave before it has come, which idles the network at every hop. So large blocks
/// go round in two strands, and one travels while the other is turned round.
fn strands(call: &Call<'_>, facts: &Facts<'_>) -> usize {
    let is_large = call.shared().bytes(facts.size()) / facts.size() >= 256 << 10;
    if is_large && facts.host_count() > 1 && !call.collective.is_rooted() { 2 } else { 1 }
}

impl Algorithm for Ring {
    fn name(&self) -> &'static str {
        "ring"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let size = Size::of(call, facts);
        let widening = partials::widening(call, &size);
        // Uneven blocks move at the pace of the largest.
        let largest = call.input_counts().iter().chain(call.output_counts()).max();
        let block =
            largest.map_or(size.bytes / size.ranks, |&n| n as f64 * call.element_size as f64);
        // A block's first hop carries an input, and its later ones a partial result.
        let mean_widening = (1.0 + (size.peers - 1.0) * widening) / size.peers;
        let (hops, moved) = match call.collective.even() {
            Collective::ALL_GATHER | Collective::REDUCE_SCATTER => {
                (size.peers, size.peers * block * mean_widening)
            }
            Collective::ALL_REDUCE => {
                (2.0 * size.peers, size.peers * block * (mean_widening + 1.0))
            }
            Collective::BROADCAST | Collective::REDUCE => (size.peers, size.bytes * widening),
            _ => return None,
        };
        let far_hops = hops * (size.hosts - 1.0) / size.peers;
        let work = Work { hops, far_hops, moved, crossing: size.far * moved, ..Work::NONE };
        let work = if call.collective.is_rooted() {
            let (filling, average) = (hops - 1.0, size.share());
            Work {
                messages: 1.0,
                pipelined: size.bytes,
                filling,
                touched: size.reduced,
                average,
                ..work
            }
        } else {
            Work { messages: hops, pipelined: block, touched: size.share() * size.reduced, ..work }
        };
        let serves = (2..=MOST_RANKS).contains(&facts.size()) && call.op != ReduceOp::ORDERED;
        work.seconds(call, facts).filter(|_| serves)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let (call, rank, size) = (plan.call(), plan.rank(), plan.size());
        let strands = strands(&call, &plan.facts());
        plan.pipeline(2 * strands + 1);
        let (input, output) = (plan.input(), plan.output());
        // The ranks backwards round the ring from this one: the owners of the blocks that pass.
        let mut owners: Vec<usize> = (0..size).rev().collect();
        owners.sort_by_key(|&owner| std::cmp::Reverse(plan.facts().hosts()[owner]));
        let own = owners.iter().take_while(|&&owner| owner != rank).count();
        owners.rotate_left(own);
        let ring = Neighbours { next: owners[size - 1], previous: owners[1] };
        let blocks = |block: &dyn Fn(usize) -> Span| {
            let strand = |i| owners.iter().map(|&owner| block(owner).part(i, strands)).collect();
            (0..strands).map(strand).collect::<Vec<Strand>>()
        };
        match call.collective.even() {
            Collective::ALL_GATHER => {
                let blocks = blocks(&|owner| plan.output_block(owner));
                for (i, strand) in blocks.iter().enumerate() {
                    plan.copy(input.part(i, strands), strand[0]);
                }
                ring.all_gather(plan, &blocks);
            }
            Collective::REDUCE_SCATTER => {
                let blocks = blocks(&|owner| plan.input_block(owner));
                ring.reduce_scatter(plan, &blocks, output);
            }
            Collective::ALL_REDUCE => {
                let own = output.part(rank, size);
                ring.reduce_scatter(plan, &blocks(&|owner| input.part(owner, size)), own);
                ring.all_gather(plan, &blocks(&|owner| output.part(owner, size)));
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
                let partial = partials::scratch(plan, input.len());
                let arriving = if owners[2 % size] == call.root { input } else { partial };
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

struct Neighbours {
    next: usize,
    previous: usize,
}

impl Neighbours {
    fn all_gather(&self, plan: &mut Builder<'_>, strands: &[Strand]) {
        for hop in 1..plan.size() {
            for blocks in strands {
                plan.send(blocks[hop - 1], self.next);
                plan.receive(self.previous, blocks[hop]);
            }
        }
    }

    fn reduce_scatter(&self, plan: &mut Builder<'_>, strands: &[Strand], result: Span) {
        let longest = strands.iter().flatten().map(|block| block.len()).max().unwrap_or(0);
        let scaled_len = if plan.call().op == ReduceOp::SCALED_SUM { longest } else { 0 };
        let mut states = Vec::new();
        for blocks in strands {
            // One is filled while the other is sent.
            let slots = [(); 2].map(|()| partials::scratch(plan, longest));
            let [first, scaled] = [(); 2].map(|()| plan.scratch(scaled_len));
            states.push((plan.scaled_into(blocks[1], first), slots, scaled));
        }
        for hop in 2..=plan.size() {
            for (i, (blocks, (partial, slots, scaled))) in
                strands.iter().zip(&mut states).enumerate()
            {
                plan.send(*partial, self.next);
                let own = plan.scaled_into(blocks[hop % blocks.len()], *scaled);
                let sources = [partial.like_from(self.previous), own.into()];
                if hop < blocks.len() {
                    *partial = slots[hop % 2].slice(0..own.len());
                    plan.reduce(sources, *partial);
                } else {
                    plan.finish(sources, result.part(i, strands.len()));
                }
            }
        }
    }
}
