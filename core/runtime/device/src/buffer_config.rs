//! The sizes of the FIFOs of a communicator with devices, on which all its ranks agree.

use oxccl_abi::DEVICE_SLOTS;
use oxccl_link::LinkClass;
use oxccl_verify::DeviceLayout;

/// Scratch beyond a plan's, for a reduction of more inputs than a device takes at once, and
/// for copies of a factor.
const SPARE_BYTES: usize = 2 << 20;

/// The memory that a rank spends on its FIFOs, where all are read by devices. Large slots save
/// waits, and context switches where processes share a device.
const BUDGET: usize = 128 << 20;

/// The size of a slot where some pair needs the proxy, and the largest piece of a send.
const DEFAULT_SLOT: usize = 512 << 10;

/// The largest message that travels as packets. They double its size, which beyond this is likely
/// to cost more than the fence that they save.
pub(crate) const PACKET_BYTES: usize = 32 << 10;

/// The devices of ranks on `hosts`, given the FIFO size that the user asked for, and whether no
/// pair is expected to need the proxy.
pub(crate) fn devices(
    hosts: &[u32],
    on_device: Vec<bool>,
    fifo_bytes: Option<usize>,
    all_share_memory: bool,
) -> DeviceLayout {
    let slots = DeviceLayout::slots_among(hosts);
    let slot_bytes = match fifo_bytes {
        Some(bytes) => bytes / slots,
        None if all_share_memory => BUDGET / slots / (hosts.len() - 1).max(1),
        None => DEFAULT_SLOT,
    };
    DeviceLayout::new(hosts, on_device, slot_bytes)
}

/// The slots of each class of FIFO, and the size of a device's scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BufferConfig {
    /// Whether this rank and its local peers run kernel plans, and not batches of operations.
    pub(crate) runs_kernel_plans: bool,
    /// The number of messages that plans may count on a collective's FIFO to hold.
    slots: usize,
    slot_bytes: usize,
    /// Sends go in pieces of this size, and then one that is shorter.
    pub(crate) piece_bytes: usize,
    /// For one round of any plan, and the [spare](SPARE_BYTES).
    pub(crate) scratch_bytes: usize,
}

impl BufferConfig {
    pub(crate) fn new(devices: &DeviceLayout, runs_kernel_plans: bool) -> Self {
        let slot_bytes = devices.slot_bytes();
        Self {
            runs_kernel_plans,
            slots: devices.slots(),
            slot_bytes,
            piece_bytes: slot_bytes.min(DEFAULT_SLOT),
            scratch_bytes: devices.scratch_bytes() + SPARE_BYTES,
        }
    }

    /// A kernel plan may send a step's result as part of that step. The extra slot is always free
    /// at that point in any order that the checker allows, so the step never waits for it.
    pub(crate) fn depth(&self, class: LinkClass) -> usize {
        if class == LinkClass::Collective {
            self.slots + usize::from(self.runs_kernel_plans)
        } else {
            DEVICE_SLOTS
        }
    }

    pub(crate) fn slot_bytes(&self, class: LinkClass) -> usize {
        if class == LinkClass::Collective { self.slot_bytes } else { self.piece_bytes }
    }

    pub(crate) fn fifo_bytes(&self, class: LinkClass) -> usize {
        self.depth(class) * self.slot_bytes(class)
    }
}
