//! What `oxccl tune` measured on a real job.

use oxccl_abi::{Collective, LinkCost, Protocol};

/// What was fastest for one collective at one size.
#[derive(Clone, Debug, PartialEq)]
pub struct Measured {
    /// The even form of the collective.
    pub collective: Collective,
    /// Bytes in the larger buffer.
    pub bytes: usize,
    /// The algorithm's name.
    pub algorithm: String,
    /// The protocol.
    pub protocol: Protocol,
    /// The chunk.
    pub chunk_bytes: usize,
}

/// What was measured on a real job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// A link through shared memory. Like the next two, it serves communicators of any shape.
    pub memory: Option<LinkCost>,
    /// A link over the network within a host.
    pub loopback: Option<LinkCost>,
    /// A link between hosts.
    pub network: Option<LinkCost>,
    /// The job's ranks, hosts, and whether it shared memory.
    pub shape: (usize, usize, bool),
    /// The winners, for communicators of that shape.
    pub winners: Vec<Measured>,
}
