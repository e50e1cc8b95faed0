//! A connection whose timers are kept as the runtime keeps them, even while the test waits.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    thread::{self, JoinHandle},
    time::Duration,
};

use oxccl_abi::ConnectionBox;
use oxccl_os::lock;

use crate::worker::{Watched, attempt, call};

/// The shortest and the longest pause of the timer thread. A send may bring a deadline forward.
const PAUSES: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(5));

pub(super) struct ConnectionState {
    pub(super) connection: Watched<ConnectionBox>,
    /// Whether its timers have asked for a poll that has not been made.
    pub(super) wants_poll: bool,
    may_have_timers: bool,
}

impl ConnectionState {
    /// Runs the timers, and returns the time until the next, if there are any.
    pub(super) fn run_timers(&mut self) -> Option<Duration> {
        let ask = || call("run_timers", || self.connection.run_timers()).into_option();
        let next = self.may_have_timers.then(ask).flatten().map(Duration::from_nanos);
        self.note_timers(next)
    }

    fn note_timers(&mut self, next: Option<Duration>) -> Option<Duration> {
        self.may_have_timers = next.is_some();
        self.wants_poll |= next == Some(Duration::ZERO);
        next
    }
}

pub(super) struct TimedConnection {
    state: Arc<Mutex<ConnectionState>>,
    timer_thread: Option<JoinHandle<()>>,
}

impl TimedConnection {
    pub(super) fn new(connection: Watched<ConnectionBox>) -> Self {
        let mut state = ConnectionState { connection, wants_poll: false, may_have_timers: true };
        let has_timers = state.run_timers().is_some();
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let timer_thread = has_timers.then(|| thread::spawn(move || keep_timers(&shared)));
        Self { state, timer_thread }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, ConnectionState> {
        lock(&self.state)
    }
}

fn keep_timers(state: &Mutex<ConnectionState>) {
    loop {
        let mut state = lock(state);
        if !state.may_have_timers {
            return;
        }
        // An error is no fault here, since the peer may have closed its end.
        let next = attempt("run_timers", || state.connection.run_timers()).ok();
        let next = next.and_then(|next| next.into_option()).map(Duration::from_nanos);
        let Some(next) = state.note_timers(next) else { return };
        drop(state);
        thread::park_timeout(next.clamp(PAUSES.0, PAUSES.1));
    }
}

impl Drop for TimedConnection {
    fn drop(&mut self) {
        if let Some(timer_thread) = self.timer_thread.take() {
            self.lock().may_have_timers = false;
            timer_thread.thread().unpark();
            timer_thread.join().expect("tests do not panic");
        }
    }
}
