//! The process's one bootstrap thread, which runs all control connections, and its deadlines.

use std::{
    cell::Cell,
    sync::{Mutex, mpsc},
    time::Duration,
};

use oxccl_os::{PerProcess, lock};
use tokio::{
    runtime::{Builder, Handle},
    time::Instant,
};

use crate::Error;

/// Used in place of "no timeout", so that arithmetic on instants cannot overflow.
const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

static RUNTIME: PerProcess<Mutex<Option<Handle>>> = PerProcess::new();

thread_local! {
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Whether this is the bootstrap thread, which must never wait for itself.
pub(crate) fn is_current() -> bool {
    IS_BACKGROUND.get()
}

/// Runs `task` on the bootstrap thread and waits for its result.
pub(crate) fn run<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> Result<T, Error> {
    if is_current() {
        return Err(Error::Invalid(
            "a control channel's event handler cannot create or join a job".into(),
        ));
    }
    let (sender, result) = mpsc::channel();
    runtime()?.spawn(async move { sender.send(task.await).ok() });
    let outcome = result.recv().map_err(std::io::Error::other);
    outcome.map_err(Error::system("finish a task on the bootstrap thread"))
}

fn runtime() -> Result<Handle, Error> {
    let mut slot = lock(RUNTIME.get());
    if let Some(handle) = &*slot {
        return Ok(handle.clone());
    }
    let handle = start().map_err(Error::system("start the bootstrap thread"))?;
    Ok(slot.insert(handle).clone())
}

fn start() -> std::io::Result<Handle> {
    let (sender, started) = mpsc::channel();
    // Without a stack size, the standard library would look for one in the environment.
    let thread = std::thread::Builder::new().name("oxccl-bootstrap".into()).stack_size(2 << 20);
    thread.spawn(move || {
        IS_BACKGROUND.set(true);
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                sender.send(Ok(runtime.handle().clone())).ok();
                runtime.block_on(std::future::pending())
            }
            Err(error) => drop(sender.send(Err(error))),
        }
    })?;
    started.recv().map_err(std::io::Error::other)?
}

/// The instant at which `timeout`, starting now, runs out.
pub(crate) fn deadline(timeout: Option<Duration>) -> Instant {
    Instant::now() + timeout.unwrap_or(FOREVER).min(FOREVER)
}

/// The time left until `deadline`.
pub(crate) fn remaining(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// The next pause between failed attempts, after one of `pause`.
pub(crate) fn back_off(pause: Duration) -> Duration {
    (pause * 2).clamp(Duration::from_millis(5), Duration::from_millis(250))
}
