//! A worker: the process that runs one side of one rule's test on the plugin.
//!
//! A test that fails reports the failure and never returns. Nothing is dropped, which a faulty
//! plugin might not survive, and the peer sees no second failure to report.

use std::{
    fmt::Display,
    io,
    ops::{Deref, DerefMut},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Mutex,
        mpsc::{self, Receiver},
    },
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use oxccl_abi::{HostArc, Outcome, PluginBox};
use oxccl_os::lock;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Options,
    protocol::{self, WorkerMessage},
};

/// How often a worker sends a heartbeat and checks for a call that has not returned.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(50);

/// How long a test waits for something that must not happen.
pub(crate) const SHORT_WAIT: Duration = Duration::from_millis(200);

/// The calls into the plugin that have not returned.
static CALLS: Mutex<Vec<(ThreadId, &str, Instant)>> = Mutex::new(Vec::new());

/// Runs the plugin's `code`, while [`watchdog`] times it.
pub(crate) fn watched<T>(name: &'static str, code: impl FnOnce() -> T) -> T {
    let thread = thread::current().id();
    lock(&CALLS).push((thread, name, Instant::now()));
    let answer = code();
    lock(&CALLS).retain(|call| call.0 != thread);
    answer
}

/// Spawns a thread for `work`, and waits until it is running. Starting a thread takes the dynamic
/// loader's lock, which a plugin that hangs while loading would hold for ever.
fn spawn_and_wait_for_start(work: impl FnOnce() + Send + 'static) {
    let (running, is_running) = mpsc::channel();
    thread::spawn(move || {
        let _ = running.send(());
        work();
    });
    let _ = is_running.recv();
}

fn watchdog(patience: Duration) {
    loop {
        thread::sleep(HEARTBEAT);
        let late = lock(&CALLS).iter().find(|call| call.2.elapsed() > patience).map(|call| call.1);
        let blocked =
            |name| WorkerMessage::Blocked(format!("`{name}` did not return in {patience:?}"));
        late.map_or(WorkerMessage::Alive, blocked).send();
    }
}

/// Sends a final message, and waits to be killed.
fn end(message: WorkerMessage) -> ! {
    message.send();
    loop {
        thread::park();
    }
}

/// What [`fail`] adds to its message.
static EXPLANATION: Mutex<&str> = Mutex::new("");

/// Adds `text` to any failure from now on.
pub(crate) fn explain_failures(text: &'static str) {
    *lock(&EXPLANATION) = text;
}

/// Ends the test with a failure.
pub(crate) fn fail(how: impl Display) -> ! {
    let message = match *lock(&EXPLANATION) {
        "" => how.to_string(),
        explanation => format!("{how}, {explanation}"),
    };
    end(WorkerMessage::Broken(message))
}

/// Fails with a formatted message unless a condition holds.
macro_rules! ensure {
    ($holds:expr, $($otherwise:tt)+) => {
        if !$holds {
            $crate::worker::fail(format_args!($($otherwise)+));
        }
    };
}
pub(crate) use ensure;

/// Calls a method of the plugin that must succeed.
pub(crate) fn call<T>(name: &'static str, code: impl FnOnce() -> Outcome<T>) -> T {
    attempt(name, code).unwrap_or_else(|why| fail(why))
}

/// Calls a method of the plugin that may fail.
pub(crate) fn attempt<T>(
    name: &'static str,
    code: impl FnOnce() -> Outcome<T>,
) -> Result<T, String> {
    watched(name, code).into_result().map_err(|why| format!("`{name}` failed: {why}"))
}

/// Fails if `poll`, which has nothing to do, sleeps. Only the fastest of many tries counts, so a
/// busy machine does not cause a failure.
pub(crate) fn ensure_nonblocking(name: &str, mut poll: impl FnMut()) {
    let mut time = |_| {
        let start = Instant::now();
        poll();
        start.elapsed()
    };
    let is_prompt = (0..50).map(&mut time).any(|took| took < Duration::from_millis(1));
    ensure!(is_prompt, "an idle `{name}` always takes a millisecond or more");
}

/// A plugin object whose destructor is timed like any other call.
pub(crate) struct Watched<T>(Option<T>);

impl<T> Watched<T> {
    pub(crate) fn new(object: T) -> Self {
        Self(Some(object))
    }
}

impl<T> Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is held until it is dropped")
    }
}

impl<T> DerefMut for Watched<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it is held until it is dropped")
    }
}

impl<T> Drop for Watched<T> {
    fn drop(&mut self) {
        watched("drop", || self.0 = None);
    }
}

/// The result of one poll.
pub(crate) enum PollResult {
    Done,
    Progressed,
    Idle,
}

