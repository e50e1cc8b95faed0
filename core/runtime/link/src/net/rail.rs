//! One connection of a network plugin, with whatever registration its buffers need.

mod registering;

use std::{os::fd::RawFd, sync::Arc, time::Duration};

use abi_stable::std_types::RString;
use oxccl_abi::{ConnectionBox, MemoryKind, NetBuffer};

use self::registering::{LockedConn, RegisteringConn};
use super::NetLink;
use crate::{LinkResources, RawBuf};

/// The result of a plugin's method. After an error, the connection is unusable.
pub(crate) type NetResult<T> = Result<T, RString>;

/// The most messages that are outstanding each way on a rail.
pub(super) const MAX_POSTED: usize = 16;
const _: () = assert!(MAX_POSTED <= oxccl_abi::NET_QUEUE);

/// The direction of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
}

/// What an adapter requires of the memory that it is given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryRules {
    pub(crate) registration: bool,
    /// The kind by which the adapter takes a device's memory, if it does.
    pub(crate) device: Option<MemoryKind>,
    /// Whether it takes dma-bufs too. As in NCCL, memory that has one is then registered by it.
    pub(crate) takes_dma_buf: bool,
}

pub(crate) struct RailConn {
    kind: RailKind,
    /// False once the connection has said that it has no timers.
    may_have_timers: bool,
}

enum RailKind {
    Plain(ConnectionBox),
    /// Behind a lock, because whichever thread drops a stable range must end its registrations.
    Registering(Arc<LockedConn>),
}

/// # Safety
/// As for [`RailConn::post`], and the buffer must be registered if the network needs that.
#[inline]
unsafe fn post(
    connection: &mut ConnectionBox,
    buffer: NetBuffer,
    direction: Direction,
) -> NetResult<()> {
    // SAFETY: the caller keeps the buffer valid until it completes, and has registered it.
    unsafe {
        match direction {
            Direction::In => connection.post_receive(buffer).into_result(),
            Direction::Out => connection.post_send(buffer).into_result(),
        }
    }
}

impl RailConn {
    pub(crate) fn new(connection: ConnectionBox, rules: MemoryRules) -> Self {
        let kind = match rules.registration {
            true => RailKind::Registering(LockedConn::new(connection, rules)),
            false => RailKind::Plain(connection),
        };
        Self { kind, may_have_timers: true }
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut ConnectionBox) -> NetResult<T>) -> NetResult<T> {
        match &mut self.kind {
            RailKind::Plain(connection) => work(connection),
            RailKind::Registering(locked) => {
                locked.with(|registering| work(&mut registering.connection))
            }
        }
    }

    pub(crate) fn is_ready(&mut self) -> NetResult<bool> {
        self.with(|connection| connection.ready().into_result())
    }

    pub(super) fn registers(&self) -> bool {
        matches!(self.kind, RailKind::Registering(_))
    }

    pub(super) fn takes_device_memory(&self) -> bool {
        let RailKind::Registering(locked) = &self.kind else { return false };
        locked.with(|registering| Ok(registering.rules.device.is_some())) == Ok(true)
    }

    /// Posts a send or a receive.
    ///
    /// # Safety
    /// The buffer must stay valid, and unchanged or else unused, until it has completed or the rail
    /// is dropped.
    #[inline]
    pub(crate) unsafe fn post(&mut self, buffer: NetBuffer, direction: Direction) -> NetResult<()> {
        match &mut self.kind {
            RailKind::Plain(_) if buffer.kind != MemoryKind::HOST => {
                Err("the network takes no device memory".into())
            }
            // SAFETY: the caller keeps the buffer valid, and this network needs no registration.
            RailKind::Plain(connection) => unsafe { post(connection, buffer, direction) },
            RailKind::Registering(locked) => {
                // SAFETY: the caller keeps the buffer valid.
                locked.with(|registering| unsafe { registering.post(buffer, direction, locked) })
            }
        }
    }

    /// How many more sends have completed.
    #[inline]
    pub(crate) fn poll_send(&mut self) -> NetResult<usize> {
        match &mut self.kind {
            RailKind::Plain(connection) => connection.poll_send().into_result(),
            RailKind::Registering(locked) => locked.with(RegisteringConn::poll_send),
        }
    }

    /// The size of the oldest receive's message, once it can be used.
    #[inline]
    pub(crate) fn poll_receive(&mut self) -> NetResult<Option<usize>> {
        match &mut self.kind {
            RailKind::Plain(connection) => {
                Ok(connection.poll_receive().into_result()?.into_option())
            }
            RailKind::Registering(locked) => locked.with(RegisteringConn::poll_receive),
        }
    }

    /// Runs the connection's timers, and returns the time until the next, if it has any.
    pub(crate) fn run_timers(&mut self) -> NetResult<Option<Duration>> {
        if !self.may_have_timers {
            return Ok(None);
        }
        let next = self.with(|connection| connection.run_timers().into_result())?.into_option();
        self.may_have_timers = next.is_some();
        Ok(next.map(Duration::from_nanos))
    }

    /// The bytes that have arrived, if the network counts them. A poll reports any error.
    pub(super) fn bytes_received(&mut self) -> u64 {
        self.with(|connection| connection.bytes_received().into_result()).unwrap_or(0)
    }

    /// The descriptor on which progress would show, and whether it is awaited for writing.
    pub(super) fn descriptor(&mut self, direction: Direction) -> Option<(RawFd, bool)> {
        let wake =
            self.with(|connection| connection.wake(direction == Direction::Out).into_result());
        wake.ok()?.into_option().map(|wake| (wake.descriptor, wake.writable))
    }
}

impl Drop for RailConn {
    fn drop(&mut self) {
        // A thread that is dropping a stable range may hold the other reference.
        if let RailKind::Registering(locked) = &self.kind {
            locked.close();
        }
    }
}

impl LinkResources {
    /// Whether any of the rank's networks registers memory.
    pub fn may_register(&self) -> bool {
        self.transports.nets.iter().any(|net| net.properties.needs_registration)
    }
}

impl NetLink {
    /// Whether the link's network registers memory. A link with no connections may get any of the
    /// rank's networks.
    pub fn may_register(&self, resources: &LinkResources) -> bool {
        let mut nets = resources.transports.nets.iter();
        nets.any(|net| {
            net.properties.needs_registration && (!self.is_connected() || net.name == self.plugin)
        })
    }
}

/// Host memory, to be posted.
#[inline]
pub(crate) fn host_buffer(bytes: RawBuf) -> NetBuffer {
    NetBuffer { address: bytes.start(), size: bytes.size(), kind: MemoryKind::HOST, key: 0 }
}
