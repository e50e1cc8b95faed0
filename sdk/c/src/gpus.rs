//! The process's GPUs, and what keeps their pointers from the host's code.

use std::{
    ffi::CStr,
    io, ptr,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use oxccl::{Config, device::Device};

use crate::result::{Fault, Result};

/// Each vendor's plugin, and the names that its driver has.
const VENDORS: [(&str, &[&CStr]); 2] =
    [("cuda", &[c"libcuda.so.1"]), ("rocm", &[c"libamdhip64.so.7", c"libamdhip64.so.6"])];

/// The GPUs of the first vendor that has any.
pub(crate) static GPUS: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let config = Config::new();
    VENDORS.iter().find_map(|(vendor, _)| config.devices(vendor).ok()).unwrap_or_default()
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
    let mut byte = 0_u8;
    let [to, from] = [&raw mut byte, ptr::without_provenance_mut(address as usize)]
        .map(|start| libc::iovec { iov_base: start.cast(), iov_len: 1 });
    // SAFETY: it writes only `byte`, and the kernel checks the other address.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
    read == 1 || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// A driver that is installed and has no working plugin. The program may have GPUs that oxccl lacks.
pub(crate) struct Unserved {
    why: String,
    /// Addresses that the host could read, so that a repeated call makes no system call.
    readable: [AtomicU64; 251],
}

impl Unserved {
    pub(crate) fn find() -> Option<&'static Self> {
        static FOUND: LazyLock<Option<Unserved>> = LazyLock::new(|| {
            // SAFETY: a driver is as trusted as the system, and is never unloaded.
            let loads =
                |name: &&CStr| !unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) }.is_null();
            let (vendor, _) = VENDORS.iter().find(|(_, driver)| driver.iter().any(loads))?;
            let why = Config::new().devices(vendor).err()?.to_string();
            Some(Unserved { why, readable: [const { AtomicU64::new(0) }; _] })
        });
        GPUS.is_empty().then(|| FOUND.as_ref()).flatten()
    }

    /// Refuses what looks like a call on a GPU. Only its stream gives managed or pinned memory away.
    pub(crate) fn check(
        &self,
        addresses: impl IntoIterator<Item = u64>,
        stream: usize,
    ) -> Result<()> {
        let refuse =
            |sign: &str| Fault::usage(format!("{sign}, and oxccl has no GPU: {}", self.why));
        for address in addresses {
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
}
