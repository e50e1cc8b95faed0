//! A rank's latest calls, which another thread can read while the rank makes more.

use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
        fence,
    },
};

use oxccl_os::lock;
use oxccl_select::CallDescription;
use serde::{Deserialize, Serialize};

use crate::Transfer;

/// More than the calls by which a rank that only sends can run ahead of its peer.
const RUNS_KEPT: usize = 1024;
/// The runs that an idle communicator keeps.
const FEW_RUNS: usize = 16;
const TRANSFERS_KEPT: usize = 8;

/// A placeholder for a device's calls that began and ended between two polls.
const UNSEEN: CallDescription = CallDescription([u64::MAX; 4]);

#[derive(Debug, Default)]
struct RingEntry {
    /// The entry's position among all that were pushed, from 1, or 0 while it is being written.
    position: AtomicU64,
    words: [AtomicU64; 5],
}

/// The latest entries, a power of two of them, each protected as in a seqlock. One thread at a time
/// pushes.
#[derive(Debug)]
struct SeqlockRing {
    pushed: AtomicU64,
    entries: Box<[RingEntry]>,
}

impl SeqlockRing {
    fn new(len: usize) -> Self {
        debug_assert!(len.is_power_of_two());
        Self {
            pushed: AtomicU64::new(0),
            entries: (0..len).map(|_| RingEntry::default()).collect(),
        }
    }

    #[inline]
    fn entry(&self, position: u64) -> &RingEntry {
        &self.entries[position as usize & (self.entries.len() - 1)]
    }

    #[inline]
    fn push(&self, words: [u64; 5]) {
        let position = self.pushed.load(Relaxed) + 1;
        let entry = self.entry(position);

        // Mark the entry as invalid before its words change, and as valid only after they have.
        entry.position.store(0, Relaxed);
        fence(Release);
        entry.words.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        entry.position.store(position, Release);
        self.pushed.store(position, Release);
    }

    fn newest_first(&self) -> impl Iterator<Item = [u64; 5]> {
        (1..=self.pushed.load(Acquire)).rev().map_while(|position| {
            let entry = self.entry(position);

            // The words are intact only if the position is the same before and after they are read.
            let before = entry.position.load(Acquire);
            let words = entry.words.each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            (before == position && entry.position.load(Relaxed) == position).then_some(words)
        })
    }
}

/// A communicator's latest calls. Collectives are numbered from 1, and a run of identical
/// collectives takes one entry.
#[derive(Debug)]
pub(crate) struct History {
    latest: AtomicU64,
    finished: AtomicU64,
    /// Only readers, and a [`HistoryWriter`] that changes the ring's size, take the lock.
    runs: Mutex<Arc<SeqlockRing>>,
    transfers: SeqlockRing,
}

impl Default for History {
    fn default() -> Self {
        Self {
            latest: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            runs: Mutex::new(Arc::new(SeqlockRing::new(FEW_RUNS))),
            transfers: SeqlockRing::new(TRANSFERS_KEPT),
        }
    }
}

/// Writes the collectives of one [`History`], which each of its methods must be given.
pub(crate) struct HistoryWriter {
    runs: Arc<SeqlockRing>,
    /// The hash of the latest call's description.
    hash: u64,
}

/// The end of a history: the number of its last call, and its runs, newest first, each with the
/// number of its first call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RecentCalls {
    pub(crate) latest: u64,
    runs: Vec<(u64, CallDescription)>,
}

impl RecentCalls {
    pub(crate) fn get(&self, sequence: u64) -> Option<CallDescription> {
        find(self.latest, self.runs.iter().copied(), sequence)
    }
}

fn find(
    latest: u64,
    mut runs: impl Iterator<Item = (u64, CallDescription)>,
    sequence: u64,
) -> Option<CallDescription> {
    runs.find(|run| (run.0..=latest).contains(&sequence))
        .map(|run| run.1)
        .filter(|&call| call != UNSEEN)
}

impl HistoryWriter {
    pub(crate) fn new(history: &History) -> Self {
        Self { runs: history.ring().clone(), hash: 0 }
    }

    /// Records that a collective has begun. `hash` is that of the description. Returns
    /// whether the history took more memory.
    #[inline]
    pub(crate) fn record(
        &mut self,
        history: &History,
        sequence: u64,
        description: &CallDescription,
        hash: u64,
    ) -> bool {
        let mut must_grow = false;
        if self.hash != hash {
            must_grow = self.runs.entries.len() == FEW_RUNS
                && self.runs.pushed.load(Relaxed) == FEW_RUNS as u64;
            if must_grow {
                self.resize(history, RUNS_KEPT);
            }
            let [names, size, count, counts] = description.0;
            self.runs.push([sequence, names, size, count, counts]);
            self.hash = hash;
        }
        history.latest.store(sequence, Release);
        must_grow
    }

    /// As [`Self::record`], where the calls since the last one may have been missed.
    pub(crate) fn record_seen(&mut self, history: &History, sequence: u64, call: &CallDescription) {
        if sequence > history.latest() + 1 {
            self.record(history, history.latest() + 1, &UNSEEN, UNSEEN.hash());
        }
        self.record(history, sequence, call, call.hash());
    }

    /// The memory that [`Self::trim`] would free.
    pub(crate) fn spare_bytes(&self) -> usize {
        (self.runs.entries.len() - FEW_RUNS) * size_of::<RingEntry>()
    }

