//! Direct calls to a GPU driver that has no plugin: classifying a pointer, and waiting for the
//! default stream.

use std::{
    ffi::{CStr, c_int, c_uint, c_void},
    ptr,
};

pub(crate) const CUDA_LIBRARIES: &[&CStr] = &[c"libcuda.so.1"];
pub(crate) const HIP_LIBRARIES: &[&CStr] = &[c"libamdhip64.so.7", c"libamdhip64.so.6"];

/// `CU_POINTER_ATTRIBUTE_MEMORY_TYPE`. In both CUDA and HIP, the type of pageable memory is 0.
const MEMORY_TYPE: c_uint = 2;

/// `CUDA_ERROR_INVALID_CONTEXT`: the thread uses no GPU, and so has no default stream.
const NO_CONTEXT: c_int = 201;

type CudaAttributes = unsafe extern "C" fn(c_uint, &c_uint, &*mut c_uint, u64) -> c_int;
/// `hipPointerAttribute_t` has 32 bytes, and starts with the type.
type HipAttributes = unsafe extern "C" fn(&mut [u64; 4], u64) -> c_int;
type Synchronize = unsafe extern "C" fn(*mut c_void) -> c_int;

enum Attributes {
    Cuda(CudaAttributes),
    Hip(HipAttributes),
}

/// An installed driver.
pub(crate) struct GpuDriver {
    /// The name of the plugin that would support this driver.
    pub(crate) vendor: &'static str,
    attributes: Attributes,
    synchronize: Synchronize,
}

/// # Safety
/// `F` must be the type of the function.
pub(crate) unsafe fn function<F>(libraries: &[&CStr], name: &CStr) -> Option<F> {
    libraries.iter().find_map(|library| {
        // SAFETY: a driver is as trusted as the system and is never unloaded, and the caller
        // guarantees the function's type.
        unsafe {
            let library = ptr::NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY))?;
            let address = ptr::NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()))?;
            Some(std::mem::transmute_copy(&address))
        }
    })
}

impl GpuDriver {
    pub(crate) fn find() -> Option<Self> {
        if cfg!(rccl) { Self::hip().or_else(Self::cuda) } else { Self::cuda().or_else(Self::hip) }
    }

    fn cuda() -> Option<Self> {
        // SAFETY: the type aliases match CUDA's declarations.
        unsafe {
            let attributes = Attributes::Cuda(function(CUDA_LIBRARIES, c"cuPointerGetAttributes")?);
            let synchronize = function(CUDA_LIBRARIES, c"cuStreamSynchronize")?;
            Some(Self { vendor: "cuda", attributes, synchronize })
        }
    }

    fn hip() -> Option<Self> {
        // SAFETY: the type aliases match HIP's declarations.
        unsafe {
            let attributes = Attributes::Hip(function(HIP_LIBRARIES, c"hipPointerGetAttributes")?);
            let synchronize = function(HIP_LIBRARIES, c"hipStreamSynchronize")?;
            Some(Self { vendor: "rocm", attributes, synchronize })
        }
    }

    /// Whether `address` is GPU, managed or pinned memory. Returns `None` if the driver cannot
    /// answer, for example because it is not initialised or has no GPU.
    pub(crate) fn is_driver_memory(&self, address: u64) -> Option<bool> {
        let mut answer = [0_u64; 4];
        // SAFETY: both functions accept any address, and write no more than `answer` holds.
        let status = unsafe {
            match self.attributes {
                Attributes::Cuda(get_attributes) => {
                    get_attributes(1, &MEMORY_TYPE, &answer.as_mut_ptr().cast(), address)
                }
                Attributes::Hip(get_attributes) => get_attributes(&mut answer, address),
            }
        };
        (status == 0).then(|| answer[0].to_ne_bytes()[..size_of::<c_uint>()] != [0; 4])
    }

    /// Waits for the thread's default stream, if it has one. The error is the driver's code.
    pub(crate) fn wait_for_default_stream(&self) -> Result<(), c_int> {
        if self.is_driver_memory(ptr::from_ref(self).addr() as u64).is_none() {
            return Ok(());
        }
        // SAFETY: the null stream is the default stream, which is always valid.
        match unsafe { (self.synchronize)(ptr::null_mut()) } {
            0 | NO_CONTEXT => Ok(()),
            code => Err(code),
        }
    }
}
