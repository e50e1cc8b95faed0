//! The cost model that all built-in algorithms use.

use oxccl_sdk::{
    Call, Collective, Facts, MIN_DIRECT_READ_BYTES, MIN_DIRECT_READERS, SCRATCH_LIMIT,
};

/// The largest call whose plan may pack all blocks in scratch. It leaves room to scale and widen
/// them.
pub(crate) const PACKED_LIMIT: f64 = (SCRATCH_LIMIT / 8) as f64;

/// The fraction of a network's bandwidth that is lost for each additional concurrent sender.
const CONTENTION: f64 = 0.1;

/// The delay of a message for each other rank that shares a core.
const CONTEXT_SWITCH_SECONDS: f64 = 4e-6;

/// The bytes of a message that usually stay in a core's cache, and the relative cost of the rest.
pub(crate) const CACHED_BYTES: f64 = (64 << 10) as f64;
const UNCACHED_FACTOR: f64 = 1.5;

/// The overhead of each message that a peer on the same host reads directly from the sender's
/// buffer.
const DIRECT_READ_SECONDS: f64 = 3e-6;

/// The delay of each hop where ranks share cores.
pub(crate) fn context_switch_seconds(facts: &Facts<'_>) -> f64 {
    CONTEXT_SWITCH_SECONDS * (facts.crowding - 1.0)
}

/// What the busiest rank of a plan does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CostTerms {
    /// The longest chain of dependent messages, and how many of those go between hosts.
    pub(crate) hops: f64,
    pub(crate) far_hops: f64,
    /// Messages that the rank sends in a round, or receives if those are more.
    pub(crate) messages: f64,
    /// If the plan is pipelined, the bytes in each of those messages over all rounds.
    pub(crate) pipelined_bytes: f64,
    /// The bytes of a message that stay in a core's cache.
    pub(crate) cached_bytes: f64,
    /// The hops that it takes to fill the pipeline.
    pub(crate) fill_hops: f64,
    /// Bytes that the rank sends, or receives if those are more.
    pub(crate) sent_bytes: f64,
    /// Bytes that leave or enter the busiest host.
    pub(crate) inter_host_bytes: f64,
    /// Bytes that the rank reduces or packs.
    pub(crate) local_bytes: f64,
    /// Peers that send to the rank at the same time.
    pub(crate) fan_in: f64,
    /// The average rank's work, as a fraction of the busiest rank's.
    pub(crate) average: f64,
}

impl CostTerms {
    pub(crate) const NONE: Self = Self {
        hops: 0.0,
        far_hops: 0.0,
        messages: 0.0,
        pipelined_bytes: 0.0,
        cached_bytes: CACHED_BYTES,
        fill_hops: 0.0,
        sent_bytes: 0.0,
        inter_host_bytes: 0.0,
        local_bytes: 0.0,
        fan_in: 1.0,
        average: 1.0,
    };

    /// The predicted time: the latency of the longest chain, plus the longer of the processor time
    /// and the network time.
    pub(crate) fn seconds(self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        // The latency of one hop, averaged over near and far links.
        let near = facts.near;
        let far = facts.far;
        let far_share = if self.hops > 0.0 { self.far_hops / self.hops } else { 0.0 };
        let blend = |near: f64, far: f64| near + (far - near) * far_share;
        let overhead = blend(near.overhead, far.overhead);
        let switch = context_switch_seconds(facts);
        let hop = blend(near.latency, far.latency) + switch;

        // The costs of pipelining: filling it, stalls on shared cores, and hops that cannot
        // overlap.
        let chunk = self.pipelined_bytes.min(facts.chunk_bytes as f64);
        let rounds = (self.pipelined_bytes / facts.chunk_bytes as f64).ceil().max(1.0);
        let fill_seconds =
            self.fill_hops * chunk * blend(1.0 / near.bandwidth, 1.0 / far.bandwidth);
        let stalls = (rounds - 1.0) * self.hops * switch / 2.0;
        let unpipelined = (self.hops - self.messages).max(0.0) * 2.0 * overhead;

        // Shared memory costs more for messages that overflow the cache, unless the peers read them
        // directly.
        let in_memory = if facts.shared_memory { 1.0 - far_share } else { 0.0 };
        let message = if chunk > 0.0 { chunk } else { self.sent_bytes / self.messages.max(1.0) };
        let spreads = matches!(call.collective.even(), Collective::BROADCAST | Collective::SCATTER);
        let is_direct_read = spreads && self.messages >= MIN_DIRECT_READERS as f64;
        let (reads, spilled) =
            match is_direct_read && self.pipelined_bytes >= MIN_DIRECT_READ_BYTES as f64 {
                true => (DIRECT_READ_SECONDS * in_memory, 0.0),
                false => (0.0, (1.0 - self.cached_bytes / message).max(0.0) * in_memory),
            };
        let on_core = self.messages * rounds * (2.0 * overhead + reads)
            + self.sent_bytes / near.bandwidth * (1.0 + (UNCACHED_FACTOR - 1.0) * spilled)
            + self.local_bytes / facts.memory_bandwidth;
        let on_network =
            self.inter_host_bytes / far.bandwidth * (1.0 + CONTENTION * (self.fan_in - 1.0));
        let busy = (on_core * (facts.crowding * self.average).max(1.0)).max(on_network);
        Some(self.hops * hop + unpipelined + fill_seconds + stalls + busy)
    }
}

