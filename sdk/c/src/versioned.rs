//! NCCL's versioned structures. Each starts with its own size, and grows only at its end.

use std::{ffi::c_uint, ptr};

pub(crate) const API_MAGIC: c_uint = 0xcafe_beef;

/// The first fields of each structure.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct StructHeader {
    pub(crate) size: usize,
    pub(crate) magic: c_uint,
    pub(crate) version: c_uint,
}

/// Overwrites `defaults` with as many fields as the program's structure has. Returns `None` if that
/// was not initialised.
///
/// # Safety
/// `given` must point to a header and to as many bytes as the header says. Any bytes must be a
/// valid `T`.
pub(crate) unsafe fn read<T>(given: *const T, mut defaults: T) -> Option<T> {
    // SAFETY: the caller guarantees that `given` starts with a header.
    let header = unsafe { given.cast::<StructHeader>().read() };
    if header.magic != API_MAGIC || header.size <= size_of::<StructHeader>() {
        return None;
    }
    let size = header.size.min(size_of::<T>());
    // SAFETY: both structures have at least `size` bytes, and the caller guarantees the rest.
    unsafe { ptr::copy_nonoverlapping(given.cast::<u8>(), (&raw mut defaults).cast(), size) };
    Some(defaults)
}
