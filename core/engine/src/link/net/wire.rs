//! A plugin's connections, as a link uses them.

use abi_stable::std_types::RString;
use oxccl_abi::{ConnectionBox, MemoryKind, NetBuffer};

use crate::link::Bytes;

/// What a plugin's method gives: after an error, the connection is of no more use.
pub(crate) type Tried<T> = Result<T, RString>;

/// One connection.
pub(crate) struct Wire {
    pub(crate) connection: ConnectionBox,
    needs_registration: bool,
    /// The registration of the link's own memory.
    own_key: u64,
}

fn host(address: *mut u8, size: usize, key: u64) -> NetBuffer {
    NetBuffer { address, size, kind: MemoryKind::HOST, key }
}

impl Wire {
    pub(crate) fn new(connection: ConnectionBox, needs_registration: bool) -> Self {
        Self { connection, needs_registration, own_key: 0 }
    }

    /// Makes memory fit to be posted, until [`Self::release`].
    ///
    /// # Safety
    /// The memory must stay valid until then, or until the wire is dropped.
    pub(crate) unsafe fn prepare(&mut self, address: *mut u8, size: usize) -> Tried<NetBuffer> {
        let mut buffer = host(address, size, 0);
        if self.needs_registration {
            // SAFETY: the caller's promise.
            buffer.key = unsafe { self.connection.register(buffer) }.into_result()?;
        }
        Ok(buffer)
    }

    pub(crate) fn release(&mut self, key: u64) -> Tried<()> {
        if self.needs_registration { self.connection.deregister(key).into_result() } else { Ok(()) }
    }

    /// Prepares the link's own memory for as long as the wire lasts.
    ///
    /// # Safety
    /// `memory` must outlive the wire.
    pub(super) unsafe fn adopt(&mut self, memory: &Bytes) -> Tried<()> {
        // SAFETY: the caller's promise.
        self.own_key = unsafe { self.prepare(memory.at(0), memory.size()) }?.key;
        Ok(())
    }

    /// Some of the link's own memory, fit to be posted.
    #[inline]
    pub(super) fn own(&self, address: *mut u8, size: usize) -> NetBuffer {
        host(address, size, self.own_key)
    }

    #[inline]
    pub(crate) fn poll_receive(&mut self) -> Tried<Option<usize>> {
        Ok(self.connection.poll_receive().into_result()?.into_option())
    }
}

/// The connections of one link: one for frames, then one for acknowledgements, which must never
/// queue behind a frame that the receiver does not want yet. On a one-way network those two
/// send, and two more receive.
pub(crate) struct Wires(pub(crate) Vec<Wire>);

impl Wires {
    /// Connections in each direction.
    pub(crate) const KINDS: usize = 2;

    #[inline]
    pub(super) fn frames_out(&mut self) -> &mut Wire {
        &mut self.0[0]
    }

    #[inline]
    pub(super) fn acks_out(&mut self) -> &mut Wire {
        &mut self.0[1]
    }

    #[inline]
    pub(super) fn frames_in(&mut self) -> &mut Wire {
        let index = self.0.len() - Self::KINDS;
        &mut self.0[index]
    }

    #[inline]
    pub(super) fn acks_in(&mut self) -> &mut Wire {
        let index = self.0.len() - 1;
        &mut self.0[index]
    }
}
