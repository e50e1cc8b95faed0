//! All use of libibverbs, behind safe types.

mod adapter;
mod domain;
mod lanes;

use std::{ffi::c_int, io, ptr::NonNull};

use oxccl_sdk::Process;

pub(crate) use adapter::Adapter;
pub(crate) use domain::Domain;
pub(crate) use lanes::QueuePairs;

/// An object of libibverbs, which is destroyed with this. Its owner must drop it before what it was
/// made from.
struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    process: Process,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a call has just returned, which is null if that set `errno`.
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

    /// Whether this process is a fork of the one that made it. The two share the kernel's object,
    /// which the child must leave alone.
    fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the object is live, and `new` was given the function for it.
            unsafe { (self.destroy)(self.raw()) };
        }
    }
}

/// The outcome of a call that returns an error's number, or -1 having set `errno`.
fn checked(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
