//! The all-gather and reduce-scatter of `hierarchical`: one ring through all hosts for each rail.
//!
//! Ring i carries the block of the ith rank of each host. That rank is also the host's *leader* in
//! the ring, so every rank uses its own adapters, and sends only to the like rank of the next host.
//! A leader shares each block with its host's other ranks, or reduces their inputs for it. On a
//! host with too few ranks, a rank leads several rings.
//!
//! Cost: Hα + (H - 1)/H Bβ on the network, for H hosts. Partial results of narrow floats are sent
//! as f32.

use std::ops::Range;

use oxccl_sdk::{Builder, Call, Facts, ReduceOp, Source};

use crate::{
    cost::{CallSize, CostTerms},
    partials,
    ring::{MAX_RANKS, channels},
};

pub(crate) fn cost(call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
    if facts.size() > MAX_RANKS || call.op == ReduceOp::ORDERED {
        return None;
    }
    let size = CallSize::of(call, facts);
    let block = size.largest_block(call);
    let far_block = block * partials::widening(call, &size);
    let fewest = ranks_by_host(facts).iter().map(Vec::len).min()? as f64;

    // The smallest host is the busiest: it owns the fewest blocks, and leads the most rings.
    let far_blocks = size.ranks - fewest;
    let far_messages = far_blocks / fewest;
    let near_messages = size.hosts * (size.per_host - 1.0);
    let hops = size.hosts * (size.per_host / fewest).ceil();
    let terms = CostTerms {
        hops,
        far_hops: hops * (size.hosts - 1.0) / size.hosts,
        // The model prices every message as it does the hops, most of which go between hosts.
        messages: far_messages + near_messages * facts.near.overhead / facts.far.overhead,
        pipelined_bytes: block,
        sent_bytes: far_messages * far_block + near_messages * block,
        inter_host_bytes: far_blocks * far_block,
        local_bytes: size.share() * size.reduced,
        ..CostTerms::NONE
    };
    terms.seconds(call, facts)
}

pub(crate) fn all_gather(plan: &mut Builder<'_>) {
    let rings = Rings::of(plan);
    let rank = plan.rank();
    let channels = channels(&plan.call(), &plan.facts());
    plan.pipeline(0);
    for channel in 0..channels {
        plan.copy(
            plan.input().part(channel, channels),
            plan.output_block(rank).part(channel, channels),
        );
    }
    for batch in rings.batches() {
        // At each hop, the leaders hold the blocks of the host that is so many hops back.
        for hop in 0..rings.hosts() {
            let is_last = hop + 1 == rings.hosts();
            for channel in 0..channels {
                let block = |plan: &Builder<'_>, ring, hop| {
                    Some(plan.output_block(rings.owner(ring, hop)?).part(channel, channels))
                };
                let own_ring = batch.clone().find(|&ring| rings.leader(ring) == rank);

                // Pass this rank's block to the next host, and then to this host's other ranks.
                if let Some(ring) = own_ring
                    && let Some(held) = block(plan, ring, hop)
                {
                    if !is_last {
                        plan.send(held, rings.next(ring));
                    }
                    rings.local_peers(rank).for_each(|peer| plan.send(held, peer));
                }

                // Take the other leaders' blocks, while this rank's next block is on the network.
                for ring in batch.clone().filter(|&ring| Some(ring) != own_ring) {
                    block(plan, ring, hop).inspect(|&held| plan.receive(rings.leader(ring), held));
                }
                if let Some(ring) = own_ring.filter(|_| !is_last) {
                    block(plan, ring, hop + 1)
                        .inspect(|&next| plan.receive(rings.previous(ring), next));
                }
            }
        }
    }
}

