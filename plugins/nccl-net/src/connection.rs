//! The SDK's [`Connection`], which passes the runtime's buffers to the proxy.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use oxccl_sdk::{
    Connection, DmaBuf, Error, MemoryKind, NetBuffer, ReceiveBuffer, Result, SendBuffer,
};

use crate::{
    NET,
    channel::{Buffer, Mailbox},
    comm::{NetComm, Registered},
    proxy::Proxy,
};

pub(crate) const DROPPED: &str = "the connection was dropped";

/// How long a drop waits for the plugin to finish with device memory, before it stops the proxy.
const DEVICE_GRACE: Duration = Duration::from_millis(500);

/// The key of all host memory, which is copied and so never registered.
const HOST_KEY: u64 = 0;

pub(crate) struct NcclNetConnection {
    mailbox: Arc<Mailbox>,
    is_sender: bool,
    /// The plugin's region for each key of device memory.
    regions: BTreeMap<u64, usize>,
    latest_key: u64,
    sends: VecDeque<SendBuffer>,
    receives: VecDeque<ReceiveBuffer>,
    proxy: Arc<Proxy>,
}

impl NcclNetConnection {
    pub(crate) fn new(proxy: Arc<Proxy>, mailbox: Arc<Mailbox>, is_sender: bool) -> Self {
        let (regions, sends, receives) = Default::default();
        Self { mailbox, is_sender, regions, latest_key: HOST_KEY, sends, receives, proxy }
    }

    fn comm(&self) -> Result<Arc<NetComm>> {
        let comm = self.mailbox.lock().comm.clone();
        comm.ok_or_else(|| Error::new("the connection was used before it was ready"))
    }

    fn register_on_device(&mut self, memory: NetBuffer, source: Option<DmaBuf>) -> Result<u64> {
        let comm = self.comm()?;
        let memory = (memory.address.expose_provenance(), memory.size, memory.kind);
        // SAFETY: the runtime keeps the memory valid until it deregisters it or drops this, and
        // both wait until the plugin has deregistered it.
        let registered =
            self.proxy.service.call(move || unsafe { comm.register(memory, source) })?;
        self.latest_key += 1;
        self.regions.insert(self.latest_key, registered.region);
        Ok(self.latest_key)
    }

    fn post(
        &mut self,
        NetBuffer { address, size, kind, key }: NetBuffer,
        sends: bool,
    ) -> Result<()> {
        if sends != self.is_sender {
            return Err(Error::new(
                "a connection carries messages only from the side that made it",
            ));
        }
        let is_on_device = kind != MemoryKind::HOST;
        let region = if is_on_device { self.regions.get(&key).copied() } else { Some(0) };
        let region = region.ok_or_else(|| Error::new("a buffer was not registered"))?;
        let memory = Registered { address: address.expose_provenance(), size, region };
        // After a failure, the error comes from the poll, behind the messages that completed.
        let mut mailbox = self.mailbox.lock();
        if mailbox.failure.is_none() {
            mailbox.buffers.push_back(Buffer { memory, is_on_device });
        }
        drop(mailbox);
        self.proxy.progress.wake();
        Ok(())
    }

    /// The size of the oldest outstanding message, if that has completed.
    fn poll(&mut self) -> Result<Option<usize>> {
        let mut mailbox = self.mailbox.lock();
        if let Some(size) = mailbox.completed.pop_front() {
            return Ok(Some(size));
        }
        mailbox.failure.clone().map_or(Ok(()), Err)?;
        drop(mailbox);
        self.proxy.progress.wake();
        Ok(None)
    }
}

// SAFETY: the proxy touches host memory only while it is in the mailbox, which a drop empties. A
// drop also waits until the plugin has finished with device memory, and has deregistered it.
unsafe impl Connection for NcclNetConnection {
    fn ready(&mut self) -> Result<bool> {
        self.mailbox.is_connected()
    }

    fn register(&mut self, memory: NetBuffer) -> Result<u64> {
        match memory.kind {
            MemoryKind::HOST => Ok(HOST_KEY),
            _ => self.register_on_device(memory, None),
        }
    }

    fn register_dma_buf(&mut self, memory: NetBuffer, source: DmaBuf) -> Result<u64> {
        self.register_on_device(memory, Some(source))
    }

    fn deregister(&mut self, key: u64) -> Result<()> {
        let Some(region) = self.regions.remove(&key) else { return Ok(()) };
        let comm = self.comm()?;
        self.proxy.service.call(move || comm.deregister(region))
    }

    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        self.post(buffer.raw(), true).map(|()| self.sends.push_back(buffer))
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        self.post(buffer.raw(), false).map(|()| self.receives.push_back(buffer))
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        let completed = if self.sends.is_empty() { None } else { self.poll()? };
        Ok(completed.and_then(|_| self.sends.pop_front()))
    }

    // The proxy has flushed a message before it completes, so `flush` has nothing to do.
    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        let size = if self.receives.is_empty() { None } else { self.poll()? };
        Ok(size.and_then(|size| Some((self.receives.pop_front()?, size))))
    }
}

impl Drop for NcclNetConnection {
    fn drop(&mut self) {
        if !self.proxy.process.is_current() {
            return;
        }
        self.mailbox.fail(Error::new(DROPPED));
        self.proxy.progress.wake();
        let is_free = self.proxy.wait(DEVICE_GRACE, || self.mailbox.lock().device_chunks == 0);
        // Stopping is the only way to take memory back from the plugin, and also deregisters it.
        if !is_free || self.proxy.has_stopped() {
            return self.proxy.stop();
        }
        while let Some(&key) = self.regions.keys().next() {
            let result = self.deregister(key);
            if self.proxy.has_stopped() {
                // Another thread is closing every connection, which this waits for.
                return self.proxy.stop();
            }
            NET.log_close_error(result);
        }
    }
}
