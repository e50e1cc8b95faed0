//! A process's clock, and how far it is from rank 0's.

use std::{
    sync::LazyLock,
    time::{Instant, SystemTime},
};

/// How many answers from rank 0 make a first estimate.
const FIRST_SAMPLES: usize = 8;

/// Nanoseconds since 1970. It never goes back, and the processes of a host agree on it.
pub(super) fn now() -> i64 {
    static START: LazyLock<(SystemTime, Instant)> =
        LazyLock::new(|| (SystemTime::now(), Instant::now()));
    let (date, instant) = *START;
    let start = date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    (start + instant.elapsed()).as_nanos() as i64
}

/// What to add to this process's time to get rank 0's.
#[derive(Default)]
pub(super) struct Offset {
    nanoseconds: i64,
    samples: usize,
}

impl Offset {
    /// Takes in that rank 0's clock read `theirs` between `asked` and `answered` on this one. The
    /// estimate moves only if that disproves it. So it stays at exactly zero on rank 0's host, a
    /// slow answer does no harm, and it follows a drift.
    pub(super) fn learn(&mut self, asked: i64, theirs: i64, answered: i64) {
        let (least, most) = (theirs - answered, theirs - asked);
        if !(least..=most).contains(&self.nanoseconds) {
            self.nanoseconds = least.midpoint(most);
        }
        self.samples += 1;
    }

    pub(super) fn is_known(&self) -> bool {
        self.samples >= FIRST_SAMPLES
    }

    pub(super) fn apply(&self, time: i64) -> i64 {
        time + self.nanoseconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate after round trips of these lengths each way, to a clock that is `ahead`.
    fn estimate(ahead: i64, trips: &[(i64, i64)]) -> i64 {
        let mut offset = Offset::default();
        trips.iter().for_each(|&(out, back)| offset.learn(0, out + ahead, out + back));
        offset.apply(0)
    }

    #[test]
    fn the_same_clock_is_left_alone() {
        assert_eq!(estimate(0, &[(900, 10), (5, 700)]), 0);
    }

    #[test]
    fn another_clock_is_found_to_within_the_best_round_trip() {
        for ahead in [-3_600_000_000_000, 70_000] {
            let error = estimate(ahead, &[(9000, 20), (20, 30), (40, 50_000)]) - ahead;
            assert!(error.abs() <= 30, "{error}");
        }
    }
}
