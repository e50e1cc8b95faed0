//! Keeps a failed call from looking finished.
//!
//! A queue that has stopped *holds* its stream: it does not let later work run. It waits on one
//! flag, which the host sets either to release the stream or to stop the GPU with an error. This
//! module decides which, and when:
//!
//! | Event | Effect |
//! |---|---|
//! | The communicator fails | The error is printed, and the stream is held |
//! | Abort, shrink or drop | The calls enqueued so far are released. A later launch of a graph is held again |
//! | The grace period runs out | The GPU is stopped, unless the program has asked for the error |

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use oxccl_abi::{HOLD_RELEASE, HOLD_TRAP};
use oxccl_engine::{CommError, ErrorKind};
use oxccl_os::lock;

use crate::flag::Flag;

/// How long a release lasts where the driver cannot tell when the graphs that were launched before
/// it have run. Skipping a call takes a GPU microseconds.
const UNTRACKED_GRAPHS: Duration = Duration::from_secs(5);

/// The most of the grace period that passes between two checks. Time that the process spent
/// suspended is not time in which it could have reacted.
const MAX_GAP: Duration = Duration::from_secs(1);

/// What a device plugin can do for a held stream.
#[derive(Clone, Copy)]
pub(crate) struct HoldSupport {
    /// Whether it can stop the GPU with an error. If not, the process is ended instead.
    pub(crate) traps: bool,
    /// Whether waiting for its queue also waits for the graphs that were launched.
    pub(crate) waits_for_graphs: bool,
}

/// Whether one rank's streams are held, released or stopped after a failure.
pub(crate) struct Hold {
    flag: Flag,
    support: HoldSupport,
    rank: usize,
    grace: Option<Duration>,
    state: Mutex<HoldState>,
}

#[derive(Default)]
struct HoldState {
    failure: Option<CommError>,
    /// The number of the latest release.
    releases: u64,
    /// Whether that release is in force, and when it ends if that is known.
    is_releasing: bool,
    release_ends: Option<Instant>,
    /// Whether the calls that the failure interrupted have been released, or the communicator has
    /// been dropped. Only the launch of a graph can be held after that.
    has_ended: bool,
    /// Whether the program has asked for the failure, and so will release the stream itself.
    is_acknowledged: bool,
    /// Whether a warning has been printed since the last release, and whether one ever has.
    has_warned: bool,
    has_ever_warned: bool,
    /// How long a stream has been held, as of the latest check.
    held: Option<(Duration, Instant)>,
}

impl Hold {
    pub(crate) fn new(
        flag: Flag,
        support: HoldSupport,
        rank: usize,
        grace: Option<Duration>,
    ) -> Self {
        Self { flag, support, rank, grace, state: Mutex::default() }
    }

    /// Records that the communicator has failed or ended, and prints why if that
    /// `interrupts_calls`.
    pub(crate) fn fail(&self, failure: &CommError, interrupts_calls: bool) {
        let state = &mut *lock(&self.state);
        state.failure = Some(failure.clone());
        if interrupts_calls && !self.is_own_abort(failure) {
            self.warn(state, failure);
        }
        self.apply_release(state);
    }

    /// Releases the calls that have been enqueued, should they fail. It returns the number to give
    /// to [`Self::end_release`] once the device has passed them.
    pub(crate) fn begin_release(&self) -> u64 {
        let state = &mut *lock(&self.state);
        state.releases += 1;
        state.is_releasing = true;
        state.release_ends = None;
        self.apply_release(state);
        state.releases
    }

    /// Holds later calls again, unless a later release is in force.
    pub(crate) fn end_release(&self, number: u64, interrupted_calls: bool) {
        let state = &mut *lock(&self.state);
        // A graph's call shows only once it runs, which may be after the failure and the release.
        if let Some(failure) = state.failure.as_ref().filter(|it| !self.is_own_abort(it))
            && interrupted_calls
            && !std::mem::replace(&mut state.has_ever_warned, true)
        {
            let rank = self.rank;
            oxccl_log::warn!(
                rank,
                "a call on the GPU of rank {rank} failed: {failure}. Its output is unspecified"
            );
        }
        if number != state.releases {
            return;
        }
        if state.failure.is_some() && !self.support.waits_for_graphs {
            state.release_ends = Some(Instant::now() + UNTRACKED_GRAPHS);
        } else {
            self.hold_again(state);
        }
    }

    /// Notes that the communicator is being dropped, and that its calls are over.
    pub(crate) fn close(&self) {
        lock(&self.state).has_ended = true;
    }

