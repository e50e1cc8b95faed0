//! The device memory in which a queue's kernel plans keep their state and that of their FIFOs.

use std::{
    mem::offset_of,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use oxccl_abi::{DEVICE_FIFO_DEPTH, DeviceFifo, DeviceStreamBox, KernelState};

use crate::{
    buffer_config::PACKET_BYTES,
    fifo::{Fifo, FifoEnd},
    flag::{Flag, PinnedWords},
    slot_flags::{SENDER_FLAGS_AT, SlotFlags},
    with_context,
};

/// The FIFO through which a kernel plan asks for the proxy. Its messages are empty, and their
/// stamps are the calls' numbers.
pub(crate) const REQUEST_FIFO: u32 = 0;
const REQUEST_DEPTH: usize = 4;

/// Where a FIFO's flags are.
#[derive(Clone, Copy)]
pub(crate) enum FlagPlace {
    /// Both ends' flags are here, and the FIFO has no packets.
    Pinned(PinnedWords),
    /// Each end has the flags that it waits for in its device's memory.
    Devices { sender: u64, receiver: u64, packets: u64 },
}

/// A [`KernelState`], followed by an array of [`DeviceFifo`]s.
pub(crate) struct FifoTable {
    pub(crate) state: u64,
    pub(crate) requests: SlotFlags,
    len: AtomicU32,
    /// For the host's reads and writes, which must not wait behind a call.
    stream: DeviceStreamBox,
}

impl FifoTable {
    /// The bytes for a rank with `peers`, each of which may have two FIFOs in each direction.
    pub(crate) fn bytes(peers: usize) -> usize {
        size_of::<KernelState>() + (1 + 4 * peers) * size_of::<DeviceFifo>()
    }

    /// Starts a table in the memory at `state`, with the FIFO for requests.
    pub(crate) fn new(
        state: u64,
        stream: DeviceStreamBox,
        request_flags: PinnedWords,
        request_stall: Flag,
    ) -> Result<Self, String> {
        let requests = SlotFlags { words: request_flags, depth: REQUEST_DEPTH };
        let table = Self { state, requests, len: AtomicU32::new(REQUEST_FIFO), stream };
        table.zero(state, size_of::<KernelState>())?;
        table.push(entry(FlagPlace::Pinned(request_flags), request_stall, REQUEST_DEPTH))?;
        Ok(table)
    }

    /// The address of the array.
    pub(crate) fn fifos(&self) -> u64 {
        self.state + size_of::<KernelState>() as u64
    }

    /// Makes `fifo` usable by kernel plans.
    pub(crate) fn add(&self, mut fifo: Fifo, place: FlagPlace) -> Result<Fifo, String> {
        let mut entry = entry(place, fifo.stall(), fifo.depth);
        entry.slots = fifo.slots.first.device;
        entry.slot_bytes = fifo.slots.bytes as u32;
        if let Some(small) = fifo.small {
            entry.small_slots = small.first.device;
            entry.small_bytes = small.bytes as u32;
        }
        let flags = match place {
            FlagPlace::Pinned(words) => Some(SlotFlags { words, depth: fifo.depth }),
            FlagPlace::Devices { .. } => None,
        };
        let (index, address) = self.push(entry)?;
        fifo.kernel_plan = Some(FifoEnd { index, address, flags });
        Ok(fifo)
    }

    /// Returns the new entry's position and address.
    fn push(&self, mut entry: DeviceFifo) -> Result<(u32, u64), String> {
        let index = self.len.fetch_add(1, Relaxed);
        let address = self.fifos() + u64::from(index) * size_of::<DeviceFifo>() as u64;
        // SAFETY: the entry has no padding, and the table has room for every FIFO of the rank.
        let written = unsafe {
            self.stream.copy(address, (&raw mut entry).cast(), size_of_val(&entry), false)
        };
        with_context("describe a FIFO to the device", written).map(|()| (index, address))
    }

    /// Fills some of the rank's own device memory with zeros.
    pub(crate) fn zero(&self, address: u64, bytes: usize) -> Result<(), String> {
        self.write(address, &vec![0; bytes / size_of::<u64>()])
    }

    /// Makes every kernel plan that starts from now on stop at once. A short wait does not read the
    /// abort word, so a graph's calls could otherwise go on after their communicator has ended.
    pub(crate) fn stop(&self) -> Result<(), String> {
        self.write(self.state + offset_of!(KernelState, stopped) as u64, &[1])
    }

    /// Whether the peer has yet to read a message that this end of a FIFO has sent. No kernel plan
    /// may be running.
    pub(crate) fn has_unread(&self, end: FifoEnd, depth: usize) -> Result<bool, String> {
        let mut fields = [0; offset_of!(DeviceFifo, workspace) / size_of::<u64>()];
        self.read(end.address, &mut fields)?;
        let [free, count] = [offset_of!(DeviceFifo, free), offset_of!(DeviceFifo, count)]
            .map(|offset| fields[offset / size_of::<u64>()]);
        let mut latest = count.saturating_sub(depth as u64)..count;
        if let Some(flags) = end.flags {
            return Ok(latest.any(|message| !flags.has_room(message + depth as u64)));
        }
        let mut freed = [0; DEVICE_FIFO_DEPTH];
        self.read(free, &mut freed)?;
        Ok(latest.any(|message| freed[(message % depth as u64) as usize] <= message))
    }

    fn write(&self, address: u64, words: &[u64]) -> Result<(), String> {
        let host = words.as_ptr().cast_mut().cast();
        // SAFETY: callers name the rank's own allocations, and the copy only reads the words.
        let written = unsafe { self.stream.copy(address, host, size_of_val(words), false) };
        with_context("write to the device", written)
    }

    fn read(&self, address: u64, words: &mut [u64]) -> Result<(), String> {
        let bytes = size_of_val(words);
        // SAFETY: callers name the rank's own allocations, and the words have room for the bytes.
        let read = unsafe { self.stream.copy(address, words.as_mut_ptr().cast(), bytes, true) };
        with_context("read from the device", read)
    }
}

/// The entry of a FIFO that has no slots yet, apart from any for packets.
fn entry(place: FlagPlace, stall: Flag, depth: usize) -> DeviceFifo {
    let (sender, receiver, packets) = match place {
        FlagPlace::Pinned(words) => (words.device(), words.device(), None),
        FlagPlace::Devices { sender, receiver, packets } => (sender, receiver, Some(packets)),
    };
    DeviceFifo {
        slots: 0,
        small_slots: packets.unwrap_or(0),
        flags: receiver + SENDER_FLAGS_AT as u64,
        free: sender,
        stall: stall.device(),
        depth: depth as u32,
        slot_bytes: 0,
        small_bytes: packets.map_or(0, |_| PACKET_BYTES as u32),
        has_packets: packets.is_some().into(),
        count: 0,
        workspace: [0; _],
    }
}
