//! Memory that is known to stay where it is, so that networks may keep it registered.
//!
//! Any other memory is registered for one message at a time, since it may be freed, and its
//! address reused, with nobody told.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use oxccl_abi::DmaBuf;
use oxccl_os::{PerProcess, lock};

/// How many leases that start before a buffer are tried for one that holds it. It bounds the
/// search for memory that has none.
const SEARCHED: usize = 16;

/// A lease's first address, and a number that no other lease has had.
pub(crate) type LeaseId = (usize, u64);

/// Something that keeps registrations.
pub(crate) trait Holder: Send + Sync {
    /// Ends its registration of a lease's memory, if it has one.
    fn release(&self, lease: LeaseId);
}

/// What a holder knows of a lease.
#[derive(Clone)]
pub(crate) struct Terms {
    pub(crate) id: LeaseId,
    pub(crate) addresses: Range<usize>,
    pub(crate) dma_buf: Option<DmaBuf>,
}

impl Terms {
    pub(crate) fn covers(&self, addresses: &Range<usize>) -> bool {
        self.addresses.start <= addresses.start && addresses.end <= self.addresses.end
    }
}

type Leases = BTreeMap<LeaseId, (Terms, Vec<Weak<dyn Holder>>)>;

fn leases() -> MutexGuard<'static, Leases> {
    // A forked child would never hear of the end of an inherited lease, whose registrations are
    // its parent's.
    static LEASES: PerProcess<Mutex<Leases>> = PerProcess::new();
    lock(LEASES.get())
}

/// Lets the networks of every engine in this process keep some memory registered. When it has been
/// dropped, none of them does.
#[derive(Debug)]
pub struct Lease {
    id: LeaseId,
}

impl Lease {
    /// A lease of `size` bytes. It may overlap others.
    ///
    /// # Safety
    /// The same memory must stay at those addresses until the lease is dropped, or for good if it
    /// is leaked.
    pub unsafe fn new(address: *const u8, size: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::in_dma_buf(address.expose_provenance(), size, None) }
    }

    /// # Safety
    /// As for [`Self::new`], and the dma-buf must stay open as long.
    pub(crate) unsafe fn in_dma_buf(start: usize, size: usize, dma_buf: Option<DmaBuf>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let id = (start, COUNT.fetch_add(1, Relaxed));
        let terms = Terms { id, addresses: start..start.saturating_add(size), dma_buf };
        leases().insert(id, (terms, Vec::new()));
        Self { id }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let ended = leases().remove(&self.id);
        let holders = ended.iter().flat_map(|lease| &lease.1).filter_map(Weak::upgrade);
        holders.for_each(|holder| holder.release(self.id));
    }
}

/// A lease that covers `addresses`, of whose end `holder` will be told.
pub(crate) fn hold(addresses: &Range<usize>, holder: &Arc<impl Holder + 'static>) -> Option<Terms> {
    let mut leases = leases();
    let mut nearest = leases.range_mut(..=(addresses.start, u64::MAX)).rev().take(SEARCHED);
    let (_, (terms, holders)) = nearest.find(|(_, (terms, _))| terms.covers(addresses))?;
    let holder = Arc::downgrade(holder) as Weak<dyn Holder>;
    holders.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&holder));
    holders.push(holder);
    Some(terms.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Idle;

    impl Holder for Idle {
        fn release(&self, _: LeaseId) {}
    }

    #[test]
    fn a_lease_of_another_process_keeps_nothing_registered() {
        let (memory, holder) = ([0_u8; 64], Arc::new(Idle));
        let addresses = memory.as_ptr().addr()..memory.as_ptr().addr() + memory.len();
        // SAFETY: the memory outlasts the lease.
        let _lease = unsafe { Lease::new(memory.as_ptr(), memory.len()) };
        assert!(hold(&addresses, &holder).is_some());

        // SAFETY: the child only allocates, which the C library allows, and ends without returning.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_held = hold(&addresses, &holder).is_some();
            // SAFETY: this runs none of the parent's exit handlers.
            unsafe { libc::_exit(is_held.into()) }
        }
        let mut status = -1;
        // SAFETY: `status` is valid for writing.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    }
}
