//! What the rest of the library does about held streams: waits that a hold cannot block, and
//! releases.

use std::{
    sync::{
        Arc, Weak,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use oxccl_engine::CommError;

use crate::{hold_monitor, resources::DeviceResources};

/// How often a wait in the driver looks for a failure.
const INTERVAL: Duration = Duration::from_millis(2);

/// Runs on another thread a driver call that a held stream would block.
/// It returns the result, or else the first reason that `gives_up` returns, and then leaves the
/// thread to end by itself.
pub fn wait_unless<T: Send + 'static, E>(
    blocking: impl Fn() -> T + Send + Sync + 'static,
    gives_up: impl Fn() -> Option<E>,
) -> Result<T, E> {
    gives_up().map_or(Ok(()), Err)?;
    wait_on_thread(blocking, gives_up)
}

/// As [`wait_unless`], but the call is made even if there is a reason to give up from the start.
fn wait_on_thread<T: Send + 'static, E>(
    blocking: impl Fn() -> T + Send + Sync + 'static,
    gives_up: impl Fn() -> Option<E>,
) -> Result<T, E> {
    let blocking = Arc::new(blocking);
    let (sender, receiver) = mpsc::channel();
    let on_thread = blocking.clone();
    let wait = move || {
        let result = on_thread();
        // The caller may need to be the last owner of what the call uses.
        drop(on_thread);
        drop(sender.send(result));
    };
    // If no thread starts, the channel closes and this thread makes the call.
    drop(thread::Builder::new().name("oxccl-wait".into()).spawn(wait));
    loop {
        match receiver.recv_timeout(INTERVAL) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => gives_up().map_or(Ok(()), Err)?,
            Err(RecvTimeoutError::Disconnected) => return Ok(blocking()),
        }
    }
}

/// A handle on whether a rank's streams are held, which does not keep its communicator alive.
#[derive(Clone, Debug)]
pub struct HoldHandle(pub(crate) Weak<DeviceResources>);

impl HoldHandle {
    /// The failure for which a stream is held, if one is.
    pub fn cause(&self) -> Option<CommError> {
        self.0.upgrade()?.hold_cause()
    }

    /// The failure, if a call that is launched now would be skipped and not held.
    pub fn released_failure(&self) -> Option<CommError> {
        self.0.upgrade()?.hold.released_failure()
    }

    /// Lets the streams continue past the calls that have been enqueued, if those fail or have
    /// failed.
    pub fn release(&self) -> Option<Release> {
        self.0.upgrade().map(Release::begin)
    }

    /// Whether the communicator has been freed.
    pub fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl PartialEq for HoldHandle {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

/// A release that is in force until the device has passed the calls that came before it.
#[must_use = "until a release is ended, a graph's failed calls look finished"]
pub struct Release {
    resources: Arc<DeviceResources>,
    number: u64,
}

impl Release {
    pub(crate) fn begin(resources: Arc<DeviceResources>) -> Self {
        Self { number: resources.hold.begin_release(), resources }
    }

    /// Waits for the device, and then ends the release.
    ///
    /// Failed calls may be queued behind a stream that another communicator holds, which the
    /// program can release only after this returns. The release then ends in the background.
    pub fn wait(self) -> Result<(), String> {
        let resources = self.resources.clone();
        let is_behind_another =
            || resources.is_aborted() && hold_monitor::another_is_held(&resources);
        wait_on_thread(move || self.finish(), || is_behind_another().then_some(()))
            .unwrap_or(Ok(()))
    }

    fn finish(&self) -> Result<(), String> {
        // The abort may come before the wait, or during it.
        self.resources.stop_graphs();
        let passed = self.resources.synchronize();
        self.resources.stop_graphs();
        self.resources.hold.end_release(self.number, self.resources.has_interrupted_calls());
        passed
    }

    /// Waits for the device on another thread, and then ends the release.
    pub fn end_in_background(self) {
        let thread = thread::Builder::new().name("oxccl-release".into());
        let started = thread.spawn(move || self.finish());
        if let Err(e) = started {
            oxccl_log::warn!(
                None,
                "failed calls will not hold their streams, for lack of a thread: {e}"
            );
        }
    }
}
