//! A buffer that the program has registered with a communicator.

use oxccl::{
    Registration,
    device::{DataType, DeviceRegistration, Span},
};

use crate::{backends::Backends, gpus::host_can_read, result::Result};

pub(crate) struct RegisteredBuffer {
    pub(crate) address: usize,
    size: usize,
    /// Lets a network keep host memory registered.
    on_host: Option<Registration>,
    /// Lets the host's other GPUs read GPU memory in place.
    on_gpu: Option<DeviceRegistration>,
}

impl RegisteredBuffer {
    /// # Safety
    /// The buffer must stay allocated until the result is dropped.
    pub(crate) unsafe fn new(backends: &Backends, buffer: *mut u8, size: usize) -> Result<Self> {
        let is_on_host = host_can_read(buffer.addr() as u64);
        // SAFETY: the caller guarantees that the buffer stays allocated while it is registered.
        let on_host = is_on_host.then(|| unsafe { Registration::new(buffer, size) });
        let mut registered =
            Self { address: buffer.expose_provenance(), size, on_host, on_gpu: None };
        registered.register_on_gpu(backends).map(|()| registered)
    }

    /// Registers the buffer with the current device communicator, which resuming replaces.
    pub(crate) fn register_on_gpu(&mut self, backends: &Backends) -> Result<()> {
        let address = self.address as u64;
        let Some(ranks) = backends.on_gpu().filter(|_| self.on_host.is_none()) else {
            return Ok(());
        };
        // As in NCCL, any memory may be registered, even if no call could use it.
        if ranks.device().address_of(address).is_ok_and(|found| found == Some(address)) {
            // SAFETY: the caller of `new` keeps the buffer allocated for as long as `self`.
            let span = unsafe { Span::from_raw(address, self.size, DataType::U8) };
            self.on_gpu = Some(ranks.register(span)?);
        }
        Ok(())
    }
}
