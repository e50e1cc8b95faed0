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

/// The shortest sleep, which is what a sleep after [`YIELD`] takes.
const MIN_SLEEP: Duration = Duration::from_micros(250);

/// Whether a rank's waiting takes CPU time from its peers. Later values are scarcer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CpuSupply {
    /// Each rank has a core to itself.
    #[default]
    Enough,
    /// Ranks outnumber cores, so spinning would delay a peer.
    SharedCores,
    /// A cgroup's quota is less than the ranks can use. Yielding on an idle core uses it up too.
    OverQuota,
}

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
    pub(crate) fn next(&mut self, now: Instant, cpu_supply: CpuSupply) -> Pause {
        let yield_for = if cpu_supply == CpuSupply::OverQuota { SPIN } else { YIELD };
        match now - *self.0.get_or_insert(now) {
            waited if waited < SPIN && cpu_supply == CpuSupply::Enough => Pause::Spin,
            waited if waited < yield_for => Pause::Yield,
            waited => Pause::Sleep((waited / 8).clamp(MIN_SLEEP, Duration::from_millis(10))),
        }
    }
}

/// What a caller sleeps on. It need not cover everything, since each sleep is short.
#[derive(Default)]
pub(crate) struct WaitSet {
    doorbell: Option<ArmedDoorbell>,
    /// Each with whether it is awaited for writing.
    descriptors: [Option<(RawFd, bool)>; 16],
    next_timer: Option<Duration>,
}

impl WaitSet {
    /// Arms the first of the engine's wake sources. The engine must be polled once more before the
    /// sleep, for whatever arrived before peers could see that they must ring.
    pub(crate) fn prepare(engine: &mut Engine) -> Self {
        let mut wait_set = Self::default();
        let mut slots = wait_set.descriptors.iter_mut();
        engine.wake_sources(&mut |source| match source {
            WakeSource::Timer(time) => {
                wait_set.next_timer = Some(wait_set.next_timer.map_or(time, |next| next.min(time)));
            }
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
        let limit = self.next_timer.map_or(limit, |next| next.min(limit));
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
        assert!(matches!(Backoff::default().next(start, CpuSupply::Enough), Pause::Spin));
        let mut oversubscribed = Backoff::default();
        assert!(matches!(oversubscribed.next(start, CpuSupply::SharedCores), Pause::Yield));
        assert!(matches!(
            oversubscribed.next(start + YIELD, CpuSupply::SharedCores),
            Pause::Sleep(_)
        ));
    }

    #[test]
    fn a_caller_over_a_quota_sleeps_where_others_would_yield() {
        let start = Instant::now();
        let after_spin = |cpu_supply| Backoff(Some(start)).next(start + SPIN, cpu_supply);
        assert!(matches!(after_spin(CpuSupply::SharedCores), Pause::Yield));
        assert!(matches!(after_spin(CpuSupply::OverQuota), Pause::Sleep(MIN_SLEEP)));
    }
}
