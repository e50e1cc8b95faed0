//! One of a link's connections, encrypted or not.

use std::{os::fd::RawFd, time::Duration};

use oxccl_abi::{MemoryKind, NetBuffer};

use super::{
    encrypted::EncryptedConn,
    rail::{Direction, NetResult, RailConn},
};
use crate::RawBuf;

/// The methods are those of [`RailConn`].
pub(super) enum Conn {
    Clear(RailConn),
    Encrypted(Box<EncryptedConn>),
}

impl Conn {
    /// Whether the plugin registers the buffers that are posted here.
    pub(super) fn registers(&self) -> bool {
        matches!(self, Self::Clear(rail) if rail.registers())
    }

    pub(super) fn takes_device_memory(&self) -> bool {
        matches!(self, Self::Clear(rail) if rail.takes_device_memory())
    }

    /// # Safety
    /// As for [`RailConn::post`].
    #[inline]
    pub(super) unsafe fn post(&mut self, buffer: NetBuffer, direction: Direction) -> NetResult<()> {
        match self {
            // SAFETY: the caller keeps the buffer valid until it completes.
            Self::Clear(rail) => unsafe { rail.post(buffer, direction) },
            Self::Encrypted(_) if buffer.kind != MemoryKind::HOST => {
                Err("an encrypted connection takes no device memory".into())
            }
            // SAFETY: the caller keeps the buffer valid until it completes, and it is on the host.
            Self::Encrypted(conn) => unsafe {
                conn.post(RawBuf::new(buffer.address, buffer.size), direction)
            },
        }
    }

    #[inline]
    pub(super) fn poll_send(&mut self) -> NetResult<usize> {
        match self {
            Self::Clear(rail) => rail.poll_send(),
            Self::Encrypted(conn) => conn.poll_send(),
        }
    }

    #[inline]
    pub(super) fn poll_receive(&mut self) -> NetResult<Option<usize>> {
        match self {
            Self::Clear(rail) => rail.poll_receive(),
            Self::Encrypted(conn) => conn.poll_receive(),
        }
    }

    pub(super) fn run_timers(&mut self) -> NetResult<Option<Duration>> {
        match self {
            Self::Clear(rail) => rail.run_timers(),
            Self::Encrypted(conn) => conn.rail.run_timers(),
        }
    }

    pub(super) fn bytes_received(&mut self) -> u64 {
        match self {
            Self::Clear(rail) => rail.bytes_received(),
            Self::Encrypted(conn) => conn.rail.bytes_received(),
        }
    }

    pub(super) fn descriptor(&mut self, direction: Direction) -> Option<(RawFd, bool)> {
        match self {
            Self::Clear(rail) => rail.descriptor(direction),
            Self::Encrypted(conn) => conn.descriptor(direction),
        }
    }
}