    pub(crate) fn acknowledge(&self) {
        lock(&self.state).is_acknowledged = true;
    }

    /// Whether the program has asked for the failure, or has released the calls that it
    /// interrupted.
    pub(crate) fn is_failure_known(&self) -> bool {
        let state = lock(&self.state);
        state.is_acknowledged || state.has_ended
    }

    /// Whether a release is waiting for the device to pass the calls.
    pub(crate) fn is_release_pending(&self) -> bool {
        let state = lock(&self.state);
        state.is_releasing && state.release_ends.is_none()
    }

    /// The failure, if a release is in force, so that a call which is launched now would not be
    /// held.
    pub(crate) fn released_failure(&self) -> Option<CommError> {
        let state = lock(&self.state);
        state.failure.clone().filter(|_| state.is_releasing)
    }

    /// The error for which a stream is held, or is about to be held if there are
    /// `interrupted_calls`.
    pub(crate) fn cause(&self, interrupted_calls: bool) -> Option<CommError> {
        let state = lock(&self.state);
        let is_held = self.flag.is_awaited() || interrupted_calls && !state.has_ended;
        state.failure.clone().filter(|_| is_held)
    }

    /// Repeats the release, or counts the grace period. Returns whether a release is in force.
    pub(crate) fn check(&self, now: Instant) -> bool {
        let state = &mut *lock(&self.state);
        if state.release_ends.is_some_and(|end| now >= end) {
            self.hold_again(state);
        }
        if state.is_releasing {
            self.apply_release(state);
            return true;
        }
        let Some(failure) = state.failure.clone().filter(|_| self.flag.is_awaited()) else {
            return false;
        };
        self.warn(state, &failure);
        let (before, checked) = state.held.unwrap_or((Duration::ZERO, now));
        let held = before + now.saturating_duration_since(checked).min(MAX_GAP);
        state.held = Some((held, now));
        if let Some(grace) = self.deadline(state).filter(|&grace| held >= grace) {
            self.trap(grace, &failure);
        }
        false
    }

    fn is_own_abort(&self, failure: &CommError) -> bool {
        failure.kind == ErrorKind::Aborted && failure.rank == self.rank
    }

    /// How long a stream may be held. A program that has asked for the failure sets its own
    /// deadline, but that does not cover a graph that it launches after releasing the calls.
    fn deadline(&self, state: &HoldState) -> Option<Duration> {
        self.grace.filter(|_| !state.is_acknowledged || state.has_ended)
    }

    /// The flag is left alone until a failure, because a guarded queue passes its calls through it.
    fn apply_release(&self, state: &mut HoldState) {
        if state.is_releasing && state.failure.is_some() {
            state.has_ended = true;
            self.flag.raise(HOLD_RELEASE);
        }
    }

    fn hold_again(&self, state: &mut HoldState) {
        state.is_releasing = false;
        state.release_ends = None;
        if state.failure.is_some() {
            state.has_warned = false;
            state.held = None;
            self.flag.reset();
        }
    }

    fn warn(&self, state: &mut HoldState, failure: &CommError) {
        if std::mem::replace(&mut state.has_warned, true) {
            return;
        }
        state.has_ever_warned = true;
        let rank = self.rank;
        let event = match state.has_ended {
            true => format!("rank {rank} launched a graph whose communicator has ended"),
            false => format!("a call on the GPU of rank {rank} failed"),
        };
        let effect = match self.deadline(state) {
            _ if state.is_releasing => "Its output is unspecified".into(),
            Some(grace) if state.has_ended => {
                format!("Its stream is held, and the GPU will be stopped in {grace:?}")
            }
            Some(grace) => format!(
                "Its stream is held until the communicator is aborted or destroyed. If the program \
                 has not asked for the error in {grace:?}, the GPU will be stopped"
            ),
            None if state.has_ended => "Its stream is held".into(),
            None => "Its stream is held until the communicator is aborted or destroyed".into(),
        };
        oxccl_log::warn!(rank, "{event}: {failure}. {effect}");
    }

    fn trap(&self, grace: Duration, failure: &CommError) {
        let rank = self.rank;
        let action = match self.support.traps {
            true => "stopping its GPU with an error",
            false => "ending its process, since the device plugin cannot stop the device",
        };
        oxccl_log::warn!(
            rank,
            "a stream of rank {rank} has been held for {grace:?} (OXCCL_FAILURE_GRACE), so oxccl \
             is {action}. The cause: {failure}"
        );
        if !self.support.traps {
            std::process::abort();
        }
        self.flag.raise(HOLD_TRAP);
    }
}
