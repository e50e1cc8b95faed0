//! Threads that each sleep on one doorbell, and wake the progress thread when it rings.

use std::{
    sync::{Arc, Mutex},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use oxccl_link::ArmedDoorbell;
use oxccl_os::lock;

/// How long a watcher waits for another doorbell before it exits. The first watcher never exits.
const IDLE_FOR: Duration = Duration::from_secs(1);

type Wake = Arc<dyn Fn() + Send + Sync>;

enum WatcherState {
    Idle,
    Watching(ArmedDoorbell),
    Ended,
}

struct DoorbellWatcher {
    state: Arc<Mutex<WatcherState>>,
    thread: Thread,
}

pub(crate) struct DoorbellWatchers {
    all: Vec<DoorbellWatcher>,
    wake: Wake,
}

impl DoorbellWatchers {
    /// Starts the first watcher, which is all that most programs need.
    pub(crate) fn new(wake: Wake) -> Self {
        let mut watchers = Self { all: Vec::new(), wake };
        watchers.start(WatcherState::Idle, Duration::MAX);
        watchers
    }

    /// Makes a watcher sleep on `doorbell`, and returns whether there was a thread for that.
    pub(crate) fn watch(&mut self, doorbell: &ArmedDoorbell) -> bool {
        self.all.retain(|watcher| !matches!(*lock(&watcher.state), WatcherState::Ended));
        // A watcher with an earlier arming of this doorbell is about to wake the progress thread.
        let is_watching = |watcher: &DoorbellWatcher| match &*lock(&watcher.state) {
            WatcherState::Watching(watched) => watched.is_same(doorbell),
            _ => false,
        };
        let starts_watching = |watcher: &DoorbellWatcher| {
            let mut state = lock(&watcher.state);
            let is_idle = matches!(*state, WatcherState::Idle);
            if is_idle {
                *state = WatcherState::Watching(doorbell.clone());
                drop(state);
                watcher.thread.unpark();
            }
            is_idle
        };
        self.all.iter().any(is_watching)
            || self.all.iter().any(starts_watching)
            || self.start(WatcherState::Watching(doorbell.clone()), IDLE_FOR)
    }

    fn start(&mut self, state: WatcherState, idle_for: Duration) -> bool {
        let state = Arc::new(Mutex::new(state));
        let own = state.clone();
        let wake = self.wake.clone();
        let builder = thread::Builder::new().name("oxccl-doorbell".into()).stack_size(256 << 10);
        let started = builder.spawn(move || run_watcher(&own, &wake, idle_for));
        started
            .map(|it| self.all.push(DoorbellWatcher { state, thread: it.thread().clone() }))
            .is_ok()
    }
}

fn run_watcher(state: &Mutex<WatcherState>, wake: &Wake, idle_for: Duration) {
    let mut idle_since = Instant::now();
    loop {
        let mut current = lock(state);
        if let WatcherState::Watching(doorbell) = &*current {
            let doorbell = doorbell.clone();
            drop(current);
            while !doorbell.has_rung() {
                doorbell.sleep(None);
            }
            *lock(state) = WatcherState::Idle;
            wake();
            idle_since = Instant::now();
        } else if idle_since.elapsed() >= idle_for {
            *current = WatcherState::Ended;
            return;
        } else {
            drop(current);
            thread::park_timeout(idle_for);
        }
    }
}
