//! Finds the process's GPUs, and keeps GPU pointers away from host code.

use std::{
    io, ptr,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use oxccl::{Config, device::Device};

use crate::{
    driver::GpuDriver,
    result::{ApiError, Result},
};

/// The GPUs of the first vendor that has any.
pub(crate) static GPUS: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let config = Config::new();
    let vendors = if cfg!(rccl) { ["rocm", "cuda"] } else { ["cuda", "rocm"] };
    vendors.iter().find_map(|vendor| config.devices(vendor).ok()).unwrap_or_default()
});

/// This thread's current GPU.
pub(crate) fn current_gpu() -> Result<Option<Device>> {
    for gpu in GPUS.iter() {
        if gpu.is_current()? {
            return Ok(Some(gpu.clone()));
        }
    }
    Ok(None)
}

/// Whether the host can read `address`. This is false for GPU memory, even if the driver does not
/// know the address yet. It costs a system call.
pub(crate) fn host_can_read(address: u64) -> bool {
    // A futex wait with a zero timeout makes the kernel read the word, and no sandbox forbids it.
    let word = ptr::without_provenance::<u32>(address as usize & !(size_of::<u32>() - 1));
    let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    let zero_timeout = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes no memory, and the kernel validates the address.
    let waited =
        unsafe { libc::syscall(libc::SYS_futex, word, operation, 0x5a5a_1234, &zero_timeout) };
    waited == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// A driver that is installed but has no working plugin. The program may use GPUs that oxccl
/// cannot.
pub(crate) struct UnsupportedGpu {
    driver: GpuDriver,
    why: String,
    /// A cache of addresses that the host could read, so that a repeated call makes no system call.
    readable: [AtomicU64; 251],
}

impl UnsupportedGpu {
    pub(crate) fn find() -> Option<&'static Self> {
        static FOUND: LazyLock<Option<UnsupportedGpu>> = LazyLock::new(|| {
            let driver = GpuDriver::find()?;
            let why = Config::new().devices(driver.vendor).err()?.to_string();
            Some(UnsupportedGpu { driver, why, readable: [const { AtomicU64::new(0) }; _] })
        });
        GPUS.is_empty().then(|| FOUND.as_ref()).flatten()
    }

    /// Rejects a call that appears to be meant for a GPU.
    pub(crate) fn check(
        &self,
        addresses: impl IntoIterator<Item = u64>,
        stream: usize,
    ) -> Result<()> {
        let refuse =
            |sign: &str| ApiError::usage(format!("{sign}, and oxccl has no GPU: {}", self.why));
        for address in addresses {
            // The host can read managed and pinned memory, but kernels may still be using it.
            if self.driver.is_driver_memory(address) == Some(true) {
                return Err(refuse(&format!("{address:#x} is a GPU's, managed or pinned memory")));
            }
            let known = &self.readable[address as usize % self.readable.len()];
            if known.load(Relaxed) != address {
                if !host_can_read(address) {
                    return Err(refuse(&format!("{address:#x} is not host memory")));
                }
                known.store(address, Relaxed);
            }
        }
        if stream == 0 { Ok(()) } else { Err(refuse("the call has a stream")) }
    }

    pub(crate) fn wait_for_default_stream(&self) -> Result<()> {
        self.driver.wait_for_default_stream().map_err(|code| {
            ApiError::usage(format!(
                "the call cannot follow the work on the default stream, which is being captured or \
                 has failed: the driver gave error {code}"
            ))
        })
    }
}
