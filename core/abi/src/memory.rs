//! Memory that ranks on one host share or read from each other.

use abi_stable::{StableAbi, sabi_trait, std_types::RBox};

use crate::Outcome;

/// An opaque IPC handle for some memory. A peer passes it to its own instance of the plugin.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Handle(pub [u8; 80]);

/// Memory mapped into this process until it is dropped.
#[sabi_trait]
pub trait Region: Send + Sync {
    /// The first byte, aligned to a page.
    fn address(&self) -> *mut u8;

    /// The number of bytes.
    fn size(&self) -> usize;

    /// The handle with which peers map the region.
    #[sabi(last_prefix_field)]
    fn handle(&self) -> Handle;
}

/// A [`Region`] from any plugin.
pub type RegionBox = Region_TO<'static, RBox<()>>;

/// Segments that ranks on one host share. The runtime builds its rings in them.
#[sabi_trait]
pub trait Shm: Send + Sync {
    /// Makes a segment of zeros whose pages take no memory until they are touched.
    fn create(&self, size: usize) -> Outcome<RegionBox>;

    /// Maps a peer's segment for reading and writing.
    #[sabi(last_prefix_field)]
    fn attach(&self, handle: &Handle) -> Outcome<RegionBox>;
}

/// A [`Shm`] from any plugin.
pub type ShmBox = Shm_TO<'static, RBox<()>>;

/// Direct access to a peer's buffers.
#[sabi_trait]
pub trait P2p: Send + Sync {
    /// Allocates zeros that peers can map.
    fn allocate(&self, size: usize) -> Outcome<RegionBox>;

    /// Maps a peer's allocation for reading and writing.
    fn map(&self, handle: &Handle) -> Outcome<RegionBox>;

    /// Returns a handle with which a peer can read any buffer of this process.
    fn export(&self, address: usize, size: usize) -> Outcome<Handle>;

    /// Copies `size` bytes, from `offset` in a peer's exported buffer, to `target`.
    ///
    /// # Safety
    /// `target` must be valid for writing `size` bytes.
    #[sabi(last_prefix_field)]
    unsafe fn read(
        &self,
        handle: &Handle,
        offset: usize,
        target: *mut u8,
        size: usize,
    ) -> Outcome<()>;

    /// Replaces whole pages of an allocation with copies that no peer maps.
    ///
    /// # Safety
    /// The range must be empty, or lie in a live allocation and be otherwise unused.
    unsafe fn unshare(&self, _address: usize, _size: usize) -> Outcome<()> {
        Outcome::RErr("the plugin cannot unshare pages".into())
    }
}

/// A [`P2p`] from any plugin.
pub type P2pBox = P2p_TO<'static, RBox<()>>;
