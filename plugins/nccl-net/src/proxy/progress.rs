//! The progress thread, which makes every `isend`, `irecv`, `iflush` and `test` of a rank.

use std::{
    mem,
    sync::{
        Arc, Mutex, Once, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle, Thread},
    time::{Duration, Instant},
};

use oxccl_sdk::{Error, LogLevel, PerProcess, Result, lock};

use crate::{
    NET,
    channel::{Channel, PEER_CLOSED},
    comm::NetComm,
    service::{CHECK_PERIOD, STOPPED, Service, spawn},
};

/// How long the thread keeps polling after something has moved, and after the runtime has polled.
const AWAKE_AFTER_PROGRESS: Duration = Duration::from_micros(200);
const AWAKE_AFTER_POLL: Duration = Duration::from_micros(20);

/// The longest sleep while there is a channel. The interface has nothing to sleep on.
const MAX_SLEEP: Duration = Duration::from_millis(10);

/// Longer than [`MAX_SLEEP`], so that a peer whose thread was asleep has polled.
const LINGER: Duration = Duration::from_millis(20);

/// Once the process is exiting, a plugin's destructors may have run. The threads then poll only for
/// a runtime that is still waiting for something.
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static PASSES_UNDER_WAY: PerProcess<AtomicUsize> = PerProcess::new();

/// It is registered after the plugin is loaded, and so runs before the plugin's destructors.
extern "C" fn at_exit() {
    IS_EXITING.store(true, SeqCst);
    let start = Instant::now();
    while PASSES_UNDER_WAY.get().load(SeqCst) > 0 && start.elapsed() < Duration::from_secs(1) {
        thread::yield_now();
    }
}

/// The thread ends with the connections that it could not close.
pub(super) type ProgressThread = JoinHandle<Vec<Arc<NetComm>>>;

#[derive(Default)]
pub(crate) struct Progress {
    /// The channels that the thread has yet to take. It is `None` once the thread has stopped.
    new_channels: Mutex<Option<Vec<Channel>>>,
    /// How many channels have not ended.
    open: AtomicUsize,
    /// How many have failed with requests in flight, and so cannot be closed while the thread runs.
    unclosed: AtomicUsize,
    is_woken: AtomicBool,
    is_stopping: AtomicBool,
    thread: OnceLock<Thread>,
}

impl Progress {
    pub(super) fn start(service: Arc<Service>) -> Result<(Arc<Self>, ProgressThread)> {
        static EXIT_HANDLER: Once = Once::new();
        // SAFETY: the handler does not unwind, and its library is never unloaded.
        EXIT_HANDLER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        let new_channels = Mutex::new(Some(Vec::new()));
        let progress = Arc::new(Self { new_channels, ..Self::default() });
        let own = progress.clone();
        let thread = spawn("oxccl-nccl-net", move || own.run(&service))?;
        progress.thread.get_or_init(|| thread.thread().clone());
        Ok((progress, thread))
    }

    /// Has the thread run a channel. Returns false if the thread has stopped.
    pub(crate) fn add(&self, channel: Channel) -> bool {
        let is_added = lock(&self.new_channels).as_mut().map(|new| {
            self.open.fetch_add(1, SeqCst);
            new.push(channel)
        });
        self.wake();
        is_added.is_some()
    }

    /// Has the thread poll the plugin at once.
    pub(crate) fn wake(&self) {
        if !self.is_woken.load(SeqCst) && !self.is_woken.swap(true, SeqCst) {
            self.thread.get().inspect(|thread| thread.unpark());
        }
    }

    pub(super) fn unclosed(&self) -> usize {
        self.unclosed.load(SeqCst)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.open.load(SeqCst) == 0
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.thread.get().inspect(|thread| thread.unpark());
    }

    fn run(&self, service: &Arc<Service>) -> Vec<Arc<NetComm>> {
        let mut channels = Vec::new();
        let mut unclosed = Vec::new();
        let mut last_moved = Instant::now();
        let mut awake_until = last_moved;
        while !self.is_stopping.load(SeqCst) {
            let is_woken = self.is_woken.swap(false, SeqCst);
            PASSES_UNDER_WAY.get().fetch_add(1, SeqCst);
            let moved = (is_woken || !IS_EXITING.load(SeqCst))
                && self.pass(&mut channels, &mut unclosed, service);
            PASSES_UNDER_WAY.get().fetch_sub(1, SeqCst);

            let now = Instant::now();
            if moved {
                (last_moved, awake_until) = (now, now + AWAKE_AFTER_PROGRESS);
                continue;
            }
            if is_woken {
                awake_until = awake_until.max(now + AWAKE_AFTER_POLL);
            }
            service.check_for_blocking();
            if now < awake_until {
                thread::yield_now();
            } else if channels.is_empty() {
                thread::park_timeout(CHECK_PERIOD);
            } else {
                thread::park_timeout(((now - last_moved) / 8).min(MAX_SLEEP));
            }
        }
        channels.extend(mem::take(&mut *lock(&self.new_channels)).into_iter().flatten());
        unclosed.extend(channels.into_iter().map(|channel| channel.end(Error::new(STOPPED))));
        unclosed
    }

    /// Advances every channel once, and returns whether anything moved.
    fn pass(
        &self,
        channels: &mut Vec<Channel>,
        unclosed: &mut Vec<Arc<NetComm>>,
        service: &Service,
    ) -> bool {
        channels.extend(lock(&self.new_channels).iter_mut().flat_map(|new| new.drain(..)));
        let mut moved = false;
        let mut index = 0;
        while let Some(channel) = channels.get_mut(index) {
            let was_closed = channel.is_closed_by_peer();
            let result = channel.advance();
            moved |= result != Ok(false);
            let is_finished = channel.is_finished();

            // The peer drops a group at once. Closing this rank's senders too, without waiting for
            // the runtime, lets the peer's receivers close.
            if !was_closed
                && channel.is_closed_by_peer()
                && let Some(group) = channel.group
            {
                let of_group = channels.iter_mut().filter(|other| other.group == Some(group));
                of_group.for_each(Channel::note_peer_has_left);
            }
            if result.is_ok() && (!is_finished || must_linger(channels, index)) {
                index += 1;
                continue;
            }

            // A connection that failed with requests in flight stays open until the thread stops.
            let channel = channels.swap_remove(index);
            let has_requests = channel.has_requests();
            let why = result.err().unwrap_or_else(|| Error::new(PEER_CLOSED));
            let comm = channel.end(why.clone());
            if has_requests {
                NET.log(LogLevel::INFO, &format!("a connection cannot be closed yet: {why}"));
                unclosed.push(comm);
                self.unclosed.fetch_add(1, SeqCst);
            } else {
                // SAFETY: the channel has ended with nothing in flight.
                service.submit(move || unsafe { comm.close() });
            }
            self.open.fetch_sub(1, SeqCst);
        }
        moved
    }
}

/// Whether a channel that has finished stays open for now. Some plugins fail a receive, and lose its
/// message, if they find the end of the stream just behind it. So a sender waits until the peer has
/// closed its side of the group, and then for [`LINGER`].
fn must_linger(channels: &mut [Channel], index: usize) -> bool {
    let Some(group) = channels[index].group.filter(|_| channels[index].sends()) else {
        return false;
    };
    channels.iter().any(|other| other.group == Some(group) && !other.sends())
        || channels[index].lingers_since.get_or_insert_with(Instant::now).elapsed() < LINGER
}
