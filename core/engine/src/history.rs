//! A rank's latest calls, which another thread can read while the rank makes more.

use std::{
    collections::VecDeque,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
            fence,
        },
    },
};

use serde::{Deserialize, Serialize};

use crate::{Transfer, description::Description};

/// More than the calls by which a rank that only sends can run ahead of its peer.
const RUNS_KEPT: usize = 1024;
/// The runs that an idle communicator keeps.
const FEW_RUNS: usize = 16;
const TRANSFERS_KEPT: usize = 8;

/// Stands for calls that began and ended while nobody was looking.
const UNSEEN: Description = Description([u64::MAX; 4]);

#[derive(Debug, Default)]
struct Entry {
    /// Its position in the ring's life, from 1, or 0 while it is being written.
    position: AtomicU64,
    words: [AtomicU64; 5],
}

/// The latest `N` entries. One thread at a time pushes them.
#[derive(Debug)]
struct Ring<const N: usize> {
    pushed: AtomicU64,
    entries: [Entry; N],
}

impl<const N: usize> Default for Ring<N> {
    fn default() -> Self {
        Self { pushed: AtomicU64::new(0), entries: std::array::from_fn(|_| Entry::default()) }
    }
}

impl<const N: usize> Ring<N> {
    #[inline]
    fn push(&self, words: [u64; 5]) {
        let position = self.pushed.load(Relaxed) + 1;
        let entry = &self.entries[position as usize % N];
        entry.position.store(0, Relaxed);
        fence(Release);
        entry.words.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        entry.position.store(position, Release);
        self.pushed.store(position, Release);
    }

    fn newest_first(&self) -> impl Iterator<Item = [u64; 5]> {
        (1..=self.pushed.load(Acquire)).rev().map_while(|position| {
            let entry = &self.entries[position as usize % N];
            let before = entry.position.load(Acquire);
            let words = entry.words.each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            (before == position && entry.position.load(Relaxed) == position).then_some(words)
        })
    }
}

/// Collectives are numbered from 1. A run of like ones takes one entry.
#[derive(Debug, Default)]
pub(crate) struct History {
    latest: AtomicU64,
    finished: AtomicU64,
    signature: AtomicU64,
    /// Oldest first, each behind the number of its first call. A repeated call takes no lock.
    runs: Mutex<VecDeque<(u64, Description)>>,
    transfers: Ring<TRANSFERS_KEPT>,
}

/// The end of a history: the number of its last call, and its runs, newest first, each behind the
/// number of its first call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Extract {
    pub(crate) latest: u64,
    runs: Vec<(u64, Description)>,
}

impl Extract {
    pub(crate) fn get(&self, sequence: u64) -> Option<Description> {
        find(self.latest, self.runs.iter().copied(), sequence)
    }
}

fn find(
    latest: u64,
    mut runs: impl Iterator<Item = (u64, Description)>,
    sequence: u64,
) -> Option<Description> {
    runs.find(|run| (run.0..=latest).contains(&sequence))
        .map(|run| run.1)
        .filter(|&call| call != UNSEEN)
}

impl History {
    /// Notes that a collective has begun. Only like calls have the same `signature`. It says
    /// whether the history took more memory.
    #[inline]
    pub(crate) fn record(&self, sequence: u64, description: &Description, signature: u64) -> bool {
        let has_grown = self.signature.load(Relaxed) != signature
            && self.begin_run(sequence, description, signature);
        self.latest.store(sequence, Release);
        has_grown
    }

    #[inline(never)]
    fn begin_run(&self, sequence: u64, description: &Description, signature: u64) -> bool {
        self.signature.store(signature, Relaxed);
        let mut runs = self.runs();
        let len = runs.len();
        let must_grow = len == runs.capacity() && len < RUNS_KEPT;
        if must_grow {
            runs.reserve_exact(if len < FEW_RUNS { FEW_RUNS } else { RUNS_KEPT } - len);
        } else if len == RUNS_KEPT {
            runs.pop_front();
        }
        runs.push_back((sequence, *description));
        must_grow
    }

    /// The memory that [`Self::trim`] would free.
    pub(crate) fn spare_bytes(&self) -> usize {
        self.runs().capacity().saturating_sub(FEW_RUNS) * size_of::<(u64, Description)>()
    }

    /// Forgets all but the last few runs.
    pub(crate) fn trim(&self) {
        let mut runs = self.runs();
        let older = runs.len().saturating_sub(FEW_RUNS);
        runs.drain(..older);
        runs.shrink_to(FEW_RUNS);
    }

    /// How many calls of any kind have begun.
    pub(crate) fn calls(&self) -> u64 {
        self.latest() + self.transfers.pushed.load(Relaxed)
    }

