//! The two questions that the library asks of a GPU's driver itself, when it has no plugin for it.

use std::{
    ffi::{CStr, c_int, c_uint, c_void},
    ptr,
};

/// `CU_POINTER_ATTRIBUTE_MEMORY_TYPE`. The type, in CUDA and HIP alike, is 0 for pageable memory.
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
pub(crate) struct Driver {
    /// The name of the plugin that would serve it.
    pub(crate) vendor: &'static str,
    attributes: Attributes,
    synchronize: Synchronize,
}

/// # Safety
/// `F` must be the type of the function.
unsafe fn function<F>(libraries: &[&CStr], name: &CStr) -> Option<F> {
    libraries.iter().find_map(|library| {
        // SAFETY: a driver is as trusted as the system and is never unloaded, and the caller
        // promises the function's type.
        unsafe {
            let library = ptr::NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY))?;
            let address = ptr::NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()))?;
            Some(std::mem::transmute_copy(&address))
        }
    })
}

impl Driver {
    pub(crate) fn find() -> Option<Self> {
        Self::cuda().or_else(Self::hip)
    }

    fn cuda() -> Option<Self> {
        let names = [c"libcuda.so.1"];
        // SAFETY: those are the types of CUDA's functions.
        unsafe {
            let attributes = Attributes::Cuda(function(&names, c"cuPointerGetAttributes")?);
            let synchronize = function(&names, c"cuStreamSynchronize")?;
            Some(Self { vendor: "cuda", attributes, synchronize })
        }
    }

    fn hip() -> Option<Self> {
        let names = [c"libamdhip64.so.7", c"libamdhip64.so.6"];
        // SAFETY: those are the types of HIP's functions.
        unsafe {
            let attributes = Attributes::Hip(function(&names, c"hipPointerGetAttributes")?);
            let synchronize = function(&names, c"hipStreamSynchronize")?;
            Some(Self { vendor: "rocm", attributes, synchronize })
        }
    }

    /// Whether `address` is a GPU's, managed or pinned memory. It is none if the driver cannot
    /// answer, as when the program has not started it or it has no GPU.
    pub(crate) fn knows(&self, address: u64) -> Option<bool> {
        let mut answer = [0_u64; 4];
        // SAFETY: each writes no more than `answer` has, and takes any address.
        let status = unsafe {
            match self.attributes {
                Attributes::Cuda(ask) => ask(1, &MEMORY_TYPE, &answer.as_mut_ptr().cast(), address),
                Attributes::Hip(ask) => ask(&mut answer, address),
            }
        };
        (status == 0).then(|| answer[0].to_ne_bytes()[..size_of::<c_uint>()] != [0; 4])
    }

    /// Waits for the thread's default stream, if it has one. The error is the driver's code.
    pub(crate) fn wait_for_default_stream(&self) -> Result<(), c_int> {
        if self.knows(ptr::from_ref(self).addr() as u64).is_none() {
            return Ok(());
        }
        // SAFETY: null is the default stream.
        match unsafe { (self.synchronize)(ptr::null_mut()) } {
            0 | NO_CONTEXT => Ok(()),
            code => Err(code),
        }
    }
}
