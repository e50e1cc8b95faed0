//! A worker: the process in which one side of one rule meets the plugin.
//!
//! A test that finds its rule broken says so and never returns. So nothing is dropped, which a
//! faulty plugin might not survive, and the peer sees no second fault to report.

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
    talk::{self, Said},
};

/// How often a worker shows that it is alive, and looks for a call that does not return.
pub(crate) const BEAT: Duration = Duration::from_millis(50);

/// How long a test waits for something that must not happen.
pub(crate) const A_WHILE: Duration = Duration::from_millis(200);

/// The calls into the plugin that have not returned.
static CALLS: Mutex<Vec<(ThreadId, &str, Instant)>> = Mutex::new(Vec::new());

/// Runs the plugin's `code` under the eye of [`watch`].
pub(crate) fn watched<T>(name: &'static str, code: impl FnOnce() -> T) -> T {
    let thread = thread::current().id();
    lock(&CALLS).push((thread, name, Instant::now()));
    let answer = code();
    lock(&CALLS).retain(|call| call.0 != thread);
    answer
}

/// Returns once `work` has a thread that is running. Starting one takes the dynamic loader's lock,
/// which a plugin that hangs as it loads would hold for good.
fn set_going(work: impl FnOnce() + Send + 'static) {
    let (running, is_running) = mpsc::channel();
    thread::spawn(move || {
        let _ = running.send(());
        work();
    });
    let _ = is_running.recv();
}

fn watch(patience: Duration) {
    loop {
        thread::sleep(BEAT);
        let late = lock(&CALLS).iter().find(|call| call.2.elapsed() > patience).map(|call| call.1);
        let blocked = |name| Said::Blocked(format!("`{name}` did not return in {patience:?}"));
        late.map_or(Said::Alive, blocked).send();
    }
}

/// Says the last word, and waits to be killed.
fn end(said: Said) -> ! {
    said.send();
    loop {
        thread::park();
    }
}

/// Ends the test: its rule is broken.
pub(crate) fn fail(how: impl Display) -> ! {
    end(Said::Broken(how.to_string()))
}

/// Fails, with a formatted text, unless a condition holds.
macro_rules! demand {
    ($holds:expr, $($otherwise:tt)+) => {
        if !$holds {
            $crate::probe::fail(format_args!($($otherwise)+));
        }
    };
}
pub(crate) use demand;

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

/// An object of the plugin's, whose destructor is watched like any other call.
pub(crate) struct Held<T>(Option<T>);

impl<T> Held<T> {
    pub(crate) fn new(object: T) -> Self {
        Self(Some(object))
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is held until it is dropped")
    }
}

impl<T> DerefMut for Held<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it is held until it is dropped")
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        watched("drop", || self.0 = None);
    }
}

/// What one look at something that is awaited showed.
pub(crate) enum Look {
    Done,
    Moved,
    Still,
}

impl Look {
    pub(crate) fn done_if(is_done: bool) -> Self {
        if is_done { Self::Done } else { Self::Still }
    }

    /// What two looks show together.
    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Done, Self::Done) => Self::Done,
            (Self::Moved, _) | (_, Self::Moved) => Self::Moved,
            _ => Self::Still,
        }
    }
}

/// What a test works with.
pub(crate) struct Probe {
    pub(crate) plugin: PluginBox,
    pub(crate) options: Options,
    /// 0, or in the second process of a paired rule 1.
    pub(crate) side: usize,
    host: HostArc,
    from_peer: Mutex<Receiver<Value>>,
}

impl Probe {
    /// Starts one of the plugin's parts.
    pub(crate) fn start<T>(&self, start: impl Fn(&PluginBox, HostArc) -> Outcome<T>) -> Held<T> {
        Held::new(call("start", || start(&self.plugin, self.host.clone())))
    }

    /// Adds to what the report shows if the rule is kept.
    pub(crate) fn note(&self, text: impl Display) {
        Said::Note(text.to_string()).send();
    }

    pub(crate) fn tell(&self, message: &impl Serialize) {
        Said::ToPeer(serde_json::to_value(message).expect("it is plain data")).send();
    }

    /// Waits for what the peer tells. The peer has deadlines of its own, so this needs none.
    pub(crate) fn hear<T: DeserializeOwned>(&self) -> T {
        let value = lock(&self.from_peer).recv().expect("the reader outlives the test");
        serde_json::from_value(value).expect("both sides run the same test")
    }

    pub(crate) fn swap<T: Serialize + DeserializeOwned>(&self, mine: &T) -> T {
        self.tell(mine);
        self.hear()
    }

    /// Waits until the peer has come to the same point.
    pub(crate) fn meet(&self) {
        self.swap(&());
    }

    /// Has side 1 killed, once both have come here, and returns on side 0 when it is gone.
    pub(crate) fn kill_second(&self) {
        self.meet();
        if self.side == 1 {
            end(Said::KillMe);
        }
        self.hear()
    }

    /// Looks until it is done, and returns false instead if nothing moves for `patience`.
    pub(crate) fn within(&self, patience: Duration, mut look: impl FnMut() -> Look) -> bool {
        let mut moved = Instant::now();
        loop {
            // Taken before the look, so that a process that was held up gets one more.
            let still = moved.elapsed();
            match look() {
                Look::Done => return true,
                Look::Moved => moved = Instant::now(),
                Look::Still if still > patience => return false,
                Look::Still if still > Duration::from_millis(2) => {
                    thread::sleep(Duration::from_micros(50));
                }
                Look::Still => thread::yield_now(),
            }
        }
    }

    /// Looks until it is done, and fails with `stuck` if nothing moves for too long.
    pub(crate) fn until(&self, stuck: &str, look: impl FnMut() -> Look) {
        // Longer than a call may take, so that a peer that is blocked is named as the cause.
        let patience = self.options.patience * 3 / 2;
        demand!(self.within(patience, look), "{stuck} for {patience:?}");
    }
}

/// Runs one `side` of `test` on the plugin that `load` gives, and waits to be killed.
pub(crate) fn work(
    test: fn(&Probe),
    side: usize,
    options: &Options,
    load: impl FnOnce() -> Result<(PluginBox, HostArc), String>,
) -> ! {
    Said::Alive.send();
    // A C program does not ignore this signal as Rust's do, so a plugin must never raise it.
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let (patience, (sender, from_peer)) = (options.patience, mpsc::channel());
    set_going(move || watch(patience));
    set_going(move || {
        let _ = talk::read(io::stdin()).try_for_each(|value| sender.send(value));
        // SAFETY: it takes no pointer. Unlike `exit`, it runs none of the plugin's code.
        unsafe { libc::_exit(1) }
    });
    let run = || {
        let (plugin, host) = watched("load", load).unwrap_or_else(|why| fail(why));
        let (options, from_peer) = (options.clone(), Mutex::new(from_peer));
        let probe = Probe { plugin, options, side, host, from_peer };
        test(&probe);
        end(Said::Kept)
    };
    let _ = catch_unwind(AssertUnwindSafe(run));
    fail("the test itself panicked")
}