    /// As [`Self::record`], where the calls since the last one may have been missed.
    pub(crate) fn record_seen(&self, sequence: u64, description: &Description) {
        if sequence > self.latest() + 1 {
            self.record(self.latest() + 1, &UNSEEN, UNSEEN.signature());
        }
        self.record(sequence, description, description.signature());
    }

    #[inline]
    pub(crate) fn finish(&self, sequence: u64) {
        self.finished.store(sequence, Relaxed);
    }

    #[inline]
    pub(crate) fn record_transfer(&self, transfer: &Transfer) {
        let Transfer { sends, peer, tag, bytes, .. } = *transfer;
        let after = self.latest.load(Relaxed);
        self.transfers.push([after, sends.into(), peer as u64, tag, bytes as u64]);
    }

    /// The number of the last collective that began, or 0.
    pub(crate) fn latest(&self) -> u64 {
        self.latest.load(Acquire)
    }

    /// The number of the last collective that is over, or 0.
    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    /// That collective, unless it has not begun or is forgotten.
    pub(crate) fn get(&self, sequence: u64) -> Option<Description> {
        find(self.latest(), self.runs().iter().rev().copied(), sequence)
    }

    fn runs(&self) -> MutexGuard<'_, VecDeque<(u64, Description)>> {
        self.runs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The calls that a peer may yet find to differ from its own: those since the last in which
    /// this rank heard from all.
    pub(crate) fn unconfirmed(&self) -> Extract {
        let (latest, mut runs) = (self.latest(), Vec::new());
        for &run in self.runs().iter().rev() {
            runs.push(run);
            if !run.1.collective().is_rooted() {
                break;
            }
        }
        Extract { latest, runs }
    }

    /// The last few calls of every kind, oldest first. A peer is named by what `peer` makes of it.
    pub(crate) fn recent(&self, peer: impl Fn(usize) -> usize) -> Vec<String> {
        let latest = self.latest();
        let numbers = latest.saturating_sub(TRANSFERS_KEPT as u64) + 1..=latest;
        let collective = |number| Some((number, self.get(number)?.numbered(number)));
        let transfer = |[after, sends, rank, tag, bytes]: [u64; 5]| {
            let (verb, side) = if sends == 1 { ("send", "to") } else { ("receive", "from") };
            (after, format!("{verb}({bytes} bytes, tag {tag}) {side} rank {}", peer(rank as usize)))
        };
        let transfers = Vec::from_iter(self.transfers.newest_first().map(transfer));
        let mut calls =
            Vec::from_iter(numbers.filter_map(collective).chain(transfers.into_iter().rev()));
        calls.sort_by_key(|call| call.0);
        let older = calls.len().saturating_sub(TRANSFERS_KEPT);
        calls.into_iter().skip(older).map(|call| call.1).collect()
    }
}

#[cfg(test)]
mod tests {
    use oxccl_abi::{Call, Collective, DataType};

    use super::*;

    fn describe(collective: Collective, count: u64) -> Description {
        Description::of(&Call::new(collective, DataType::U8, count as usize))
    }

    fn history_of(calls: impl IntoIterator<Item = Description>) -> History {
        let history = History::default();
        for (number, call) in (1..).zip(calls) {
            history.record(number, &call, call.signature());
        }
        history
    }

    #[test]
    fn runs_of_like_calls_are_kept_until_newer_ones_take_their_place() {
        let call = |number: u64| describe(Collective::BROADCAST, number.div_ceil(3));
        let (history, last) = (history_of((1..=6000).map(call)), 6000);
        let oldest = last + 1 - 3 * RUNS_KEPT as u64;
        for number in [0, 1, oldest - 1, oldest, oldest + 1, oldest + 3, last - 3, last, last + 1] {
            let expected = (oldest..=last).contains(&number).then(|| call(number));
            assert_eq!(history.get(number), expected, "call {number}");
        }
    }

    #[test]
    fn calls_that_were_missed_are_not_taken_for_those_around_them() {
        let (history, call) = (History::default(), describe(Collective::BROADCAST, 1));
        [1, 2, 5].into_iter().for_each(|number| history.record_seen(number, &call));
        let expected = [Some(call), Some(call), None, None, Some(call)];
        assert_eq!([1, 2, 3, 4, 5].map(|number| history.get(number)), expected);
    }

    #[test]
    fn calls_before_the_last_without_a_root_are_confirmed() {
        let [all, rooted] = [Collective::ALL_REDUCE, Collective::BROADCAST].map(|c| describe(c, 1));
        let extract = history_of([rooted, all, rooted, rooted]).unconfirmed();
        let expected = [None, Some(all), Some(rooted), Some(rooted), None];
        assert_eq!([1, 2, 3, 4, 5].map(|number| extract.get(number)), expected);
    }
}
