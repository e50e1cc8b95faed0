//! Memory that is known to stay allocated, so that networks may cache its registration.
//!
//! Any other memory is registered for one message at a time, since it may be freed, and its address
//! reused, without oxccl knowing.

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

/// How many ranges that start before a buffer are searched for one that contains it. It bounds the
/// search for memory that is in no range.
const MAX_SEARCH: usize = 16;

/// A range's first address, and a number that no other range has had.
pub(crate) type StableRangeId = (usize, u64);

/// Something that caches registrations.
pub(crate) trait RegistrationCache: Send + Sync {
    /// Ends the cache's registration of a range, if there is one.
    fn release(&self, stable_range: StableRangeId);
}

/// What a cache knows of a range.
#[derive(Clone)]
pub(crate) struct RangeInfo {
    pub(crate) id: StableRangeId,
    pub(crate) addresses: Range<usize>,
    pub(crate) dma_buf: Option<DmaBuf>,
}

impl RangeInfo {
    pub(crate) fn covers(&self, addresses: &Range<usize>) -> bool {
        self.addresses.start <= addresses.start && addresses.end <= self.addresses.end
    }
}

type StableRanges = BTreeMap<StableRangeId, (RangeInfo, Vec<Weak<dyn RegistrationCache>>)>;

fn stable_ranges() -> MutexGuard<'static, StableRanges> {
    // A forked child would never hear of the end of an inherited range, whose registrations are its
    // parent's.
    static STABLE_RANGES: PerProcess<Mutex<StableRanges>> = PerProcess::new();
    lock(STABLE_RANGES.get())
}

/// Lets the networks of every engine in this process keep some memory registered. Dropping it ends
/// all those registrations.
#[derive(Debug)]
pub struct StableRange {
    id: StableRangeId,
}

impl StableRange {
    /// Declares `size` bytes as stable. The range may overlap others.
    ///
    /// # Safety
    /// The same memory must stay at those addresses until the range is dropped, or for ever if it
    /// is leaked.
    pub unsafe fn new(address: *const u8, size: usize) -> Self {
        // SAFETY: the caller guarantees that the memory stays, and there is no dma-buf.
        unsafe { Self::in_dma_buf(address.expose_provenance(), size, None) }
    }

    /// # Safety
    /// As for [`Self::new`], and the dma-buf must stay open as long.
    pub(crate) unsafe fn in_dma_buf(start: usize, size: usize, dma_buf: Option<DmaBuf>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let id = (start, COUNT.fetch_add(1, Relaxed));
        let info = RangeInfo { id, addresses: start..start.saturating_add(size), dma_buf };
        stable_ranges().insert(id, (info, Vec::new()));
        Self { id }
    }
}

impl Drop for StableRange {
    fn drop(&mut self) {
        let ended = stable_ranges().remove(&self.id);
        let caches =
            ended.iter().flat_map(|stable_range| &stable_range.1).filter_map(Weak::upgrade);
        caches.for_each(|cache| cache.release(self.id));
    }
}

/// Finds a range that covers `addresses`, and arranges for `cache` to be told when it ends.
pub(crate) fn find_and_subscribe(
    addresses: &Range<usize>,
    cache: &Arc<impl RegistrationCache + 'static>,
) -> Option<RangeInfo> {
    let mut stable_ranges = stable_ranges();
    let mut nearest =
        stable_ranges.range_mut(..=(addresses.start, u64::MAX)).rev().take(MAX_SEARCH);
    let (_, (info, caches)) = nearest.find(|(_, (info, _))| info.covers(addresses))?;
    let cache = Arc::downgrade(cache) as Weak<dyn RegistrationCache>;
    caches.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&cache));
    caches.push(cache);
    Some(info.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Idle;

    impl RegistrationCache for Idle {
        fn release(&self, _: StableRangeId) {}
    }

    #[test]
    fn a_parents_range_keeps_nothing_registered_in_a_forked_child() {
        let memory = [0_u8; 64];
        let cache = Arc::new(Idle);
        let addresses = memory.as_ptr().addr()..memory.as_ptr().addr() + memory.len();
        // SAFETY: the memory outlasts the range.
        let _stable_range = unsafe { StableRange::new(memory.as_ptr(), memory.len()) };
        assert!(find_and_subscribe(&addresses, &cache).is_some());

        // SAFETY: the child only allocates, which the C library allows, and ends without returning.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_found = find_and_subscribe(&addresses, &cache).is_some();
            // SAFETY: this runs none of the parent's exit handlers.
            unsafe { libc::_exit(is_found.into()) }
        }
        let mut status = -1;
        // SAFETY: `status` is valid for writing.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    }
}
