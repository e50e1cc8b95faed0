//! A series of messages in one direction, and the memory for their buffers.

use std::{ops::Range, ptr};

use oxccl_abi::{ConnectionBox, MemoryKind, NET_QUEUE, NetBuffer};

use crate::{
    pattern,
    worker::{attempt, fail},
};

/// Bytes before each buffer that must not be written. The number is odd, to misalign buffers.
const GUARD_BYTES: usize = 67;

/// The contents of guard bytes and of unused buffers.
const BLANK: u8 = 0xa5;

/// A series of messages, as both ends know it.
#[derive(Clone)]
pub(super) struct TrafficSpec {
    /// The message sizes, used cyclically.
    pub(super) sizes: Vec<usize>,
    pub(super) count: usize,
    /// Makes the contents differ from those of other traffic.
    pub(super) seed: usize,
    /// Whether the bytes are written and checked.
    pub(super) is_checked: bool,
}

impl TrafficSpec {
    pub(super) fn new(sizes: &[usize], count: usize, seed: usize) -> Self {
        Self { sizes: sizes.into(), count, seed, is_checked: true }
    }

    fn size(&self, message: usize) -> usize {
        self.sizes[message % self.sizes.len()]
    }
}

/// One end of a [`TrafficSpec`]. Unless it has finished, it must outlive its connection.
pub(super) struct MessageFlow {
    pub(super) traffic: TrafficSpec,
    sends: bool,
    /// One slot for each message that may be posted, with guard bytes before, between and after.
    memory: *mut [u8],
    room: usize,
    slots: usize,
    needs_registration: bool,
    key: Option<u64>,
    pub(super) posted: usize,
    pub(super) completed: usize,
}

// SAFETY: the flow owns the allocation behind its raw pointer.
unsafe impl Send for MessageFlow {}

impl MessageFlow {
    pub(super) fn new(traffic: TrafficSpec, sends: bool, needs_registration: bool) -> Self {
        let room = traffic.sizes.iter().copied().max().unwrap_or(0);
        let slots = traffic.count.clamp(1, NET_QUEUE);
        let memory = Box::into_raw(vec![BLANK; slots * (GUARD_BYTES + room) + GUARD_BYTES].into());
        let key = None;
        let posted = 0;
        let completed = 0;
        Self { traffic, sends, memory, room, slots, needs_registration, key, posted, completed }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.completed == self.traffic.count
    }

    /// Whether the memory is unwritten. The connection must have been dropped.
    pub(super) fn is_blank(&mut self) -> bool {
        self.bytes(0..self.memory.len()).iter().all(|&byte| byte == BLANK)
    }

    /// Posts as many buffers as possible, and polls for completions. Returns true if any completed.
    pub(super) fn step(&mut self, connection: &mut ConnectionBox) -> Result<bool, String> {
        self.post_and_poll(connection).map_err(|why| match self.completed {
            0 => why,
            completed => format!("{why}, after {completed} messages"),
        })
    }

    fn post_and_poll(&mut self, connection: &mut ConnectionBox) -> Result<bool, String> {
        if self.needs_registration && self.key.is_none() {
            let whole = self.buffer(0..self.memory.len());
            // SAFETY: the memory outlives the connection or is deregistered first, as the type's
            // rule requires.
            self.key = Some(attempt("register", || unsafe { connection.register(whole) })?);
        }
        while self.posted < self.traffic.count.min(self.completed + self.slots) {
            self.post(connection)?;
        }
        let before = self.completed;
        if self.sends {
            (0..attempt("poll_send", || connection.poll_send())?).for_each(|_| self.complete(None));
        } else if let Some(size) = attempt("poll_receive", || connection.poll_receive())?.into() {
            self.complete(Some(size));
        }
        Ok(self.completed > before)
    }

    /// Ends the registration of a flow that has finished.
    pub(super) fn release(self, connection: &mut ConnectionBox) -> Result<(), String> {
        self.key.map_or(Ok(()), |key| attempt("deregister", || connection.deregister(key)))
    }

    fn post(&mut self, connection: &mut ConnectionBox) -> Result<(), String> {
        let message = self.posted;
        let seed = self.traffic.seed + self.posted;
        let place = self.place(message);
        self.posted += 1;
        if self.sends && self.traffic.is_checked {
            pattern::fill(self.bytes(place.clone()), seed);
        }
        let buffer = self.buffer(place);
        // SAFETY: the slot is not accessed until the message completes or the connection is
        // dropped.
        unsafe {
            match self.sends {
                true => attempt("post_send", || connection.post_send(buffer)),
                false => attempt("post_receive", || connection.post_receive(buffer)),
            }
        }
    }

    fn complete(&mut self, received: Option<usize>) {
        let message = self.completed;
        let seed = self.traffic.seed + self.completed;
        if message == self.posted {
            fail("more buffers completed than were posted");
        }
        self.completed += 1;
        let size = self.traffic.size(message);
        let place = self.place(message);
        if let Some(received) = received.filter(|&received| received != size) {
            fail(format!("message {message} arrived with {received} bytes, and not {size}"));
        }
        if !self.traffic.is_checked {
            return;
        }
        if let Some(at) = pattern::mismatch(&self.bytes(place.clone())[..size], seed) {
            let how = if self.sends { "was changed at its sender" } else { "arrived wrong" };
            fail(format!("message {message}, of {size} bytes, {how} from byte {at}"));
        }
        for guard in [place.start - GUARD_BYTES..place.start, place.end..place.end + GUARD_BYTES] {
            if *self.bytes(guard) != [BLANK; GUARD_BYTES] {
                fail(format!("bytes outside the buffer of message {message} were written"));
            }
        }
        // Overwrite the buffer, so that a send that completed too early delivers wrong bytes.
        self.bytes(place).fill(BLANK);
    }

    /// The range of a message's buffer. Every second receive has more room than it needs.
    fn place(&self, message: usize) -> Range<usize> {
        let start = message % self.slots * (GUARD_BYTES + self.room) + GUARD_BYTES;
        let is_exact = self.sends || message.is_multiple_of(2);
        start..start + if is_exact { self.traffic.size(message) } else { self.room }
    }

    fn buffer(&self, range: Range<usize>) -> NetBuffer {
        let address = self.memory.cast::<u8>().wrapping_add(range.start);
        NetBuffer { address, size: range.len(), kind: MemoryKind::HOST, key: self.key.unwrap_or(0) }
    }

    fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        let NetBuffer { address, size, .. } = self.buffer(range);
        // SAFETY: every caller's range is inside the memory, and is not posted.
        unsafe { &mut *ptr::slice_from_raw_parts_mut(address, size) }
    }
}

impl Drop for MessageFlow {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::into_raw`, and the plugin no longer uses the memory.
        drop(unsafe { Box::from_raw(self.memory) });
    }
}
