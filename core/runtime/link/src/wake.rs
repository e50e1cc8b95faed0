//! What a thread can sleep on.

use std::{os::fd::RawFd, time::Duration};

use crate::Doorbell;

/// Something that a thread can sleep on until links may be able to move.
pub enum WakeSource {
    /// Rung by peers in shared memory.
    Doorbell(Doorbell),
    /// A network's descriptor. Another thread that polls the links may close it at any time.
    Descriptor {
        /// The descriptor.
        descriptor: RawFd,
        /// Whether to wait for the descriptor to be writable, instead of readable.
        writes: bool,
    },
    /// A connection's timer, which ends the sleep after this long.
    Timer(Duration),
}
