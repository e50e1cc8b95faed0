//! AMD GPUs. At run time this needs HIP, of ROCm 6 or 7.

mod functions;

use std::ffi::c_int;
use std::sync::LazyLock;

use hip_sys::hiprt::{hipDeviceAttribute_t, hipDeviceMallocFinegrained};
use oxccl_gpu::{Driver, Extensions, Images, Memory, Object, Status, Vendor, text};
use oxccl_sdk::{Error, Plugin, Result};

use functions::{Functions, Others, PointerAttributes, RangeHandle};

/// The plugin, which `plugins/files` builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("rocm").device(|_| Ok(DRIVER.as_ref().map_err(Clone::clone)?.devices()))
}

static IMAGES: Images = &include!(concat!(env!("OUT_DIR"), "/images.rs"));

static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(|| {
    let (api, own, others, range_handle) = functions::load()?;
    Driver::start(api, Box::new(Hip { own, others, range_handle }), IMAGES)
});

// The bindings' codes for these are those of HIP 5, or missing.
const MEMORY_TYPE_HOST: u32 = 1;
const MEMORY_TYPE_DEVICE: u32 = 2;
const MEMORY_TYPE_MANAGED: u32 = 3;
const RANGE_HANDLE_DMA_BUF: u32 = 1;

struct Hip {
    own: Functions,
    others: Others,
    range_handle: Option<RangeHandle>,
}

impl Vendor for Hip {
    fn name(&self) -> &'static str {
        "HIP"
    }

    fn explain(&self, status: Status) -> String {
        // SAFETY: the second returns a string that lasts.
        unsafe {
            // HIP keeps a thread's last error, which the program would take for one of its own.
            let _ = (self.own.last_error)();
            text((self.others.error_string)(status))
        }
    }

    fn multiprocessor_attribute(&self) -> u32 {
        hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount as u32
    }

    fn current(&self) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: it writes one integer.
        let status = unsafe { (self.own.get_device)(&mut device) };
        self.check(status, &"tell this thread's GPU").map(|()| device)
    }

    fn enter(&self, device: c_int) -> Result<Object> {
        let previous = self.current()?.try_into()?;
        // SAFETY: it takes no pointer.
        let status = unsafe { (self.own.set_device)(device) };
        self.check(status, &format_args!("use GPU {device}")).map(|()| previous)
    }

    fn leave(&self, previous: Object) {
        // SAFETY: it takes no pointer.
        let _ = unsafe { (self.own.set_device)(previous as c_int) };
    }

    fn recognise(&self, address: u64) -> Result<Memory> {
        let mut found = PointerAttributes::default();
        // SAFETY: it writes one such struct.
        let status = unsafe { (self.own.pointer_attributes)(&mut found, address) };
        self.check(status, &format_args!("tell what memory is at {address:#x}"))?;
        Ok(match found.kind {
            MEMORY_TYPE_HOST => Memory::Pinned(found.device_pointer),
            MEMORY_TYPE_DEVICE => Memory::Device(found.device),
            MEMORY_TYPE_MANAGED => Memory::Managed(found.device),
            _ => Memory::Unknown,
        })
    }

    fn allocate(&self, address: &mut u64, size: usize) -> Status {
        // Ordinary memory is coherent between GPUs only from one kernel to the next.
        // SAFETY: it writes one address.
        unsafe { (self.own.allocate)(address, size, hipDeviceMallocFinegrained) }
    }

    fn enable_peer(&self, peer: c_int) -> Result<Status> {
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

    /// HIP's graphs cannot hold events, and in some versions of HIP 6 they let go of user objects
    /// while they can still run. Its waits for a value spin as a kernel does.
    fn extensions(&self, _: c_int) -> Option<&Extensions> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::IMAGES;

    /// A copy of it for each thread would cost far more than the kernel's work.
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
