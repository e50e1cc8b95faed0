//! Binds HIP's functions, from the version that the program has loaded or the system provides.

use std::ffi::{c_char, c_int, c_uint, c_void};

use hip_sys::hiprt;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use oxccl_gpu::{Api, DriverHandle, DriverStatus, bind, table};
use oxccl_sdk::{Error, Result};

/// The versions with the same constants. Before HIP 6, memory types had other codes.
const LIBRARIES: [&str; 2] = ["libamdhip64.so.7", "libamdhip64.so.6"];

/// `hipPointerAttribute_t`, with an integer in place of an enum that HIP 6 renumbered.
#[repr(C)]
#[derive(Default)]
pub(crate) struct PointerAttributes {
    pub(crate) kind: u32,
    pub(crate) device: c_int,
    pub(crate) device_pointer: u64,
    _rest: [u64; 2],
}

const _: () = assert!(size_of::<PointerAttributes>() == size_of::<hiprt::hipPointerAttribute_t>());

table! {
    /// The functions that CUDA's driver has in another form, or not at all.
    pub(crate) HipFunctions {
        last_error();
        get_device(device: *mut c_int);
        set_device(device: c_int);
        enable_peer(peer: c_int, flags: c_uint);
        allocate(address: *mut u64, size: usize, flags: c_uint);
        pointer_attributes(attributes: *mut PointerAttributes, address: u64);
        pointer_attribute(answer: *mut u64, attribute: hiprt::hipPointer_attribute, address: u64);
        launch(
            function: DriverHandle, blocks: c_uint, blocks_y: c_uint, blocks_z: c_uint,
            threads: c_uint, threads_y: c_uint, threads_z: c_uint, shared: c_uint,
            stream: DriverHandle, parameters: *mut *const c_void, extra: *mut *mut c_void
        );
    }
}

/// The functions that do not return a status.
pub(crate) struct OtherFunctions {
    pub(crate) error_string: unsafe extern "C" fn(DriverStatus) -> *const c_char,
    /// The number of a stream's device, or -1.
    pub(crate) stream_device: unsafe extern "C" fn(DriverHandle) -> c_int,
}

/// `hipMemGetHandleForAddressRange`, which is newer than the bindings and than some of HIP 6.
pub(crate) type RangeHandle =
    unsafe extern "C" fn(*mut c_int, u64, usize, u32, u64) -> DriverStatus;

fn open() -> Result<&'static Library> {
    let mut errors = Vec::new();
    // Prefer a loaded HIP: a second copy would not know the program's memory or streams.
    for flags in [libc::RTLD_NOLOAD, 0] {
        errors.clear();
        for name in LIBRARIES {
            // SAFETY: HIP is as trusted as the system.
            match unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | flags) } {
                Ok(library) => return Ok(Box::leak(Box::new(library))),
                Err(error) => errors.push(error.to_string()),
            }
        }
    }
    Err(Error::new(format!("there is no ROCm 6 or 7: {}", errors.join("; "))))
}

pub(crate) fn load() -> Result<(Api, HipFunctions, OtherFunctions, Option<RangeHandle>)> {
    let library = open()?;
    // SAFETY: the library stays loaded, and each function does what its field says.
    unsafe {
        let api = bind!(
            library,
            hiprt,
            "C",
            Api {
                init: hipInit(_),
                device_count: hipGetDeviceCount(_),
                device_name: hipDeviceGetName(_, _, _),
                device_uuid: hipDeviceGetUuid(_, _),
                device_pci_bus_id: hipDeviceGetPCIBusId(_, _, _),
                device_attribute: hipDeviceGetAttribute(_, _, _),
                can_access_peer: hipDeviceCanAccessPeer(_, _, _),
                free: hipFree(_),
                address_range: hipMemGetAddressRange(_, _, _),
                host_register: hipHostRegister(_, _, _),
                host_device_pointer: hipHostGetDevicePointer(_, _, _),
                host_unregister: hipHostUnregister(_),
                ipc_get: hipIpcGetMemHandle(_, _),
                ipc_open: hipIpcOpenMemHandle(_, _, _),
                ipc_close: hipIpcCloseMemHandle(_),
                copy_to_device: hipMemcpyHtoDAsync(_, _, _, _),
                copy_to_host: hipMemcpyDtoHAsync(_, _, _, _),
                module_load: hipModuleLoadData(_, _),
                module_function: hipModuleGetFunction(_, _, _),
                stream_create: hipStreamCreateWithFlags(_, _),
                stream_synchronize: hipStreamSynchronize(_),
                stream_wait_event: hipStreamWaitEvent(_, _, _),
                stream_destroy: hipStreamDestroy(_),
                event_create: hipEventCreateWithFlags(_, _),
                event_record: hipEventRecord(_, _),
                event_synchronize: hipEventSynchronize(_),
                event_destroy: hipEventDestroy(_),
                exchange_capture_mode: hipThreadExchangeStreamCaptureMode(_),
                begin_capture: hipStreamBeginCapture(_, _),
                capture_info: hipStreamGetCaptureInfo_v2(_, _, _, _, _, _),
                end_capture: hipStreamEndCapture(_, _),
                graph_instantiate: hipGraphInstantiateWithFlags(_, _, _),
                graph_launch: hipGraphLaunch(_, _),
                graph_destroy: hipGraphDestroy(_),
                executable_destroy: hipGraphExecDestroy(_),
            }
        );
        let own = bind!(
            library,
            hiprt,
            "C",
            HipFunctions {
                last_error: hipGetLastError(),
                get_device: hipGetDevice(_),
                set_device: hipSetDevice(_),
                enable_peer: hipDeviceEnablePeerAccess(_, _),
                allocate: hipExtMallocWithFlags(_, _, _),
                pointer_attributes: hipPointerGetAttributes(_, _),
                pointer_attribute: hipPointerGetAttribute(_, _, _),
                launch: hipModuleLaunchKernel(_, _, _, _, _, _, _, _, _, _, _),
            }
        );
        let others = bind!(
            library,
            hiprt,
            "C",
            OtherFunctions {
                error_string: hipGetErrorString(_),
                stream_device: hipGetStreamDeviceId(_)
            }
        );
        let range_handle = library.get::<RangeHandle>(b"hipMemGetHandleForAddressRange");
        Ok((api, own, others, range_handle.ok().map(|symbol| *symbol)))
    }
}
