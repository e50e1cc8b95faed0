//! Detects that this process has run out of file descriptors, so that start-up fails promptly.
//!
//! An accept or a connect is retried when no descriptor is free, since other connections may be
//! about to close. The limit belongs to the whole process, so all those failures are recorded here.
//! When they have gone on for a while with no connection made, every start-up in the process fails.

use std::{
    io,
    sync::{
        LazyLock,
        atomic::{AtomicI32, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

pub use crate::error::is_shortage;

/// How many milliseconds a run of failures may last.
const LONGEST_RUN: u64 = 500;
/// A failure after a gap of more milliseconds starts a new run. Retries come more often than this.
const LONGEST_GAP: u64 = 400;
/// How often a [`ShortageWatch`] is polled. Every waiting rank wakes this often.
pub(crate) const POLL: Duration = Duration::from_millis(200);

/// When the current run's first and last failures were. The first is 0 if there is no run.
static FIRST_FAILURE: AtomicU64 = AtomicU64::new(0);
static LAST_FAILURE: AtomicU64 = AtomicU64::new(0);
/// How often the process has been found to be out of descriptors, and the latest error's code.
static SHORTAGES: AtomicU64 = AtomicU64::new(0);
static CODE: AtomicI32 = AtomicI32::new(libc::EMFILE);

/// Records a failure that will be retried, if its cause is a shortage of descriptors.
pub fn note_failure(error: &io::Error) {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    let Some(code) = error.raw_os_error().filter(|_| is_shortage(error)) else { return };
    // The retry succeeds if only the soft limit was in the way.
    if code == libc::EMFILE && oxccl_os::raise_descriptor_limit(0) {
        return;
    }
    CODE.store(code, SeqCst);
    let now = EPOCH.elapsed().as_millis() as u64 + 1;
    let gap = now.saturating_sub(LAST_FAILURE.swap(now, SeqCst));
    match FIRST_FAILURE.load(SeqCst) {
        first if first == 0 || gap > LONGEST_GAP => FIRST_FAILURE.store(now, SeqCst),
        first if now.saturating_sub(first) >= LONGEST_RUN => declare_shortage(),
        _ => {}
    }
}

/// Ends any run of failures, because a connection has been made.
pub(crate) fn note_progress() {
    FIRST_FAILURE.store(0, SeqCst);
}

/// Fails every start-up that is under way in this process.
pub(crate) fn declare_shortage() {
    SHORTAGES.fetch_add(1, SeqCst);
}

/// Watches for a shortage that is declared from now on.
#[derive(Clone, Copy)]
pub(crate) struct ShortageWatch(u64);

impl ShortageWatch {
    pub(crate) fn watch() -> ShortageWatch {
        ShortageWatch(SHORTAGES.load(SeqCst))
    }

    /// Fails if a shortage has been declared.
    pub(crate) fn check(self) -> Result<(), crate::Error> {
        if SHORTAGES.load(SeqCst) == self.0 {
            return Ok(());
        }
        Err(crate::Error::out_of_descriptors(&io::Error::from_raw_os_error(CODE.load(SeqCst))))
    }

    /// Returns once a shortage has been declared.
    pub(crate) async fn wait(self) -> crate::Error {
        loop {
            match self.check() {
                Ok(()) => tokio::time::sleep(POLL).await,
                Err(error) => return error,
            }
        }
    }
}
