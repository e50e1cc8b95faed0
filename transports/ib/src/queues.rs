//! The [`Queues`] trait: what the protocol needs from an adapter. Tests simulate it.

use std::{any::Any, os::fd::OwnedFd, sync::Arc};

use oxccl_sdk::{MemoryKind, NetBuffer, Result};

/// The queue pairs of one connection, and their shared completion queue. Dropping it ends all their
/// work.
pub(crate) trait Queues {
    fn limits(&self) -> QpLimits;

    /// Pins memory for use by these queue pairs.
    fn pin(&self, memory: &MemoryRange, access: Access) -> Result<Arc<MemoryRegion>>;

    /// Adds a queue pair, after the others, that is connected to this adapter itself.
    fn add_loopback(&mut self) -> Result<()>;

    /// Posts a work request on a queue pair that has room for it.
    ///
    /// # Safety
    /// Its memory must stay valid until the work is done, or for inline work until this returns.
    unsafe fn post(&mut self, qp: usize, work: WorkRequest) -> Result<()>;

    /// Posts a receive for one [`Opcode::Send`], or for the immediate data of one
    /// [`Opcode::Write`].
    ///
    /// # Safety
    /// The room must stay valid and unused until its completion.
    unsafe fn post_recv(&mut self, qp: usize, id: u64, room: Sge) -> Result<()>;

    fn poll(&mut self) -> Result<Option<WorkCompletion>>;

    /// Reads the adapter's asynchronous events, and fails if they show that the queue pairs cannot
    /// work.
    fn check_events(&mut self) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QpLimits {
    pub(crate) qps: usize,
    /// The depth of a send queue. A request occupies the queue until it, or a later request, has
    /// signalled.
    pub(crate) depth: u64,
    /// The most bytes that can be sent inline.
    pub(crate) inline: usize,
    /// The most bytes in one work request.
    pub(crate) largest: usize,
}

/// A scatter-gather entry: pinned bytes, here or at the peer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sge {
    pub(crate) address: u64,
    pub(crate) size: u32,
    pub(crate) key: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkRequest {
    pub(crate) id: u64,
    pub(crate) opcode: Opcode,
    pub(crate) local: Sge,
    /// Whether the request generates a completion when it succeeds.
    pub(crate) signals: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Opcode {
    Send { imm: u32, inline: bool },
    Write { to: Sge, imm: Option<u32> },
    Read { from: Sge },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkCompletion {
    pub(crate) id: u64,
    /// 0 for success.
    pub(crate) status: u32,
    pub(crate) vendor: u32,
    /// For a receive, the size and the immediate data.
    pub(crate) size: u32,
    pub(crate) imm: u32,
}

/// The access to a region. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Access {
    /// The adapter reads the region.
    Source,
    /// The adapter writes the region for this end's receives and reads.
    Local,
    /// Peers write the region.
    Target,
}

#[derive(Debug)]
pub(crate) struct MemoryRange {
    pub(crate) address: usize,
    pub(crate) size: usize,
    pub(crate) kind: MemoryKind,
    /// The dma-buf that holds the memory, and the offset in it.
    pub(crate) dma_buf: Option<(OwnedFd, u64)>,
}

impl MemoryRange {
    pub(crate) fn of(buffer: NetBuffer) -> Self {
        Self { address: buffer.address.addr(), size: buffer.size, kind: buffer.kind, dma_buf: None }
    }

    pub(crate) fn holds(&self, buffer: &NetBuffer) -> bool {
        let offset = buffer.address.addr().checked_sub(self.address);
        offset.and_then(|offset| self.size.checked_sub(offset)) >= Some(buffer.size)
    }
}

/// Memory that is pinned until this is dropped.
pub(crate) struct MemoryRegion {
    pub(crate) access: Access,
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
    pub(crate) _pin: Box<dyn Any + Send + Sync>,
}
