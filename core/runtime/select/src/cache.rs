//! Caches an executor's prepared plans, so that a repeated call is not planned again.

use oxccl_abi::Call;

use crate::{Label, description::packed_kind};

/// The most calls in a cache.
const MAX_ENTRIES: usize = 256;

/// A plan in the form in which an executor runs it.
pub trait CachedPlan {
    /// The most total weight in a cache.
    const MAX_WEIGHT: usize;

    /// The memory cost of this plan, in units that the executor chooses.
    fn weight(&self) -> usize;

    /// Whether the plan also serves calls that differ from its own only in their uneven counts.
    fn takes_any_counts(&self) -> bool {
        false
    }
}

/// What a cache compares of a call, besides its sizes. It is two words, so that a caller can pass
/// it in registers: a word that is read back from bytes that were just stored stalls the processor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CallKey {
    kind: u64,
    label: u64,
}

impl CallKey {
    /// The key of `call` with `label`.
    #[inline(always)]
    pub fn new(call: &Call<'_>, label: Label) -> Self {
        Self { kind: packed_kind(call) | u64::from(call.in_place) << 24, label: label.to_bits() }
    }

    /// It leaves out the count of an uneven call, since one value may serve all counts.
    #[inline]
    fn hash_with_count(self, call: &Call<'_>) -> u64 {
        self.kind.rotate_left(32) ^ if call.collective.is_uneven() { 0 } else { call.count as u64 }
    }
}

struct CacheEntry<T> {
    key: CallKey,
    element_size: usize,
    count: usize,
    counts: [Box<[usize]>; 2],
    last_used: u64,
    /// The weight of the value, plus one for each count.
    weight: usize,
    value: T,
}

impl<T: CachedPlan> CacheEntry<T> {
    #[inline(always)]
    fn is_for(&self, key: CallKey, call: &Call<'_>) -> bool {
        self.key == key
            && self.element_size == call.element_size
            && if call.collective.is_uneven() {
                self.has_counts_of(call)
            } else {
                self.count == call.count
            }
    }

    #[inline(never)]
    fn has_counts_of(&self, call: &Call<'_>) -> bool {
        self.value.takes_any_counts()
            || self.count == call.count
                && *self.counts[0] == *call.input_counts()
                && *self.counts[1] == *call.output_counts()
    }
}

/// A least-recently-used cache with one value per call.
pub struct PlanCache<T> {
    /// A hash of each entry's call, to speed up the search.
    hashes: Vec<u64>,
    entries: Vec<CacheEntry<T>>,
    /// The index of the latest call's entry.
    current: usize,
    clock: u64,
}

impl<T> Default for PlanCache<T> {
    fn default() -> Self {
        Self { hashes: Vec::new(), entries: Vec::new(), current: 0, clock: 0 }
    }
}

impl<T: CachedPlan> PlanCache<T> {
    /// The value for the latest call, if there was one.
    #[inline]
    pub fn current(&self) -> Option<&T> {
        self.entries.get(self.current).map(|entry| &entry.value)
    }

    /// Estimates the cache's size, if a unit of weight is `unit_bytes`.
    pub fn bytes(&self, unit_bytes: usize) -> usize {
        self.entries.capacity() * size_of::<CacheEntry<T>>() + self.weight() * unit_bytes
    }

    fn weight(&self) -> usize {
        self.entries.iter().map(|entry| entry.weight).sum()
    }

    /// Makes the value for `call` current and returns it. On a miss, `make` builds the value. An
    /// error leaves the cache unchanged.
    #[inline]
    pub fn select<E>(
        &mut self,
        call: &Call<'_>,
        label: Label,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<&mut T, E> {
        let key = CallKey::new(call, label);
        if self.find(key, call).is_none() {
            self.current = self.insert(key, call, make()?);
            self.note_use();
        }
        Ok(&mut self.entries[self.current].value)
    }

    /// Makes the value for `call`, which has `key`, current and returns it, if the cache has it.
    #[inline(always)]
    pub fn find(&mut self, key: CallKey, call: &Call<'_>) -> Option<&mut T> {
        if !self.entries.get(self.current)?.is_for(key, call) {
            self.search(key, call)?;
        }
        Some(&mut self.entries[self.current].value)
    }

    #[inline(never)]
    fn search(&mut self, key: CallKey, call: &Call<'_>) -> Option<()> {
        let hash = key.hash_with_count(call);
        let matches =
            |&index: &usize| self.hashes[index] == hash && self.entries[index].is_for(key, call);
        self.current = (0..self.hashes.len()).find(matches)?;
        self.note_use();
        Some(())
    }

    #[inline]
    fn note_use(&mut self) {
        self.clock += 1;
        self.entries[self.current].last_used = self.clock;
    }

    /// Adds an entry, even if it alone exceeds the weight limit, and returns its index.
    #[cold]
    fn insert(&mut self, key: CallKey, call: &Call<'_>, value: T) -> usize {
        let counts: [Box<[usize]>; 2] = [call.input_counts().into(), call.output_counts().into()];
        let weight = value.weight() + counts[0].len() + counts[1].len();
        let mut total = self.weight() + weight;
        while (total > T::MAX_WEIGHT || self.entries.len() >= MAX_ENTRIES)
            && let Some(oldest) = (0..self.entries.len()).min_by_key(|&i| self.entries[i].last_used)
        {
            self.hashes.swap_remove(oldest);
            total -= self.entries.swap_remove(oldest).weight;
        }
        // Most communicators make few kinds of call, so allocate no spare room for the first.
        self.entries.reserve_exact(usize::from(self.entries.is_empty()));
        self.hashes.push(key.hash_with_count(call));
        let Call { element_size, count, .. } = *call;
        self.entries.push(CacheEntry {
            key,
            element_size,
            count,
            counts,
            last_used: 0,
            weight,
            value,
        });
        self.entries.len() - 1
    }
}