/// The ranks of the busiest host that use the network, in a plan in which the root of a rooted call
/// exchanges all its data with other hosts itself.
pub(crate) fn root_or_all_ranks(call: &Call<'_>, facts: &Facts<'_>) -> usize {
    if call.collective.is_rooted() { 1 } else { facts.most_per_host() }
}

/// A call's dimensions, as floats for cost formulas.
pub(crate) struct CallSize {
    /// n, the number of ranks.
    pub(crate) ranks: f64,
    /// n - 1.
    pub(crate) peers: f64,
    /// The base-2 logarithm of n, rounded up.
    pub(crate) log: f64,
    /// The number of hosts. `far_log` is how many of the log n levels go between hosts. `far` is 1
    /// if there are several hosts, and otherwise 0.
    pub(crate) hosts: f64,
    pub(crate) far_log: f64,
    pub(crate) far: f64,
    /// The most ranks on a host.
    pub(crate) per_host: f64,
    /// B, the bytes in the larger buffer.
    pub(crate) bytes: f64,
    /// B if the call reduces, else 0.
    pub(crate) reduced: f64,
    /// How many times larger a partial result is when it is kept wide.
    pub(crate) widening: f64,
}

impl CallSize {
    pub(crate) fn of(call: &Call<'_>, facts: &Facts<'_>) -> Self {
        let ranks = facts.size();
        let hosts = facts.host_count();
        let bytes = call.bytes(ranks) as f64;
        let reduces = call.collective.reduces();
        let log = |n: usize| f64::from(n.next_power_of_two().ilog2());
        Self {
            ranks: ranks as f64,
            peers: (ranks - 1) as f64,
            log: log(ranks),
            hosts: hosts as f64,
            far_log: log(if facts.is_contiguous() { hosts } else { ranks }),
            far: f64::from(u8::from(hosts > 1)),
            per_host: facts.most_per_host() as f64,
            bytes,
            reduced: if reduces { bytes } else { 0.0 },
            widening: if call.widens() { 4.0 / call.element_size as f64 } else { 1.0 },
        }
    }

    /// The bytes in a rank's block. If the blocks are uneven, the largest sets the pace.
    pub(crate) fn largest_block(&self, call: &Call<'_>) -> f64 {
        let largest = call.input_counts().iter().chain(call.output_counts()).max();
        largest.map_or(self.bytes / self.ranks, |&n| n as f64 * call.element_size as f64)
    }

    /// (n - 1) / n: the share of a buffer that belongs to the other ranks.
    pub(crate) fn share(&self) -> f64 {
        self.peers / self.ranks
    }

    /// One hop in which `senders` ranks of a host each send `block` bytes to every other rank.
    pub(crate) fn scattering(&self, block: f64, senders: f64) -> CostTerms {
        CostTerms {
            hops: 1.0,
            far_hops: self.far,
            messages: self.peers,
            pipelined_bytes: block,
            sent_bytes: self.peers * block,
            inter_host_bytes: senders * (self.ranks - self.per_host) * block,
            fan_in: self.peers.max(1.0),
            ..CostTerms::NONE
        }
    }

    /// One hop in which every other rank sends `block` bytes to the root, or receives them from it.
    pub(crate) fn rooted(&self, block: f64) -> CostTerms {
        let both_ways = self.scattering(block, 1.0);
        // A link's bandwidth is measured with traffic in both directions, so one direction costs
        // half.
        CostTerms {
            sent_bytes: both_ways.sent_bytes / 2.0,
            average: 2.0 / self.ranks,
            fan_in: 1.0,
            ..both_ways
        }
    }
}
