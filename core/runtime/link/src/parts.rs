//! What links are made from.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use abi_stable::std_types::RString;
use oxccl_abi::{NetBox, NetProperties, P2pBox, ShmBox};

use crate::Allocations;

/// A started part of a plugin.
pub struct Part<T> {
    /// The plugin's name. Two ranks use a part together only if they agree on this.
    pub name: String,
    /// The part.
    pub part: T,
}

/// A started network.
pub struct NetPart {
    /// The plugin's name.
    pub name: String,
    /// The network.
    pub net: NetBox,
    /// What it said of itself.
    pub properties: NetProperties,
    /// The equally good adapters that this rank uses, in the network's order. There is at least one.
    pub rails: Vec<usize>,
    /// How far round `rails` this rank starts, so that those on one host spread over them.
    pub turn: usize,
    /// A bit for each rail whose failure the user has been told of, in any communicator.
    pub warned: AtomicU64,
}

impl NetPart {
    /// The error from its plugin's first panic, after which it is not dialled again.
    pub(crate) fn first_panic(&self) -> Option<RString> {
        self.net.first_panic().into_option()
    }
}

/// The plugins that a rank's communicators share.
pub struct Parts {
    /// Shared memory, unless it is off.
    pub shm: Option<Part<ShmBox>>,
    /// Peer access, unless it is off.
    pub p2p: Option<Part<P2pBox>>,
    /// The networks, best first.
    pub nets: Vec<NetPart>,

    /// The buffers of this process that peers can map.
    pub allocations: &'static Allocations,
    /// Whether every frame has a checksum; the same on every rank.
    pub checksum: bool,
    /// Tells the user something that they did not ask to hear.
    pub warn: fn(&str),
}

/// One rank's place in a communicator.
#[derive(Clone)]
pub struct Setup {
    /// The communicator's number, the same on all its ranks.
    pub id: u64,
    /// The communicator that it is made from, if that must still be working for a rank to make it.
    pub parent: Option<u64>,
    /// This rank.
    pub rank: usize,
    /// Each rank's host, numbered from 0 in order of first appearance.
    pub hosts: Arc<[u32]>,
    /// Whether ranks on one host are expected to share memory; the same on all of them.
    pub shared_memory: bool,

    /// The ranks that share a core on this one's machine.
    pub own_crowding: f64,
    /// A secret that all ranks share, with which connections prove themselves.
    pub key: [u8; 32],
    /// How long a call may go without progress.
    pub timeout: Option<Duration>,
    /// The plugins.
    pub parts: Arc<Parts>,
}

impl Setup {
    /// A value that only holders of the key can compute for these `words` in this communicator.
    pub(crate) fn proof(&self, words: &[u64]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(&self.id.to_le_bytes()).update(bytemuck::cast_slice(words)).finalize()
    }
}

#[cfg(any(fuzzing, test))]
impl Parts {
    /// Those of a rank that has no plugins.
    pub(crate) fn bare() -> Arc<Self> {
        static ALLOCATIONS: Allocations = Allocations::new();
        let parts = Self {
            shm: None,
            p2p: None,
            nets: Vec::new(),
            allocations: &ALLOCATIONS,
            checksum: false,
            warn: |_| {},
        };
        Arc::new(parts)
    }
}
