//! What links are made from: a rank's started transports, and its position in a communicator.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use abi_stable::std_types::RString;
use oxccl_abi::{NetBox, NetProperties, P2pBox, ShmBox};
use oxccl_workers::Workers;

use crate::{Allocations, Rails};

/// A started plugin component, with the plugin's name.
pub struct Named<T> {
    /// The plugin's name. Two ranks use a component together only if their names are equal.
    pub name: String,
    /// The component.
    pub inner: T,
}

/// A started network.
pub struct Network {
    /// The plugin's name.
    pub name: String,
    /// The network.
    pub net: NetBox,
    /// The properties that the network reported.
    pub properties: NetProperties,
    /// The adapters that this rank uses.
    pub rails: Rails,
    /// A bit for each rail whose failure the user has been told of, in any communicator.
    pub warned: AtomicU64,
    /// Whether the user has been told that the network lost a send's completion.
    pub has_lost_completion: AtomicBool,
}

impl Network {
    /// The error from the plugin's first panic, after which the network is not used again.
    pub(crate) fn first_panic(&self) -> Option<RString> {
        self.net.first_panic().into_option()
    }
}

/// The user's choices for links over networks.
#[derive(Clone, Copy, Debug, Default)]
pub struct NetOptions {
    /// Whether to encrypt on every network or on none; the same on every rank. By default, links
    /// between hosts are encrypted on IP networks.
    pub encrypt: Option<bool>,
    /// How many connections carry a link's frames on an IP network. By default, a link adds
    /// connections when it is busy.
    pub flows: Option<usize>,
    /// The traffic class, which networks are told.
    pub traffic_class: Option<u8>,
    /// How many bytes must be in flight to keep the job's longest link busy; the same on every rank.
    pub in_flight_bytes: usize,
    /// Whether ranks that seem to share a host may be on different machines; the same on every rank.
    pub doubts_hosts: bool,
}

/// What a rank's cores offer its links.
#[derive(Default)]
pub struct Cpus {
    /// The threads that share large copies and reductions.
    pub workers: Workers,
    /// The NUMA node that has all the cores, if the host has several.
    pub numa_node: Option<u16>,
}

/// The started transport plugins, which all of a rank's communicators share.
pub struct Transports {
    /// Shared memory, unless it is off.
    pub shm: Option<Named<ShmBox>>,
    /// Peer access, unless it is off.
    pub p2p: Option<Named<P2pBox>>,
    /// The networks, best first.
    pub nets: Vec<Network>,
    /// How links use the networks.
    pub net_options: NetOptions,
    /// The rank's cores.
    pub cpus: Cpus,
    /// Each link that has several connections on an IP network holds a clone.
    pub wide_links: Arc<()>,
    /// The buffers of this process that peers can map.
    pub allocations: &'static Allocations,
    /// Whether every frame has a checksum; the same on every rank.
    pub checksum: bool,
    /// Prints a warning for the user.
    pub warn: fn(&str),
}

/// One rank's position in a communicator, and the settings that its links need.
#[derive(Clone)]
pub struct CommInfo {
    /// The communicator's number, the same on all its ranks.
    pub id: u64,
    /// The communicator that this one is made from, if that must still be working for a rank to
    /// make it.
    pub parent: Option<u64>,
    /// This rank.
    pub rank: usize,
    /// Each rank's host, numbered from 0 in order of first appearance.
    pub hosts: Arc<[u32]>,
    /// Whether ranks on one host are expected to share memory; the same on all of them.
    pub shared_memory: bool,

    /// How many ranks share a core on this rank's machine.
    pub own_oversubscription: f64,
    /// A secret that all ranks share, with which connections authenticate.
    pub key: [u8; 32],
    /// How long a call may go without progress.
    pub timeout: Option<Duration>,
    /// Whether the program set `timeout`, so that `OXCCL_TIMEOUT` no longer applies.
    pub timeout_is_overridden: bool,
    /// The transports.
    pub transports: Arc<Transports>,
}

impl CommInfo {
    /// A value that only holders of the key can compute for these `words` in this communicator.
    pub(crate) fn proof(&self, words: &[u64]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(&self.id.to_le_bytes()).update(bytemuck::cast_slice(words)).finalize()
    }
}

#[cfg(any(fuzzing, test))]
impl Transports {
    /// The transports of a rank that has no plugins.
    pub(crate) fn bare() -> Arc<Self> {
        static ALLOCATIONS: Allocations = Allocations::new();
        let transports = Self {
            shm: None,
            p2p: None,
            nets: Vec::new(),
            net_options: NetOptions::default(),
            cpus: Cpus::default(),
            wide_links: Arc::default(),
            allocations: &ALLOCATIONS,
            checksum: false,
            warn: |_| {},
        };
        Arc::new(transports)
    }
}
