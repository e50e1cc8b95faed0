//! Memory that the host and a device both address, and the flags in it.

use std::{
    mem::offset_of,
    ptr,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Acquire, Release},
    },
};

use oxccl_abi::DeviceFlag;

/// The value of a flag that says only that a waiter may continue.
pub(crate) const RAISED: u64 = 1;

/// What each collective adds to a queue's counter. The bits below it identify a call.
pub(crate) const CALL_INCREMENT: u64 = 1 << 24;

/// The value that identifies a message: an odd hash of `words`, which is not 0 with any counter
/// added.
pub(crate) fn stamp_of(words: &[u64]) -> u64 {
    let hash = blake3::hash(bytemuck::cast_slice(words));
    bytemuck::pod_read_unaligned::<u64>(&hash.as_bytes()[..size_of::<u64>()]) | 1
}

/// One location, as the host and as the device see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DualAddress {
    pub(crate) host: usize,
    pub(crate) device: u64,
}

impl DualAddress {
    /// Device memory, which the host names only to a network.
    pub(crate) fn on_device(device: u64) -> Self {
        Self { host: device as usize, device }
    }

    pub(crate) fn add(self, bytes: usize) -> Self {
        Self { host: self.host + bytes, device: self.device + bytes as u64 }
    }

    pub(crate) fn pointer(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.host)
    }
}

/// Pinned memory in which every 8 bytes are only ever read and written whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PinnedWords(DualAddress);

impl PinnedWords {
    /// # Safety
    /// `address` must be aligned, and in pages that stay mapped for as long as the result, or
    /// anything made from it, is used. No offset may leave those pages.
    pub(crate) unsafe fn new(address: DualAddress) -> Self {
        Self(address)
    }

    pub(crate) fn add(self, bytes: usize) -> Self {
        Self(self.0.add(bytes))
    }

    pub(crate) fn device(self) -> u64 {
        self.0.device
    }

    /// The flag at `index` of an array that starts here.
    pub(crate) fn flag(self, index: usize) -> Flag {
        Flag(self.add(index * size_of::<DeviceFlag>()))
    }

    /// The first half of a word that is only ever used this way.
    pub(crate) fn futex(&self) -> &AtomicU32 {
        // SAFETY: the caller of `new` keeps the pages mapped, and every offset is an aligned word.
        unsafe { AtomicU32::from_ptr(self.0.pointer().cast()) }
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the caller of `new` keeps the page mapped, and every offset is an aligned word in
        // it.
        unsafe { AtomicU64::from_ptr(self.0.pointer().cast()) }
    }

    pub(crate) fn op(self) -> u64 {
        self.word().load(Acquire)
    }

    pub(crate) fn store(self, value: u64) {
        self.word().store(value, Release);
    }
}

/// A [`DeviceFlag`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Flag(PinnedWords);

impl Flag {
    pub(crate) fn device(self) -> u64 {
        self.0.device()
    }

    pub(crate) fn value(self) -> u64 {
        self.0.op()
    }

    pub(crate) fn raise(self, value: u64) {
        self.0.store(value);
    }

    /// Lowers a flag that the host waits for, and returns its value, if it is raised.
    pub(crate) fn take(self) -> Option<u64> {
        Some(self.value()).filter(|&value| value != 0).inspect(|_| self.0.store(0))
    }

    /// Lowers a flag that no device is using, and forgets that any has waited for it.
    pub(crate) fn reset(self) {
        self.0.add(offset_of!(DeviceFlag, turns)).store(0);
        self.0.store(0);
    }

    pub(crate) fn turns(self) -> u64 {
        self.0.add(offset_of!(DeviceFlag, turns)).op()
    }

    /// Whether the device is waiting for this flag.
    pub(crate) fn is_awaited(self) -> bool {
        self.turns() % 2 == 1 && self.value() == 0
    }
}
