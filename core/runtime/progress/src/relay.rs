//! Threads that each sleep on one doorbell, and wake the worker when it rings.

use std::{
    sync::{Arc, Mutex},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use oxccl_link::ArmedDoorbell;
use oxccl_os::lock;

/// How long a relay waits for another doorbell before it ends. The first relay never ends.
const IDLE_FOR: Duration = Duration::from_secs(1);

type Wake = Arc<dyn Fn() + Send + Sync>;

enum State {
    Idle,
    Watching(ArmedDoorbell),
    Ended,
}

struct Relay {
    state: Arc<Mutex<State>>,
    thread: Thread,
}

pub(crate) struct Relays {
    all: Vec<Relay>,
    wake: Wake,
}

impl Relays {
    /// Starts the first relay, which is all that most programs need.
    pub(crate) fn new(wake: Wake) -> Self {
        let mut relays = Self { all: Vec::new(), wake };
        relays.start(State::Idle, Duration::MAX);
        relays
    }

    /// Has a relay sleep on `doorbell`, and says whether there was a thread for that.
    pub(crate) fn watch(&mut self, doorbell: &ArmedDoorbell) -> bool {
        self.all.retain(|relay| !matches!(*lock(&relay.state), State::Ended));
        // A relay that has an earlier arming of it is about to wake the worker.
        let has_it = |relay: &Relay| matches!(&*lock(&relay.state), State::Watching(watched) if watched.is_same(doorbell));
        let takes_it = |relay: &Relay| {
            let mut state = lock(&relay.state);
            let is_idle = matches!(*state, State::Idle);
            if is_idle {
                *state = State::Watching(doorbell.clone());
                drop(state);
                relay.thread.unpark();
            }
            is_idle
        };
        self.all.iter().any(has_it)
            || self.all.iter().any(takes_it)
            || self.start(State::Watching(doorbell.clone()), IDLE_FOR)
    }

    fn start(&mut self, state: State, idle_for: Duration) -> bool {
        let state = Arc::new(Mutex::new(state));
        let (own, wake) = (state.clone(), self.wake.clone());
        let builder = thread::Builder::new().name("oxccl-doorbell".into()).stack_size(256 << 10);
        let started = builder.spawn(move || relay(&own, &wake, idle_for));
        started.map(|it| self.all.push(Relay { state, thread: it.thread().clone() })).is_ok()
    }
}

fn relay(state: &Mutex<State>, wake: &Wake, idle_for: Duration) {
    let mut idle_since = Instant::now();
    loop {
        let mut current = lock(state);
        if let State::Watching(doorbell) = &*current {
            let doorbell = doorbell.clone();
            drop(current);
            while !doorbell.has_rung() {
                doorbell.sleep(None);
            }
            *lock(state) = State::Idle;
            wake();
            idle_since = Instant::now();
        } else if idle_since.elapsed() >= idle_for {
            *current = State::Ended;
            return;
        } else {
            drop(current);
            thread::park_timeout(idle_for);
        }
    }
}
