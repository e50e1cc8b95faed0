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
///
/// # Safety
/// The runtime trusts what it finds in a segment. So each call of [`Self::create`] must give new
/// memory, and [`Self::attach`] the very segment that the handle names, or an error. The plugin
/// must not touch a segment that it has returned, or let anything but `attach` reach it.
///
/// ```compile_fail,E0200
/// # use oxccl_sdk::*;
/// # struct Mine;
/// impl Shm for Mine { // needs `unsafe impl`
/// #   fn create(&self, _: usize) -> Result<Box<dyn Region>> { todo!() }
/// #   fn attach(&self, _: &Handle) -> Result<Box<dyn Region>> { todo!() }
/// }
/// ```
pub unsafe trait Shm: Send + Sync {
    /// Makes a segment of zeros whose pages take no memory until they are touched. It must not
    /// outlive the processes that map it, however they end.
    fn create(&self, size: usize) -> Result<Box<dyn Region>>;

    /// Maps a peer's segment, which keeps its contents after the peer drops it. An error means
    /// that the two ranks share no memory, and they use another transport.
    fn attach(&self, handle: &Handle) -> Result<Box<dyn Region>>;
}

/// Direct access to a peer's buffers. The runtime probes each pair of ranks, and does without
/// whatever fails.
///
/// # Safety
/// A `SharedBuffer` lends its allocation out as a `&mut [T]`. So each call of [`Self::allocate`]
/// must give new, initialised memory, and [`Self::map`] the very allocation that the handle names,
/// or an error. The plugin must not touch an allocation while its region lives, or let anything but
/// `map` reach it, and must never write a buffer that was exported.
///
/// A plugin that returned the same pages twice could thus not be written in safe code:
///
/// ```compile_fail,E0200
/// # use oxccl_sdk::*;
/// struct Twice(SharedPages);
///
/// impl P2p for Twice { // needs `unsafe impl`
///     fn allocate(&self, _size: usize) -> Result<Box<dyn Region>> {
///         Ok(Box::new(SharedPages::open(&self.0.handle())?))
///     }
/// #   fn map(&self, _: &Handle) -> Result<Box<dyn Region>> { todo!() }
/// #   fn export(&self, _: usize, _: usize) -> Result<Handle> { todo!() }
/// #   fn read(&self, _: &Handle, _: usize, _: &mut [u8]) -> Result<()> { todo!() }
/// }
/// ```
pub unsafe trait P2p: Send + Sync {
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
