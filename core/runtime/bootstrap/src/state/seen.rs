//! Remembers which of a rank's announcements have been seen, after their contents are forgotten.

use std::collections::BTreeSet;

/// A gap stays open until this many later numbers are seen. Gaps arise where a new connection
/// brings a rank's latest announcements first. They never close where another rank's announcement
/// came first on its channel.
const OUT_OF_ORDER: usize = 4096;

/// A set of numbers from 1, which mostly come in order.
#[derive(Default)]
pub(super) struct SeenNumbers {
    all_up_to: u64,
    later: BTreeSet<u64>,
}

impl SeenNumbers {
    /// Adds a number, and says whether it is new.
    pub(super) fn insert(&mut self, number: u64) -> bool {
        let is_new = number > self.all_up_to && self.later.insert(number);
        while let Some(&first) = self.later.first()
            && (first - 1 == self.all_up_to || self.later.len() > OUT_OF_ORDER)
        {
            self.later.pop_first();
            self.all_up_to = first;
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_number_is_new_once_in_any_order_and_a_gap_takes_bounded_room() {
        let mut seen = SeenNumbers::default();
        assert!((1700..=2000).rev().chain(1..1700).all(|number| seen.insert(number)));
        assert!((1..=2000).all(|number| !seen.insert(number)) && seen.later.is_empty());
        assert!((2002..20_000).all(|number| seen.insert(number)) && seen.later.is_empty());
    }
}
