//! Pipes: the slots and flags through which messages go one way between two ranks.

use std::fmt;

use oxccl_abi::{BUFFERED_BYTES, DeviceFlag};
use oxccl_link::LinkClass;
use oxccl_verify::Devices;
use serde::{Deserialize, Serialize};

use crate::{
    flag::{Address, Flag, RAISED, Words},
    terms::Terms,
};

/// How a rank's device gets its messages to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Route {
    /// The peer's device reads them from this one's memory.
    Mapped,
    /// The peer's device reads them from pinned host memory.
    Staged,
    /// A thread sends them from pinned host memory, over an ordinary link.
    Proxied,
    /// A thread gives the device's memory to a network.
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

const MOST_SLOTS: usize = Devices::MOST_SLOTS;

/// Bytes that the flags of a pipe of any lane fit in.
pub(crate) const FLAG_BYTES: usize = 2 * MOST_SLOTS * size_of::<DeviceFlag>();

/// Which pipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Way {
    pub(crate) peer: usize,
    pub(crate) lane: LinkClass,
    pub(crate) sends: bool,
}

/// Slots, end to end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots {
    pub(crate) first: Address,
    pub(crate) bytes: usize,
}

/// Every call starts again at the first slot, so that its operations are the same each time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pipe {
    pub(crate) way: Way,
    pub(crate) route: Route,
    pub(crate) depth: usize,
    flags: Words,
    slots: Slots,
    /// For messages that a link copies, where the host cannot touch `slots`.
    small: Option<Slots>,
}

impl Pipe {
    pub(crate) fn new(way: Way, route: Route, terms: &Terms, flags: Words, slots: Address) -> Self {
        let slots = Slots { first: slots, bytes: terms.slot_bytes(way.lane) };
        Self { way, route, depth: terms.depth(way.lane), flags, slots, small: None }
    }

    /// The same pipe, with slots of [`BUFFERED_BYTES`] in pinned memory at `first`.
    pub(crate) fn with_small_slots(self, first: Address) -> Self {
        Self { small: Some(Slots { first, bytes: BUFFERED_BYTES }), ..self }
    }

    /// Readies the flags of a new pipe.
    pub(crate) fn open(flags: Words) {
        (MOST_SLOTS..2 * MOST_SLOTS).for_each(|free| flags.flag(free).raise(RAISED));
    }

    pub(crate) fn is_proxied(&self) -> bool {
        matches!(self.route, Route::Proxied | Route::Network)
    }

    /// The slots that a message of `bytes` takes.
    pub(crate) fn slots_for(&self, bytes: usize) -> Slots {
        self.small.filter(|small| bytes <= small.bytes).unwrap_or(self.slots)
    }

    /// Where a message of `bytes` lies in `slot`.
    pub(crate) fn address(&self, slot: usize, bytes: usize) -> Address {
        let slots = self.slots_for(bytes);
        slots.first.add(slot * slots.bytes)
    }

    pub(crate) fn full(&self, slot: usize) -> Flag {
        self.flags.flag(slot)
    }

    pub(crate) fn free(&self, slot: usize) -> Flag {
        self.flags.flag(MOST_SLOTS + slot)
    }

    /// The flag that this rank's device waits for, and the one that it raises.
    pub(crate) fn flags(&self, slot: usize) -> (Flag, Flag) {
        let (full, free) = (self.full(slot), self.free(slot));
        if self.way.sends { (free, full) } else { (full, free) }
    }

    /// All the flags that this rank's device waits for.
    pub(crate) fn gates(&self) -> impl Iterator<Item = Flag> {
        (0..self.depth).map(|slot| self.flags(slot).0)
    }
}
