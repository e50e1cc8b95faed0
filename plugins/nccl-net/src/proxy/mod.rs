//! The two threads on which a rank calls its plugin, as NCCL's proxy has them.

mod progress;

use std::{
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use oxccl_sdk::{LogLevel, Process, Result, lock};

pub(crate) use self::progress::Progress;
use self::progress::ProgressThread;
use crate::{NET, service::Service};

/// How long a proxy that is no longer needed waits for its peers to close their ends.
const CLOSING_LIMIT: Duration = Duration::from_secs(2);

/// How many failed connections stay open, beyond one for each that works.
const SPARE_UNCLOSED: usize = 16;

/// The network, its listeners and its connections hold the proxy. Its own threads never do.
pub(crate) struct Proxy {
    pub(crate) service: Arc<Service>,
    pub(crate) progress: Arc<Progress>,
    thread: Mutex<Option<ProgressThread>>,
    has_stopped: AtomicBool,
    pub(crate) process: Process,
}

impl Proxy {
    pub(crate) fn start() -> Result<Self> {
        let service = Service::start()?;
        let (progress, thread) =
            Progress::start(service.clone()).inspect_err(|_| service.stop_after(|| ()))?;
        let thread = Mutex::new(Some(thread));
        Ok(Self {
            service,
            progress,
            thread,
            has_stopped: false.into(),
            process: Process::current(),
        })
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.has_stopped.load(Relaxed)
    }

    /// Whether it should be stopped, to close the connections that have failed. Stopping makes the
    /// connections that are in use fail at their peers. Waiting until the failed ones outnumber those
    /// keeps stops from spreading through the job.
    pub(crate) fn has_too_many_unclosed(self: &Arc<Self>) -> bool {
        self.progress.unclosed() > SPARE_UNCLOSED + Arc::strong_count(self)
    }

    /// Waits until `is_done`, for `limit` at most. Returns whether it is.
    pub(crate) fn wait(&self, limit: Duration, is_done: impl Fn() -> bool) -> bool {
        let start = Instant::now();
        while !is_done() {
            if start.elapsed() > limit || self.has_stopped() {
                return false;
            }
            self.progress.wake();
            thread::sleep((start.elapsed() / 8).min(Duration::from_millis(5)));
        }
        true
    }

    /// Closes every connection, whatever is in flight. As when NCCL aborts, the progress thread
    /// stops first, and the plugin is never polled on this proxy again.
    pub(crate) fn stop(&self) {
        // The lock makes a second caller wait until the connections are closed.
        let mut thread = lock(&self.thread);
        let Some(thread) = thread.take() else { return };
        self.has_stopped.store(true, Relaxed);
        self.progress.stop();
        let unclosed = thread.join().unwrap_or_default();
        if !unclosed.is_empty() {
            let count = unclosed.len();
            NET.log(LogLevel::INFO, &format!("aborting {count} connections"));
        }
        // SAFETY: the progress thread has stopped.
        self.service.stop_after(move || unclosed.iter().for_each(|comm| unsafe { comm.close() }));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // A forked child has neither thread, and must not finalise the plugin.
            return mem::forget((
                self.service.clone(),
                self.progress.clone(),
                self.thread.get_mut().map(Option::take).ok(),
            ));
        }
        // A task of the service may give the progress thread a channel, so look at it first.
        self.wait(CLOSING_LIMIT, || self.service.is_idle() && self.progress.is_idle());
        self.stop();
    }
}
