//! A rank's shared links, as a task of the progress thread.

use std::{
    mem,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use oxccl_link::{CommInfo, Multiplexer, OobChannel, SharedLinks, SharedLinksQueue, WakeSource};
use oxccl_os::Process;

use crate::progress_thread::{self, ProgressTask};

/// Closes the links when it is dropped.
pub struct SharedLinksOwner {
    task: Arc<SharedLinksTask>,
    process: Process,
}

struct SharedLinksTask {
    links: Arc<SharedLinks>,
    is_queued: AtomicBool,
}

impl SharedLinksOwner {
    /// As [`SharedLinks::new`]. No event may have been posted to `queue` yet.
    pub fn new(comm: CommInfo, oob: Box<dyn OobChannel>, queue: &Arc<SharedLinksQueue>) -> Self {
        let links = Arc::new(SharedLinks::new(comm, oob, queue.clone()));
        let task = Arc::new(SharedLinksTask { links, is_queued: AtomicBool::new(false) });
        queue.wake_with(progress_thread::waker(&task));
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

impl ProgressTask for SharedLinksTask {
    fn is_queued(&self) -> &AtomicBool {
        &self.is_queued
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
        self.links.abort("oxccl's progress thread panicked");
    }
}
