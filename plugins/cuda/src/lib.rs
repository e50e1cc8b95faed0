//! The `cuda` plugin, for NVIDIA GPUs. At run time it needs only the driver, of CUDA 12.0 or later.
//!
//! `Cuda` implements [`Vendor`], and `oxccl_gpu` does the rest. All work goes to each GPU's primary
//! context, which the CUDA runtime and cudarc also use.

mod functions;

use std::{
    ffi::c_int,
    ptr,
    sync::{LazyLock, Mutex},
};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUpointer_attribute as Query};
use functions::CudaFunctions;
use oxccl_gpu::{
    DriverHandle, DriverStatus, Extensions, GpuDriver, Images, PointerKind, Vendor, text,
};
use oxccl_sdk::{Plugin, Result, lock};

/// The plugin, which `plugins/files` builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("cuda").device(|_| Ok(DRIVER.as_ref().map_err(Clone::clone)?.devices()))
}

static IMAGES: Images = &include!(concat!(env!("OUT_DIR"), "/images.rs"));

static DRIVER: LazyLock<Result<GpuDriver>> = LazyLock::new(|| {
    let (api, own, extensions) = functions::load()?;
    GpuDriver::start(api, Box::new(Cuda { own, extensions, contexts: Mutex::default() }), IMAGES)
});

struct Cuda {
    own: CudaFunctions,
    extensions: Extensions,
    /// The primary context of each GPU that has been used. They are never released.
    contexts: Mutex<Vec<(c_int, DriverHandle)>>,
}

impl Cuda {
    fn context(&self, device: c_int) -> Result<DriverHandle> {
        let mut contexts = lock(&self.contexts);
        if let Some(&(_, context)) = contexts.iter().find(|known| known.0 == device) {
            return Ok(context);
        }
        let mut context = 0;
        // SAFETY: the function writes only `context`.
        let status = unsafe { (self.own.retain_context)(&mut context, device) };
        self.check(status, &format_args!("open GPU {device}"))?;
        contexts.push((device, context));
        Ok(context)
    }

    fn has(&self, device: c_int, attribute: Attribute) -> bool {
        let mut value = 0;
        // SAFETY: the function writes only `value`.
        let status = unsafe { (self.own.device_attribute)(&mut value, attribute, device) };
        status == DriverStatus::SUCCESS && value != 0
    }
}

impl Vendor for Cuda {
    fn name(&self) -> &'static str {
        "CUDA"
    }

    fn explain(&self, status: DriverStatus) -> String {
        let mut message = ptr::null();
        // SAFETY: the function writes null or a static string.
        unsafe {
            let _ = (self.own.error_string)(status, &mut message);
            text(if message.is_null() { c"unknown error".as_ptr() } else { message })
        }
    }

    fn multiprocessor_attribute(&self) -> u32 {
        Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as u32
    }

    fn current(&self) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the function writes only `device`.
        let status = unsafe { (self.own.context_device)(&mut device) };
        if status.0 == sys::CUresult::CUDA_ERROR_INVALID_CONTEXT as u32 {
            return Ok(0);
        }
        self.check(status, &"query this thread's GPU").map(|()| device)
    }

    fn enter(&self, device: c_int) -> Result<DriverHandle> {
        let context = self.context(device)?;
        // SAFETY: the context is retained and never released.
        let status = unsafe { (self.own.push_context)(context) };
        self.check(status, &format_args!("use GPU {device}")).map(|()| context)
    }

    fn leave(&self, mut previous: DriverHandle) {
        // SAFETY: the function writes only `previous`.
        let _ = unsafe { (self.own.pop_context)(&mut previous) };
    }

    fn recognise(&self, address: u64) -> Result<PointerKind> {
        const HOST: u32 = sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32;
        const DEVICE: u32 = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
        let (mut kind, mut device, mut managed, mut alias) = (0_u32, 0_i32, 0_u32, 0_u64);
        let queries = [
            Query::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Query::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Query::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            Query::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        ];
        let answers = [
            (&raw mut kind).cast(),
            (&raw mut device).cast(),
            (&raw mut managed).cast(),
            (&raw mut alias).cast(),
        ];
        // SAFETY: each answer has room for its query. Unlike `cuPointerGetAttribute`, this function
        // accepts an unknown address.
        let status = unsafe { (self.own.pointer_attributes)(4, &queries, &answers, address) };
        self.check(status, &format_args!("query the memory at {address:#x}"))?;
        Ok(match kind {
            _ if managed != 0 => PointerKind::Managed(device.max(0)),
            DEVICE => PointerKind::Device(device),
            HOST => PointerKind::Pinned(alias),
            _ => PointerKind::Unknown,
        })
    }

    fn allocate(&self, address: &mut u64, size: usize) -> DriverStatus {
        // SAFETY: the function writes only `address`.
        unsafe { (self.own.allocate)(address, size) }
    }

    fn enable_peer(&self, peer: c_int) -> Result<DriverStatus> {
        // SAFETY: the context is retained and never released.
        Ok(unsafe { (self.own.enable_peer)(self.context(peer)?, 0) })
    }

    fn dma_buf(&self, address: u64, size: usize) -> Result<c_int> {
        let mut descriptor = -1;
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let status = if self.has(self.current()?, Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
        {
            // SAFETY: a handle of this kind is one integer.
            unsafe { (self.own.range_handle)(&mut descriptor, address, size, kind, 0) }
        } else {
            DriverStatus(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED as u32)
        };
        self.check(status, &"make a dma-buf").map(|()| descriptor)
    }

    fn extensions(&self, device: c_int) -> Option<&Extensions> {
        let waits = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS;
        self.has(device, waits).then_some(&self.extensions)
    }
}

#[cfg(test)]
mod tests {
    use super::IMAGES;

    fn ptx() -> &'static str {
        let image = IMAGES.iter().find(|(architecture, _)| architecture.starts_with("compute"));
        str::from_utf8(image.unwrap().1).unwrap()
    }

    #[test]
    fn the_kernels_round_every_operation_and_keep_denormals() {
        for wanted in ["add.rn.f32", "mul.rn.f32", "div.rn.f32", "add.rn.f64", "div.rn.f64"] {
            assert!(ptx().contains(wanted), "{wanted} is missing");
        }
        for unwanted in ["fma.", "mad.rn", ".ftz", ".approx", "div.full", "min.f", "max.f", ".nc."]
        {
            assert!(!ptx().contains(unwanted), "{unwanted} is there");
        }
    }

    /// To give a kernel a larger stack, the driver would first wait for the whole GPU.
    #[test]
    fn each_kernels_stack_fits_in_the_kilobyte_that_a_thread_starts_with() {
        let stacks = ptx().lines().filter(|line| line.trim_start().starts_with(".local"));
        let size = |line: &str| line.split(['[', ']']).nth(1).unwrap().parse::<u32>().unwrap();
        assert!(stacks.map(size).max().unwrap() <= 768);
    }
}
