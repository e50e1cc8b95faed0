//! Chooses between ordinary and non-temporal copies for a link that carries data one way, by timing
//! both.
//!
//! The peer has just read the slice that the sender fills. Taking its cache lines back is cheap
//! within a die and several times slower between dies, and a scheduler or a hypervisor may move
//! either rank at any time.

use crate::{
    RawBuf,
    cpu::{self, NonTemporal},
};

/// One copy in this many uses the other method, to keep its estimate current. The number is prime,
/// so that in a repeated call the trial does not always fall on the same slice.
const TRIAL_EVERY: u32 = 127;

#[derive(Default)]
pub(super) struct CopyTuner {
    /// Ticks for a KiB, with ordinary and with non-temporal stores.
    cached: u64,
    non_temporal: u64,
    copies: u32,
}

impl CopyTuner {
    /// # Safety
    /// As for [`RawBuf::copy_from`], and the two may not overlap.
    #[inline(never)]
    pub(super) unsafe fn copy(&mut self, target: RawBuf, source: RawBuf) {
        let is_non_temporal = self.next_is_non_temporal();
        let start = cpu::ticks();
        // SAFETY: the caller promises that both are valid, and the copy is complete when this
        // returns.
        unsafe { target.copy_with(source, is_non_temporal.then(|| NonTemporal).as_ref()) };
        let ticks = cpu::ticks().wrapping_sub(start);
        self.record(is_non_temporal, ticks / (source.size() as u64 >> 10).max(1));
    }

    fn next_is_non_temporal(&mut self) -> bool {
        self.copies = self.copies.wrapping_add(1);
        // Non-temporal stores must win clearly, since they also make the reader fetch from memory.
        let wins = 4 * self.cached > 7 * self.non_temporal;
        wins != self.copies.is_multiple_of(TRIAL_EVERY)
    }

    /// An estimate rises slowly, so that an interrupt or a page fault does not change the choice.
    fn record(&mut self, is_non_temporal: bool, ticks: u64) {
        let estimate = if is_non_temporal { &mut self.non_temporal } else { &mut self.cached };
        *estimate = ticks.clamp(*estimate / 2, *estimate + *estimate / 8 + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ticks for a KiB, through the cache and past it.
    const ONE_DIE: [u64; 2] = [110, 90];
    const TWO_DIES: [u64; 2] = [430, 80];

    /// How many of the `copies` go past the cache.
    fn non_temporal(tuner: &mut CopyTuner, ticks: [u64; 2], copies: u32) -> u32 {
        let copy = |_: &u32| {
            let is_non_temporal = tuner.next_is_non_temporal();
            tuner.record(is_non_temporal, ticks[usize::from(is_non_temporal)]);
            is_non_temporal
        };
        (0..copies).filter(copy).count() as u32
    }

    #[test]
    fn the_choice_follows_the_ranks_as_they_move() {
        let mut tuner = CopyTuner::default();
        let copies = 10 * TRIAL_EVERY;
        for (ticks, expected) in [(ONE_DIE, 10), (TWO_DIES, copies - 10)].repeat(2) {
            non_temporal(&mut tuner, ticks, 3 * TRIAL_EVERY);
            assert_eq!(non_temporal(&mut tuner, ticks, copies), expected, "{ticks:?}");
        }
    }

    #[test]
    fn one_outlier_does_not_change_the_choice() {
        for (ticks, expected) in [(ONE_DIE, 1), (TWO_DIES, TRIAL_EVERY - 1)] {
            let mut tuner = CopyTuner::default();
            non_temporal(&mut tuner, ticks, 3 * TRIAL_EVERY);
            non_temporal(&mut tuner, [u64::MAX; 2], 1);
            assert_eq!(non_temporal(&mut tuner, ticks, TRIAL_EVERY), expected, "{ticks:?}");
        }
    }
}
