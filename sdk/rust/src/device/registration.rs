//! Buffers that a rank's peers read in place.

use std::fmt;

use oxccl_device::BufferRegistration;

use super::{DeviceCommunicator, Span};
use crate::Result;

/// Keeps a buffer registered. See [`DeviceCommunicator::register`].
///
/// Dropping it waits for up to a second until the peers have unmapped the buffer, unless a call or
/// a graph still uses the buffer.
#[must_use = "dropping a registration ends it"]
pub struct DeviceRegistration(Option<BufferRegistration>);

impl DeviceCommunicator {
    /// Lets the ranks on this host read what this rank sends from `buffer` where it lies, which
    /// saves a copy in large calls. The peers map the whole allocation that contains `buffer`.
    ///
    /// This is not a collective, and no peer need register anything. It waits for up to a second
    /// for the peers to map the buffer. Memory that cannot be shared is copied as before.
    ///
    /// The registration keeps a [`Buffer`](super::Buffer) allocated. The memory of a
    /// [raw span](Span::from_raw) must stay allocated until the registration is dropped.
    pub fn register<'a>(&self, buffer: impl Into<Span<'a>>) -> Result<DeviceRegistration> {
        let span = buffer.into();
        if span.len == 0 || self.ranks.shared.engine.is_inherited() {
            return Ok(DeviceRegistration(None));
        }
        self.check_accessible(&span, false)?;
        // SAFETY: a buffer is a `DeviceAllocation`, and a raw span's creator guaranteed its memory.
        let registered = unsafe { self.executor.register(span.address) };
        registered.map(DeviceRegistration).map_err(|why| self.device.error(why))
    }
}

impl DeviceRegistration {
    /// Whether the buffer has been offered to any peer. It is not if the driver cannot share such
    /// memory, or if no peer can read this device's memory.
    pub fn is_shared(&self) -> bool {
        self.0.is_some()
    }
}

impl fmt::Debug for DeviceRegistration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceRegistration").field("is_shared", &self.is_shared()).finish()
    }
}
