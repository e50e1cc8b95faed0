//! Records a program's GPU event on a stream. The plugin interface has no events, so this calls the
//! driver directly.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::LazyLock,
};

use oxccl::device::Device;

use crate::{
    driver::{CUDA_LIBRARIES, HIP_LIBRARIES, function},
    result::{ApiError, Result},
};

type Handle = *mut c_void;
type Record = unsafe extern "C" fn(Handle, Handle) -> c_int;

/// The driver's error code.
type DriverResult = std::result::Result<(), c_int>;

fn check(status: c_int) -> DriverResult {
    if status == 0 { Ok(()) } else { Err(status) }
}

struct Cuda {
    get_device: unsafe extern "C" fn(&mut c_int, c_int) -> c_int,
    retain_context: unsafe extern "C" fn(&mut Handle, c_int) -> c_int,
    release_context: unsafe extern "C" fn(c_int) -> c_int,
    push_context: unsafe extern "C" fn(Handle) -> c_int,
    pop_context: unsafe extern "C" fn(&mut Handle) -> c_int,
    record: Record,
}

// SAFETY: the fields' types match CUDA's declarations.
static CUDA: LazyLock<Option<Cuda>> = LazyLock::new(|| unsafe {
    Some(Cuda {
        get_device: function(CUDA_LIBRARIES, c"cuDeviceGet")?,
        retain_context: function(CUDA_LIBRARIES, c"cuDevicePrimaryCtxRetain")?,
        release_context: function(CUDA_LIBRARIES, c"cuDevicePrimaryCtxRelease_v2")?,
        push_context: function(CUDA_LIBRARIES, c"cuCtxPushCurrent_v2")?,
        pop_context: function(CUDA_LIBRARIES, c"cuCtxPopCurrent_v2")?,
        record: function(CUDA_LIBRARIES, c"cuEventRecord")?,
    })
});

impl Cuda {
    /// # Safety
    /// As for [`record`].
    unsafe fn record(&self, number: c_int, event: Handle, stream: Handle) -> DriverResult {
        let mut device = 0;
        let mut context = ptr::null_mut();
        // SAFETY: the caller guarantees the event and the stream, and the rest is the driver's own.
        unsafe {
            check((self.get_device)(&mut device, number))?;
            check((self.retain_context)(&mut context, device))?;
            let recorded = check((self.push_context)(context)).and_then(|()| {
                check((self.record)(event, stream)).and(check((self.pop_context)(&mut context)))
            });
            recorded.and(check((self.release_context)(device)))
        }
    }
}

struct Hip {
    get_device: unsafe extern "C" fn(&mut c_int) -> c_int,
    set_device: unsafe extern "C" fn(c_int) -> c_int,
    record: Record,
}

// SAFETY: the fields' types match HIP's declarations.
static HIP: LazyLock<Option<Hip>> = LazyLock::new(|| unsafe {
    Some(Hip {
        get_device: function(HIP_LIBRARIES, c"hipGetDevice")?,
        set_device: function(HIP_LIBRARIES, c"hipSetDevice")?,
        record: function(HIP_LIBRARIES, c"hipEventRecord")?,
    })
});

impl Hip {
    /// # Safety
    /// As for [`record`].
    unsafe fn record(&self, number: c_int, event: Handle, stream: Handle) -> DriverResult {
        let mut previous = 0;
        // SAFETY: the caller guarantees the event and the stream.
        unsafe {
            check((self.get_device)(&mut previous))?;
            check((self.set_device)(number))?;
            check((self.record)(event, stream)).and(check((self.set_device)(previous)))
        }
    }
}

/// Records `event` with `gpu` current, which decides what the default stream is. The thread's
/// current GPU is then restored.
///
/// # Safety
/// The event and the stream must belong to `gpu`.
pub(crate) unsafe fn record(gpu: &Device, event: Handle, stream: Handle) -> Result<()> {
    let number = gpu.number() as c_int;
    // SAFETY: the caller guarantees the event and the stream.
    let recorded = unsafe {
        match gpu.vendor() {
            "cuda" => CUDA.as_ref().map(|cuda| cuda.record(number, event, stream)),
            _ => HIP.as_ref().map(|hip| hip.record(number, event, stream)),
        }
    };
    let why = match recorded {
        Some(Ok(())) => return Ok(()),
        Some(Err(code)) => format!("the driver gave error {code}"),
        None => "the driver lacks a function".into(),
    };
    Err(ApiError::device(format!("{gpu}: cannot record launchCompletionEvent: {why}")))
}
