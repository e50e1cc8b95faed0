//! The traits for memory that ranks on one host share or read from each other.

use crate::{Handle, Result};

/// Memory mapped into this process until it is dropped. [`SharedPages`](crate::SharedPages) is
/// one.
///
/// # Safety
/// The range that [`Self::address`] and [`Self::size`] give must never change, and must be
/// readable and writable for as long as the value lives.
pub unsafe trait Region: Send + Sync {
    /// The first byte, aligned to a page.
    fn address(&self) -> *mut u8;

    /// The number of bytes.
    fn size(&self) -> usize;

    /// The name under which peers map it.
    fn handle(&self) -> Handle;
}

/// Segments that ranks on one host share. The runtime builds its rings in them, so these methods
/// run only when a link is made.
pub trait Shm: Send + Sync {
    /// Makes a segment of zeros whose pages take no memory until they are touched. It must not
    /// outlive the processes that map it, however they end.
    fn create(&self, size: usize) -> Result<Box<dyn Region>>;

    /// Maps a peer's segment, which keeps its contents after the peer drops it. An error means
    /// that the two ranks share no memory, and they use another transport.
    fn attach(&self, handle: &Handle) -> Result<Box<dyn Region>>;
}

/// Direct access to a peer's buffers. The runtime probes each pair of ranks, and does without
/// whatever fails.
pub trait P2p: Send + Sync {
    /// Allocates zeros that peers can map. Dropping them may free the memory at once, but a
    /// peer's mapping must stay readable and never show another allocation.
    fn allocate(&self, size: usize) -> Result<Box<dyn Region>>;

    /// Maps a peer's allocation.
    fn map(&self, handle: &Handle) -> Result<Box<dyn Region>>;

    /// Names a buffer of this process for a peer to read. It runs for each large message, so it
    /// should neither allocate nor make a system call.
    fn export(&self, address: usize, size: usize) -> Result<Handle>;

    /// Fills `target` from `offset` in a peer's exported buffer.
    fn read(&self, handle: &Handle, offset: usize, target: &mut [u8]) -> Result<()>;
}
