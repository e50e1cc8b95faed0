//! A connection's transfers, which are started and tested in order.

use std::{collections::VecDeque, sync::Arc};

use oxccl_sdk::Result;

use crate::comm::{NetComm, Registered, Request};

/// What a transfer carries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    Announcement,
    Chunk,
}

pub(super) struct Requests {
    pub(super) comm: Arc<NetComm>,
    /// The transfers that the plugin has not accepted yet, and the requests of those that it has.
    waiting: VecDeque<(Content, Registered)>,
    started: VecDeque<(Content, Request)>,
    flush: Option<Request>,
}

impl Requests {
    pub(super) fn new(comm: Arc<NetComm>) -> Self {
        Self { comm, waiting: VecDeque::new(), started: VecDeque::new(), flush: None }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.started.is_empty() && self.flush.is_none()
    }

    /// Queues a transfer.
    ///
    /// # Safety
    /// The memory must be left to the plugin until the transfer completes, or the connection is
    /// closed.
    pub(super) unsafe fn push(&mut self, content: Content, memory: Registered) {
        self.waiting.push_back((content, memory));
    }

    /// Starts the transfers that the plugin accepts, and returns the oldest if it has completed.
    pub(super) fn poll(&mut self) -> Result<Option<Content>> {
        while let Some(&(content, memory)) = self.waiting.front()
            // SAFETY: the caller of `push` guaranteed the memory.
            && let Some(request) = unsafe { self.comm.start(memory) }?
        {
            self.waiting.pop_front();
            self.started.push_back((content, request));
        }
        let Some(&(content, oldest)) = self.started.front() else { return Ok(None) };
        // SAFETY: a request leaves the queue when it is done.
        let is_done = unsafe { self.comm.test(oldest) }?;
        Ok(self.started.pop_front_if(|_| is_done).map(|_| content))
    }

    /// Makes what was received into `memory` visible to its device. It must be called with the same
    /// memory until it returns true.
    ///
    /// # Safety
    /// As for [`Self::push`].
    pub(super) unsafe fn flush(&mut self, memory: Registered) -> Result<bool> {
        // SAFETY: the caller guarantees the memory, and a request is forgotten when it is done.
        self.flush = unsafe {
            match self.flush {
                None => self.comm.flush(memory)?,
                Some(request) => (!self.comm.test(request)?).then_some(request),
            }
        };
        Ok(self.flush.is_none())
    }
}
