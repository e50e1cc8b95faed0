//! Binds the CUDA driver's functions.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    self, CUdevice_attribute, CUlaunchConfig, CUmemRangeHandleType, CUpointer_attribute,
};
use libloading::Library;
use oxccl_gpu::{Api, DriverHandle, DriverStatus, Extensions, bind, table};
use oxccl_sdk::{Error, Result};

table! {
    /// The functions that HIP has in another form, or not at all.
    pub(crate) CudaFunctions {
        error_string(status: DriverStatus, text: *mut *const c_char);
        device_attribute(value: *mut c_int, attribute: CUdevice_attribute, device: c_int);
        retain_context(context: *mut DriverHandle, device: c_int);
        push_context(context: DriverHandle);
        pop_context(context: *mut DriverHandle);
        current_context(context: *mut DriverHandle);
        stream_context(stream: DriverHandle, context: *mut DriverHandle);
        context_device(device: *mut c_int);
        enable_peer(context: DriverHandle, flags: c_uint);
        allocate(address: *mut u64, size: usize);
        pointer_attributes(
            count: c_uint, queries: *const CUpointer_attribute, answers: *const *mut u64,
            address: u64
        );
        launch(
            config: *const CUlaunchConfig, function: DriverHandle, parameters: *mut *const c_void,
            extra: *mut *mut c_void
        );
        stream_wait_value(stream: DriverHandle, address: u64, value: u64, flags: c_uint);
        range_handle(
            handle: *mut c_int, address: u64, size: usize, kind: CUmemRangeHandleType, flags: u64
        );
    }
}

pub(crate) fn load() -> Result<(Api, CudaFunctions, Extensions)> {
    let missing = |why: libloading::Error| Error::new(format!("there is no NVIDIA driver: {why}"));
    // SAFETY: the driver is as trusted as the system, and is never unloaded. Each function does
    // what its field says.
    unsafe {
        // cudarc would first try `libcuda.so`, which may be a toolkit's stub for linking.
        let library: &Library = Box::leak(Box::new(Library::new("libcuda.so.1").map_err(missing)?));
        let api = bind!(
            library,
            sys,
            "Rust",
            Api {
                init: cuInit(_),
                device_count: cuDeviceGetCount(_),
                device_name: cuDeviceGetName(_, _, _),
                device_uuid: cuDeviceGetUuid_v2(_, _),
                device_pci_bus_id: cuDeviceGetPCIBusId(_, _, _),
                device_attribute: cuDeviceGetAttribute(_, _, _),
                can_access_peer: cuDeviceCanAccessPeer(_, _, _),
                free: cuMemFree_v2(_),
                address_range: cuMemGetAddressRange_v2(_, _, _),
                host_register: cuMemHostRegister_v2(_, _, _),
                host_device_pointer: cuMemHostGetDevicePointer_v2(_, _, _),
                host_unregister: cuMemHostUnregister(_),
                ipc_get: cuIpcGetMemHandle(_, _),
                ipc_open: cuIpcOpenMemHandle_v2(_, _, _),
                ipc_close: cuIpcCloseMemHandle(_),
                copy_to_device: cuMemcpyHtoDAsync_v2(_, _, _, _),
                copy_to_host: cuMemcpyDtoHAsync_v2(_, _, _, _),
                module_load: cuModuleLoadData(_, _),
                module_function: cuModuleGetFunction(_, _, _),
                stream_create: cuStreamCreate(_, _),
                stream_synchronize: cuStreamSynchronize(_),
                stream_wait_event: cuStreamWaitEvent(_, _, _),
                stream_destroy: cuStreamDestroy_v2(_),
                event_create: cuEventCreate(_, _),
                event_record: cuEventRecord(_, _),
                event_synchronize: cuEventSynchronize(_),
                event_destroy: cuEventDestroy_v2(_),
                exchange_capture_mode: cuThreadExchangeStreamCaptureMode(_),
                begin_capture: cuStreamBeginCapture_v2(_, _),
                capture_info: cuStreamGetCaptureInfo_v2(_, _, _, _, _, _),
                end_capture: cuStreamEndCapture(_, _),
                graph_instantiate: cuGraphInstantiateWithFlags(_, _, _),
                graph_launch: cuGraphLaunch(_, _),
                graph_destroy: cuGraphDestroy(_),
                executable_destroy: cuGraphExecDestroy(_),
            }
        );
        let own = bind!(
            library,
            sys,
            "Rust",
            CudaFunctions {
                error_string: cuGetErrorString(_, _),
                device_attribute: cuDeviceGetAttribute(_, _, _),
                retain_context: cuDevicePrimaryCtxRetain(_, _),
                push_context: cuCtxPushCurrent_v2(_),
                pop_context: cuCtxPopCurrent_v2(_),
                current_context: cuCtxGetCurrent(_),
                stream_context: cuStreamGetCtx(_, _),
                context_device: cuCtxGetDevice(_),
                enable_peer: cuCtxEnablePeerAccess(_, _),
                allocate: cuMemAlloc_v2(_, _),
                pointer_attributes: cuPointerGetAttributes(_, _, _, _),
                launch: cuLaunchKernelEx(_, _, _, _),
                stream_wait_value: cuStreamWaitValue64_v2(_, _, _, _),
                range_handle: cuMemGetHandleForAddressRange(_, _, _, _, _),
            }
        );
        let extensions = bind!(
            library,
            sys,
            "Rust",
            Extensions {
                event_record: cuEventRecordWithFlags(_, _, _),
                user_object_create: cuUserObjectCreate(_, _, _, _, _),
                graph_retain: cuGraphRetainUserObject(_, _, _, _),
            }
        );
        Ok((api, own, extensions))
    }
}
