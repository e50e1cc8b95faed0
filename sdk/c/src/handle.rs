//! `ncclComm_t`. A handle points to a slot that is reused and never freed. One thread may therefore
//! abort a communicator that another thread is using, and a stale handle cannot corrupt memory.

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
    result::{ApiError, Result, non_null},
};

const MAGIC: u64 = u64::from_be_bytes(*b"oxccl.cm");

/// A slot is reused only when this many are free, so that a stale handle is most likely detected.
const MIN_FREE_SLOTS: usize = 64;

static FREE: Mutex<VecDeque<&'static HandleSlot>> = Mutex::new(VecDeque::new());

/// A slot's `refs` is the sum of `HANDLE`, until the handle is retired, and `COMM_REF` for each
/// [`CommRef`].
const HANDLE: usize = 1;
const COMM_REF: usize = 2;

/// A slot counts its own references, because a lock and an `Arc` would double the atomic operations
/// of a call.
#[repr(C)]
struct HandleSlot {
    magic: u64,
    refs: AtomicUsize,
    comm: UnsafeCell<Option<Arc<Comm>>>,
}

// SAFETY: `comm` is read only while holding a reference. It is written only by the thread that
// dropped the last reference, and then by the thread that takes the slot from `FREE`.
unsafe impl Sync for HandleSlot where Arc<Comm>: Send + Sync {}

impl HandleSlot {
    /// # Safety
    /// The caller must have dropped the last reference. No new reference can appear until the slot
    /// is reused.
    #[cold]
    unsafe fn free(&'static self) {
        // SAFETY: the caller guarantees that there is no reference, so nothing else accesses
        // `comm`.
        let _comm = unsafe { self.comm.get().replace(None) };
        lock(&FREE).push_back(self);
    }
}

/// A counted reference to a handle's communicator, for the duration of a call.
pub(crate) struct CommRef(&'static HandleSlot);

impl Deref for CommRef {
    type Target = Arc<Comm>;

    #[inline]
    fn deref(&self) -> &Arc<Comm> {
        // SAFETY: `self` is a reference, and a slot with any reference holds a communicator.
        unsafe { (*self.0.comm.get()).as_ref().unwrap_unchecked() }
    }
}

impl Drop for CommRef {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.refs.fetch_sub(COMM_REF, AcqRel) == COMM_REF {
            // SAFETY: `fetch_sub` showed that this was the last reference.
            unsafe { self.0.free() };
        }
    }
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct CommHandle(Option<&'static HandleSlot>);

impl CommHandle {
    pub(crate) const NULL: Self = Self(None);

    pub(crate) fn new(comm: Arc<Comm>) -> Self {
        let mut free = lock(&FREE);
        let reused = (free.len() > MIN_FREE_SLOTS).then(|| free.pop_front()).flatten();
        let fresh = || {
            &*Box::leak(Box::new(HandleSlot { magic: MAGIC, refs: 0.into(), comm: None.into() }))
        };
        let slot = reused.unwrap_or_else(fresh);
        // SAFETY: the slot has no references, and this thread took it from `FREE` or just created
        // it.
        unsafe { *slot.comm.get() = Some(comm) };
        slot.refs.store(HANDLE, Release);
        Self(Some(slot))
    }

    pub(crate) fn is_null(self) -> bool {
        self.0.is_none()
    }

    #[inline]
    fn slot(self) -> Result<&'static HandleSlot> {
        let slot = non_null("comm", self.0)?;
        if slot.magic == MAGIC {
            Ok(slot)
        } else {
            Err(ApiError::argument("comm is not a communicator"))
        }
    }

    #[inline]
    pub(crate) fn get(self) -> Result<CommRef> {
        let slot = self.slot()?;
        let add_ref = |refs| (refs & HANDLE != 0).then_some(refs + COMM_REF);
        slot.refs
            .fetch_update(Acquire, Relaxed, add_ref)
            .map(|_| CommRef(slot))
            .map_err(|_| freed())
    }

    /// Invalidates the handle, and returns its communicator.
    pub(crate) fn retire(self) -> Result<Arc<Comm>> {
        let comm_ref = self.get()?;
        let was_live = comm_ref.0.refs.fetch_and(!HANDLE, AcqRel) & HANDLE != 0;
        was_live.then(|| comm_ref.clone()).ok_or_else(freed)
    }
}

fn freed() -> ApiError {
    ApiError::argument("comm was destroyed or aborted")
}
