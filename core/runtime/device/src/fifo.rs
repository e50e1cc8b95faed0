//! FIFOs: the slots and flags through which messages go in one direction between two ranks.

use std::fmt;

use oxccl_abi::{BUFFERED_BYTES, DeviceFlag};
use oxccl_link::LinkClass;
use oxccl_verify::DeviceLayout;
use serde::{Deserialize, Serialize};

use crate::{
    buffer_config::BufferConfig,
    flag::{DualAddress, Flag, PinnedWords, RAISED},
    slot_flags::SlotFlags,
};

/// How a rank's device gets its messages to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Route {
    /// They go straight between the two devices' memories.
    Mapped,
    /// They go through pinned host memory that both devices can address.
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

impl FifoKey {
    /// Every FIFO that a rank may have with `peer`.
    pub(crate) fn all_with(peer: usize) -> impl Iterator<Item = Self> {
        let both = move |class| [true, false].map(|sends| Self { peer, class, sends });
        LinkClass::ALL.into_iter().flat_map(both)
    }
}

/// A contiguous array of slots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots {
    pub(crate) first: DualAddress,
    pub(crate) bytes: usize,
}

/// What a FIFO has for kernel plans, whose flags only rise.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FifoEnd {
    /// The position of its `DeviceFifo` in the queue's table, and that entry's address.
    pub(crate) index: u32,
    pub(crate) address: u64,
    /// Its flags, if the host can touch them.
    pub(crate) flags: Option<SlotFlags>,
}

/// A ring of slots.
///
/// For batches, each slot has a *full* and a *free* flag in pinned memory, which the waiter lowers.
/// Every call starts again at the first slot, so that its operations are the same each time. For
/// kernel plans, the only pinned flag is the one that reports a stall.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fifo {
    pub(crate) key: FifoKey,
    pub(crate) route: Route,
    pub(crate) depth: usize,
    pub(crate) kernel_plan: Option<FifoEnd>,
    flags: PinnedWords,
    pub(crate) slots: Slots,
    /// For messages that a link copies, where the host cannot touch `slots`.
    pub(crate) small: Option<Slots>,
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
        let depth = buffers.depth(key.class);
        Self { key, route, depth, kernel_plan: None, flags, slots, small: None }
    }

    /// The same FIFO, with slots of [`BUFFERED_BYTES`] in pinned memory at `first`.
    pub(crate) fn with_small_slots(self, first: DualAddress) -> Self {
        Self { small: Some(Slots { first, bytes: BUFFERED_BYTES }), ..self }
    }

    /// Marks every slot of a new FIFO as free, for batches.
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

    /// All the flags that this rank's batches wait for.
    pub(crate) fn wait_flags(&self) -> impl Iterator<Item = Flag> {
        let slots = if self.kernel_plan.is_some() { 0 } else { self.depth };
        (0..slots).map(|slot| self.flags(slot).0)
    }

    /// The flag in which a kernel plan reports a long wait. The two FIFOs between a pair of ranks
    /// have the same pinned words.
    pub(crate) fn stall(&self) -> Flag {
        self.flags.flag(usize::from(self.key.sends))
    }

    /// Whether the device is waiting for a message or for room.
    pub(crate) fn is_awaited(&self) -> bool {
        match self.kernel_plan {
            // The proxy knows better whether it is the peer that the device waits for.
            Some(_) => !self.is_proxied() && self.stall().value() != 0,
            None => self.wait_flags().any(Flag::is_awaited),
        }
    }

    /// A number that changes when a wait that the host has seen ends.
    pub(crate) fn ended_waits(&self) -> u64 {
        match self.kernel_plan {
            Some(_) => self.stall().turns(),
            None => self.wait_flags().map(Flag::turns).fold(0, u64::wrapping_add),
        }
    }

    /// Whether a queue that stopped at `address` did so at one of this FIFO's messages.
    pub(crate) fn has_address(&self, address: u64) -> bool {
        self.kernel_plan.is_some_and(|end| end.address == address)
            || self.wait_flags().any(|flag| flag.device() == address)
    }
}
