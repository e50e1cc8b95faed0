//! Accelerators: their memory, and ordered work on their streams.

use abi_stable::{
    StableAbi, sabi_trait,
    std_types::{RBox, ROption, RSlice, RString, RVec},
};

use crate::{DataType, Outcome, ReduceOp};

/// An address as a device sees it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct DeviceOperand {
    /// The first byte.
    pub address: u64,
    /// Whether the elements are f32 instead of the operation's narrower float type.
    pub wide: bool,
}

/// The inputs of a reduction on a device.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct DeviceOperands<'a>(RSlice<'a, DeviceOperand>);

impl<'a> From<&'a [DeviceOperand]> for DeviceOperands<'a> {
    fn from(operands: &'a [DeviceOperand]) -> Self {
        Self(operands.into())
    }
}

impl std::ops::Deref for DeviceOperands<'_> {
    type Target = [DeviceOperand];

    fn deref(&self) -> &[DeviceOperand] {
        &self.0
    }
}

/// One piece of work on a stream.
///
/// A flag's value is given as the address of a counter and a number to add to it, because a
/// captured graph replays with the same arguments.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum DeviceOp<'a> {
    /// Copies `bytes` from `source` to `target`.
    Copy { target: u64, source: u64, bytes: usize },
    /// Combines `count` elements of the `sources` pairwise into `target`, and divides by
    /// `divisor` unless it is 0.
    Reduce {
        target: DeviceOperand,
        sources: DeviceOperands<'a>,
        count: usize,
        data_type: DataType,
        op: ReduceOp,
        divisor: u32,
    },
    /// Multiplies `count` elements of `source` by the element at the start of `factor`.
    Scale { target: u64, source: u64, count: usize, data_type: DataType, factor: [u8; 8] },
    /// Once earlier work is visible to peers, stores `*counter + add` in the 64-bit `flag`.
    Signal { flag: u64, counter: u64, add: u64 },
    /// Holds later work until `*flag` reaches `*counter + add`, or `*abort` is not zero.
    Wait { flag: u64, counter: u64, add: u64, abort: u64 },
}

/// The accelerators of one vendor.
#[sabi_trait]
pub trait Device: Send + Sync {
    /// Each device's folder under `/sys/devices`, or empty; its position is its number.
    fn pci_paths(&self) -> Outcome<RVec<RString>>;

    /// The device that holds `address`, if any does.
    fn recognise(&self, address: u64) -> Outcome<ROption<usize>>;

    /// Allocates device memory.
    fn allocate(&self, device: usize, size: usize) -> Outcome<u64>;

    /// Frees device memory.
    ///
    /// # Safety
    /// `address` must come from `allocate`, and no work may still use it.
    unsafe fn free(&self, device: usize, address: u64) -> Outcome<()>;

    /// Pins host memory, and returns its address as the device sees it.
    ///
    /// # Safety
    /// The memory must stay valid until it is unpinned.
    unsafe fn pin(&self, device: usize, address: *mut u8, size: usize) -> Outcome<u64>;

    /// Unpins host memory.
    ///
    /// # Safety
    /// No work may still use it.
    unsafe fn unpin(&self, device: usize, address: *mut u8) -> Outcome<()>;

    /// Queues `batch`, in order, on the vendor's `stream`, and returns without waiting. The
    /// plugin may fuse the operations.
    ///
    /// # Safety
    /// The stream, and every address in the batch, must stay valid until the work is done.
    #[sabi(last_prefix_field)]
    unsafe fn enqueue(
        &self,
        device: usize,
        stream: usize,
        batch: RSlice<'_, DeviceOp<'_>>,
    ) -> Outcome<()>;
}

/// A [`Device`] from any plugin.
pub type DeviceBox = Device_TO<'static, RBox<()>>;
