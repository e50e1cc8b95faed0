//! The operations that a [`DeviceQueue`](crate::DeviceQueue) runs.
//!
//! A graph freezes its arguments, so no operation may differ between two runs of a call. That is
//! why a waiter also resets its flag, and why the call's number is kept on the device.

use abi_stable::{StableAbi, std_types::RSlice};

use crate::{DataType, ReduceOp};

/// The number of slots in the FIFO that a [`DeviceTransfer`] uses.
pub const DEVICE_SLOTS: usize = 8;

/// The most transfers in a [`DeviceOp::Exchange`].
pub const DEVICE_TRANSFERS: usize = 64;

/// The most sources of a [`DeviceOp::Reduce`].
pub const DEVICE_SOURCES: usize = 256;

/// The value of a stopped queue's [hold flag](crate::DeviceQueue::hold_when_stopped) that lets its
/// streams go on.
pub const HOLD_RELEASE: u64 = 1;

/// The value of that flag that ends the device's work with an error, which the driver then returns.
pub const HOLD_TRAP: u64 = 2;

/// A semaphore in pinned host memory, aligned to 16 bytes. One device waits for it, and another
/// device or a host raises it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, StableAbi)]
pub struct DeviceFlag {
    /// Not zero while the flag is raised.
    pub value: u64,
    /// A counter that only the waiter writes, and that the host watches. It is odd during a wait,
    /// and becomes the next even number when the wait ends.
    pub turns: u64,
}

/// What a queue shares with the host, in pinned memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, StableAbi)]
pub struct DeviceStatus {
    /// Set by the host to stop the queue permanently. The host then keeps raising every flag that
    /// the queue waits for, until the queue has stopped.
    pub abort: u64,
    /// Set by the queue when it stops: the address of the flag that it was waiting for.
    pub stopped_at: u64,
}

/// The value to write to a [`DeviceFlag`], or to expect in it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Stamp {
    /// The value, or what is added to the counter.
    pub value: u64,
    /// Whether the queue's counter is added, wrapping.
    pub counted: bool,
}

/// An address as a device sees it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct DeviceOperand {
    /// The first byte, which may have any alignment.
    pub address: u64,
    /// Whether the elements are f32 instead of the operation's narrower float type.
    pub wide: bool,
}

/// A message that passes, piece by piece, through [`DEVICE_SLOTS`] slots.
///
/// Piece `k` is the bytes from `k * slot_bytes`, and there is one even if `bytes` is 0. It uses
/// slot `s = (first + k) % DEVICE_SLOTS`, at `slots + s * slot_bytes`, and flag `s` of each array:
///
/// - To send it: `Wait` for `free[s]`, expecting 0; `Copy` it in; `Signal` `stamp` on `full[s]`.
/// - To receive it: `Wait` for `full[s]`, expecting `stamp`; `Copy` it out; `Signal` 1 on
///   `free[s]`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct DeviceTransfer {
    /// The address of the message.
    pub buffer: u64,
    /// The size of the message.
    pub bytes: u64,
    /// The first slot.
    pub slots: u64,
    /// The array of [`DeviceFlag`]s that mark each slot as full.
    pub full: u64,
    /// The array of flags that mark each slot as free.
    pub free: u64,
    /// The value of a full slot's flag. It is not 0, and the counter is not added.
    pub stamp: u64,
    /// The size of a slot.
    pub slot_bytes: u32,
    /// The slot of the first piece.
    pub first: u8,
    /// Whether this side sends `buffer`, instead of receiving into it.
    pub sends: bool,
}

/// A borrowed list in a [`DeviceOp`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct DeviceList<'a, T>(RSlice<'a, T>);

impl<'a, T> From<&'a [T]> for DeviceList<'a, T> {
    fn from(items: &'a [T]) -> Self {
        Self(items.into())
    }
}

impl<T> std::ops::Deref for DeviceList<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

/// One piece of work. Each sees all that those before it wrote, and once the queue has stopped,
/// none does anything.
///
/// Any address may be the device's own memory, a peer's or pinned memory. A target is the very
/// same range as a source, or overlaps none. Memory that others write must not be read from a
/// cache that an earlier operation filled.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum DeviceOp<'a> {
    /// Copies `bytes` from `source` to `target`.
    Copy { target: u64, source: u64, bytes: usize },
    /// Combines `count` elements of the `sources`, of which there are 1 to [`DEVICE_SOURCES`],
    /// pairwise into `target`, and divides by `divisor` unless it is 0. An average or a scaled sum
    /// is a sum here.
    Reduce {
        target: DeviceOperand,
        sources: DeviceList<'a, DeviceOperand>,
        count: usize,
        data_type: DataType,
        op: ReduceOp,
        divisor: u32,
    },
    /// Multiplies `count` elements of `source` by the element at the start of `factor`.
    Scale { target: u64, source: u64, count: usize, data_type: DataType, factor: [u8; 8] },
    /// Adds `by`, wrapping, to the queue's counter, which starts at 0.
    Advance { by: u64 },
    /// Stores `stamp` as the value of the [`DeviceFlag`] at `flag`, once all earlier reads are
    /// over and all earlier writes are visible to the whole system. Neighbouring signals are for
    /// different flags, and may be made at once.
    Signal { flag: u64, stamp: Stamp },
    /// Holds later work until the [`DeviceFlag`] at `flag` is raised, then lowers it. Later work
    /// sees all that came before the raising.
    ///
    /// If [`DeviceStatus::abort`] is set, whether or not the flag is raised, or if `expected` is
    /// not 0 and differs from the flag's value, it stops the queue instead and leaves the value.
    /// Neighbouring waits are for different flags, and may be made at once.
    Wait { flag: u64, expected: Stamp },
    /// Makes up to [`DEVICE_TRANSFERS`] `transfers` at once. Pieces that use the same flag go in
    /// the order of the list, and no piece may hold up one that uses another. Two transfers have
    /// all their flags in common, or none.
    Exchange { transfers: DeviceList<'a, DeviceTransfer> },
}
