//! Chooses how a link that carries data one way fills its slices, by timing both ways.
//!
//! The peer has just read the slice. Taking its lines back is cheap within a die and several times
//! dearer between dies, and a scheduler or a hypervisor may move either rank at any time.

use crate::{
    RawBuf,
    cpu::{self, Uncached},
};

/// One copy in this many goes the other way, to keep its figure current. It is prime, so that in a
/// repeated call the trial does not always fall on the same slice.
const TRIAL_EVERY: u32 = 127;

#[derive(Default)]
pub(super) struct Pace {
    /// Ticks for a KiB, through the cache and past it.
    cached: u64,
    uncached: u64,
    copies: u32,
}

impl Pace {
    /// # Safety
    /// As for [`RawBuf::copy_from`], and the two may not overlap.
    #[inline(never)]
    pub(super) unsafe fn copy(&mut self, target: RawBuf, source: RawBuf) {
        let (is_uncached, start) = (self.next_is_uncached(), cpu::ticks());
        // SAFETY: the caller promises that both are valid, and the copy is complete when this returns.
        unsafe { target.copy_with(source, is_uncached.then(|| Uncached).as_ref()) };
        let ticks = cpu::ticks().wrapping_sub(start);
        self.record(is_uncached, ticks / (source.size() as u64 >> 10).max(1));
    }

    fn next_is_uncached(&mut self) -> bool {
        self.copies = self.copies.wrapping_add(1);
        // It must win clearly, since it also makes the reader fetch from memory.
        let wins = 4 * self.cached > 7 * self.uncached;
        wins != self.copies.is_multiple_of(TRIAL_EVERY)
    }

    /// A figure rises slowly, so that an interrupt or a page fault does not change the way.
    fn record(&mut self, is_uncached: bool, ticks: u64) {
        let figure = if is_uncached { &mut self.uncached } else { &mut self.cached };
        *figure = ticks.clamp(*figure / 2, *figure + *figure / 8 + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ticks for a KiB, through the cache and past it.
    const ONE_DIE: [u64; 2] = [110, 90];
    const TWO_DIES: [u64; 2] = [430, 80];

    /// How many of the `copies` go past the cache.
    fn uncached(pace: &mut Pace, ticks: [u64; 2], copies: u32) -> u32 {
        let copy = |_: &u32| {
            let is_uncached = pace.next_is_uncached();
            pace.record(is_uncached, ticks[usize::from(is_uncached)]);
            is_uncached
        };
        (0..copies).filter(copy).count() as u32
    }

    #[test]
    fn the_way_follows_the_ranks_as_they_move() {
        let (mut pace, copies) = (Pace::default(), 10 * TRIAL_EVERY);
        for (ticks, expected) in [(ONE_DIE, 10), (TWO_DIES, copies - 10)].repeat(2) {
            uncached(&mut pace, ticks, 3 * TRIAL_EVERY);
            assert_eq!(uncached(&mut pace, ticks, copies), expected, "{ticks:?}");
        }
    }

    #[test]
    fn one_wild_timing_does_not_change_the_way() {
        for (ticks, expected) in [(ONE_DIE, 1), (TWO_DIES, TRIAL_EVERY - 1)] {
            let mut pace = Pace::default();
            uncached(&mut pace, ticks, 3 * TRIAL_EVERY);
            uncached(&mut pace, [u64::MAX; 2], 1);
            assert_eq!(uncached(&mut pace, ticks, TRIAL_EVERY), expected, "{ticks:?}");
        }
    }
}
