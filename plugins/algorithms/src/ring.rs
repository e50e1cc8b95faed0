//! A pipelined ring: blocks pass from each rank to the next.
//!
//! Cost: (n - 1)(α + Bβ/n) for all-gather and reduce-scatter, and twice that for all-reduce.
//! Broadcast and reduce cost (n - 1)(α + Cβ) + Bβ.
//!
//! A rank talks to only two peers, so the ring suits large calls among many ranks. A host's ranks
//! are adjacent in the ring. It needs a commutative operator. Partial results of narrow floats are
//! sent as f32.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts, ReduceOp, Span};

use crate::{
    cost::{CallSize, CostTerms},
    partials,
};

pub(crate) struct Ring;

/// A plan has steps for each rank, which limits their number.
pub(crate) const MAX_RANKS: usize = 8192;

/// One of the parallel rings: the same part of every block, starting with this rank's block and
/// going backwards round the ring.
type RingChannel = Vec<Span>;

/// The number of channels for a call.
///
/// A block cannot be forwarded before it has arrived, which leaves the network idle at every hop.
/// Large blocks are therefore split into two channels, so that one is in flight while the other is
/// being reduced.
pub(crate) fn channels(call: &Call<'_>, facts: &Facts<'_>) -> usize {
    let is_large = call.shared().bytes(facts.size()) / facts.size() >= 256 << 10;
    if is_large && facts.host_count() > 1 && !call.collective.is_rooted() { 2 } else { 1 }
}

impl Algorithm for Ring {
    fn name(&self) -> &'static str {
        "ring"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let size = CallSize::of(call, facts);
        let widening = partials::widening(call, &size);
        let block = size.largest_block(call);
        // A block's first hop carries an input, and its later hops carry a partial result.
        let mean_widening = (1.0 + (size.peers - 1.0) * widening) / size.peers;
        let (hops, sent_bytes) = match call.collective.even() {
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
        let terms = CostTerms {
            hops,
            far_hops,
            sent_bytes,
            inter_host_bytes: size.far * sent_bytes,
            ..CostTerms::NONE
        };
        let terms = if call.collective.is_rooted() {
            let fill_hops = hops - 1.0;
            let average = size.share();
            CostTerms {
                messages: 1.0,
                pipelined_bytes: size.bytes,
                fill_hops,
                local_bytes: size.reduced,
                average,
                ..terms
            }
        } else {
            CostTerms {
                messages: hops,
                pipelined_bytes: block,
                local_bytes: size.share() * size.reduced,
                ..terms
            }
        };
        let is_supported = (2..=MAX_RANKS).contains(&facts.size()) && call.op != ReduceOp::ORDERED;
        terms.seconds(call, facts).filter(|_| is_supported)
    }

    fn ranks_on_network(&self, _: &Call<'_>, _: &Facts<'_>) -> usize {
        // The last rank of a host sends to the first rank of the next.
        1
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let call = plan.call();
        let rank = plan.rank();
        let size = plan.size();
        let channels = channels(&call, &plan.facts());
        plan.pipeline(2 * channels + 1);
        let input = plan.input();
        let output = plan.output();
        // Order the ring by host. `owners` lists the ranks backwards from this rank, which is the
        // order in which their blocks pass through it.
        let mut owners: Vec<usize> = (0..size).rev().collect();
        owners.sort_by_key(|&owner| std::cmp::Reverse(plan.facts().hosts()[owner]));
        let own = owners.iter().take_while(|&&owner| owner != rank).count();
        owners.rotate_left(own);
        let ring = RingNeighbours { next: owners[size - 1], previous: owners[1] };
        let blocks = |block: &dyn Fn(usize) -> Span| {
            let channel = |i| owners.iter().map(|&owner| block(owner).part(i, channels)).collect();
            (0..channels).map(channel).collect::<Vec<RingChannel>>()
        };
        match call.collective.even() {
            Collective::ALL_GATHER => {
                let blocks = blocks(&|owner| plan.output_block(owner));
                for (i, channel) in blocks.iter().enumerate() {
                    plan.copy(input.part(i, channels), channel[0]);
                }
                ring.all_gather(plan, &blocks);
            }
            Collective::REDUCE_SCATTER => {
                let blocks = blocks(&|owner| plan.input_block(owner));
                ring.reduce_scatter(plan, &blocks, output);
            }
            Collective::ALL_REDUCE => {
                // Reduce each rank's part of the buffer, then circulate the finished parts.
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
            // Reduce: a chain that starts at the rank after the root, and ends at the root.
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

struct RingNeighbours {
    next: usize,
    previous: usize,
}

impl RingNeighbours {
    /// At each hop, forwards the block that arrived at the previous hop.
    fn all_gather(&self, plan: &mut Builder<'_>, channels: &[RingChannel]) {
        for hop in 1..plan.size() {
            for blocks in channels {
                plan.send(blocks[hop - 1], self.next);
                plan.receive(self.previous, blocks[hop]);
            }
        }
    }

    /// At each hop, sends a partial result on, and adds this rank's input to the partial result
    /// that arrives. After n - 1 hops, this rank holds its own block's full result.
    fn reduce_scatter(&self, plan: &mut Builder<'_>, channels: &[RingChannel], result: Span) {
        let longest = channels.iter().flatten().map(|block| block.len()).max().unwrap_or(0);
        let scaled_len = if plan.call().op == ReduceOp::SCALED_SUM { longest } else { 0 };
        let mut states = Vec::new();
        for blocks in channels {
            // Two slots, so that one is filled while the other is sent.
            let slots = [(); 2].map(|()| partials::scratch(plan, longest));
            let [first, scaled] = [(); 2].map(|()| plan.scratch(scaled_len));
            states.push((plan.scaled_into(blocks[1], first), slots, scaled));
        }
        for hop in 2..=plan.size() {
            for (i, (blocks, (partial, slots, scaled))) in
                channels.iter().zip(&mut states).enumerate()
            {
                plan.send(*partial, self.next);
                let own = plan.scaled_into(blocks[hop % blocks.len()], *scaled);
                let sources = [partial.like_from(self.previous), own.into()];
                if hop < blocks.len() {
                    *partial = slots[hop % 2].slice(0..own.len());
                    plan.reduce(sources, *partial);
                } else {
                    plan.finish(sources, result.part(i, channels.len()));
                }
            }
        }
    }
}
