//! Memory that is known to stay allocated, so that networks may cache its registration.
//!
//! A *lasting* range is stable for as long as its owner says. A *call's* range is a buffer of a
//! call that is under way. Afterwards the program may free it, and reuse its address, without oxccl
//! knowing. Any other memory is registered for one message at a time.

use std::{
    collections::BTreeMap,
    num::NonZeroU64,
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use oxccl_abi::{BUFFERED_BYTES, DmaBuf};
use oxccl_os::{PerProcess, lock};

use crate::RawBuf;

/// How many ranges that start before a buffer are searched for one that contains it. It bounds the
/// search for memory that is in no range.
const MAX_SEARCH: usize = 16;

/// A range's first address, and a number that no other range has had.
pub(crate) type StableRangeId = (usize, NonZeroU64);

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
    pub(crate) is_of_call: bool,
}

impl RangeInfo {
    fn new(addresses: Range<usize>, dma_buf: Option<DmaBuf>, is_of_call: bool) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let number = NonZeroU64::MIN.saturating_add(COUNT.fetch_add(1, Relaxed));
        Self { id: (addresses.start, number), addresses, dma_buf, is_of_call }
    }

    pub(crate) fn covers(&self, addresses: &Range<usize>) -> bool {
        self.addresses.start <= addresses.start && addresses.end <= self.addresses.end
    }
}

struct Entry {
    info: RangeInfo,
    /// The caches to tell when the range ends.
    caches: Vec<Weak<dyn RegistrationCache>>,
    /// Calls that have the very same buffer share its range.
    owners: usize,
}

impl Entry {
    fn new(info: RangeInfo) -> Self {
        Self { info, caches: Vec::new(), owners: 1 }
    }
}

#[derive(Default)]
struct StableRanges {
    lasting: BTreeMap<StableRangeId, Entry>,
    of_calls: Vec<Entry>,
}

impl StableRanges {
    fn find(&mut self, addresses: &Range<usize>) -> Option<&mut Entry> {
        let covers = |entry: &&mut Entry| entry.info.covers(addresses);
        let nearest =
            self.lasting.range_mut(..=(addresses.start, NonZeroU64::MAX)).rev().take(MAX_SEARCH);
        nearest.map(|(_, entry)| entry).find(covers).or_else(|| {
            // Bytes that lie in the unequal buffers of two calls may be posted for either, and the
            // other call may end first. So neither range is sure to last.
            let mut covering = self.of_calls.iter_mut().filter(covers);
            covering.next().filter(|_| covering.next().is_none())
        })
    }

    /// Removes one owner of a range. Returns the range if that owner was its last.
    fn leave(&mut self, id: StableRangeId) -> Option<Entry> {
        let Some(position) = self.of_calls.iter().position(|entry| entry.info.id == id) else {
            return self.lasting.remove(&id);
        };
        self.of_calls[position].owners -= 1;
        (self.of_calls[position].owners == 0).then(|| self.of_calls.swap_remove(position))
    }
}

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
        let info = RangeInfo::new(start..start.saturating_add(size), dma_buf, false);
        let id = info.id;
        stable_ranges().lasting.insert(id, Entry::new(info));
        Self { id }
    }

    /// Declares a buffer of a call as stable, so that a network registers it once, and not for each
    /// message. A buffer that is too small to be posted gets no range.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn of_call(buffer: RawBuf) -> Option<Self> {
        if buffer.size() <= BUFFERED_BYTES {
            return None;
        }
        let start = buffer.start().expose_provenance();
        let addresses = start..start + buffer.size();
        let of_calls = &mut stable_ranges().of_calls;
        if let Some(same) = of_calls.iter_mut().find(|entry| entry.info.addresses == addresses) {
            same.owners += 1;
            return Some(Self { id: same.info.id });
        }
        let entry = of_calls.push_mut(Entry::new(RangeInfo::new(addresses, None, true)));
        Some(Self { id: entry.info.id })
    }
}

impl Drop for StableRange {
    fn drop(&mut self) {
        let ended = stable_ranges().leave(self.id);
        let caches = ended.iter().flat_map(|entry| &entry.caches).filter_map(Weak::upgrade);
        caches.for_each(|cache| cache.release(self.id));
    }
}

/// Finds a range that covers `addresses`, and arranges for `cache` to be told when it ends.
pub(crate) fn find_and_subscribe(
    addresses: &Range<usize>,
    cache: &Arc<impl RegistrationCache + 'static>,
) -> Option<RangeInfo> {
    let mut stable_ranges = stable_ranges();
    let Entry { info, caches, .. } = stable_ranges.find(addresses)?;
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
    fn calls_share_a_range_only_if_they_have_the_same_buffer() {
        let memory = vec![0_u8; 30_000];
        let cache = Arc::new(Idle);
        // SAFETY: the memory outlasts the ranges.
        let declare = |len| unsafe { StableRange::of_call(memory[..len].into()) }.unwrap();
        let len_found_at = |offset: usize| {
            let address = memory.as_ptr().addr() + offset;
            find_and_subscribe(&(address..address + 8), &cache).map(|info| info.addresses.len())
        };
        let [first, same, shorter] = [30_000, 30_000, 10_000].map(declare);
        assert_eq!([0, 20_000].map(len_found_at), [None, Some(30_000)]);
        drop(first);
        assert_eq!([0, 20_000].map(len_found_at), [None, Some(30_000)]);
        drop(same);
        assert_eq!([0, 20_000].map(len_found_at), [Some(10_000), None]);
        drop(shorter);
        assert_eq!(len_found_at(0), None);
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
