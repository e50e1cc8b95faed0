//! The traits for memory that ranks on one host share or read from each other.

use crate::{Error, Handle, Result};

/// Memory that is mapped into this process until the value is dropped.
/// [`SharedPages`](crate::SharedPages) implements this trait.
///
/// # Safety
/// The range that [`Self::address`] and [`Self::size`] give must never change, and must be
/// readable and writable for as long as the value lives.
pub unsafe trait Region: Send + Sync {
    /// The first byte, aligned to a page.
    fn address(&self) -> *mut u8;

    /// The number of bytes.
    fn size(&self) -> usize;

    /// The handle with which peers map the region.
    fn handle(&self) -> Handle;
}

/// Shared-memory segments for ranks on one host. The runtime builds its message rings in the
/// segments, so these methods run only when a link is created.
///
/// # Safety
/// The runtime trusts what it finds in a segment. So each call of [`Self::create`] must give new
/// memory, and [`Self::attach`] exactly the segment that the handle names, or an error. The plugin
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
    /// Creates a zeroed segment whose pages use no memory until they are touched. The segment must
    /// not outlive the processes that map it, however they exit.
    fn create(&self, size: usize) -> Result<Box<dyn Region>>;

    /// Maps a peer's segment, which keeps its contents after the peer drops it. An error means that
    /// the two ranks cannot share memory, and they use another transport.
    fn attach(&self, handle: &Handle) -> Result<Box<dyn Region>>;
}

/// Direct access to the buffers of a peer on the same host. The runtime probes each pair of ranks,
/// and avoids any method that fails.
///
/// # Safety
/// A `SharedBuffer` exposes its allocation as a `&mut [T]`, so each call of [`Self::allocate`]
/// must give new, initialised memory, and [`Self::map`] exactly the allocation that the handle
/// names, or an error. The plugin must not touch an allocation while its region lives, or let
/// anything but `map` reach it, and must never write a buffer that was exported.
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
    /// Allocates zeroed memory that peers can map. Dropping the region may free the memory at once,
    /// but a peer's mapping must stay readable and must never show another allocation.
    fn allocate(&self, size: usize) -> Result<Box<dyn Region>>;

    /// Maps a peer's allocation.
    fn map(&self, handle: &Handle) -> Result<Box<dyn Region>>;

    /// Returns a handle with which a peer can read a buffer of this process. It runs for each large
    /// message, so it should neither allocate nor make a system call.
    fn export(&self, address: usize, size: usize) -> Result<Handle>;

    /// Fills `target` from `offset` in a peer's exported buffer.
    fn read(&self, handle: &Handle, offset: usize, target: &mut [u8]) -> Result<()>;

    /// Replaces whole pages of an allocation with copies that no peer maps, as
    /// [`SharedPages::unshare`](crate::SharedPages::unshare) does. The runtime calls it after a
    /// call has failed, if a peer was stopped while it wrote there.
    ///
    /// Peers write only into the allocations for which this succeeds with a `size` of 0. By default
    /// it fails, so peers only read.
    ///
    /// # Safety
    /// The range must be empty, or lie in a live allocation and be otherwise unused.
    unsafe fn unshare(&self, _address: usize, _size: usize) -> Result<()> {
        Err(Error::new("the plugin cannot unshare pages"))
    }
}
