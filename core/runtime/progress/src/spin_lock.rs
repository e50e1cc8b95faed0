//! The lock that protects an engine.
//!
//! The model check in `xtask/fixtures/orderings` compiles this file against its own atomics and
//! threads.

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

/// A fair spin lock, for values that are held briefly.
///
/// Without contention, locking is one compare-and-swap and unlocking is a plain store. A waiter is
/// served before the last holder can lock again, which a mutex does not promise.
pub(super) struct FairSpinLock<T> {
    is_locked: AtomicBool,
    is_contended: AtomicBool,
    waiters: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: `is_locked` gives the value to one thread at a time.
unsafe impl<T: Send> Sync for FairSpinLock<T> {}

/// Holds a [`FairSpinLock`]. Threads may share a guard only if they may share the value.
pub struct Guard<'a, T>(&'a FairSpinLock<T>, PhantomData<&'a mut T>);

impl<T> FairSpinLock<T> {
    pub(super) fn new(value: T) -> Self {
        Self {
            is_locked: AtomicBool::default(),
            is_contended: AtomicBool::default(),
            waiters: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, T> {
        if self.is_contended.load(Relaxed) || !self.try_acquire() {
            self.wait_for_lock();
        }
        Guard(self, PhantomData)
    }

    /// As [`Self::lock`], but gives up if the holder does not unlock soon.
    pub(super) fn try_lock(&self) -> Option<Guard<'_, T>> {
        const TRIES: usize = 16;
        let _first = self.waiters.try_lock().ok()?;
        self.is_contended.store(true, Relaxed);
        let is_taken = (0..TRIES).any(|_| {
            self.try_acquire() || {
                thread::yield_now();
                false
            }
        });
        self.is_contended.store(false, Relaxed);
        is_taken.then(|| Guard(self, PhantomData))
    }

    #[inline]
    fn try_acquire(&self) -> bool {
        // Acquire pairs with the Release in the guard's `drop`.
        self.is_locked.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    /// Waits behind other waiters. While `is_contended` is set, new callers queue here too.
    #[cold]
    fn wait_for_lock(&self) {
        let _first = self.waiters.lock().unwrap_or_else(PoisonError::into_inner);
        self.is_contended.store(true, Relaxed);
        while !self.try_acquire() {
            thread::yield_now();
        }
        self.is_contended.store(false, Relaxed);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.is_locked.store(false, Release);
    }
}
