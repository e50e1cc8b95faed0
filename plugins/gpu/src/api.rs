//! The functions that CUDA and HIP share, with the same parameters and constants.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::table;

/// The result code of a driver function. Any value is valid.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct DriverStatus(pub u32);

impl DriverStatus {
    /// The call worked.
    pub const SUCCESS: Self = Self(0);
    /// An argument is not one that the function accepts.
    pub const INVALID_VALUE: Self = Self(1);
    /// The device or the host has too little memory.
    pub const OUT_OF_MEMORY: Self = Self(2);
    /// There is no GPU.
    pub const NO_DEVICE: Self = Self(100);
    /// The thread has no current context.
    pub const INVALID_CONTEXT: Self = Self(201);
    /// The current device already has access to that peer.
    pub const PEER_ACCESS_ALREADY_ENABLED: Self = Self(704);
    /// The device or the driver lacks the feature.
    pub const NOT_SUPPORTED: Self = Self(801);
}

/// A driver's handle for a stream, event, graph, module, function or context.
pub type DriverHandle = usize;

/// A driver's handle with which another process maps an allocation.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct IpcHandle(pub(crate) [u8; 64]);

/// Copies a string from the driver.
///
/// # Safety
/// `text` must be a C string.
pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller guarantees that `text` is a C string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

table! {
    /// The functions that both vendors have. A plugin fills the table with [`crate::bind`].
    pub Api {
        init(flags: c_uint);
        device_count(count: *mut c_int);
        device_name(name: *mut c_char, size: c_int, device: c_int);
        device_uuid(uuid: *mut [u8; 16], device: c_int);
        device_pci_bus_id(id: *mut c_char, size: c_int, device: c_int);
        device_attribute(value: *mut c_int, attribute: u32, device: c_int);
        can_access_peer(can: *mut c_int, device: c_int, peer: c_int);

        free(address: u64);
        address_range(base: *mut u64, size: *mut usize, address: u64);
        host_register(host: usize, size: usize, flags: c_uint);
        host_device_pointer(address: *mut u64, host: usize, flags: c_uint);
        host_unregister(host: usize);
        ipc_get(handle: *mut IpcHandle, address: u64);
        ipc_open(address: *mut u64, handle: IpcHandle, flags: c_uint);
        ipc_close(address: u64);
        copy_to_device(target: u64, source: *const u8, size: usize, stream: DriverHandle);
        copy_to_host(target: *mut u8, source: u64, size: usize, stream: DriverHandle);

        module_load(module: *mut DriverHandle, image: *const u8);
        module_function(function: *mut DriverHandle, module: DriverHandle, name: *const c_char);

        stream_create(stream: *mut DriverHandle, flags: c_uint);
        stream_synchronize(stream: DriverHandle);
        stream_wait_event(stream: DriverHandle, event: DriverHandle, flags: c_uint);
        stream_destroy(stream: DriverHandle);
        event_create(event: *mut DriverHandle, flags: c_uint);
        event_record(event: DriverHandle, stream: DriverHandle);
        event_synchronize(event: DriverHandle);
        event_destroy(event: DriverHandle);

        exchange_capture_mode(mode: *mut u32);
        begin_capture(stream: DriverHandle, mode: u32);
        capture_info(
            stream: DriverHandle, status: *mut u32, id: *mut u64, graph: *mut DriverHandle,
            dependencies: *mut usize, count: *mut usize
        );
        end_capture(stream: DriverHandle, graph: *mut DriverHandle);
        graph_instantiate(executable: *mut DriverHandle, graph: DriverHandle, flags: u64);
        graph_launch(executable: DriverHandle, stream: DriverHandle);
        graph_destroy(graph: DriverHandle);
        executable_destroy(executable: DriverHandle);
    }
}

table! {
    /// The functions that order a graph against other streams, and tie resources to a graph. Only
    /// CUDA has them in a reliable form.
    pub Extensions {
        event_record(event: DriverHandle, stream: DriverHandle, flags: c_uint);
        user_object_create(
            object: *mut DriverHandle, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void),
            references: c_uint, flags: c_uint
        );
        graph_retain(graph: DriverHandle, object: DriverHandle, references: c_uint, flags: c_uint);
    }
}

/// `cuStreamWaitValue64`.
pub type StreamWait = unsafe extern "C" fn(
    stream: DriverHandle,
    address: u64,
    value: u64,
    flags: c_uint,
) -> DriverStatus;

pub(crate) const HOST_REGISTER_PORTABLE_MAPPED: c_uint = 1 | 2;
pub(crate) const IPC_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub(crate) const STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const EVENT_DISABLE_TIMING: c_uint = 2;
/// In a capture, makes a record or a wait a node of the graph.
pub(crate) const EVENT_EXTERNAL: c_uint = 1;
pub(crate) const CAPTURE_MODE_THREAD_LOCAL: u32 = 1;
pub(crate) const CAPTURE_MODE_RELAXED: u32 = 2;
pub(crate) const CAPTURE_STATUS_NONE: u32 = 0;
pub(crate) const CAPTURE_STATUS_ACTIVE: u32 = 1;
pub(crate) const WAIT_VALUE_AND: c_uint = 2;
pub(crate) const USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;
pub(crate) const GRAPH_USER_OBJECT_MOVE: c_uint = 1;
