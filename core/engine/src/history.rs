//! A rank's last few calls, which another thread can read while the rank makes more.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
    fence,
};

use crate::description::Description;

const CALLS_KEPT: usize = 64;

#[derive(Debug, Default)]
struct Entry {
    /// The call's number, or 0 while the entry is being written.
    sequence: AtomicU64,
    words: [AtomicU64; 4],
}

/// Calls are numbered from 1. One thread at a time records them.
#[derive(Debug)]
pub(crate) struct History {
    latest: AtomicU64,
    entries: [Entry; CALLS_KEPT],
}

impl Default for History {
    fn default() -> Self {
        Self { latest: AtomicU64::new(0), entries: std::array::from_fn(|_| Entry::default()) }
    }
}

impl History {
    #[inline]
    pub(crate) fn record(&self, sequence: u64, description: &Description) {
        let entry = &self.entries[sequence as usize % CALLS_KEPT];
        entry.sequence.store(0, Relaxed);
        fence(Release);
        entry.words.iter().zip(description.0).for_each(|(word, value)| word.store(value, Relaxed));
        entry.sequence.store(sequence, Release);
        self.latest.store(sequence, Release);
    }

    /// The number of the last call that began, or 0.
    pub(crate) fn latest(&self) -> u64 {
        self.latest.load(Acquire)
    }

    /// That call, unless it has not begun or is forgotten.
    pub(crate) fn get(&self, sequence: u64) -> Option<Description> {
        let entry = &self.entries[sequence as usize % CALLS_KEPT];
        let before = entry.sequence.load(Acquire);
        let words = entry.words.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        let whole = sequence != 0 && before == sequence && entry.sequence.load(Relaxed) == sequence;
        whole.then_some(Description(words))
    }
}
