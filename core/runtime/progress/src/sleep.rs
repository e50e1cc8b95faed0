//! How the progress thread sleeps until one of its tasks can progress.
//!
//! It may have to wait for sockets and for several doorbells at once. Doorbells are futexes, and no
//! portable system call waits for futexes and descriptors together. So the progress thread waits
//! for the descriptors, and a [watcher](crate::doorbell_watcher) thread waits for each doorbell and
//! wakes it.

use std::{
    os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use oxccl_link::{ArmedDoorbell, WakeSource};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::doorbell_watcher::DoorbellWatchers;

/// The longest sleep while a task must be polled, as on a GPU or a network with no descriptor.
const MAX_POLLING_SLEEP: Duration = Duration::from_millis(1);

/// After this many wake-ups in a row with no progress, the thread sleeps briefly with nothing
/// armed. Such wake-ups are for other threads' calls, whose peers pay a system call for each ring.
const FALSE_ALARMS: u32 = 2;

/// Ends the progress thread's sleep, or prevents its next sleep.
#[derive(Default)]
pub(crate) struct Waker {
    is_woken: AtomicBool,
    thread: OnceLock<Thread>,
    /// Whether the progress thread waits for descriptors, among which is `event`.
    is_polling: AtomicBool,
    event: OnceLock<OwnedFd>,
}

impl Waker {
    /// Opens `event` on the calling thread. The progress thread might not run until much later, and
    /// would then take a descriptor at a time that no call accounts for.
    pub(crate) fn new() -> Self {
        let waker = Self::default();
        waker.open_event();
        waker
    }

    /// Opens `event` unless it is open, and says whether it is.
    fn open_event(&self) -> bool {
        self.event.get().is_some()
            || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .is_ok_and(|event| self.event.set(event).is_ok())
    }

    pub(crate) fn wake(&self) {
        if self.is_woken.swap(true, SeqCst) {
            return;
        }
        match self.event.get().filter(|_| self.is_polling.load(SeqCst)) {
            Some(event) => drop(rustix::io::write(event, &1_u64.to_ne_bytes())),
            None => self.thread.get().into_iter().for_each(Thread::unpark),
        }
    }
}

pub(crate) struct Sleeper {
    waker: Arc<Waker>,
    watchers: DoorbellWatchers,
    doorbells: Vec<ArmedDoorbell>,
    descriptors: Vec<PollFd<'static>>,
    /// How many times in a row the thread has gone to sleep with no progress or ring in between.
    quiet_passes: u32,
    false_alarms: u32,
}

impl Sleeper {
    /// A sleeper for the calling thread. It allocates what the usual sleeps need now, so that
    /// timing does not decide which call allocates.
    pub(crate) fn new(waker: Arc<Waker>) -> Self {
        waker.thread.get_or_init(thread::current);
        let for_watchers = waker.clone();
        Self {
            watchers: DoorbellWatchers::new(Arc::new(move || for_watchers.wake())),
            waker,
            doorbells: Vec::with_capacity(8),
            descriptors: Vec::with_capacity(64),
            quiet_passes: 0,
            false_alarms: 0,
        }
    }

    /// Call this before each pass over the tasks. A wake-up from now on ends the next sleep.
    pub(crate) fn begin_pass(&mut self) {
        // Whatever woke the thread may have disarmed a source, or added a task with unarmed
        // sources.
        if self.waker.is_woken.swap(false, SeqCst) {
            self.false_alarms += u32::from(self.quiet_passes == 1);
            self.quiet_passes = 0;
        }
    }

    pub(crate) fn note_progress(&mut self) {
        self.quiet_passes = 0;
        self.false_alarms = 0;
    }

    /// Sleeps on the sources that `list` gives, for at most the time that it returns. Nothing has
    /// moved for `idle`. It may return at once, to have the tasks polled again.
    pub(crate) fn sleep(
        &mut self,
        idle: Duration,
        list: impl FnOnce(&mut dyn FnMut(WakeSource)) -> Option<Duration>,
    ) {
        let short_sleep = (idle / 8).min(MAX_POLLING_SLEEP);
        if self.doorbells.iter().any(ArmedDoorbell::has_rung) {
            self.quiet_passes = 0;
        }
        self.doorbells.clear();
        self.descriptors.clear();
        if self.false_alarms >= FALSE_ALARMS {
            self.false_alarms = FALSE_ALARMS - 1;
            self.quiet_passes = 0;
            return self.park(short_sleep);
        }

        let mut next_timer = Duration::MAX;
        let limit = list(&mut |source| match source {
            WakeSource::Timer(time) => next_timer = next_timer.min(time),
            WakeSource::Doorbell(doorbell) => self.doorbells.push(doorbell.arm()),
            WakeSource::Descriptor { descriptor, writes } => {
                self.descriptors.push(poll_fd(descriptor, writes));
            }
        });
        self.quiet_passes = self.quiet_passes.saturating_add(1);
        // Something may have arrived after the last poll, and before the sources were armed.
        if self.quiet_passes == 1 {
            return;
        }
        let is_watching = self.start_watching();
        let mut limit = limit.filter(|_| is_watching).unwrap_or(short_sleep).min(next_timer);
        // A peer that sent just as a doorbell was armed may not have rung it.
        if self.quiet_passes == 2 && !self.doorbells.is_empty() {
            limit = limit.min(MAX_POLLING_SLEEP);
        }

        let start = Instant::now();
        if self.descriptors.is_empty() {
            self.park(limit)
        } else {
            self.poll(limit)
        }
        let is_armed = !(self.doorbells.is_empty() && self.descriptors.is_empty());
        let was_woken = is_armed && start.elapsed() < limit;
        self.false_alarms = if was_woken { self.false_alarms + 1 } else { 0 };
    }

    /// Gives each doorbell to a watcher, and opens the descriptor that wakes this thread. Returns
    /// whether the process had the threads and the descriptor for that.
    fn start_watching(&mut self) -> bool {
        self.doorbells.iter().all(|doorbell| self.watchers.watch(doorbell))
            && (self.descriptors.is_empty() || self.waker.open_event())
    }

    fn park(&self, limit: Duration) {
        if !self.waker.is_woken.load(SeqCst) {
            thread::park_timeout(limit);
        }
    }

    fn poll(&mut self, limit: Duration) {
        let event = self.waker.event.get();
        self.descriptors.extend(event.map(|event| poll_fd(event.as_raw_fd(), false)));
        self.waker.is_polling.store(true, SeqCst);
        if !self.waker.is_woken.load(SeqCst) {
            let _ = poll(&mut self.descriptors, Timespec::try_from(limit).ok().as_ref());
        }
        self.waker.is_polling.store(false, SeqCst);
        event.map(|event| rustix::io::read(event, &mut [0; size_of::<u64>()]));
    }
}

/// A network's descriptor, to be polled.
pub(crate) fn poll_fd(descriptor: RawFd, writes: bool) -> PollFd<'static> {
    // SAFETY: the number only goes to `poll`. Another thread may close the descriptor meanwhile,
    // which only ends or wastes the sleep.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    PollFd::from_borrowed_fd(descriptor, if writes { PollFlags::OUT } else { PollFlags::IN })
}
