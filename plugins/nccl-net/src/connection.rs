//! The SDK's [`Connection`] over a plugin's connection.

use oxccl_sdk::{Connection, DmaBuf, Error, NetBuffer, ReceiveBuffer, Result, SendBuffer};

use crate::{channel::SizedChannel, connect_pool::PendingResult};

pub(crate) enum NcclNetConnection {
    Connecting(PendingResult<Box<SizedChannel>>),
    Open(Box<SizedChannel>),
}

impl NcclNetConnection {
    fn channel(&mut self) -> Result<&mut SizedChannel> {
        match self {
            Self::Open(channel) => Ok(channel),
            Self::Connecting(_) => Err(Error::new("the connection was used before it was ready")),
        }
    }
}

// SAFETY: dropping deregisters all memory and closes the plugin's connection. NCCL frees its
// buffers after the same calls, so every plugin must have finished with them by then.
unsafe impl Connection for NcclNetConnection {
    fn ready(&mut self) -> Result<bool> {
        if let Self::Connecting(pending) = self
            && let Some(channel) = pending.take()?
        {
            *self = Self::Open(channel);
        }
        Ok(matches!(self, Self::Open(_)))
    }

    fn register(&mut self, memory: NetBuffer) -> Result<u64> {
        // SAFETY: the runtime keeps registered memory valid.
        unsafe { self.channel()?.comm.register(memory, None) }
    }

    fn register_dma_buf(&mut self, memory: NetBuffer, source: DmaBuf) -> Result<u64> {
        // SAFETY: the runtime keeps registered memory valid.
        unsafe { self.channel()?.comm.register(memory, Some(source)) }
    }

    fn deregister(&mut self, key: u64) -> Result<()> {
        self.channel()?.comm.deregister(key)
    }

    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        self.channel()?.post_send(buffer)
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        self.channel()?.post_receive(buffer)
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        self.channel()?.poll_send()
    }

    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        self.channel()?.poll_receive()
    }

    fn flush(&mut self, memory: NetBuffer) -> Result<bool> {
        self.channel()?.comm.flush(memory)
    }
}
