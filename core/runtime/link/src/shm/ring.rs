//! Every ordering on which a link through shared memory depends.
//!
//! The model check in `xtask/fixtures/orderings` compiles this file against its own atomics, so it
//! imports nothing else.

use std::ops::Range;

use super::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    fence,
};

/// Neighbouring cache lines are fetched in pairs, so what has different writers is 128 apart.
#[repr(C, align(128))]
#[derive(Default)]
pub(super) struct Padded<T>(pub(super) T);

#[repr(C, align(128))]
#[derive(Default)]
struct Slot<B> {
    /// The frame's position on its link, from 1, wrapping. It is written last.
    number: AtomicU32,
    body: B,
}

/// What one rank writes and another polls: `N` slots, each with a body `B`. It starts as zeros.
#[repr(C)]
pub(super) struct Port<B, const N: usize> {
    /// How many frames the writer has consumed, of those that travel the other way.
    consumed: Padded<AtomicU64>,
    slots: [Slot<B>; N],
}

impl<B: Default, const N: usize> Default for Port<B, N> {
    fn default() -> Self {
        Self { consumed: Padded::default(), slots: std::array::from_fn(|_| Slot::default()) }
    }
}

/// One rank's end of a ring each way.
pub(super) struct Ring<B, const N: usize> {
    inbound: *const Port<B, N>,
    outbound: *const Port<B, N>,
    sent: u64,
    /// How many frames the peer was last seen to have consumed.
    taken: u64,
    consumed: u64,
}

impl<B, const N: usize> Ring<B, N> {
    /// An end that counts frames from `origin`, as the other must. None of the first `N` may have
    /// the number 0.
    ///
    /// # Safety
    /// The ports must outlive it.
    pub(super) unsafe fn new(ports: [*const Port<B, N>; 2], origin: u64) -> Self {
        let [inbound, outbound] = ports;
        Self { inbound, outbound, sent: origin, taken: origin, consumed: origin }
    }

    #[inline]
    fn ports(&self) -> (&Port<B, N>, &Port<B, N>) {
        // SAFETY: the promise made to `new`.
        unsafe { (&*self.inbound, &*self.outbound) }
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    #[inline]
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    #[inline]
    pub(super) fn consumed(&self) -> u64 {
        self.consumed
    }

    /// Whether the next slot is known to be free.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.sent - self.taken < N as u64
    }

    /// The frames that the peer has consumed since the last look, and so is done with. This reads
    /// a line that the peer writes.
    #[inline]
    pub(super) fn look(&mut self) -> Range<u64> {
        let known = self.taken;
        self.taken = self.ports().0.consumed.0.load(Acquire).clamp(known, self.sent);
        known..self.taken
    }

    /// The next slot's body, which may be written if there is room.
    #[inline]
    pub(super) fn vacant(&self) -> &B {
        &self.ports().1.slots[self.sent as usize % N].body
    }

    /// Shows the peer the next slot, and all that was written before.
    #[inline]
    pub(super) fn publish(&mut self) {
        let slot = self.sent as usize % N;
        self.sent += 1;
        self.ports().1.slots[slot].number.store(self.sent as u32, Release);
    }

    /// The next frame's body, once it is published. It stays as it is until it is consumed.
    #[inline]
    pub(super) fn peek(&self) -> Option<&B> {
        let slot = &self.ports().0.slots[self.consumed as usize % N];
        (slot.number.load(Acquire) == (self.consumed + 1) as u32).then_some(&slot.body)
    }

    /// Gives the peer back the frame that was peeked at, and all that it pointed to.
    #[inline]
    pub(super) fn consume(&mut self) {
        self.consumed += 1;
        self.ports().1.consumed.0.store(self.consumed, Release);
    }
}

/// Whether a rank still lends its buffers. Zero, which freed memory reads as, says no.
#[repr(transparent)]
#[derive(Default)]
pub(super) struct Epoch(AtomicU32);

impl Epoch {
    /// For the owner, before any peer knows of it.
    pub(super) fn open(&self) {
        self.0.store(1, Relaxed);
    }

    /// For the owner, before it changes buffers that a peer may be reading.
    pub(super) fn revoke(&self) {
        self.0.store(0, Relaxed);
        fence(SeqCst);
    }

    /// Whether what was just read from the owner's buffers was still on loan.
    pub(super) fn still_lends(&self) -> bool {
        fence(Acquire);
        self.0.load(Relaxed) != 0
    }
}
