//! What each operation does. The caller of `DeviceQueue::enqueue` guarantees that every address in
//! an operation is valid whenever the operation runs.

use std::{
    collections::HashSet,
    mem::offset_of,
    ptr,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use oxccl_sdk::{
    DEVICE_SLOTS, DeviceFlag, DeviceOp, DeviceStatus, DeviceTransfer, ReduceOp, Result, Stamp,
    kernels::{Kernel, Source, Target},
};

/// What a queue keeps on the device.
pub(crate) struct QueueState {
    status: u64,
    counter: u64,
    has_stopped: bool,
}

/// A field of a flag or of the status.
fn word(address: u64, offset: usize) -> &'static AtomicU64 {
    // SAFETY: the caller of `enqueue` guarantees a valid, aligned flag, which the host also
    // accesses only atomically.
    unsafe { AtomicU64::from_ptr((address as usize + offset) as *mut u64) }
}

fn value(flag: u64) -> &'static AtomicU64 {
    word(flag, offset_of!(DeviceFlag, value))
}

fn copy(target: u64, source: u64, bytes: usize) {
    // SAFETY: the caller of `enqueue` guarantees that both ranges are valid.
    unsafe { ptr::copy(source as *const u8, target as *mut u8, bytes) }
}

impl QueueState {
    pub(crate) fn new(status: u64) -> Self {
        Self { status, counter: 0, has_stopped: false }
    }

    fn number(&self, stamp: Stamp) -> u64 {
        stamp.value.wrapping_add(if stamp.counted { self.counter } else { 0 })
    }

    /// Lowers `flag` if it is raised, and returns whether it was. After an abort or a wrong stamp,
    /// stops the queue instead.
    fn take(&mut self, flag: u64, expected: u64) -> bool {
        let turns = word(flag, offset_of!(DeviceFlag, turns));
        turns.fetch_or(1, SeqCst);
        let found = value(flag).load(SeqCst);
        let is_wrong = found != 0 && expected != 0 && found != expected;
        if is_wrong || word(self.status, offset_of!(DeviceStatus, abort)).load(SeqCst) != 0 {
            self.has_stopped = true;
            word(self.status, offset_of!(DeviceStatus, stopped_at)).store(flag, SeqCst);
        } else if found != 0 {
            value(flag).store(0, SeqCst);
            turns.fetch_add(1, SeqCst);
        }
        found != 0 && !self.has_stopped
    }

    /// Repeats `attempt` until it succeeds or the queue stops.
    fn retry(&mut self, mut attempt: impl FnMut(&mut Self) -> bool) {
        while !attempt(self) && !self.has_stopped {
            thread::sleep(Duration::from_micros(10));
        }
    }

    /// Moves a piece through its slot, if the slot is ready.
    fn try_piece(&mut self, piece: &Piece) -> bool {
        let is_ready = !self.has_stopped && self.take(piece.awaited.0, piece.awaited.1);
        if is_ready {
            copy(piece.target, piece.source, piece.bytes);
            value(piece.raised.0).store(piece.raised.1, SeqCst);
        }
        is_ready
    }

    fn exchange(&mut self, pieces: &[Piece]) {
        let mut left = Vec::from_iter(pieces);
        self.retry(|state| {
            // A piece that must wait blocks only the pieces that wait for the same flag.
            let mut blocked = HashSet::new();
            left.retain(|piece| {
                let has_passed = !blocked.contains(&piece.awaited.0) && state.try_piece(piece);
                if !has_passed {
                    blocked.insert(piece.awaited.0);
                }
                !has_passed
            });
            left.is_empty()
        });
    }
}

/// The part of a transfer that fits in one slot: a wait, a copy and a signal.
struct Piece {
    /// A flag, and its value.
    awaited: (u64, u64),
    raised: (u64, u64),
    target: u64,
    source: u64,
    bytes: usize,
}

fn pieces(transfer: &DeviceTransfer) -> impl Iterator<Item = Piece> {
    let DeviceTransfer { buffer, bytes, slots, full, free, stamp, first, sends, .. } = *transfer;
    let room = u64::from(transfer.slot_bytes);
    (0..bytes.div_ceil(room).max(1)).map(move |piece| {
        let slot = (u64::from(first) + piece) % DEVICE_SLOTS as u64;
        let [full, free] = [full, free].map(|flags| flags + slot * size_of::<DeviceFlag>() as u64);
        let (own, slot) = (buffer + piece * room, slots + slot * room);
        let bytes = room.min(bytes - piece * room) as usize;
        match sends {
            true => Piece {
                awaited: (free, 0),
                raised: (full, stamp),
                target: slot,
                source: own,
                bytes,
            },
            false => Piece {
                awaited: (full, stamp),
                raised: (free, 1),
                target: own,
                source: slot,
                bytes,
            },
        }
    })
}

type Step = Box<dyn Fn(&mut QueueState) + Send + Sync>;

/// A batch that borrows nothing, and can run any number of times.
pub(crate) struct Batch(Vec<Step>);

impl Batch {
    pub(crate) fn new(batch: &[DeviceOp<'_>]) -> Result<Self> {
        batch.iter().copied().map(step).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn run(&self, state: &mut QueueState) {
        for step in &self.0 {
            if !state.has_stopped {
                step(state);
            }
        }
    }
}

fn step(op: DeviceOp<'_>) -> Result<Step> {
    Ok(match op {
        DeviceOp::Copy { target, source, bytes } => Box::new(move |_| copy(target, source, bytes)),
        DeviceOp::Reduce { target, sources, count, data_type, op, divisor } => {
            let (kernel, sources) = (Kernel::new(data_type, op)?, sources.to_vec());
            Box::new(move |_| {
                let sources = sources.iter().map(|s| Source { ptr: s.address as _, wide: s.wide });
                let target = Target { ptr: target.address as _, wide: target.wide };
                let divisor = (divisor != 0).then_some(divisor);
                // SAFETY: the caller of `enqueue` guarantees valid ranges that overlap only as the
                // kernel allows.
                unsafe { kernel.reduce(target, &Vec::from_iter(sources), count, divisor) }
            })
        }
        DeviceOp::Scale { target, source, count, data_type, factor } => {
            let kernel = Kernel::new(data_type, ReduceOp::SCALED_SUM)?;
            // SAFETY: the caller of `enqueue` guarantees valid ranges that overlap only as the
            // kernel allows.
            Box::new(move |_| unsafe { kernel.scale(target as _, source as _, count, factor) })
        }
        DeviceOp::Advance { by } => Box::new(move |m| m.counter = m.counter.wrapping_add(by)),
        DeviceOp::Signal { flag, stamp } => {
            Box::new(move |m| value(flag).store(m.number(stamp), SeqCst))
        }
        DeviceOp::Wait { flag, expected } => {
            Box::new(move |m| m.retry(|m| m.take(flag, m.number(expected))))
        }
        DeviceOp::Exchange { transfers } => {
            let pieces = Vec::from_iter(transfers.iter().flat_map(pieces));
            Box::new(move |m| m.exchange(&pieces))
        }
    })
}
