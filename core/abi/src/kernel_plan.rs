//! Kernel plans: whole calls, each of which a [`DeviceQueue`](crate::DeviceQueue) runs in one
//! launch.
//!
//! A graph freezes its arguments, so everything that differs between two runs of a call is in
//! device memory: the number of the call, and the number of each FIFO's next message.
//!
//! The bytes of a round are cut into *tiles* of [`DEVICE_TILE_BYTES`], or into the same elements
//! if an operand is wide. Tile `t` belongs to *slice* `t % DEVICE_SLICES`. Each slice has its own
//! flags, so a device may run the slices independently, and on as few cores as it likes.

use abi_stable::StableAbi;

use crate::{Action, DataType, DeviceList, ReduceOp};

/// The size of a tile.
pub const DEVICE_TILE_BYTES: usize = 2048;

/// The most slices of a round. A round has one for each of its tiles, and at least one.
pub const DEVICE_SLICES: usize = 32;

/// The most slots in a [`DeviceFifo`].
pub const DEVICE_FIFO_DEPTH: usize = 32;

/// The most steps in a [`KernelPlan`].
pub const KERNEL_STEPS: usize = 64;

/// The most operands in a [`KernelPlan`].
pub const KERNEL_OPERANDS: usize = 128;

/// One end of a FIFO, in the device's own memory. Messages are numbered from 0, and message `n`
/// uses slot `s = n % depth`. Flags only rise, and nobody resets them.
///
/// - The sender waits until `free[s] + depth > n`. It writes the header and the data. Unless the
///   data is in packets, it then stores `n + 1` in the flag of each slice, after that slice's data.
/// - The receiver waits for the header, and stops the queue if the stamp is not the one that it
///   expects. It reads a slice once the slice's flag is `n + 1`, or its packets have all come. When
///   it has read every slice, it stores `n + 1` in `free[s]`.
///
/// A *packet* is 8 bytes that are stored at once: 4 bytes of data, and then the flag
/// `n as u32 | 1 << 31`. Data is padded to an even number of packets. So that no old flag comes
/// round again, the receiver zeroes the small slot before it frees each message for which
/// `(n + depth) % (1 << 30) < depth`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct DeviceFifo {
    /// The first of `depth` slots.
    pub slots: u64,
    /// The first of the slots that take every message of up to `small_bytes`.
    pub small_slots: u64,
    /// The first of `depth` [`DeviceSlotFlags`].
    pub flags: u64,
    /// The array `free`, of `depth` words.
    pub free: u64,
    /// A pinned [`DeviceFlag`](crate::DeviceFlag), through which the host sees whom the device
    /// waits for. Its `value` is 1 during a long wait. When such a wait ends, `value` becomes 0
    /// and `turns` becomes `n + 1`. A short wait touches neither.
    pub stall: u64,
    /// The number of slots, up to [`DEVICE_FIFO_DEPTH`].
    pub depth: u32,
    /// The size of a slot.
    pub slot_bytes: u32,
    /// The most data in a small slot, or 0 if there are no small slots.
    pub small_bytes: u32,
    /// 1 if the small slots hold packets, and so have twice that size. Otherwise 0.
    pub has_packets: u32,
    /// The number of this end's next message. Each kernel plan leaves it up to date.
    pub count: u64,
    /// Zeroed words for the plugin's own use.
    pub workspace: [u64; 24],
}

/// The flags of one slot, which start as zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct DeviceSlotFlags {
    /// The header, as packets of two words. The first is the message's stamp. The second is 0, or
    /// for a message that is sent *in place*, the address at which the receiver reads the data.
    pub header: [u64; 4],
    /// Used in the first slot only. A sender that stops sets it before its stream goes on, if it
    /// has sent a message in place. The receiver of such a message loads it before it reads, and
    /// again before it passes anything on. It stops if it is set, since the data may be gone.
    pub withdrawn: u64,
    /// Keeps the slices out of the header's cache line.
    pub padding: [u64; 11],
    /// The flag of each slice.
    pub slices: [u64; DEVICE_SLICES],
}

/// What a queue's kernel plans share, in the device's own memory. It starts as zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, StableAbi)]
pub struct KernelState {
    /// The call counter.
    pub counter: u64,
    /// Not 0 once the queue has stopped. The host may set it too.
    pub stopped: u64,
    /// Words for the plugin's own use.
    pub workspace: [u64; 30],
}

