//! What a thread can sleep on.

use std::os::fd::RawFd;

use crate::Doorbell;

/// Something that a thread can sleep on until links may be able to move.
pub enum WakeSource {
    /// Rung by peers in shared memory.
    Doorbell(Doorbell),
    /// A network's descriptor. Another thread that polls the links may close it at any time.
    Descriptor {
        /// The descriptor.
        descriptor: RawFd,
        /// Whether it is awaited for writing, and not for reading.
        writes: bool,
    },
}
