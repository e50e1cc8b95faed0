//! A plugin's connection, used under the same rules as NCCL follows.

use std::{
    collections::VecDeque,
    ffi::c_int,
    ptr::{self, null_mut},
    sync::Arc,
};

use oxccl_nccl_abi::{DEVICE_MEMORY, HOST_MEMORY, Opaque, request_limit};
use oxccl_sdk::{DmaBuf, Error, MemoryKind, NetBuffer, Result};

use crate::{
    instance::PluginInstance,
    log::{call, log_close_error},
};

/// A completed transfer, with its size if the plugin reported one.
pub(crate) struct Completed(pub(crate) Option<usize>);

pub(crate) struct NetComm {
    plugin: Arc<PluginInstance>,
    raw: Opaque,
    pub(crate) sends: bool,
    /// The live registrations. A plugin may return the same value for several.
    regions: Vec<Opaque>,
    /// Transfers that the plugin has not accepted yet, and the requests of those that it has.
    waiting: VecDeque<NetBuffer>,
    requests: VecDeque<Opaque>,
    /// The flush in progress, and its address.
    flush: Option<(Opaque, *mut u8)>,
}

// SAFETY: NCCL also creates a connection on one thread and uses it on another.
unsafe impl Send for NetComm {}

fn region(key: u64) -> Opaque {
    ptr::with_exposed_provenance_mut(key as usize)
}

/// Converts a size for a function that takes an `int`.
fn narrow(size: usize) -> Result<c_int> {
    size.try_into().map_err(|_| Error::new(format!("its interface cannot express {size} bytes")))
}

impl NetComm {
    /// Takes ownership of the result of `connect` or `accept`, unless it is null.
    pub(crate) fn new(plugin: &Arc<PluginInstance>, raw: Opaque, sends: bool) -> Option<Self> {
        let (regions, waiting, requests, flush) = Default::default();
        let own = || Self { plugin: plugin.clone(), raw, sends, regions, waiting, requests, flush };
        (!raw.is_null()).then(own)
    }

    /// # Safety
    /// The memory must stay valid until it is deregistered, or this is dropped.
    pub(crate) unsafe fn register(
        &mut self,
        memory: NetBuffer,
        source: Option<DmaBuf>,
    ) -> Result<u64> {
        let table = &self.plugin.table;
        let NetBuffer { address, size, .. } = memory;
        let kind = if memory.kind == MemoryKind::HOST { HOST_MEMORY } else { DEVICE_MEMORY };
        let raw = self.raw;
        let mut created = null_mut();
        // SAFETY: the caller keeps the memory valid, and each union field matches the table's
        // version.
        unsafe {
            match (source, self.plugin.version) {
                (Some(DmaBuf { descriptor, offset }), _) => call("regMrDmaBuf", || {
                    let register = table.register_dma_buf?;
                    Some(register(raw, address, size, kind, offset, descriptor, &mut created))
                }),
                (None, ..8) => narrow(size).and_then(|size| {
                    call("regMr", || {
                        Some(table.register.v6?(raw, address, size, kind, &mut created))
                    })
                }),
                (None, 8..) => call("regMr", || {
                    Some(table.register.v8?(raw, address, size, kind, &mut created))
                }),
            }
        }?;
        self.regions.push(created);
        Ok(created.expose_provenance() as u64)
    }

    pub(crate) fn deregister(&mut self, key: u64) -> Result<()> {
        let position = self.regions.iter().rposition(|&known| known == region(key));
        let position = position.ok_or_else(|| Error::new("there is no such registration"))?;
        let region = self.regions.swap_remove(position);
        // SAFETY: the registration is in `regions`, so it is live and belongs to this connection.
        call("deregMr", || Some(unsafe { self.plugin.table.deregister?(self.raw, region) }))
    }

    /// Queues a transfer.
    ///
    /// # Safety
    /// The buffer must be registered, and be left to the plugin until the transfer has completed
    /// or this is dropped.
    pub(crate) unsafe fn post(&mut self, buffer: NetBuffer) -> Result<()> {
        self.waiting.push_back(buffer);
        self.submit_waiting()
    }

