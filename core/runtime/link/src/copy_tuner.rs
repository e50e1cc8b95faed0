//! Chooses how to make a series of similar copies, by timing the methods against each other.
//!
//! The fastest method depends on the processor, on the buffers' alignment, and on which cache holds
//! their lines. A string copy is a quarter faster than vector moves on Zen 5, and can be several
//! times slower on Zen 3. Taking lines back from a reader is cheap within a die and slow between
//! dies, and a scheduler or a hypervisor may move either rank at any time.

use crate::{
    RawBuf,
    cpu::{self, NonTemporal},
};

/// Shorter copies always use vector moves, since a string copy takes a while to start.
pub(crate) const MIN_TUNED_BYTES: usize = 16 << 10;

/// The copies from a lost trial to the next trial. The number is prime, so that in a repeated call
/// the trial does not always fall on the same slice.
const TRIAL_EVERY: u8 = 127;

/// A method takes over once it has won this many trials in a row, so that an interrupt or a page
/// fault changes nothing.
const WINS_NEEDED: u8 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Method {
    #[default]
    Vector,
    String,
    NonTemporal,
}

impl Method {
    /// What a tick of this method costs. Non-temporal stores must win clearly, since they also make
    /// the reader fetch from memory.
    fn weight(self) -> u64 {
        if self == Self::NonTemporal { 7 } else { 4 }
    }

    /// # Safety
    /// As for [`CopyTuner::copy`].
    #[inline(always)]
    unsafe fn copy(self, target: RawBuf, source: RawBuf) {
        let len = source.size();
        // SAFETY: the caller guarantees both ranges, and each copy is complete when this returns.
        unsafe {
            match self {
                Self::Vector => target.copy_from(source),
                Self::String => cpu::string_copy(target.first(len).start(), source.start(), len),
                Self::NonTemporal => target.copy_with(source, Some(&NonTemporal)),
            }
        }
    }
}

/// A *trial* times one copy with the usual method, and the next copy with a challenger.
pub struct CopyTuner {
    may_bypass_cache: bool,
    usual: Method,
    challenger: Method,
    /// The challenger's wins in a row.
    wins: u8,
    /// The copies before the challenger's next.
    countdown: u8,
    /// The cost of a KiB in the copy before the challenger's.
    cost_to_beat: u64,
}

impl Default for CopyTuner {
    fn default() -> Self {
        Self {
            may_bypass_cache: false,
            usual: Method::Vector,
            challenger: Method::String,
            wins: 0,
            countdown: 1,
            cost_to_beat: 0,
        }
    }
}

impl CopyTuner {
    /// A tuner that also tries non-temporal stores, for targets that this core never reads.
    pub(crate) fn bypassing_cache() -> Self {
        Self { may_bypass_cache: true, ..Self::default() }
    }

    /// # Safety
    /// As for [`RawBuf::copy_from`], and the two may not overlap.
    #[inline(never)]
    pub(crate) unsafe fn copy(&mut self, target: RawBuf, source: RawBuf) {
        self.run(|method, is_timed| {
            let start = if is_timed { cpu::ticks() } else { 0 };
            // SAFETY: the caller's guarantee is the same.
            unsafe { method.copy(target, source) };
            let ticks = if is_timed { cpu::ticks().wrapping_sub(start) } else { 0 };
            ticks / (source.size() as u64 >> 10).max(1)
        });
    }

    /// Makes the next `copy`, which returns its ticks for a KiB if it is told to time itself.
    #[inline(always)]
    fn run(&mut self, copy: impl FnOnce(Method, bool) -> u64) {
        let method = if self.countdown == 0 { self.challenger } else { self.usual };
        let cost = copy(method, self.countdown <= 1).saturating_mul(method.weight());
        if self.countdown > 0 {
            self.cost_to_beat = cost;
            self.countdown -= 1;
            return;
        }

        // A challenger that wins is soon tried again, each time at another distance.
        let has_won = cost < self.cost_to_beat;
        self.wins += u8::from(has_won);
        if has_won && self.wins < WINS_NEEDED {
            self.countdown = self.wins;
            return;
        }
        if has_won {
            self.usual = self.challenger;
        }
        (self.wins, self.countdown) = (0, TRIAL_EVERY - 1);
        self.challenger = self.next_challenger();
    }

    fn next_challenger(&self) -> Method {
        let after = |method| match method {
            Method::Vector => Method::String,
            Method::String if self.may_bypass_cache => Method::NonTemporal,
            Method::String | Method::NonTemporal => Method::Vector,
        };
        let next = after(self.challenger);
        if next == self.usual { after(next) } else { next }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ticks for a KiB with each method, and the method that should be chosen.
    const CASES: [([u64; 3], Method); 3] = [
        ([110, 400, 90], Method::Vector),
        ([430, 400, 80], Method::NonTemporal),
        ([110, 100, 90], Method::String),
    ];
    const PERIOD: usize = TRIAL_EVERY as usize;

    /// How many of the `copies` use each method.
    fn uses(tuner: &mut CopyTuner, ticks: [u64; 3], copies: usize) -> [usize; 3] {
        let mut uses = [0; 3];
        for _ in 0..copies {
            tuner.run(|method, is_timed| {
                uses[method as usize] += 1;
                if is_timed { ticks[method as usize] } else { 0 }
            });
        }
        uses
    }

    #[test]
    fn the_choice_follows_the_ranks_as_they_move() {
        let mut tuner = CopyTuner::bypassing_cache();
        for (ticks, best) in CASES.into_iter().chain(CASES.into_iter().rev()) {
            uses(&mut tuner, ticks, 3 * PERIOD);
            let mut expected = [5; 3];
            expected[best as usize] = 10 * PERIOD - 10;
            assert_eq!(uses(&mut tuner, ticks, 10 * PERIOD), expected, "{ticks:?}");
        }
    }

    #[test]
    fn only_a_tuner_that_may_bypass_the_cache_tries_to() {
        let mut tuner = CopyTuner::default();
        assert_eq!(uses(&mut tuner, CASES[1].0, 10 * PERIOD)[Method::NonTemporal as usize], 0);
        assert_eq!(tuner.usual, Method::String);
    }

    #[test]
    fn one_slow_copy_does_not_change_the_choice() {
        for earlier in 0..2 * PERIOD {
            let mut tuner = CopyTuner::bypassing_cache();
            uses(&mut tuner, CASES[0].0, earlier);
            uses(&mut tuner, [u64::MAX; 3], 1);
            uses(&mut tuner, CASES[0].0, 20);
            assert_eq!(tuner.usual, Method::Vector, "after {earlier} copies");
        }
    }

    #[test]
    fn every_method_fills_exactly_its_range() {
        let source = Vec::from_iter((0..5000_u32).map(|it| (it % 251) as u8 + 1));
        for method in [Method::Vector, Method::String, Method::NonTemporal] {
            for (start, len) in (0..65).map(|start| (start, 4000 + 7 * start)) {
                let (mut target, mut expected) = ([0; 5000], [0; 5000]);
                expected[start..][..len].copy_from_slice(&source[3..][..len]);
                let room = RawBuf::new(target[start..].as_mut_ptr(), len + 1);
                // SAFETY: both ranges are inside their arrays.
                unsafe { method.copy(room, source[3..][..len].into()) };
                assert_eq!(target, expected, "{method:?}");
            }
        }
    }
}
