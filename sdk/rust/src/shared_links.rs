//! A rank's shared links, and their place on the worker.

use std::{
    mem,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use oxccl_engine::{Courier, Mailbox, Setup, SharedLinks, WakeSource};
use oxccl_fork::Process;

use crate::drive::worker::{self, Task};

/// The membership channel on which ranks make their shared links.
pub(crate) const CHANNEL: u64 = u64::MAX - 4;

/// Closes the links when it is dropped.
pub(crate) struct Owner {
    task: Arc<Upkeep>,
    process: Process,
}

struct Upkeep {
    links: Arc<SharedLinks>,
    enlisted: AtomicBool,
}

impl Owner {
    /// As [`SharedLinks::new`]. No news may have come to the `mailbox` yet.
    pub(crate) fn new(setup: Setup, courier: Box<dyn Courier>, mailbox: &Arc<Mailbox>) -> Self {
        let links = Arc::new(SharedLinks::new(setup, courier, mailbox.clone()));
        let task = Arc::new(Upkeep { links, enlisted: AtomicBool::new(false) });
        mailbox.wake_with(worker::waker(&task));
        Self { task, process: Process::current() }
    }

    /// None in a forked child, which must leave its parent's rings and connections alone.
    pub(crate) fn links(&self) -> Option<&Arc<SharedLinks>> {
        self.process.is_current().then_some(&self.task.links)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        match self.links() {
            Some(links) => links.close(),
            None => mem::forget(self.task.clone()),
        }
    }
}

impl Task for Upkeep {
    fn enlisted(&self) -> &AtomicBool {
        &self.enlisted
    }

    fn advance(&self, now: Instant) -> bool {
        self.links.has_work() && self.links.tend(now)
    }

    fn has_work(&self) -> bool {
        self.links.has_work()
    }

    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> Option<Duration> {
        self.links.wake_sources(found).then_some(Duration::MAX)
    }

    fn abort_after_panic(&self) {
        self.links.abort("oxccl's background thread panicked");
    }
}