impl PollResult {
    pub(crate) fn done_if(is_done: bool) -> Self {
        if is_done { Self::Done } else { Self::Idle }
    }

    /// Combines the results of two polls.
    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Done, Self::Done) => Self::Done,
            (Self::Progressed, _) | (_, Self::Progressed) => Self::Progressed,
            _ => Self::Idle,
        }
    }
}

/// The plugin, the options and the peer of a running test.
pub(crate) struct TestContext {
    pub(crate) plugin: PluginBox,
    pub(crate) options: Options,
    /// 0, or 1 in the second process of a paired rule.
    pub(crate) side: usize,
    host: HostArc,
    from_peer: Mutex<Receiver<Value>>,
}

impl TestContext {
    /// Starts one of the plugin's components.
    pub(crate) fn start<T>(&self, start: impl Fn(&PluginBox, HostArc) -> Outcome<T>) -> Watched<T> {
        Watched::new(call("start", || start(&self.plugin, self.host.clone())))
    }

    /// Adds text that the report shows if the rule passes.
    pub(crate) fn note(&self, text: impl Display) {
        WorkerMessage::Note(text.to_string()).send();
    }

    pub(crate) fn send_to_peer(&self, message: &impl Serialize) {
        WorkerMessage::ToPeer(serde_json::to_value(message).expect("it is plain data")).send();
    }

    /// Waits for a message from the peer. The peer has its own deadlines, so this needs none.
    pub(crate) fn receive_from_peer<T: DeserializeOwned>(&self) -> T {
        let value = lock(&self.from_peer).recv().expect("the reader outlives the test");
        serde_json::from_value(value).expect("both sides run the same test")
    }

    pub(crate) fn exchange_with_peer<T: Serialize + DeserializeOwned>(&self, mine: &T) -> T {
        self.send_to_peer(mine);
        self.receive_from_peer()
    }

    /// Waits until the peer has come to the same point.
    pub(crate) fn barrier(&self) {
        self.exchange_with_peer(&());
    }

    /// After a barrier, has side 1 killed. Returns on side 0 once side 1 is dead.
    pub(crate) fn kill_second(&self) {
        self.barrier();
        if self.side == 1 {
            end(WorkerMessage::KillMe);
        }
        self.receive_from_peer()
    }

    /// Polls until done. Returns false if there is no progress for `patience`.
    pub(crate) fn poll_within(
        &self,
        patience: Duration,
        mut poll: impl FnMut() -> PollResult,
    ) -> bool {
        let mut moved = Instant::now();
        loop {
            // Read the clock before polling, so that a descheduled process gets one more poll.
            let still = moved.elapsed();
            match poll() {
                PollResult::Done => return true,
                PollResult::Progressed => moved = Instant::now(),
                PollResult::Idle if still > patience => return false,
                PollResult::Idle if still > Duration::from_millis(2) => {
                    thread::sleep(Duration::from_micros(50));
                }
                PollResult::Idle => thread::yield_now(),
            }
        }
    }

    /// Polls until done, and fails with the message `stuck` if there is no progress for too long.
    pub(crate) fn poll_until(&self, stuck: &str, poll: impl FnMut() -> PollResult) {
        // Wait longer than a call may take, so that a blocked peer is reported as the cause.
        let patience = self.options.patience * 3 / 2;
        ensure!(self.poll_within(patience, poll), "{stuck} for {patience:?}");
    }
}

/// Runs one `side` of `test` on the plugin that `load` returns, and waits to be killed.
pub(crate) fn work(
    test: fn(&TestContext),
    side: usize,
    options: &Options,
    load: impl FnOnce() -> Result<(PluginBox, HostArc), String>,
) -> ! {
    WorkerMessage::Alive.send();
    // A C program does not ignore this signal as Rust's do, so a plugin must never raise it.
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let patience = options.patience;
    let (sender, from_peer) = mpsc::channel();
    spawn_and_wait_for_start(move || watchdog(patience));
    spawn_and_wait_for_start(move || {
        let _ = protocol::read(io::stdin()).try_for_each(|value| sender.send(value));
        // SAFETY: `_exit` takes no pointer. Unlike `exit`, it runs none of the plugin's code.
        unsafe { libc::_exit(1) }
    });
    let run = || {
        let (plugin, host) = watched("load", load).unwrap_or_else(|why| fail(why));
        let options = options.clone();
        let from_peer = Mutex::new(from_peer);
        let context = TestContext { plugin, options, side, host, from_peer };
        test(&context);
        end(WorkerMessage::Kept)
    };
    let _ = catch_unwind(AssertUnwindSafe(run));
    fail("the test itself panicked")
}
