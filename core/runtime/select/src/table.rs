//! The measurements that `oxccl tune` takes on a real job.

use oxccl_abi::{Collective, LinkCost, Protocol};

/// The fastest choice for one collective at one size.
#[derive(Clone, Debug, PartialEq)]
pub struct TunedChoice {
    /// The even form of the collective.
    pub collective: Collective,
    /// Bytes in the larger buffer.
    pub bytes: usize,
    /// The algorithm's name.
    pub algorithm: String,
    /// The protocol.
    pub protocol: Protocol,
    /// The chunk size.
    pub chunk_bytes: usize,
}

/// The contents of a tuning file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TuningTable {
    /// The cost of a shared-memory link. The three link costs apply to communicators of any shape.
    pub memory: Option<LinkCost>,
    /// The cost of a network link within a host.
    pub loopback: Option<LinkCost>,
    /// The cost of a link between hosts.
    pub network: Option<LinkCost>,
    /// The measured job's ranks, its hosts, and whether it used shared memory.
    pub shape: (usize, usize, bool),
    /// The fastest choices, which apply only to communicators of that shape.
    pub winners: Vec<TunedChoice>,
}
