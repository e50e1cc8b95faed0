//! The right to drive an engine.
//!
//! The model check in `xtask/fixtures/orderings` compiles this file against its own atomics and threads.

use std::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use super::{
    sync::{
        Mutex, PoisonError,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    thread,
};

/// A value that one thread holds at a time, for short spells.
///
/// With no rival, taking it is one compare-and-swap and putting it down a plain store. A rival is
/// served before the last holder can take it again, which a mutex does not promise.
pub(super) struct Baton<T> {
    held: AtomicBool,
    wanted: AtomicBool,
    rivals: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: `held` gives the value to one thread at a time.
unsafe impl<T: Send> Sync for Baton<T> {}

/// Threads may share it only if they may share the value.
pub struct Held<'a, T>(&'a Baton<T>, PhantomData<&'a mut T>);

impl<T> Baton<T> {
    pub(super) fn new(value: T) -> Self {
        let (held, wanted) = Default::default();
        Self { held, wanted, rivals: Mutex::new(()), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub(super) fn take(&self) -> Held<'_, T> {
        if self.wanted.load(Relaxed) || !self.grab() {
            self.queue();
        }
        Held(self, PhantomData)
    }

    /// As [`Self::take`], but it gives up if the holder does not put the value down soon.
    pub(super) fn try_take(&self) -> Option<Held<'_, T>> {
        const TRIES: usize = 16;
        let _first = self.rivals.try_lock().ok()?;
        self.wanted.store(true, Relaxed);
        let is_taken = (0..TRIES).any(|_| {
            self.grab() || {
                thread::yield_now();
                false
            }
        });
        self.wanted.store(false, Relaxed);
        is_taken.then(|| Held(self, PhantomData))
    }

    #[inline]
    fn grab(&self) -> bool {
        self.held.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn queue(&self) {
        let _first = self.rivals.lock().unwrap_or_else(PoisonError::into_inner);
        self.wanted.store(true, Relaxed);
        while !self.grab() {
            thread::yield_now();
        }
        self.wanted.store(false, Relaxed);
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this is the only holder.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only holder.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.held.store(false, Release);
    }
}
