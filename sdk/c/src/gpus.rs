//! The process's GPUs, and what keeps their pointers from the host's code.

use std::{
    io, ptr,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use oxccl::{Config, device::Device};

use crate::{
    driver::Driver,
    result::{Fault, Result},
};

/// The GPUs of the first vendor that has any.
pub(crate) static GPUS: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let config = Config::new();
    ["cuda", "rocm"].iter().find_map(|vendor| config.devices(vendor).ok()).unwrap_or_default()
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

/// False for a GPU's memory, whether or not its driver knows the address yet. It is a system call.
pub(crate) fn host_can_read(address: u64) -> bool {
    // A wait of no time on a futex has the kernel read the word, and no sandbox denies that call.
    let word = ptr::without_provenance::<u32>(address as usize & !(size_of::<u32>() - 1));
    let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    let no_time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes nothing, and the kernel checks the address.
    let waited = unsafe { libc::syscall(libc::SYS_futex, word, operation, 0x5a5a_1234, &no_time) };
    waited == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// A driver that is installed and has no working plugin. The program may have GPUs that oxccl lacks.
pub(crate) struct Unserved {
    driver: Driver,
    why: String,
    /// Addresses that the host could read, so that a repeated call makes no system call.
    readable: [AtomicU64; 251],
}

impl Unserved {
    pub(crate) fn find() -> Option<&'static Self> {
        static FOUND: LazyLock<Option<Unserved>> = LazyLock::new(|| {
            let driver = Driver::find()?;
            let why = Config::new().devices(driver.vendor).err()?.to_string();
            Some(Unserved { driver, why, readable: [const { AtomicU64::new(0) }; _] })
        });
        GPUS.is_empty().then(|| FOUND.as_ref()).flatten()
    }

    /// Refuses what looks like a call on a GPU.
    pub(crate) fn check(
        &self,
        addresses: impl IntoIterator<Item = u64>,
        stream: usize,
    ) -> Result<()> {
        let refuse =
            |sign: &str| Fault::usage(format!("{sign}, and oxccl has no GPU: {}", self.why));
        for address in addresses {
            // Kernels may be using managed or pinned memory, though the host can read it.
            if self.driver.knows(address) == Some(true) {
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
            Fault::usage(format!(
                "the call cannot follow the work on the default stream, which is being captured or \
                 has failed: the driver gave error {code}"
            ))
        })
    }
}
