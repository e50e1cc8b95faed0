//! The cost model that all the algorithms price themselves by.

use oxccl_sdk::{
    Call, Collective, Facts, MIN_DIRECT_READ_BYTES, MIN_DIRECT_READERS, SCRATCH_LIMIT,
};

/// The most bytes in a call whose plan gathers all blocks in scratch. It leaves room for them to
/// be scaled and widened.
pub(crate) const PACKED_LIMIT: f64 = (SCRATCH_LIMIT / 8) as f64;

/// The share of a network's bandwidth that is lost for each further peer that sends at once.
const CONTENTION: f64 = 0.1;

/// Seconds for which each other rank on a core holds a message up.
const SWITCH: f64 = 4e-6;

/// The bytes of a message that stay in a core's cache, and what the rest cost beside them.
const CACHED: f64 = (64 << 10) as f64;
const UNCACHED: f64 = 1.5;

/// Seconds for each message that a peer on the host reads where it lies.
const READ: f64 = 3e-6;

/// What the busiest rank of a plan does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    /// Messages that must arrive one after another, and how many of those go between hosts.
    pub(crate) hops: f64,
    pub(crate) far_hops: f64,
    /// Messages that it sends in a round, or receives if those are more.
    pub(crate) messages: f64,
    /// Bytes in each of those over all rounds, if the plan is pipelined.
    pub(crate) pipelined: f64,
    /// The hops for which the pipeline is not yet full.
    pub(crate) filling: f64,
    /// Bytes that it sends, or receives if those are more.
    pub(crate) moved: f64,
    /// Bytes that leave or enter the busiest host.
    pub(crate) crossing: f64,
    /// Bytes that it reduces or packs.
    pub(crate) touched: f64,
    /// Peers that send to it at once.
    pub(crate) fan: f64,
    /// The share of all this that the average rank does.
    pub(crate) average: f64,
}

impl Work {
    pub(crate) const NONE: Self = Self {
        hops: 0.0,
        far_hops: 0.0,
        messages: 0.0,
        pipelined: 0.0,
        filling: 0.0,
        moved: 0.0,
        crossing: 0.0,
        touched: 0.0,
        fan: 1.0,
        average: 1.0,
    };

    /// Latency on the longest chain, plus the longer of the time on a core and on the network.
    pub(crate) fn seconds(self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (near, far) = (facts.near, facts.far);
        let far_share = if self.hops > 0.0 { self.far_hops / self.hops } else { 0.0 };
        let blend = |near: f64, far: f64| near + (far - near) * far_share;
        let overhead = blend(near.overhead, far.overhead);
        let switch = SWITCH * (facts.crowding - 1.0);
        let hop = blend(near.latency, far.latency) + switch;

        let chunk = self.pipelined.min(facts.chunk_bytes as f64);
        let rounds = (self.pipelined / facts.chunk_bytes as f64).ceil().max(1.0);
        let filling = self.filling * chunk * blend(1.0 / near.bandwidth, 1.0 / far.bandwidth);
        let stalls = (rounds - 1.0) * self.hops * switch / 2.0;
        let unpipelined = (self.hops - self.messages).max(0.0) * 2.0 * overhead;

        let in_memory = if facts.shared_memory { 1.0 - far_share } else { 0.0 };
        let message = if chunk > 0.0 { chunk } else { self.moved / self.messages.max(1.0) };
        let spreads = matches!(call.collective.even(), Collective::BROADCAST | Collective::SCATTER);
        let is_fetched = spreads && self.messages >= MIN_DIRECT_READERS as f64;
        let (reads, spilled) = match is_fetched && self.pipelined >= MIN_DIRECT_READ_BYTES as f64 {
            true => (READ * in_memory, 0.0),
            false => (0.0, (1.0 - CACHED / message).max(0.0) * in_memory),
        };
        let on_core = self.messages * rounds * (2.0 * overhead + reads)
            + self.moved / near.bandwidth * (1.0 + (UNCACHED - 1.0) * spilled)
            + self.touched / facts.memory_bandwidth;
        let on_network = self.crossing / far.bandwidth * (1.0 + CONTENTION * (self.fan - 1.0));
        let busy = (on_core * (facts.crowding * self.average).max(1.0)).max(on_network);
        Some(self.hops * hop + unpipelined + filling + stalls + busy)
    }
}

/// A call's dimensions, as numbers to compute costs with.
pub(crate) struct Size {
    /// n, the number of ranks.
    pub(crate) ranks: f64,
    /// n - 1.
    pub(crate) peers: f64,
    /// The base-2 logarithm of n, rounded up.
    pub(crate) log: f64,
    /// The number of hosts; how many of log n levels of ranks go between hosts; and 1 if there are
    /// several, else 0.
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

impl Size {
    pub(crate) fn of(call: &Call<'_>, facts: &Facts<'_>) -> Self {
        let (ranks, hosts) = (facts.size(), facts.host_count());
        let (bytes, reduces) = (call.bytes(ranks) as f64, call.collective.reduces());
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

    /// (n - 1) / n: the share of a buffer that belongs to the other ranks.
    pub(crate) fn share(&self) -> f64 {
        self.peers / self.ranks
    }

    /// One hop in which `senders` ranks of a host each send `block` bytes to every other rank.
    pub(crate) fn scattering(&self, block: f64, senders: f64) -> Work {
        Work {
            hops: 1.0,
            far_hops: self.far,
            messages: self.peers,
            pipelined: block,
            moved: self.peers * block,
            crossing: senders * (self.ranks - self.per_host) * block,
            fan: self.peers.max(1.0),
            ..Work::NONE
        }
    }

    /// One hop in which every other rank sends `block` bytes to the root, or gets them from it.
    pub(crate) fn rooted(&self, block: f64) -> Work {
        let both_ways = self.scattering(block, 1.0);
        // A link's bandwidth is that of a rank which both sends and receives.
        Work { moved: both_ways.moved / 2.0, average: 2.0 / self.ranks, fan: 1.0, ..both_ways }
    }
}
