//! A process's clock, and its offset from rank 0's clock.

/// The replies from rank 0 that are needed before the offset counts as known.
const MIN_SAMPLES: usize = 8;

/// The time on the clock of events.
pub(super) fn now() -> i64 {
    oxccl_engine::event_time() as i64
}

/// What to add to this process's time to get rank 0's.
#[derive(Default)]
pub(super) struct ClockOffset {
    nanoseconds: i64,
    samples: usize,
}

impl ClockOffset {
    /// Adds a sample: rank 0's clock read `remote_time` between `sent_at` and `received_at` on the
    /// local clock.
    ///
    /// The estimate changes only if the sample contradicts it. It therefore stays exactly zero on
    /// rank 0's host, is not harmed by a slow reply, and follows clock drift.
    pub(super) fn add_sample(&mut self, sent_at: i64, remote_time: i64, received_at: i64) {
        let least = remote_time - received_at;
        let most = remote_time - sent_at;
        if !(least..=most).contains(&self.nanoseconds) {
            self.nanoseconds = least.midpoint(most);
        }
        self.samples += 1;
    }

    pub(super) fn is_known(&self) -> bool {
        self.samples >= MIN_SAMPLES
    }

    pub(super) fn apply(&self, time: i64) -> i64 {
        time + self.nanoseconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimated offset of a clock that is `ahead`, after round trips with these delays each
    /// way.
    fn estimate(ahead: i64, trips: &[(i64, i64)]) -> i64 {
        let mut offset = ClockOffset::default();
        trips.iter().for_each(|&(out, back)| offset.add_sample(0, out + ahead, out + back));
        offset.apply(0)
    }

    #[test]
    fn the_same_clock_has_zero_offset() {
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
