//! `ncclComm_t`. A handle points to a slot that is reused and never freed, so that one thread may
//! abort a communicator that another is calling, and a stale handle harms no memory.

use std::{
    cell::UnsafeCell,
    collections::VecDeque,
    ops::Deref,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
};

use oxccl_os::lock;

use crate::{
    comm::Comm,
    result::{Fault, Result, given},
};

const MAGIC: u64 = u64::from_be_bytes(*b"oxccl.cm");

/// Slots that wait before one is reused, so that a stale handle is most likely told as such.
const RESTING: usize = 64;

static FREE: Mutex<VecDeque<&'static Slot>> = Mutex::new(VecDeque::new());

/// What a slot's claims are the sum of: its handle's until that is retired, and each loan's.
const HANDLE: usize = 1;
const LOAN: usize = 2;

/// It counts its own users, since a lock and an `Arc` would double a call's atomic operations.
#[repr(C)]
struct Slot {
    magic: u64,
    claims: AtomicUsize,
    comm: UnsafeCell<Option<Arc<Comm>>>,
}

// SAFETY: `comm` is read only under a claim. It is written by whoever gave up the last, and then
// by whoever takes the slot from `FREE`.
unsafe impl Sync for Slot where Arc<Comm>: Send + Sync {}

impl Slot {
    /// # Safety
    /// The caller must have given up the last claim. There can then be no other until it is reused.
    #[cold]
    unsafe fn vacate(&'static self) {
        // SAFETY: the caller's promise.
        let _comm = unsafe { self.comm.get().replace(None) };
        lock(&FREE).push_back(self);
    }
}

/// A handle's communicator, for the length of a call.
pub(crate) struct Loan(&'static Slot);

impl Deref for Loan {
    type Target = Arc<Comm>;

    #[inline]
    fn deref(&self) -> &Arc<Comm> {
        // SAFETY: this is a claim, and a slot that has any is full.
        unsafe { (*self.0.comm.get()).as_ref().unwrap_unchecked() }
    }
}

impl Drop for Loan {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.claims.fetch_sub(LOAN, AcqRel) == LOAN {
            // SAFETY: that was the last claim.
            unsafe { self.0.vacate() };
        }
    }
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Handle(Option<&'static Slot>);

impl Handle {
    pub(crate) const NULL: Self = Self(None);

    pub(crate) fn new(comm: Arc<Comm>) -> Self {
        let mut free = lock(&FREE);
        let rested = (free.len() > RESTING).then(|| free.pop_front()).flatten();
        let fresh =
            || &*Box::leak(Box::new(Slot { magic: MAGIC, claims: 0.into(), comm: None.into() }));
        let slot = rested.unwrap_or_else(fresh);
        // SAFETY: the slot has no claim, and is this thread's.
        unsafe { *slot.comm.get() = Some(comm) };
        slot.claims.store(HANDLE, Release);
        Self(Some(slot))
    }

    pub(crate) fn is_null(self) -> bool {
        self.0.is_none()
    }

    #[inline]
    fn slot(self) -> Result<&'static Slot> {
        let slot = given("comm", self.0)?;
        if slot.magic == MAGIC { Ok(slot) } else { Err(Fault::argument("comm is no communicator")) }
    }

    #[inline]
    pub(crate) fn get(self) -> Result<Loan> {
        let (slot, lend) = (self.slot()?, |claims| (claims & HANDLE != 0).then_some(claims + LOAN));
        slot.claims.fetch_update(Acquire, Relaxed, lend).map(|_| Loan(slot)).map_err(|_| freed())
    }

    /// Takes the communicator out, after which the handle is stale.
    pub(crate) fn retire(self) -> Result<Arc<Comm>> {
        let loan = self.get()?;
        let was_live = loan.0.claims.fetch_and(!HANDLE, AcqRel) & HANDLE != 0;
        was_live.then(|| loan.clone()).ok_or_else(freed)
    }
}

fn freed() -> Fault {
    Fault::argument("comm was destroyed or aborted")
}