pub(crate) fn reduce_scatter(plan: &mut Builder<'_>) {
    let rings = Rings::of(plan);
    let rank = plan.rank();
    let call = plan.call();
    let channels = channels(&call, &plan.facts());
    plan.pipeline(channels * (2 + rings.fewest) + rings.most);

    // Each channel has two slots for partial results, so that one is filled while the other is
    // sent. In a scaled sum it also has a slot for the scaled input of each ring of a batch.
    let parts = |owner| {
        let block = plan.input_block(owner);
        (0..channels).map(move |channel| block.part(channel, channels).len())
    };
    let longest = (0..plan.size()).flat_map(parts).max().unwrap_or(0);
    let scaled_len = if call.op == ReduceOp::SCALED_SUM { longest } else { 0 };
    let mut slots = Vec::from_iter((0..channels).map(|_| {
        let scaled = Vec::from_iter((0..rings.fewest).map(|_| plan.scratch(scaled_len)));
        ([(); 2].map(|()| partials::scratch(plan, longest)), scaled)
    }));

    for batch in rings.batches() {
        // A block starts on the host after its owner's, and so reaches its owner at the last hop.
        for hop in 1..=rings.hosts() {
            for (channel, (partials, scaled)) in slots.iter_mut().enumerate() {
                let input = |plan: &mut Builder<'_>, ring: usize| {
                    let block = plan.input_block(rings.owner(ring, hop)?).part(channel, channels);
                    Some(plan.scaled_into(block, scaled[ring - batch.start]))
                };
                let own_ring = batch.clone().find(|&ring| rings.leader(ring) == rank);

                // Give the other leaders this rank's input for their blocks.
                for ring in batch.clone().filter(|&ring| Some(ring) != own_ring) {
                    input(plan, ring).inspect(|&input| plan.send(input, rings.leader(ring)));
                }

                // Add this host's inputs to the previous host's partial result, and pass that on.
                let Some(ring) = own_ring else { continue };
                let Some(own) = input(plan, ring) else { continue };
                partials.swap(0, 1);
                let partial = partials[0].slice(0..own.len());
                let previous = (hop > 1).then(|| partial.like_from(rings.previous(ring)));
                let local = rings.local_peers(rank).map(Source::peer).chain([own.into()]);
                if hop == rings.hosts() {
                    plan.finish(local.chain(previous), plan.output().part(channel, channels));
                } else {
                    plan.reduce(local.chain(previous), partial);
                    plan.send(partial, rings.next(ring));
                }
            }
        }
    }
}

fn ranks_by_host(facts: &Facts<'_>) -> Vec<Vec<usize>> {
    let mut ranks = vec![Vec::new(); facts.host_count()];
    facts.hosts().iter().enumerate().for_each(|(rank, &host)| ranks[host as usize].push(rank));
    ranks
}

/// The rings, as one host sees them.
struct Rings {
    /// Each host's ranks, starting with this host and going backwards round the rings.
    ranks: Vec<Vec<usize>>,
    /// The fewest and the most ranks on a host. There are `most` rings.
    fewest: usize,
    most: usize,
}

impl Rings {
    fn of(plan: &Builder<'_>) -> Self {
        let facts = plan.facts();
        let mut ranks = ranks_by_host(&facts);
        ranks.rotate_left(facts.hosts()[plan.rank()] as usize + 1);
        ranks.reverse();
        let fewest = ranks.iter().map(Vec::len).min().unwrap_or(1);
        Self { ranks, fewest, most: facts.most_per_host() }
    }

    fn hosts(&self) -> usize {
        self.ranks.len()
    }

    /// The rings that run together. No rank leads two rings of one batch, so a device's FIFOs never
    /// fill, however unequal the hosts are.
    fn batches(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.most).step_by(self.fewest).map(|first| first..(first + self.fewest).min(self.most))
    }

    /// The rank whose block `ring` carries for the host that is `hops` back, if that host has one.
    fn owner(&self, ring: usize, hops: usize) -> Option<usize> {
        self.ranks[hops % self.hosts()].get(ring).copied()
    }

    fn leader_at(&self, ring: usize, hops: usize) -> usize {
        let ranks = &self.ranks[hops];
        ranks[ring % ranks.len()]
    }

    fn leader(&self, ring: usize) -> usize {
        self.leader_at(ring, 0)
    }

    fn previous(&self, ring: usize) -> usize {
        self.leader_at(ring, 1)
    }

    fn next(&self, ring: usize) -> usize {
        self.leader_at(ring, self.hosts() - 1)
    }

    /// This host's other ranks, starting after `rank`, so that the leaders do not all send to the
    /// same rank first.
    fn local_peers(&self, rank: usize) -> impl Iterator<Item = usize> {
        let ranks = self.ranks[0].iter().copied();
        ranks.clone().filter(move |&peer| peer > rank).chain(ranks.filter(move |&peer| peer < rank))
    }
}
