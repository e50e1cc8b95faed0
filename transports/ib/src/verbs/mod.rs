//! All use of libibverbs, behind safe types.

mod adapter;
mod async_events;
mod domain;
mod library;
mod queue_pairs;

use std::{ffi::c_int, io, ptr::NonNull};

use oxccl_sdk::Process;

pub(crate) use adapter::Adapter;
pub(crate) use domain::Domain;
pub(crate) use library::Verbs;
pub(crate) use queue_pairs::QueuePairs;

/// Owns a libibverbs object. The owner must drop it before the objects that it was created from.
struct VerbsObject<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    process: Process,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for VerbsObject<T> {}
// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Sync for VerbsObject<T> {}

impl<T> VerbsObject<T> {
    /// Wraps the result of a call that returns null and sets `errno` on failure.
    ///
    /// # Safety
    /// `destroy` must be the function that ends such an object.
    unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destroy, process: Process::current() })
    }

    fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// Whether this process is a fork of the creator. The two share the kernel's object, which the
    /// child must not destroy.
    fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }
}

impl<T> Drop for VerbsObject<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the object is live, and `new` was given the function for it.
            unsafe { (self.destroy)(self.raw()) };
        }
    }
}

/// Converts the result of a call that returns an error number, or -1 with `errno` set.
fn checked(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
