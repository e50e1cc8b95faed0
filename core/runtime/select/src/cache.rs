//! Keeps what an executor made of the plans for its recent calls.

use oxccl_abi::Call;

use crate::description::packed_kind;

/// The most calls that a cache keeps.
const CALLS_KEPT: usize = 256;

/// A plan in the form in which an executor runs it.
pub trait Cached {
    /// The most weight that a cache keeps.
    const WEIGHT_KEPT: usize;

    /// What keeping it costs, in units of the executor's choice.
    fn weight(&self) -> usize;
}

struct Entry<T> {
    /// The call, with its counts held apart.
    call: Call<'static>,
    counts: [Box<[usize]>; 2],
    last_used: u64,
    /// That of the value, and one for each count.
    weight: usize,
    value: T,
}

impl<T> Entry<T> {
    #[inline]
    fn is_for(&self, call: &Call<'_>) -> bool {
        packed_kind(&self.call) == packed_kind(call)
            && (self.call.count, self.call.element_size) == (call.count, call.element_size)
            && self.call.in_place == call.in_place
            && (!call.collective.is_uneven()
                || *self.counts[0] == *call.input_counts()
                    && *self.counts[1] == *call.output_counts())
    }
}

/// A value for each recent call. When it is full, the least recently used ones go.
pub struct PlanCache<T> {
    /// A hash of each entry's call, to search by.
    hashes: Vec<u64>,
    entries: Vec<Entry<T>>,
    /// The entry of the latest call.
    current: usize,
    clock: u64,
}

impl<T> Default for PlanCache<T> {
    fn default() -> Self {
        Self { hashes: Vec::new(), entries: Vec::new(), current: 0, clock: 0 }
    }
}

impl<T: Cached> PlanCache<T> {
    /// The value for the latest call, if there was one.
    #[inline]
    pub fn current(&self) -> Option<&T> {
        self.entries.get(self.current).map(|entry| &entry.value)
    }

    /// About how much memory it takes, if a unit of weight takes `unit_bytes`.
    pub fn bytes(&self, unit_bytes: usize) -> usize {
        self.entries.capacity() * size_of::<Entry<T>>() + self.weight() * unit_bytes
    }

    fn weight(&self) -> usize {
        self.entries.iter().map(|entry| entry.weight).sum()
    }

    /// Makes the value for `call` the current one, and has `make` make it if it is not kept. After
    /// an error the cache is as it was.
    #[inline]
    pub fn select<E>(
        &mut self,
        call: &Call<'_>,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<&T, E> {
        if !self.entries.get(self.current).is_some_and(|entry| entry.is_for(call)) {
            self.search(call, make)?;
        }
        Ok(&self.entries[self.current].value)
    }

    #[inline(never)]
    fn search<E>(&mut self, call: &Call<'_>, make: impl FnOnce() -> Result<T, E>) -> Result<(), E> {
        let hash = packed_kind(call).rotate_left(32) ^ call.count as u64;
        let matches =
            |&index: &usize| self.hashes[index] == hash && self.entries[index].is_for(call);
        self.current = match (0..self.hashes.len()).find(matches) {
            Some(index) => index,
            None => self.insert(hash, call, make()?),
        };
        self.clock += 1;
        self.entries[self.current].last_used = self.clock;
        Ok(())
    }

    /// Adds an entry, even one that is over the limit by itself, and returns its position.
    #[cold]
    fn insert(&mut self, hash: u64, call: &Call<'_>, value: T) -> usize {
        let counts: [Box<[usize]>; 2] = [call.input_counts().into(), call.output_counts().into()];
        let weight = value.weight() + counts[0].len() + counts[1].len();
        let mut total = self.weight() + weight;
        while (total > T::WEIGHT_KEPT || self.entries.len() >= CALLS_KEPT)
            && let Some(oldest) = (0..self.entries.len()).min_by_key(|&i| self.entries[i].last_used)
        {
            self.hashes.swap_remove(oldest);
            total -= self.entries.swap_remove(oldest).weight;
        }
        // Most communicators make few kinds of call, so the first gets no spare room.
        self.entries.reserve_exact(usize::from(self.entries.is_empty()));
        self.hashes.push(hash);
        let call = call.with_counts(&[], &[]);
        self.entries.push(Entry { call, counts, last_used: 0, weight, value });
        self.entries.len() - 1
    }
}
