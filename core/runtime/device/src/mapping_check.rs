//! Proves that a peer's device memory, once mapped, really shows what the peer wrote.
//!
//! A driver may report peer access that the hardware does not give, as behind an IOMMU. A batch's
//! flags go through host memory and would still arrive, so its calls would end with wrong data. A
//! kernel plan's calls would wait until their deadlines.

use std::ptr;

use oxccl_abi::{DeviceOp, DeviceStreamBox};
use oxccl_os::lock;

use crate::{
    flag::{DualAddress, stamp_of},
    resources::DeviceResources,
    with_context,
};

/// What is written at each end of the slots.
type Token = [u64; 64];
const TOKEN_BYTES: usize = size_of::<Token>();

/// Writes and reads tokens with the rank's own kernels, as its calls write and read their slots.
pub(crate) struct MappingCheck<'a> {
    resources: &'a DeviceResources,
    stream: DeviceStreamBox,
    /// Pinned memory for two tokens.
    buffer: DualAddress,
}

impl<'a> MappingCheck<'a> {
    pub(crate) fn new(resources: &'a DeviceResources) -> Result<Self, String> {
        let mut memory = lock(&resources.memory);
        let stream = with_context("make a stream", memory.vendor.stream(memory.number))?;
        let (_, buffer) = memory.new_pinned(2 * TOKEN_BYTES)?;
        Ok(Self { resources, stream, buffer })
    }

    /// Marks both ends of `bytes` of slots with the tokens derived from `seed`.
    pub(crate) fn mark(&self, slots: u64, bytes: usize, seed: u64) -> Result<(), String> {
        self.store(tokens(seed));
        self.copy(self.ends(slots, bytes))
    }

    /// Fails unless this rank's device reads from `slots` what the peer marked them with. Kernel
    /// plans write to their peers' slots, so a queue that runs them must also read back its own mark.
    pub(crate) fn verify(&self, slots: u64, bytes: usize, seed: u64) -> Result<(), String> {
        if !self.is_marked(slots, bytes, seed)? {
            return Err("the driver mapped it, but it does not show what the peer wrote".into());
        }
        if self.resources.fifo_table.is_some() {
            self.mark(slots, bytes, !seed)?;
            if !self.is_marked(slots, bytes, !seed)? {
                return Err("the driver mapped it, but writes to it are lost".into());
            }
        }
        Ok(())
    }

    fn is_marked(&self, slots: u64, bytes: usize, seed: u64) -> Result<bool, String> {
        self.store([[0; _]; 2]);
        self.copy(self.ends(slots, bytes).map(|(slot, pinned)| (pinned, slot)))?;
        // SAFETY: the buffer has room for both tokens, and the device is done with it.
        let found = unsafe { ptr::read_volatile(self.buffer.pointer().cast::<[Token; 2]>()) };
        Ok(found == tokens(seed))
    }

    /// The device's addresses of each end of the slots, and of that token in the buffer.
    fn ends(&self, slots: u64, bytes: usize) -> [(u64, u64); 2] {
        let last = slots + (bytes - TOKEN_BYTES) as u64;
        [(slots, self.buffer.device), (last, self.buffer.add(TOKEN_BYTES).device)]
    }

    fn store(&self, tokens: [Token; 2]) {
        // SAFETY: the buffer has room for both tokens, and the device is not using it.
        unsafe { ptr::write_volatile(self.buffer.pointer().cast(), tokens) };
    }

    /// Copies a token to each target from its source, and waits.
    fn copy(&self, pairs: [(u64, u64); 2]) -> Result<(), String> {
        let copies =
            pairs.map(|(target, source)| DeviceOp::Copy { target, source, bytes: TOKEN_BYTES });
        // SAFETY: the stream is this device's, and the slots and the buffer outlast the wait below.
        let enqueued =
            unsafe { lock(&self.resources.queue).enqueue(self.stream.handle(), copies[..].into()) };
        with_context("test a mapping", enqueued).and(self.resources.synchronize())
    }
}

fn tokens(seed: u64) -> [Token; 2] {
    [0, 1].map(|end| std::array::from_fn(|word| stamp_of(&[seed, end, word as u64])))
}
