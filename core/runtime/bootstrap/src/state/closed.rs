//! Distinguishes a channel that this rank has closed from a channel that it has not opened yet.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

/// How many series are remembered. A message for a channel of a forgotten series is held, as if the
/// channel were yet to be opened.
const SERIES_KEPT: usize = 256;

/// For each series in which a channel was closed lately, the ids up to the last closed. A rank
/// reserves the channels of a series in order, so it will reserve none of these ids again.
#[derive(Default)]
pub(super) struct UsedIds(VecDeque<RangeInclusive<u64>>);

impl UsedIds {
    pub(super) fn insert(&mut self, series: u64, id: u64) {
        let position = self.0.iter().rposition(|used| *used.start() == series);
        let known = position.and_then(|position| self.0.remove(position));
        if self.0.len() == SERIES_KEPT {
            self.0.pop_front();
        }
        self.0.push_back(series..=known.map_or(id, |known| id.max(*known.end())));
    }

    pub(super) fn contains(&self, id: u64) -> bool {
        self.0.iter().any(|used| used.contains(&id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_takes_one_entry_and_the_least_recent_series_is_forgotten() {
        let mut used = UsedIds::default();
        (1000..9000).rev().for_each(|id| used.insert(1000, id));
        (1..SERIES_KEPT as u64).for_each(|series| used.insert(series, series));
        assert_eq!([999, 1000, 8999, 9000].map(|id| used.contains(id)), [false, true, true, false]);
        used.insert(1000, 9000);
        used.insert(500, 500);
        assert_eq!([1, 2, 500, 9000].map(|id| used.contains(id)), [false, true, true, true]);
    }
}
