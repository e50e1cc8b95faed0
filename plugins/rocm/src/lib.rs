//! The `rocm` plugin, for AMD GPUs. At run time it needs HIP from ROCm 6 or 7.
//!
//! `Hip` implements [`Vendor`], and `oxccl_gpu` does the rest.

mod functions;

use std::ffi::c_int;
use std::ptr;
use std::sync::LazyLock;

use hip_sys::hiprt::{hipDeviceAttribute_t, hipPointer_attribute};
use oxccl_gpu::{
    DriverHandle, DriverStatus, Extensions, GpuDriver, GpuFeatures, Images, KernelLaunch,
    PointerKind, Vendor, text,
};
use oxccl_sdk::{Error, Plugin, Result};

use functions::{HipFunctions, OtherFunctions, PointerAttributes, RangeHandle};

/// The plugin, which `plugins/files` builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("rocm").device(|_| Ok(DRIVER.as_ref().map_err(Clone::clone)?.devices()))
}

static IMAGES: Images = &include!(concat!(env!("OUT_DIR"), "/images.rs"));

static DRIVER: LazyLock<Result<GpuDriver>> = LazyLock::new(|| {
    let (api, own, others, range_handle) = functions::load()?;
    GpuDriver::start(api, Box::new(Hip { own, others, range_handle }), IMAGES)
});

// The bindings' codes for these are those of HIP 5, or missing.
const MEMORY_TYPE_HOST: u32 = 1;
const MEMORY_TYPE_DEVICE: u32 = 2;
const MEMORY_TYPE_MANAGED: u32 = 3;
const RANGE_HANDLE_DMA_BUF: u32 = 1;
const MALLOC_UNCACHED: u32 = 3;

/// The handles up to this one are default streams, of whichever device is current.
const LAST_DEFAULT_STREAM: DriverHandle = 2;

struct Hip {
    own: HipFunctions,
    others: OtherFunctions,
    range_handle: Option<RangeHandle>,
}

impl Hip {
    fn query(&self, address: u64) -> Result<PointerAttributes> {
        let mut found = PointerAttributes::default();
        // SAFETY: the function writes only `found`, whose size matches HIP's structure.
        let status = unsafe { (self.own.pointer_attributes)(&mut found, address) };
        self.check(status, &format_args!("query the memory at {address:#x}")).map(|()| found)
    }
}

