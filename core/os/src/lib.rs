//! What the runtime and plugins both need of the operating system: its [limits](Limit), and
//! state that a forked child [does not inherit](PerProcess).

mod fork;
mod limits;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use fork::{PerProcess, Process};
pub use limits::*;

/// Takes a lock even if its last holder panicked. oxccl turns a panic into an error and carries on,
/// so it keeps behind locks only values that a panic cannot leave unusable.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
