//! The C layouts of NCCL's network plugin interface, for each of [`VERSIONS`]: [`NetTable`] and
//! [`NetDeviceProperties`]. The `nccl-net` plugin calls through them, and the SDK's `plugin!` macro
//! exports them. Plugin authors do not use this crate directly.

#![allow(missing_docs, reason = "the items are those of NCCL's headers")]

mod properties;
mod table;

use std::{
    ffi::{c_char, c_int, c_ulong, c_void},
    ops::RangeInclusive,
};

use oxccl_abi::MemoryKind;

pub use oxccl_os::open_library;
pub use properties::NetDeviceProperties;
pub use table::*;

/// The supported versions of `ncclNetPlugin_vN`.
pub const VERSIONS: RangeInclusive<u8> = 6..=12;

/// The size of the handle that holds a listener's address.
pub const HANDLE_BYTES: usize = 128;

/// The largest message, unless a device's properties say less.
pub const MESSAGE_LIMIT: usize = 1 << 30;

/// An object that one side creates, and the other side only passes back.
pub type Opaque = *mut c_void;

/// What every function returns: `ncclResult_t`.
pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const SYSTEM_ERROR: Status = 2;

/// NCCL's logger. It takes a level, subsystems, a file and a line, then `printf` arguments.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
pub const LOG_WARN: c_int = 2;
pub const LOG_INFO: c_int = 3;
pub const LOG_ABORT: c_int = 4;
pub const LOG_TRACE: c_int = 5;

/// NCCL's profiler callback.
pub type Profiler = unsafe extern "C" fn(*mut Opaque, c_int, Opaque, i64, Opaque) -> Status;

/// A communicator's options for its connections.
#[repr(C)]
pub struct NetConfig {
    /// Negative for the plugin's default.
    pub traffic_class: c_int,
}

pub const HOST_MEMORY: c_int = 1;
pub const DEVICE_MEMORY: c_int = 2;

/// Each kind of memory, and its bit in [`NetDeviceProperties::memory`].
pub const MEMORY_BITS: [(MemoryKind, c_int); 3] = [
    (MemoryKind::HOST, HOST_MEMORY),
    (MemoryKind::DEVICE, DEVICE_MEMORY),
    (MemoryKind::DMA_BUF, 4),
];
