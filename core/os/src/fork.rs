//! Process-wide state that a forked child does not inherit.
//!
//! A child has none of its parent's threads, so a lock that one of them held at the fork stays
//! locked for good. A program cannot know what oxccl's own threads are doing when it forks, so
//! every static that those threads lock is a [`PerProcess`]. [`Process`] tells a child from its
//! parent.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

/// The number of forks between the process that first used the library and this process.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Tells a process from the children that it forks, with no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// The calling process.
    pub fn current() -> Process {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
        }
        static REGISTERED: Once = Once::new();
        // SAFETY: the handler neither allocates nor unwinds.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Process(GENERATION.load(Relaxed))
    }

    /// Whether the caller is this process, and not a child that inherited the value.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }
}

/// A static of which each process has its own value, made by `Default` on first use.
///
/// No value is ever dropped, so a child leaves its copy of the parent's value untouched.
pub struct PerProcess<T: 'static> {
    latest: AtomicPtr<(Process, T)>,
    /// Makes the static `Sync` only if `T` is, because threads share the value.
    shared: PhantomData<&'static T>,
}

impl<T: Default> PerProcess<T> {
    /// A static with no value yet.
    #[allow(clippy::new_without_default, reason = "it is made only in statics")]
    pub const fn new() -> Self {
        Self { latest: AtomicPtr::new(ptr::null_mut()), shared: PhantomData }
    }

    /// The calling process's value.
    pub fn get(&self) -> &'static T {
        loop {
            let latest = self.latest.load(Acquire);
            // SAFETY: a pointer that has been stored is to a box that is never freed or written.
            if let Some((owner, value)) = unsafe { latest.as_ref() }
                && owner.is_current()
            {
                return value;
            }
            // A lock around this could itself be held at a fork. If threads race, one value wins.
            let new = Box::into_raw(Box::new((Process::current(), T::default())));
            if self.latest.compare_exchange(latest, new, AcqRel, Acquire).is_err() {
                // SAFETY: the box was not stored, so no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn a_child_has_a_new_value_even_if_the_parents_was_locked() {
        static NUMBERS: PerProcess<Mutex<Vec<u8>>> = PerProcess::new();
        let parent = Process::current();
        let mut held = NUMBERS.get().lock().unwrap();
        held.push(7);

        // SAFETY: the child only allocates, which the C library allows, and ends without returning.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_new = NUMBERS.get().try_lock().is_ok_and(|numbers| numbers.is_empty());
            // SAFETY: this runs none of the parent's exit handlers.
            unsafe { libc::_exit(i32::from(!is_new || parent.is_current())) }
        }
        let mut status = -1;
        // SAFETY: `status` is valid for writing.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));

        drop(held);
        assert_eq!(*NUMBERS.get().lock().unwrap(), [7]);
        assert!(parent.is_current());
    }
}
