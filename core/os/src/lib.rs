//! Operating-system helpers for the runtime and for plugins. [`Limit`] names the system limit that
//! an allocation met, and [`PerProcess`] holds state that a forked child must not inherit.

mod descriptors;
mod fork;
mod library;
mod limits;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use descriptors::*;
pub use fork::{PerProcess, Process};
pub use library::open_library;
pub use limits::*;

/// Takes a lock even if it is poisoned. oxccl turns a panic into an error and continues, so its
/// locks protect only values that a panic cannot leave unusable.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
