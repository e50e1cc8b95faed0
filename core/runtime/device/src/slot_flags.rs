//! The flags of a kernel plan's FIFO, and the host's side of their protocol, which [`DeviceFifo`]
//! states.
//!
//! [`DeviceFifo`]: oxccl_abi::DeviceFifo

use std::mem::offset_of;

use oxccl_abi::DeviceSlotFlags;
use oxccl_verify::DeviceLayout;

use crate::flag::PinnedWords;

/// Bytes that the flags of any FIFO fit in: the `free` words, and then each slot's other flags.
pub(crate) const SLOT_FLAG_BYTES: usize = 8192;

/// Where the `DeviceSlotFlags` start. The receiver writes what is before, and the sender the rest.
pub(crate) const SENDER_FLAGS_AT: usize = 256;

const WORD: usize = size_of::<u64>();

const _: () = {
    let depth = DeviceLayout::MAX_SLOTS + 1;
    assert!(depth * WORD <= SENDER_FLAGS_AT);
    assert!(SENDER_FLAGS_AT + depth * size_of::<DeviceSlotFlags>() <= SLOT_FLAG_BYTES);
};

/// The flags of a FIFO that are in pinned memory. Messages are named by their numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlotFlags {
    pub(crate) words: PinnedWords,
    pub(crate) depth: usize,
}

impl SlotFlags {
    pub(crate) fn slot(self, message: u64) -> usize {
        (message % self.depth as u64) as usize
    }

    /// The word with this `index` in the field of a message's `DeviceSlotFlags` at `field`.
    fn word(self, message: u64, field: usize, index: usize) -> PinnedWords {
        let slot = SENDER_FLAGS_AT + self.slot(message) * size_of::<DeviceSlotFlags>();
        self.words.add(slot + field + index * WORD)
    }

    fn slice(self, message: u64, slice: usize) -> PinnedWords {
        self.word(message, offset_of!(DeviceSlotFlags, slices), slice)
    }

    fn header(self, message: u64, packet: usize) -> PinnedWords {
        self.word(message, offset_of!(DeviceSlotFlags, header), packet)
    }

    fn free(self, message: u64) -> PinnedWords {
        self.words.add(self.slot(message) * WORD)
    }

    pub(crate) fn has_room(self, message: u64) -> bool {
        self.free(message).op() + self.depth as u64 > message
    }

    /// Tells the device that a message of `slices` is in its slot.
    pub(crate) fn send(self, message: u64, stamp: u64, slices: usize) {
        let flag = u64::from(message as u32 | 1 << 31) << 32;
        for (packet, data) in [stamp as u32, (stamp >> 32) as u32, 0, 0].into_iter().enumerate() {
            self.header(message, packet).store(flag | u64::from(data));
        }
        (0..slices).for_each(|slice| self.slice(message, slice).store(message + 1));
    }

    /// Whether the device has written all `slices` of a message.
    pub(crate) fn has_come(self, message: u64, slices: usize) -> bool {
        (0..slices).all(|slice| self.slice(message, slice).op() > message)
    }

    /// The stamp of a message that has come. Its first slice's flag follows its header.
    pub(crate) fn stamp(self, message: u64) -> u64 {
        let [low, high] = [0, 1].map(|packet| self.header(message, packet).op());
        u64::from(low as u32) | high << 32
    }

    /// Gives a message's slot back to the device.
    pub(crate) fn finish_reading(self, message: u64) {
        self.free(message).store(message + 1);
    }
}
