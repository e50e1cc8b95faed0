//! What the runtime's threads and the proxy's threads share of one connection.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
};

use oxccl_sdk::{Error, Result, lock};

use crate::comm::{NetComm, Registered};

/// A buffer of the runtime's.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    /// Its region means nothing unless it is on a device.
    pub(crate) memory: Registered,
    /// Whether the plugin must use it directly, since the host cannot copy it.
    pub(crate) is_on_device: bool,
}

#[derive(Default)]
pub(crate) struct MailboxState {
    /// The plugin's connection, once it is made.
    pub(crate) comm: Option<Arc<NetComm>>,
    /// The buffers whose messages are not complete, oldest first. Host memory is touched only under
    /// the lock.
    pub(crate) buffers: VecDeque<Buffer>,
    /// The sizes of the complete messages that the runtime has not collected.
    pub(crate) completed: VecDeque<usize>,
    /// The chunks in device memory that the plugin is using, or is about to be given.
    pub(crate) device_chunks: usize,
    /// Why no further message will complete.
    pub(crate) failure: Option<Error>,
}

impl MailboxState {
    /// Completes the oldest buffer's message.
    pub(super) fn complete(&mut self, size: usize) {
        self.completed.extend(self.buffers.pop_front().map(|_| size));
    }

    /// Gives the buffers back. A channel that is still running then closes.
    pub(crate) fn fail(&mut self, why: Error) {
        self.failure.get_or_insert(why);
        self.buffers.clear();
    }
}

#[derive(Default)]
pub(crate) struct Mailbox(Mutex<MailboxState>);

impl Mailbox {
    pub(crate) fn lock(&self) -> MutexGuard<'_, MailboxState> {
        lock(&self.0)
    }

    /// Whether the connection has been made. It fails if it could not be.
    pub(crate) fn is_connected(&self) -> Result<bool> {
        match &*self.lock() {
            MailboxState { comm: None, failure: Some(why), .. } => Err(why.clone()),
            MailboxState { comm, .. } => Ok(comm.is_some()),
        }
    }

    /// As [`MailboxState::fail`].
    pub(crate) fn fail(&self, why: Error) {
        self.lock().fail(why);
    }
}