    /// Submits as many waiting transfers as the plugin accepts.
    fn submit_waiting(&mut self) -> Result<()> {
        // Reserve one request for a flush.
        while self.requests.len() + 1 < request_limit(self.plugin.version)
            && let Some(&buffer) = self.waiting.front()
        {
            let request = if self.sends { self.send(buffer) } else { self.receive(buffer) }?;
            if request.is_null() {
                break;
            }
            self.waiting.pop_front();
            self.requests.push_back(request);
        }
        Ok(())
    }

    fn send(&self, NetBuffer { address, size, key, .. }: NetBuffer) -> Result<Opaque> {
        let send = &self.plugin.table.send;
        let short = narrow(size)?;
        let mut request = null_mut();
        // SAFETY: the caller of `post` guaranteed the buffer, and each union field matches the
        // table's version.
        call("isend", || unsafe {
            Some(match self.plugin.version {
                ..9 => send.v6?(self.raw, address, short, 0, region(key), &mut request),
                9 => send.v9?(self.raw, address, size, 0, region(key), &mut request),
                10.. => {
                    send.v10?(self.raw, address, size, 0, region(key), null_mut(), &mut request)
                }
            })
        })?;
        Ok(request)
    }

    fn receive(&self, buffer: NetBuffer) -> Result<Opaque> {
        let receive = &self.plugin.table.receive;
        let raw = self.raw;
        let mut request = null_mut();
        let at = &mut { buffer.address };
        let size = &mut { buffer.size };
        let short = &mut narrow(buffer.size)?;
        let tag = &mut 0;
        let region = &mut region(buffer.key);
        let event = &mut null_mut();
        // SAFETY: the caller of `post` guaranteed the buffer, and each union field matches the
        // table's version.
        call("irecv", || unsafe {
            Some(match self.plugin.version {
                ..9 => receive.v6?(raw, 1, at, short, tag, region, &mut request),
                9 => receive.v9?(raw, 1, at, size, tag, region, &mut request),
                10.. => receive.v10?(raw, 1, at, size, tag, region, event, &mut request),
            })
        })?;
        Ok(request)
    }

    /// # Safety
    /// The request must be this connection's, and must not have been found done.
    unsafe fn test(&self, request: Opaque) -> Result<Option<Completed>> {
        let mut done = 0;
        let mut size = -1;
        // SAFETY: the caller guarantees that the request is this connection's and is not done.
        call("test", || Some(unsafe { self.plugin.table.test?(request, &mut done, &mut size) }))?;
        Ok((done != 0).then(|| Completed(size.try_into().ok())))
    }

    /// Progresses the transfers, and returns the oldest if it has completed.
    pub(crate) fn poll(&mut self) -> Result<Option<Completed>> {
        self.submit_waiting()?;
        let Some(&oldest) = self.requests.front() else { return Ok(None) };
        // SAFETY: a request leaves the queue when it is done.
        let done = unsafe { self.test(oldest) }?;
        if done.is_some() {
            self.requests.pop_front();
        }
        Ok(done)
    }

    /// Whether what was received into registered `memory` is visible to its device yet.
    pub(crate) fn flush(&mut self, memory: NetBuffer) -> Result<bool> {
        if memory.kind == MemoryKind::HOST || memory.size == 0 {
            return Ok(true);
        }
        let Some((request, address)) = self.flush else {
            let at = &mut { memory.address };
            let size = &mut narrow(memory.size)?;
            let region = &mut region(memory.key);
            let mut request = null_mut();
            // SAFETY: the memory is registered.
            call("iflush", || unsafe {
                Some(self.plugin.table.flush?(self.raw, 1, at, size, region, &mut request))
            })?;
            self.flush = (!request.is_null()).then_some((request, memory.address));
            return Ok(request.is_null());
        };
        // SAFETY: `self.flush` is cleared as soon as the request is done.
        let is_done = unsafe { self.test(request) }?.is_some();
        self.flush.take_if(|_| is_done);
        Ok(is_done && address == memory.address)
    }
}

impl Drop for NetComm {
    /// The interface cannot cancel a request, so deregister and close, as NCCL does when it aborts.
    fn drop(&mut self) {
        while let Some(&region) = self.regions.last() {
            log_close_error(self.deregister(region.addr() as u64));
        }
        let (name, close) = match self.sends {
            true => ("closeSend", self.plugin.table.close_send),
            false => ("closeRecv", self.plugin.table.close_receive),
        };
        // SAFETY: the connection is open, and is not used again.
        log_close_error(call(name, || Some(unsafe { close?(self.raw) })));
    }
}
