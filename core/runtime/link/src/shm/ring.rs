//! The single-producer, single-consumer ring of a shared-memory link, with every memory ordering on
//! which the link depends.
//!
//! The model check in `xtask/fixtures/orderings` compiles this file against its own atomics, so it
//! imports nothing else.

use std::ops::Range;

use super::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    fence,
};

/// CPUs fetch neighbouring cache lines in pairs, so words with different writers are 128 bytes
/// apart.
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

/// The shared memory of one direction, which one rank writes and the other polls: `N` slots, each
/// with a body `B`. It starts as zeros.
#[repr(C)]
pub(super) struct RingMemory<B, const N: usize> {
    /// How many frames the writer has consumed, of those that travel in the other direction.
    consumed: Padded<AtomicU64>,
    slots: [Slot<B>; N],
}

impl<B: Default, const N: usize> Default for RingMemory<B, N> {
    fn default() -> Self {
        Self { consumed: Padded::default(), slots: std::array::from_fn(|_| Slot::default()) }
    }
}

impl<B, const N: usize> RingMemory<B, N> {
    /// The slot of the frame that follows `earlier` others. Consecutive frames are far apart, so
    /// that a hardware prefetcher finds no run of unwritten slots to take from the writer.
    #[inline]
    fn slot(&self, earlier: u64) -> &Slot<B> {
        // An odd step visits every slot. In a ring of 64, this step wraps too often to look steady.
        const { assert!(N.is_power_of_two()) };
        &self.slots[(earlier as usize).wrapping_mul(27) % N]
    }
}

/// One rank's end of a ring in each direction.
pub(super) struct Ring<B, const N: usize> {
    inbound: *const RingMemory<B, N>,
    outbound: *const RingMemory<B, N>,
    sent: u64,
    /// How many frames the peer was last seen to have consumed.
    peer_consumed: u64,
    consumed: u64,
}

impl<B, const N: usize> Ring<B, N> {
    /// An end that counts frames from `initial_count`, as the other end must. None of the first `N`
    /// frames may have the number 0.
    ///
    /// # Safety
    /// Both memories must outlive the ring.
    pub(super) unsafe fn new(memories: [*const RingMemory<B, N>; 2], initial_count: u64) -> Self {
        let [inbound, outbound] = memories;
        Self {
            inbound,
            outbound,
            sent: initial_count,
            peer_consumed: initial_count,
            consumed: initial_count,
        }
    }

    #[inline]
    fn inbound(&self) -> &RingMemory<B, N> {
        // SAFETY: the caller of `new` guarantees that the memory outlives the ring.
        unsafe { &*self.inbound }
    }

    #[inline]
    fn outbound(&self) -> &RingMemory<B, N> {
        // SAFETY: the caller of `new` guarantees that the memory outlives the ring.
        unsafe { &*self.outbound }
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    #[inline]
    pub(super) fn peer_consumed(&self) -> u64 {
        self.peer_consumed
    }

    #[inline]
    pub(super) fn consumed(&self) -> u64 {
        self.consumed
    }

    /// Whether the next slot is known to be free.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.sent - self.peer_consumed < N as u64
    }

    /// The frames that the peer has consumed since the last call. This reads a cache line that the
    /// peer writes.
    #[inline]
    pub(super) fn poll_consumed(&mut self) -> Range<u64> {
        let known = self.peer_consumed;

        // Acquire pairs with the Release in `consume`: the peer's reads of those slots are over.
        self.peer_consumed = self.inbound().consumed.0.load(Acquire).clamp(known, self.sent);
        known..self.peer_consumed
    }

    /// The next slot's body, which may be written if there is room.
    #[inline]
    pub(super) fn next_slot(&self) -> &B {
        &self.outbound().slot(self.sent).body
    }

    /// The body of the slot that is `distance` after the next, if that is known to be free.
    #[inline]
    pub(super) fn free_slot(&self, distance: u64) -> Option<&B> {
        let frame = self.sent + distance;
        (frame - self.peer_consumed < N as u64).then(|| &self.outbound().slot(frame).body)
    }

    /// The body of the inbound slot that is `distance` after the next, for prefetching only.
    #[inline]
    pub(super) fn later_frame(&self, distance: u64) -> *const B {
        &self.inbound().slot(self.consumed + distance).body
    }

    /// Makes the next slot visible to the peer.
    #[inline]
    pub(super) fn publish(&mut self) {
        let frame = self.sent;
        self.sent += 1;

        // Release pairs with the Acquire in `peek`: the body and payload are written before the
        // number.
        self.outbound().slot(frame).number.store(self.sent as u32, Release);
    }

    /// The next frame's body, once it is published. It does not change until it is consumed.
    #[inline]
    pub(super) fn peek(&self) -> Option<&B> {
        let slot = self.inbound().slot(self.consumed);

        // Acquire pairs with the Release in `publish`.
        (slot.number.load(Acquire) == (self.consumed + 1) as u32).then_some(&slot.body)
    }

    /// Returns the peeked frame's slot to the peer, along with any buffer that it pointed to.
    #[inline]
    pub(super) fn consume(&mut self) {
        self.consumed += 1;

        // Release pairs with the Acquire in `poll_consumed`.
        self.outbound().consumed.0.store(self.consumed, Release);
    }

    /// As [`Self::consume`], but tells the peer only after each eighth of the ring. A peer whose
    /// ring is full polls the count, so each store would have to fetch the count's cache line.
    #[inline]
    pub(super) fn consume_lazily(&mut self) {
        match (self.consumed + 1).is_multiple_of(N.div_ceil(8) as u64) {
            true => self.consume(),
            false => self.consumed += 1,
        }
    }
}

/// Whether a rank's zero-copy buffers are still valid. Zero, which freed memory reads as, says no.
#[repr(transparent)]
#[derive(Default)]
pub(super) struct ValidFlag(AtomicU32);

impl ValidFlag {
    /// Called by the owner, before any peer knows of the segment.
    pub(super) fn set_valid(&self) {
        self.0.store(1, Relaxed);
    }

    /// Called by the owner, before it changes buffers that a peer may be reading.
    pub(super) fn invalidate(&self) {
        self.0.store(0, Relaxed);

        // Order the store before any later write to those buffers, as a seqlock's writer does.
        fence(SeqCst);
    }

    /// Whether the owner's buffers were still valid during the reads just before this call.
    pub(super) fn is_valid(&self) -> bool {
        // Order those reads before the load. If any saw a reused buffer, the load sees zero.
        fence(Acquire);
        self.0.load(Relaxed) != 0
    }
}

/// Where a peer is writing in a rank's buffer: the position plus 1, or 0 if it is not writing.
#[repr(transparent)]
#[derive(Default)]
pub(super) struct WriteFlag(AtomicU64);

impl WriteFlag {
    /// Called by the writer. Returns whether it may write, which it must then [end](Self::end).
    pub(super) fn begin(&self, position: u64, owner: &ValidFlag) -> bool {
        self.0.store(position + 1, Relaxed);

        // This pairs with the fence in `ValidFlag::invalidate`. Either the owner then sees the
        // position, or the load below sees that the buffer is no longer valid.
        fence(SeqCst);
        owner.0.load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn end(&self) {
        // Release pairs with the Acquire in `position`: the write is over.
        self.0.store(0, Release);
    }

    /// Called by the owner, after it has invalidated its buffers.
    pub(super) fn position(&self) -> Option<u64> {
        self.0.load(Acquire).checked_sub(1)
    }
}
