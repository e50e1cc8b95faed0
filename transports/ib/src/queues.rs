//! What the protocol needs of an adapter.

use std::{any::Any, os::fd::OwnedFd, sync::Arc};

use oxccl_sdk::{MemoryKind, NetBuffer, Result};

/// The queue pairs of one connection, called lanes, and their one queue of completions. Dropping
/// it ends all their work.
pub(crate) trait Queues {
    fn limits(&self) -> Limits;

    /// Pins memory for these lanes.
    fn pin(&self, memory: &Memory, access: Access) -> Result<Arc<Region>>;

    /// Adds a lane, after the others, that leads to this adapter itself.
    fn add_loopback(&mut self) -> Result<()>;

    /// Queues work on a lane that has room for it.
    ///
    /// # Safety
    /// Its memory must stay valid until the work is done, or for inline work until this returns.
    unsafe fn post(&mut self, lane: usize, work: Work) -> Result<()>;

    /// Queues room for one [`Action::Send`], or for the note of one [`Action::Write`].
    ///
    /// # Safety
    /// The room must stay valid and unused until its completion.
    unsafe fn expect(&mut self, lane: usize, id: u64, room: Span) -> Result<()>;

    fn poll(&mut self) -> Result<Option<Completion>>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) lanes: usize,
    /// The most work that a lane holds. Work is held until it, or later work, has signalled.
    pub(crate) depth: u64,
    /// The most bytes that the adapter copies as they are posted.
    pub(crate) inline: usize,
    /// The most bytes that one piece of work moves.
    pub(crate) largest: usize,
}

/// Pinned bytes, here or at the peer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    pub(crate) address: u64,
    pub(crate) size: u32,
    pub(crate) key: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(crate) id: u64,
    pub(crate) action: Action,
    pub(crate) local: Span,
    /// Whether it has a completion when it succeeds.
    pub(crate) signals: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Send { note: u32, inline: bool },
    Write { to: Span, note: Option<u32> },
    Read { from: Span },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Completion {
    pub(crate) id: u64,
    /// 0 for success.
    pub(crate) status: u32,
    pub(crate) vendor: u32,
    /// For what has arrived, its size and the sender's note.
    pub(crate) size: u32,
    pub(crate) note: u32,
}

/// Each allows what those before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Access {
    /// The adapter reads it.
    Source,
    /// The adapter writes it, where this end says.
    Local,
    /// Peers write it.
    Target,
}

#[derive(Debug)]
pub(crate) struct Memory {
    pub(crate) address: usize,
    pub(crate) size: usize,
    pub(crate) kind: MemoryKind,
    /// The dma-buf that holds it, and its offset there.
    pub(crate) dma_buf: Option<(OwnedFd, u64)>,
}

impl Memory {
    pub(crate) fn of(buffer: NetBuffer) -> Self {
        Self { address: buffer.address.addr(), size: buffer.size, kind: buffer.kind, dma_buf: None }
    }

    pub(crate) fn holds(&self, buffer: &NetBuffer) -> bool {
        let offset = buffer.address.addr().checked_sub(self.address);
        offset.and_then(|offset| self.size.checked_sub(offset)) >= Some(buffer.size)
    }
}

/// Memory that is pinned until this is dropped.
pub(crate) struct Region {
    pub(crate) access: Access,
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
    pub(crate) _pin: Box<dyn Any + Send + Sync>,
}
