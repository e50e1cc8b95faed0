//! The cost model that all the algorithms price themselves by.

use oxccl_sdk::{Call, Collective, Facts, SCRATCH_LIMIT};

/// The most bytes in a call whose plan gathers all blocks in scratch. It leaves room for them to
/// be scaled and widened.
pub(crate) const PACKED_LIMIT: f64 = (SCRATCH_LIMIT / 8) as f64;

/// Bytes a second that a core reduces or copies.
const MEMORY_BANDWIDTH: f64 = 2e10;

/// The share of a network's bandwidth that is lost for each further peer that sends at once.
const CONTENTION: f64 = 0.02;

/// What the busiest rank of a plan does.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    /// Messages that must arrive one after another.
    pub(crate) hops: f64,
    /// Messages that it sends, or receives if those are more.
    pub(crate) messages: f64,
    /// Bytes that it sends, or receives if those are more.
    pub(crate) moved: f64,
    /// Bytes that it reduces or packs.
    pub(crate) touched: f64,
    /// Peers that it talks to at once.
    pub(crate) fan: f64,
}

impl Work {
    pub(crate) fn seconds(self, facts: &Facts<'_>) -> Option<f64> {
        let crowd = if facts.shared_memory { 0.0 } else { (self.fan - 1.0).max(0.0) };
        Some(
            self.hops * facts.latency
                + self.messages * facts.overhead
                + self.moved / facts.bandwidth * (1.0 + CONTENTION * crowd)
                + self.touched / MEMORY_BANDWIDTH,
        )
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
    /// B, the bytes in the larger buffer.
    pub(crate) bytes: f64,
    /// The bytes of B that a rank reduces, if it reduces all of them.
    pub(crate) reduced: f64,
    /// How many times larger a partial result is when it is kept wide.
    pub(crate) widening: f64,
}

impl Size {
    pub(crate) fn of(call: &Call<'_>, facts: &Facts<'_>) -> Self {
        let ranks = facts.size();
        let uneven = call.input_counts().iter().chain(call.output_counts()).map(|&n| n as f64);
        let elements = match call.collective {
            Collective::ALL_REDUCE | Collective::REDUCE | Collective::BROADCAST => {
                call.count as f64
            }
            collective if collective.is_uneven() => uneven.sum(),
            _ => call.count as f64 * ranks as f64,
        };
        let bytes = elements * call.element_size as f64;
        let reduces = call.collective.reduces();
        let widens = reduces && call.data_type.is_narrow_float() && !call.op.is_custom();
        Self {
            ranks: ranks as f64,
            peers: (ranks - 1) as f64,
            log: f64::from(ranks.next_power_of_two().ilog2()),
            bytes,
            reduced: if reduces { bytes } else { 0.0 },
            widening: if widens { 4.0 / call.element_size as f64 } else { 1.0 },
        }
    }

    /// (n - 1) / n: the share of a buffer that belongs to the other ranks.
    pub(crate) fn share(&self) -> f64 {
        self.peers / self.ranks
    }
}
