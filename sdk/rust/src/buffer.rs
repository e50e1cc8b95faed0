//! Buffers that peers on the same host reach without a copy.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    sync::OnceLock,
};

use bytemuck::Pod;
use oxccl_abi::{P2pBox, RegionBox};
use oxccl_context::{ALLOCATIONS, PluginRegistry};
use oxccl_link::{Named, StableRange};
use oxccl_os::{check_descriptors, check_file_size, check_memory};
use oxccl_settings::Settings;

use crate::{Config, Error, ErrorKind, Result};

/// The plugin that allocates shared buffers: the first peer-access plugin that the environment's
/// settings find.
static ALLOCATOR: OnceLock<Option<Named<P2pBox>>> = OnceLock::new();

/// A slice in memory that peers on the same host can map, so that they reduce or copy from it
/// directly, and write their sums into it. Networks such as RDMA keep it registered.
///
/// A shared buffer works with any communicator, and each rank decides for itself whether to use
/// one. Each buffer holds a file descriptor, so create a few large buffers and reuse them.
pub struct SharedBuffer<T: Pod> {
    elements: NonNull<[T]>,
    /// Declared before `region`, so that registrations end before the memory is unmapped.
    _stable_range: StableRange,
    region: RegionBox,
}

// SAFETY: the buffer owns its elements as a `Vec` does. Peers touch them only during a call that
// borrows the buffer, and write only that call's output.
unsafe impl<T: Pod + Send> Send for SharedBuffer<T> {}
// SAFETY: a shared reference gives only shared access to the elements, as with a `Vec`.
unsafe impl<T: Pod + Sync> Sync for SharedBuffer<T> {}

impl<T: Pod> SharedBuffer<T> {
    /// Allocates a buffer of `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        let too_large =
            |_| Error::invalid(format!("a shared buffer of {len} elements is too large"));
        let size = std::alloc::Layout::array::<T>(len).map_err(too_large)?.size();
        let allocator = ALLOCATOR.get_or_init(|| {
            let Config(config) = Config::new();
            PluginRegistry::search(&config, &Settings::read(&config.values).0).start_p2p()
        });
        let failed = |why: &str| {
            Error::new(ErrorKind::Plugin, format!("cannot allocate a shared buffer: {why}"))
        };
        let allocator =
            allocator.as_ref().ok_or_else(|| failed("no peer-access plugin is loaded"))?;
        let exhausted = |limit| {
            Error::new(
                ErrorKind::Exhausted,
                format!("cannot allocate a shared buffer of {size} bytes: {limit}"),
            )
        };
        let region = allocator.inner.allocate(size.max(1)).into_result().map_err(|why| {
            // A plugin's error is only text, so check whether a resource limit caused it.
            let limits = check_file_size(size).and(check_descriptors(1)).and(check_memory(size));
            limits.map_or_else(exhausted, |()| failed(&why))
        })?;
        check_memory(0).map_err(exhausted)?;
        let start = NonNull::new(region.address().cast::<T>()).filter(|start| start.is_aligned());
        let start = start
            .filter(|_| region.size() >= size)
            .ok_or_else(|| failed("the plugin's memory is too small or misaligned"))?;
        ALLOCATIONS.insert(&allocator.name, &allocator.inner, &region);
        // SAFETY: the region stays mapped until `_stable_range` is dropped, by the order of the
        // fields.
        let _stable_range = unsafe { StableRange::new(region.address(), size) };
        Ok(Self { elements: NonNull::slice_from_raw_parts(start, len), _stable_range, region })
    }

    /// Allocates a buffer that holds a copy of `elements`.
    pub fn from_slice(elements: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(elements.len())?;
        buffer.copy_from_slice(elements);
        Ok(buffer)
    }
}

impl<T: Pod> Drop for SharedBuffer<T> {
    fn drop(&mut self) {
        ALLOCATIONS.remove(&self.region);
    }
}

impl<T: Pod> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `zeroed` checked the region's alignment and size, and any bytes are a valid `T`.
        // The unsafe trait `P2p` guarantees that the memory is initialised and belongs only to this
        // buffer.
        unsafe { self.elements.as_ref() }
    }
}

impl<T: Pod> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the elements are valid as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { self.elements.as_mut() }
    }
}

impl<T: Pod> AsRef<[T]> for SharedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for SharedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
