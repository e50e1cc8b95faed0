//! The `cuda` plugin, for NVIDIA GPUs. At run time it needs only the driver, of CUDA 12.0 or later.
//!
//! `Cuda` implements [`Vendor`], and `oxccl_gpu` does the rest. All work goes to each GPU's primary
//! context, which the CUDA runtime and cudarc also use.

mod functions;

use std::{
    ffi::c_int,
    mem, ptr,
    sync::{LazyLock, Mutex},
};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUpointer_attribute as Query};
use functions::CudaFunctions;
use oxccl_gpu::{
    DriverHandle, DriverStatus, Extensions, GpuDriver, GpuFeatures, Images, KernelLaunch,
    PointerKind, Vendor, text,
};
use oxccl_sdk::{Error, Plugin, Result, lock};

/// The plugin, which `plugins/files` builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("cuda").device(|_| Ok(DRIVER.as_ref().map_err(Clone::clone)?.devices()))
}

static IMAGES: Images = &include!(concat!(env!("OUT_DIR"), "/images.rs"));

static DRIVER: LazyLock<Result<GpuDriver>> = LazyLock::new(|| {
    let (api, own, extensions) = functions::load()?;
    GpuDriver::start(api, Box::new(Cuda { own, extensions, contexts: Mutex::default() }), IMAGES)
});

/// The handles up to this one are default streams, of whichever context is current.
const LAST_DEFAULT_STREAM: DriverHandle = 2;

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

    /// The value of an attribute, or 0 if the driver does not know it.
    fn attribute(&self, device: c_int, attribute: Attribute) -> c_int {
        let mut value = 0;
        // SAFETY: the function writes only `value`.
        let status = unsafe { (self.own.device_attribute)(&mut value, attribute, device) };
        if status == DriverStatus::SUCCESS { value } else { 0 }
    }

    /// The attributes of the memory at `address`. An answer of fewer than 64 bits is in the low
    /// bits, since every host of CUDA's is little-endian.
    fn query<const N: usize>(&self, queries: [Query; N], address: u64) -> Result<[u64; N]> {
        let mut answers = [0; N];
        let places = answers.each_mut().map(ptr::from_mut);
        // SAFETY: no query of this plugin's has an answer of more than 64 bits. Unlike
        // `cuPointerGetAttribute`, this function accepts an unknown address.
        let status = unsafe {
            (self.own.pointer_attributes)(N as u32, queries.as_ptr(), places.as_ptr(), address)
        };
        self.check(status, &format_args!("query the memory at {address:#x}")).map(|()| answers)
    }

    /// Whether the calling thread's context is one of `device` other than its `primary` one.
    fn is_in_other_context(&self, device: c_int, primary: DriverHandle) -> Result<bool> {
        let mut context = 0;
        // SAFETY: the function writes only `context`.
        let status = unsafe { (self.own.current_context)(&mut context) };
        self.check(status, &"query this thread's context")?;
        Ok(context != 0 && context != primary && self.current()? == device)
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
        if status == DriverStatus::INVALID_CONTEXT {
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
        const HOST: u64 = sys::CUmemorytype::CU_MEMORYTYPE_HOST as u64;
        const DEVICE: u64 = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64;
        // Unlike the device pointer, these do not depend on a current context.
        let queries = [
            Query::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Query::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Query::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        ];
        let [kind, device, managed] = self.query(queries, address)?;
        let device = device as c_int;
        Ok(match kind {
            _ if managed != 0 => PointerKind::Managed(device.max(0)),
            DEVICE => PointerKind::Device(device),
            HOST => PointerKind::Pinned,
            _ => PointerKind::Unknown,
        })
    }

    fn pinned_address(&self, address: u64) -> Result<u64> {
        self.query([Query::CU_POINTER_ATTRIBUTE_DEVICE_POINTER], address).map(|[found]| found)
    }

    fn exportable_id(&self, address: u64) -> Result<Option<u64>> {
        let queries = [
            Query::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            Query::CU_POINTER_ATTRIBUTE_BUFFER_ID,
        ];
        let [is_capable, id] = self.query(queries, address)?;
        Ok((is_capable != 0).then_some(id))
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
        let supported = Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
        let status = if self.attribute(self.current()?, supported) != 0 {
            // SAFETY: a handle of this kind is one integer.
            unsafe { (self.own.range_handle)(&mut descriptor, address, size, kind, 0) }
        } else {
            DriverStatus::NOT_SUPPORTED
        };
        self.check(status, &"make a dma-buf").map(|()| descriptor)
    }

    fn features(&self, device: c_int) -> GpuFeatures {
        let waits = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS;
        let domains = Attribute::CU_DEVICE_ATTRIBUTE_MEM_SYNC_DOMAIN_COUNT;
        GpuFeatures {
            stream_wait: (self.attribute(device, waits) != 0).then_some(self.own.stream_wait_value),
            has_sync_domains: self.attribute(device, domains) > 1,
        }
    }

    fn extensions(&self) -> Option<&Extensions> {
        Some(&self.extensions)
    }

    unsafe fn check_stream(&self, device: c_int, stream: DriverHandle) -> Result<()> {
        let primary = self.context(device)?;
        let is_foreign = if stream <= LAST_DEFAULT_STREAM {
            // The work would go to the primary context's default stream, which is not ordered
            // with the default stream of the caller's context.
            self.is_in_other_context(device, primary)?
        } else {
            let mut context = 0;
            let previous = self.enter(device)?;
            // SAFETY: the caller guarantees that the stream is live, and the function writes only
            // `context`.
            let status = unsafe { (self.own.stream_context)(stream, &mut context) };
            self.leave(previous);
            // CUDA 12 does not answer for the stream of a green context.
            if status != DriverStatus::NOT_SUPPORTED {
                self.check(status, &format_args!("query stream {stream:#x}"))?;
            }
            context != primary
        };
        if is_foreign {
            return Err(Error::new(format!(
                "stream {stream:#x} does not belong to the primary context of GPU {device}; \
                 streams of other GPUs, of green contexts and of cuCtxCreate cannot be used"
            )));
        }
        Ok(())
    }

    unsafe fn launch(&self, mut launch: KernelLaunch) -> DriverStatus {
        // SAFETY: zeros are a valid attribute, one that is ignored.
        let mut domain: sys::CUlaunchAttribute = unsafe { mem::zeroed() };
        domain.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN;
        domain.value.memSyncDomain = sys::CUlaunchMemSyncDomain::CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: ptr::with_exposed_provenance_mut(launch.stream),
            attrs: &mut domain,
            numAttrs: launch.in_remote_domain.into(),
        };
        // SAFETY: the caller guarantees the function, the stream and the parameter.
        unsafe {
            (self.own.launch)(&config, launch.function, &mut launch.parameter, ptr::null_mut())
        }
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