    /// Forgets all but the last few runs.
    pub(crate) fn trim(&mut self, history: &History) {
        if self.spare_bytes() > 0 {
            self.resize(history, FEW_RUNS);
        }
    }

    /// Moves the last few runs to a new ring of `len` entries.
    #[cold]
    fn resize(&mut self, history: &History, len: usize) {
        let kept = Vec::from_iter(self.runs.newest_first().take(FEW_RUNS));
        self.runs = Arc::new(SeqlockRing::new(len));
        kept.into_iter().rev().for_each(|run| self.runs.push(run));
        *history.ring() = self.runs.clone();
    }
}

impl History {
    /// How many calls of any kind have begun.
    pub(crate) fn calls(&self) -> u64 {
        self.latest() + self.transfers.pushed.load(Relaxed)
    }

    #[inline]
    pub(crate) fn finish(&self, sequence: u64) {
        self.finished.store(sequence, Relaxed);
    }

    #[inline]
    pub(crate) fn record_transfer(&self, transfer: &Transfer) {
        let Transfer { sends, peer, tag, buffer, .. } = *transfer;
        let after = self.latest.load(Relaxed);
        self.transfers.push([after, sends.into(), peer as u64, tag, buffer.size() as u64]);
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
    pub(crate) fn get(&self, sequence: u64) -> Option<CallDescription> {
        find(self.latest(), self.runs().into_iter(), sequence)
    }

    /// The runs, newest first, each with the number of its first call.
    fn runs(&self) -> Vec<(u64, CallDescription)> {
        let ring = self.ring().clone();
        ring.newest_first().map(|[first, words @ ..]| (first, CallDescription(words))).collect()
    }

    fn ring(&self) -> MutexGuard<'_, Arc<SeqlockRing>> {
        lock(&self.runs)
    }

    /// The calls that a peer may yet find to differ from its own: those since the last in which
    /// this rank heard from all.
    pub(crate) fn unconfirmed(&self) -> RecentCalls {
        let latest = self.latest();
        let mut runs = Vec::new();
        for run in self.runs() {
            runs.push(run);
            let collective = run.1.collective();
            if !collective.is_rooted() && !collective.is_scan() {
                break;
            }
        }
        RecentCalls { latest, runs }
    }

    /// The last few calls of every kind, oldest first. `peer` maps each peer's rank to the rank
    /// that is shown.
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

    fn describe(collective: Collective, count: u64) -> CallDescription {
        CallDescription::of(&Call::new(collective, DataType::U8, count as usize))
    }

    fn history_of(calls: impl IntoIterator<Item = CallDescription>) -> History {
        let history = History::default();
        let mut writer = HistoryWriter::new(&history);
        for (number, call) in (1..).zip(calls) {
            writer.record(&history, number, &call, call.hash());
        }
        history
    }

    #[test]
    fn runs_of_identical_calls_are_kept_until_newer_ones_replace_them() {
        let call = |number: u64| describe(Collective::BROADCAST, number.div_ceil(3));
        let history = history_of((1..=6000).map(call));
        let last = 6000;
        let oldest = last + 1 - 3 * RUNS_KEPT as u64;
        for number in [0, 1, oldest - 1, oldest, oldest + 1, oldest + 3, last - 3, last, last + 1] {
            let expected = (oldest..=last).contains(&number).then(|| call(number));
            assert_eq!(history.get(number), expected, "call {number}");
        }
    }

    #[test]
    fn a_trimmed_history_keeps_its_last_runs_and_grows_again() {
        let call = |number: u64| describe(Collective::BROADCAST, number);
        let history = History::default();
        let mut writer = HistoryWriter::new(&history);
        for number in 1..=200 {
            writer.record(&history, number, &call(number), call(number).hash());
            if number == 100 {
                writer.trim(&history);
                assert_eq!(writer.spare_bytes(), 0);
            }
        }
        let expected = [None, Some(call(85)), Some(call(200))];
        assert_eq!([84, 85, 200].map(|number| history.get(number)), expected);
    }

    #[test]
    fn calls_that_were_missed_are_not_taken_for_those_around_them() {
        let history = History::default();
        let call = describe(Collective::BROADCAST, 1);
        let mut writer = HistoryWriter::new(&history);
        [1, 2, 5].into_iter().for_each(|number| writer.record_seen(&history, number, &call));
        let expected = [Some(call), Some(call), None, None, Some(call)];
        assert_eq!([1, 2, 3, 4, 5].map(|number| history.get(number)), expected);
    }

    #[test]
    fn calls_before_the_last_without_a_root_are_confirmed() {
        let [all, rooted] = [Collective::ALL_REDUCE, Collective::BROADCAST].map(|c| describe(c, 1));
        let recent = history_of([rooted, all, rooted, rooted]).unconfirmed();
        let expected = [None, Some(all), Some(rooted), Some(rooted), None];
        assert_eq!([1, 2, 3, 4, 5].map(|number| recent.get(number)), expected);
    }

    #[test]
    fn a_scan_confirms_no_earlier_call() {
        let calls = [Collective::BROADCAST, Collective::SCAN, Collective::EXSCAN];
        let calls = calls.map(|collective| describe(collective, 1));
        let recent = history_of(calls).unconfirmed();
        assert_eq!([1, 2, 3].map(|number| recent.get(number)), calls.map(Some));
    }
}
