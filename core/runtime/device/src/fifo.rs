//! FIFOs: the slots and flags through which messages go in one direction between two ranks.

use std::fmt;

use oxccl_abi::{BUFFERED_BYTES, DeviceFlag};
use oxccl_link::LinkClass;
use oxccl_verify::DeviceLayout;
use serde::{Deserialize, Serialize};

use crate::{
    buffer_config::BufferConfig,
    flag::{DualAddress, Flag, PinnedWords, RAISED},
};

/// How a rank's device gets its messages to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Route {
    /// The peer's device reads them from this device's memory.
    Mapped,
    /// The peer's device reads them from pinned host memory.
    Staged,
    /// A proxy thread sends them from pinned host memory, over an ordinary link.
    Proxied,
    /// A proxy thread gives the device's memory to a network.
    Network,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mapped => "mapped device memory",
            Self::Staged => "pinned memory",
            Self::Proxied => "the proxy",
            Self::Network => "the proxy, from device memory",
        })
    }
}

const MAX_SLOTS: usize = DeviceLayout::MAX_SLOTS;

/// Bytes that the flags of any FIFO fit in.
pub(crate) const FLAG_BYTES: usize = 2 * MAX_SLOTS * size_of::<DeviceFlag>();

/// Identifies one of a rank's FIFOs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FifoKey {
    pub(crate) peer: usize,
    pub(crate) class: LinkClass,
    pub(crate) sends: bool,
}

/// A contiguous array of slots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots {
    pub(crate) first: DualAddress,
    pub(crate) bytes: usize,
}

/// A ring of slots, each with a *full* and a *free* flag. Every call starts again at the first
/// slot, so that its operations are the same each time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fifo {
    pub(crate) key: FifoKey,
    pub(crate) route: Route,
    pub(crate) depth: usize,
    flags: PinnedWords,
    slots: Slots,
    /// For messages that a link copies, where the host cannot touch `slots`.
    small: Option<Slots>,
}

impl Fifo {
    pub(crate) fn new(
        key: FifoKey,
        route: Route,
        buffers: &BufferConfig,
        flags: PinnedWords,
        slots: DualAddress,
    ) -> Self {
        let slots = Slots { first: slots, bytes: buffers.slot_bytes(key.class) };
        Self { key, route, depth: buffers.depth(key.class), flags, slots, small: None }
    }

    /// The same FIFO, with slots of [`BUFFERED_BYTES`] in pinned memory at `first`.
    pub(crate) fn with_small_slots(self, first: DualAddress) -> Self {
        Self { small: Some(Slots { first, bytes: BUFFERED_BYTES }), ..self }
    }

    /// Marks every slot of a new FIFO as free.
    pub(crate) fn open(flags: PinnedWords) {
        (MAX_SLOTS..2 * MAX_SLOTS).for_each(|free| flags.flag(free).raise(RAISED));
    }

    pub(crate) fn is_proxied(&self) -> bool {
        matches!(self.route, Route::Proxied | Route::Network)
    }

    /// The slots that a message of `bytes` takes.
    pub(crate) fn slots_for(&self, bytes: usize) -> Slots {
        self.small.filter(|small| bytes <= small.bytes).unwrap_or(self.slots)
    }

    /// Where a message of `bytes` lies in `slot`.
    pub(crate) fn address(&self, slot: usize, bytes: usize) -> DualAddress {
        let slots = self.slots_for(bytes);
        slots.first.add(slot * slots.bytes)
    }

    pub(crate) fn full(&self, slot: usize) -> Flag {
        self.flags.flag(slot)
    }

    pub(crate) fn free(&self, slot: usize) -> Flag {
        self.flags.flag(MAX_SLOTS + slot)
    }

    /// The flag that this rank's device waits for, and the flag that it raises.
    pub(crate) fn flags(&self, slot: usize) -> (Flag, Flag) {
        let full = self.full(slot);
        let free = self.free(slot);
        if self.key.sends { (free, full) } else { (full, free) }
    }

    /// All the flags that this rank's device waits for.
    pub(crate) fn wait_flags(&self) -> impl Iterator<Item = Flag> {
        (0..self.depth).map(|slot| self.flags(slot).0)
    }
}
