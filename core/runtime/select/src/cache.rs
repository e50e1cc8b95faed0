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

struct CacheEntry<T> {
    /// The call, without its counts, which are in `counts`.
    call: Call<'static>,
    label: Label,
    counts: [Box<[usize]>; 2],
    last_used: u64,
    /// The weight of the value, plus one for each count.
    weight: usize,
    value: T,
}

impl<T: CachedPlan> CacheEntry<T> {
    #[inline]
    fn is_for(&self, call: &Call<'_>, label: Label) -> bool {
        packed_kind(&self.call) == packed_kind(call)
            && self.label == label
            && (self.call.element_size, self.call.in_place) == (call.element_size, call.in_place)
            && if call.collective.is_uneven() {
                self.has_counts_of(call)
            } else {
                self.call.count == call.count
            }
    }

    #[inline(never)]
    fn has_counts_of(&self, call: &Call<'_>) -> bool {
        self.value.takes_any_counts()
            || self.call.count == call.count
                && *self.counts[0] == *call.input_counts()
                && *self.counts[1] == *call.output_counts()
    }
}

/// It leaves out the count of an uneven call, since one value may serve all counts.
#[inline]
fn hash_of(call: &Call<'_>) -> u64 {
    packed_kind(call).rotate_left(32)
        ^ if call.collective.is_uneven() { 0 } else { call.count as u64 }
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
        if self.find(call, label).is_none() {
            self.current = self.insert(call, label, make()?);
            self.note_use();
        }
        Ok(&mut self.entries[self.current].value)
    }

    /// Makes the value for `call` current and returns it, if the cache has it.
    #[inline]
    pub fn find(&mut self, call: &Call<'_>, label: Label) -> Option<&mut T> {
        if !self.entries.get(self.current)?.is_for(call, label) {
            self.search(call, label)?;
        }
        Some(&mut self.entries[self.current].value)
    }

    #[inline(never)]
    fn search(&mut self, call: &Call<'_>, label: Label) -> Option<()> {
        let hash = hash_of(call);
        let matches =
            |&index: &usize| self.hashes[index] == hash && self.entries[index].is_for(call, label);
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
    fn insert(&mut self, call: &Call<'_>, label: Label, value: T) -> usize {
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
        self.hashes.push(hash_of(call));
        let call = call.with_counts(&[], &[]);
        self.entries.push(CacheEntry { call, label, counts, last_used: 0, weight, value });
        self.entries.len() - 1
    }
}
