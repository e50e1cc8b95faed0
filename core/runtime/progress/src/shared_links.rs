//! A rank's shared links, and their place on the worker.

use std::{
    mem,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use oxccl_link::{CommInfo, Multiplexer, OobChannel, SharedLinks, SharedLinksQueue, WakeSource};
use oxccl_os::Process;

use crate::worker::{self, Task};

/// Closes the links when it is dropped.
pub struct SharedLinksOwner {
    task: Arc<Upkeep>,
    process: Process,
}

struct Upkeep {
    links: Arc<SharedLinks>,
    enlisted: AtomicBool,
}

impl SharedLinksOwner {
    /// As [`SharedLinks::new`]. No news may have come to the `mailbox` yet.
    pub fn new(
        setup: CommInfo,
        courier: Box<dyn OobChannel>,
        mailbox: &Arc<SharedLinksQueue>,
    ) -> Self {
        let links = Arc::new(SharedLinks::new(setup, courier, mailbox.clone()));
        let task = Arc::new(Upkeep { links, enlisted: AtomicBool::new(false) });
        mailbox.wake_with(worker::waker(&task));
        Self { task, process: Process::current() }
    }

    /// None in a forked child, which must leave its parent's rings and connections alone.
    pub fn links(&self) -> Option<&Arc<SharedLinks>> {
        self.process.is_current().then_some(&self.task.links)
    }
}

impl Drop for SharedLinksOwner {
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
        self.links.has_work() && self.links.poll(now)
    }

    fn has_work(&self) -> bool {
        self.links.has_work()
    }

    fn wake_sources(&self, found: &mut dyn FnMut(WakeSource)) -> Option<Duration> {
        self.links.wake_sources(found).then_some(Duration::MAX)
    }

    fn abort_after_panic(&self) {
        self.links.abort("oxccl's bootstrap thread panicked");
    }
}