/// Where a [`KernelOperand`] is.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub enum KernelPlace {
    /// Memory in which each round comes after the one before.
    Buffer,
    /// Memory that every round uses from its start.
    Scratch,
    /// A FIFO's next message, in each round: a receive as a source, and a send as a target.
    Fifo,
}

/// What a step reads or writes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct KernelOperand {
    /// For memory, the first byte, at any alignment. For a send, 0 or else the *receiver's* address
    /// of a buffer that holds the data once the step has run. A round that is too large for a small
    /// slot is then sent in place, and the kernel plan ends only when the peer has read it.
    pub address: u64,
    /// The FIFO's position in [`KernelPlan::fifos`], below 2 to the power of 24.
    pub fifo: u32,
    /// What is added to the step's stamp for this message.
    pub salt: u16,
    /// Where the operand is.
    pub place: KernelPlace,
    /// Whether the elements are f32 instead of the kernel plan's narrower float type. It is the
    /// same for all of a step's targets, and for the source of a copy.
    pub wide: bool,
}

/// What must be over before a step starts.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub enum StepOrder {
    /// Only what the step before waits for. Such steps are copies, and none holds up another.
    Together,
    /// In each slice, all earlier work on that slice.
    AfterSlice,
    /// All earlier work.
    AfterAll,
}

/// A copy, a reduction or a scaling, whose result goes to every target. It runs once each of its
/// sources has come and each of its targets has room.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct KernelStep {
    /// The size of an operand that is not wide, over all rounds.
    pub bytes: u64,
    /// The stamp of its messages, to which a collective adds the call counter.
    pub stamp: u64,
    /// The time of its first round. It has as many rounds as its bytes need, and at least one.
    pub lag: u32,
    /// How many of the kernel plan's operands, after those of earlier steps, are its sources.
    pub sources: u8,
    /// How many operands after those are its targets.
    pub targets: u8,
    /// What it does. A reduction is as for [`DeviceOp::Reduce`](crate::DeviceOp::Reduce).
    pub action: Action,
    /// When it may start.
    pub order: StepOrder,
}

/// A word that a kernel plan stores in pinned memory, with no ordering.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, StableAbi)]
pub struct KernelReport {
    /// The word's address, or 0 for no report.
    pub address: u64,
    /// The value.
    pub value: u64,
}

/// A call, or a part of a call that has too many steps for one kernel plan.
///
/// At each of its times, the steps that have a round at that time run in order. A wait that lasts
/// reads [`DeviceStatus::abort`](crate::DeviceStatus::abort) now and then, and stops the queue if
/// that is set. A wrong stamp stops the queue at the address of its [`DeviceFifo`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct KernelPlan<'a> {
    /// The address of the queue's [`KernelState`].
    pub state: u64,
    /// The address of an array of [`DeviceFifo`]s.
    pub fifos: u64,
    /// Up to [`KERNEL_STEPS`] steps.
    pub steps: DeviceList<'a, KernelStep>,
    /// Up to [`KERNEL_OPERANDS`] operands.
    pub operands: DeviceList<'a, KernelOperand>,
    /// The first time, and the time after the last.
    pub times: [u64; 2],
    /// The bytes of a step's full round.
    pub chunk_bytes: u64,
    /// Whether the steps are sends, receives and copies that all run at once, and not a collective.
    /// Those that use one FIFO go in order. Lags and times do not apply, and each step ends with a
    /// round that is shorter than a chunk, even if that round is empty.
    pub is_exchange: bool,
    /// The type of the elements, which is `U8` if no step computes.
    pub data_type: DataType,
    /// The operator of the reductions.
    pub op: ReduceOp,
    /// What [`Action::FINISH`] divides by, or 0.
    pub divisor: u32,
    /// What [`Action::SCALE`] multiplies by: the element at the start of these bytes.
    pub factor: [u8; 8],
    /// If it is not 0, the address of the element to multiply by instead.
    pub factor_address: u64,
    /// What is added to the call counter, wrapping, before anything else.
    pub advance: u64,
    /// Stored as the kernel plan starts, with the call counter added.
    pub started: KernelReport,
    /// Stored once the kernel plan has passed its last wait.
    pub ended: KernelReport,
}