impl Vendor for Hip {
    fn name(&self) -> &'static str {
        "HIP"
    }

    fn explain(&self, status: DriverStatus) -> String {
        // SAFETY: neither function takes a pointer, and `hipGetErrorString` returns a static
        // string.
        unsafe {
            // Clear the thread's last error, which the program would mistake for its own.
            let _ = (self.own.last_error)();
            text((self.others.error_string)(status))
        }
    }

    fn multiprocessor_attribute(&self) -> u32 {
        hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount as u32
    }

    fn current(&self) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the function writes only `device`.
        let status = unsafe { (self.own.get_device)(&mut device) };
        self.check(status, &"query this thread's GPU").map(|()| device)
    }

    fn enter(&self, device: c_int) -> Result<DriverHandle> {
        let previous = self.current()?.try_into()?;
        // SAFETY: it takes no pointer.
        let status = unsafe { (self.own.set_device)(device) };
        self.check(status, &format_args!("use GPU {device}")).map(|()| previous)
    }

    fn leave(&self, previous: DriverHandle) {
        // SAFETY: it takes no pointer.
        let _ = unsafe { (self.own.set_device)(previous as c_int) };
    }

    fn recognise(&self, address: u64) -> Result<PointerKind> {
        let found = self.query(address)?;
        Ok(match found.kind {
            MEMORY_TYPE_HOST => PointerKind::Pinned,
            MEMORY_TYPE_DEVICE => PointerKind::Device(found.device),
            MEMORY_TYPE_MANAGED => PointerKind::Managed(found.device),
            _ => PointerKind::Unknown,
        })
    }

    fn pinned_address(&self, address: u64) -> Result<u64> {
        Ok(self.query(address)?.device_pointer)
    }

    /// HIP does not say in advance whether an allocation has an IPC handle.
    fn exportable_id(&self, address: u64) -> Result<Option<u64>> {
        // A peer reads a program's ordinary memory while the kernel that wrote it is still running.
        // Only on these GPUs does a fence write back and invalidate the second-level cache.
        let is_coherent =
            |name: &str| ["gfx90a", "gfx94", "gfx95"].iter().any(|it| name.starts_with(it));
        if !IMAGES.iter().all(|image| is_coherent(image.0)) {
            return Ok(None);
        }
        let attribute = hipPointer_attribute::HIP_POINTER_ATTRIBUTE_BUFFER_ID;
        let mut id = 0;
        // SAFETY: the function writes only `id`. HIP 6 writes just its low 32 bits.
        let status = unsafe { (self.own.pointer_attribute)(&mut id, attribute, address) };
        self.check(status, &format_args!("query the memory at {address:#x}")).map(|()| Some(id))
    }

    fn allocate(&self, address: &mut u64, size: usize) -> DriverStatus {
        // Ordinary memory is coherent between GPUs only between kernels. Use uncached memory, as
        // RCCL does, so that a plain load never finds a stale line in a cache.
        // SAFETY: the function writes only `address`.
        unsafe { (self.own.allocate)(address, size, MALLOC_UNCACHED) }
    }

    fn enable_peer(&self, peer: c_int) -> Result<DriverStatus> {
        // SAFETY: it takes no pointer.
        Ok(unsafe { (self.own.enable_peer)(peer, 0) })
    }

    fn dma_buf(&self, address: u64, size: usize) -> Result<c_int> {
        let missing = || Error::new("this version of HIP cannot make a dma-buf");
        let (range_handle, mut descriptor) = (self.range_handle.ok_or_else(missing)?, -1);
        // SAFETY: a handle of this kind is one integer.
        let status =
            unsafe { range_handle(&mut descriptor, address, size, RANGE_HANDLE_DMA_BUF, 0) };
        self.check(status, &"make a dma-buf").map(|()| descriptor)
    }

    /// HIP's wait for a value spins like a kernel, so it saves nothing.
    fn features(&self, _: c_int) -> GpuFeatures {
        GpuFeatures::default()
    }

    /// HIP's graphs cannot hold events, and some versions of HIP 6 release user objects while a
    /// graph can still run.
    fn extensions(&self) -> Option<&Extensions> {
        None
    }

    unsafe fn check_stream(&self, device: c_int, stream: DriverHandle) -> Result<()> {
        // SAFETY: the caller guarantees that the stream is live.
        let owner = || unsafe { (self.others.stream_device)(stream) };
        if stream > LAST_DEFAULT_STREAM && owner() != device {
            return Err(Error::new(format!("stream {stream:#x} does not belong to GPU {device}")));
        }
        Ok(())
    }

    unsafe fn launch(&self, launch: KernelLaunch) -> DriverStatus {
        let KernelLaunch { function, blocks, threads, stream, mut parameter, .. } = launch;
        let launch = self.own.launch;
        let none = ptr::null_mut();
        // SAFETY: the caller guarantees the function, the stream and the parameter.
        unsafe { launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, &mut parameter, none) }
    }
}

#[cfg(test)]
mod tests {
    use super::IMAGES;

    /// A copy of the parameter for each thread would cost far more than the kernel's work.
    #[test]
    fn no_kernel_has_its_parameter_on_its_stack() {
        const KEY: &[u8] = b".private_segment_fixed_size";
        for (architecture, image) in IMAGES {
            // The metadata is MessagePack, which marks integers of 8, 16 and more bits.
            let size = |at: usize| match image[at + KEY.len()..] {
                [small @ ..0x80, ..] | [0xcc, small, ..] => small.into(),
                [0xcd, high, low, ..] => u16::from_be_bytes([high, low]),
                _ => u16::MAX,
            };
            let keys = (0..image.len()).filter(|&at| image[at..].starts_with(KEY));
            let largest = keys.map(size).max().unwrap();
            assert!(largest <= 1024, "{largest} bytes on {architecture}");
        }
    }
}
