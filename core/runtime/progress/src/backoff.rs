//! How a caller waits: it spins, then yields, then sleeps.

use std::{
    os::fd::RawFd,
    thread,
    time::{Duration, Instant},
};

use oxccl_engine::Engine;
use oxccl_link::{ArmedDoorbell, WakeSource};
use rustix::event::Timespec;

use crate::sleep::poll_fd;

/// How long after the last progress a caller spins, if it has a core to itself, and yields.
const SPIN: Duration = Duration::from_micros(40);
const YIELD: Duration = Duration::from_millis(2);

/// What to do next while nothing moves.
pub(crate) enum Pause {
    Spin,
    Yield,
    Sleep(Duration),
}

/// Remembers when something last moved.
#[derive(Default)]
pub struct Backoff(Option<Instant>);

impl Backoff {
    pub(crate) fn reset(&mut self) {
        self.0 = None;
    }

    /// A sleep is an eighth of the wait so far, so a missed wake-up costs little in proportion.
    pub(crate) fn next(&mut self, now: Instant, oversubscribed: bool) -> Pause {
        match now - *self.0.get_or_insert(now) {
            waited if waited < SPIN && !oversubscribed => Pause::Spin,
            waited if waited < YIELD => Pause::Yield,
            waited => Pause::Sleep((waited / 8).min(Duration::from_millis(10))),
        }
    }
}

/// What a caller sleeps on. It need not cover everything, since each sleep is short.
#[derive(Default)]
pub(crate) struct WaitSet {
    doorbell: Option<ArmedDoorbell>,
    /// Each with whether it is awaited for writing.
    descriptors: [Option<(RawFd, bool)>; 16],
}

impl WaitSet {
    /// Arms the first of the engine's wake sources. The engine must be polled once more before the
    /// sleep, for whatever arrived before peers could see that they must ring.
    pub(crate) fn prepare(engine: &mut Engine) -> Self {
        let mut wait_set = Self::default();
        let mut slots = wait_set.descriptors.iter_mut();
        engine.wake_sources(&mut |source| match source {
            WakeSource::Doorbell(doorbell) => {
                _ = wait_set.doorbell.get_or_insert_with(|| doorbell.arm())
            }
            WakeSource::Descriptor { descriptor, writes } => {
                slots.next().into_iter().for_each(|slot| *slot = Some((descriptor, writes)));
            }
        });
        wait_set
    }

    /// Sleeps until a descriptor is ready or, if there is none, until the doorbell rings.
    pub(crate) fn sleep(self, limit: Duration) {
        match (self.descriptors[0], self.doorbell) {
            (Some(first), _) => {
                let all = self.descriptors.map(|found| found.unwrap_or(first));
                let mut watched = all.map(|(descriptor, writes)| poll_fd(descriptor, writes));
                let _ = rustix::event::poll(&mut watched, Timespec::try_from(limit).ok().as_ref());
            }
            (None, Some(doorbell)) => doorbell.sleep(Some(limit)),
            (None, None) => thread::sleep(limit),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_spins_only_with_a_core_to_itself_and_then_sleeps() {
        let start = Instant::now();
        assert!(matches!(Backoff::default().next(start, false), Pause::Spin));
        let mut oversubscribed = Backoff::default();
        assert!(matches!(oversubscribed.next(start, true), Pause::Yield));
        assert!(matches!(oversubscribed.next(start + YIELD, true), Pause::Sleep(_)));
    }
}
