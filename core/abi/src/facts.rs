//! A communicator's topology and link costs, on which all its ranks agree.

use abi_stable::{StableAbi, std_types::RSlice};

/// What one kind of link costs.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, StableAbi)]
pub struct LinkCost {
    /// Seconds that a message is in flight, not counting the time for its bytes.
    pub latency: f64,
    /// Seconds that a rank spends on sending, or on receiving, a message of any size.
    pub overhead: f64,
    /// Bytes a second, each way.
    pub bandwidth: f64,
}

impl LinkCost {
    /// Typical of shared memory.
    #[doc(hidden)]
    pub const MEMORY: Self = Self { latency: 1.5e-7, overhead: 5e-8, bandwidth: 1.2e10 };
    /// Typical of TCP within a host, or on a fast network.
    #[doc(hidden)]
    pub const NETWORK: Self = Self { latency: 4e-6, overhead: 4e-6, bandwidth: 2.5e9 };
}

/// A communicator's topology and link costs, identical on every rank. Only these facts and the
/// [shared](crate::Call::shared) call may decide the algorithm and the messages of a plan.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Facts<'a> {
    hosts: RSlice<'a, u32>,
    host_count: usize,
    most_per_host: usize,
    contiguous: bool,
    /// Whether ranks on one host are expected to share memory.
    pub shared_memory: bool,
    /// Whether a reduction must be in the pairwise order of the ranks, and rounded only once.
    pub reproducible: bool,
    /// A link between two ranks on one host. Each rank has this bandwidth.
    pub near: LinkCost,
    /// A link between hosts. The ranks of a host share this bandwidth.
    pub far: LinkCost,
    /// Bytes a second that a core reduces or copies.
    pub memory_bandwidth: f64,
    /// Oversubscription: the most ranks that share a core, at least 1.
    pub crowding: f64,
    /// The most bytes that a step of a pipelined plan moves in a round. The runtime prices a call
    /// with several, and plans with the cheapest.
    pub chunk_bytes: usize,
}

impl<'a> Facts<'a> {
    /// Typical figures for ranks placed on `hosts`, one host number a rank.
    pub fn new(hosts: &'a [u32], shared_memory: bool) -> Self {
        let mut ranks = vec![0; hosts.iter().max().map_or(0, |&last| last as usize + 1)];
        hosts.iter().for_each(|&host| ranks[host as usize] += 1);
        Self {
            hosts: hosts.into(),
            host_count: ranks.len(),
            most_per_host: ranks.into_iter().max().unwrap_or(0),
            contiguous: hosts.is_sorted(),
            shared_memory,
            reproducible: false,
            near: if shared_memory { LinkCost::MEMORY } else { LinkCost::NETWORK },
            far: LinkCost::NETWORK,
            memory_bandwidth: 2.5e10,
            crowding: 1.0,
            chunk_bytes: 64 << 10,
        }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    /// Each rank's host, numbered from 0 in order of first appearance.
    pub fn hosts(&self) -> &'a [u32] {
        self.hosts.as_slice()
    }

    /// The number of hosts.
    pub fn host_count(&self) -> usize {
        self.host_count
    }

    /// Whether the ranks of each host are consecutive.
    pub fn is_contiguous(&self) -> bool {
        self.contiguous
    }

    /// The most ranks on any host.
    pub fn most_per_host(&self) -> usize {
        self.most_per_host
    }
}
