//! A plugin's connection, held to the rules that NCCL keeps with it.

use std::{
    collections::VecDeque,
    ffi::c_int,
    ptr::{self, null_mut},
    sync::Arc,
};

use oxccl_nccl_abi::{DEVICE_MEMORY, HOST_MEMORY, Opaque, request_limit};
use oxccl_sdk::{DmaBuf, Error, MemoryKind, NetBuffer, Result};

use crate::{
    instance::Instance,
    log::{call, note},
};

/// A transfer that has completed, with its size if the plugin gave one.
pub(crate) struct Done(pub(crate) Option<usize>);

pub(crate) struct Comm {
    plugin: Arc<Instance>,
    raw: Opaque,
    pub(crate) sends: bool,
    /// The registrations that stand. A plugin may give several the same value.
    regions: Vec<Opaque>,
    /// Transfers that the plugin has not taken yet, and then the requests of those that it has.
    waiting: VecDeque<NetBuffer>,
    requests: VecDeque<Opaque>,
    /// The flush that is under way, and the address that it is for.
    flush: Option<(Opaque, *mut u8)>,
}

// SAFETY: NCCL too makes a connection on one thread and uses it on another.
unsafe impl Send for Comm {}

fn region(key: u64) -> Opaque {
    ptr::with_exposed_provenance_mut(key as usize)
}

/// A size for a function that takes an `int`.
fn narrow(size: usize) -> Result<c_int> {
    size.try_into().map_err(|_| Error::new(format!("its interface cannot express {size} bytes")))
}

impl Comm {
    /// Takes over what `connect` or `accept` gave, unless that is null.
    pub(crate) fn new(plugin: &Arc<Instance>, raw: Opaque, sends: bool) -> Option<Self> {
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
        let (table, NetBuffer { address, size, .. }) = (&self.plugin.table, memory);
        let kind = if memory.kind == MemoryKind::HOST { HOST_MEMORY } else { DEVICE_MEMORY };
        let (raw, mut made) = (self.raw, null_mut());
        // SAFETY: the caller's promise, and each form is that of the table's version.
        unsafe {
            match (source, self.plugin.version) {
                (Some(DmaBuf { descriptor, offset }), _) => call("regMrDmaBuf", || {
                    let register = table.register_dma_buf?;
                    Some(register(raw, address, size, kind, offset, descriptor, &mut made))
                }),
                (None, ..8) => narrow(size).and_then(|size| {
                    call("regMr", || Some(table.register.v6?(raw, address, size, kind, &mut made)))
                }),
                (None, 8..) => {
                    call("regMr", || Some(table.register.v8?(raw, address, size, kind, &mut made)))
                }
            }
        }?;
        self.regions.push(made);
        Ok(made.expose_provenance() as u64)
    }

    pub(crate) fn deregister(&mut self, key: u64) -> Result<()> {
        let position = self.regions.iter().rposition(|&known| known == region(key));
        let position = position.ok_or_else(|| Error::new("there is no such registration"))?;
        let region = self.regions.swap_remove(position);
        // SAFETY: the registration is this connection's, and stands.
        call("deregMr", || Some(unsafe { self.plugin.table.deregister?(self.raw, region) }))
    }

    /// Queues a transfer.
    ///
    /// # Safety
    /// The buffer must be registered, and be left to the plugin until the transfer has completed
    /// or this is dropped.
    pub(crate) unsafe fn post(&mut self, buffer: NetBuffer) -> Result<()> {
        self.waiting.push_back(buffer);
        self.offer()
    }

    /// Hands over as many waiting transfers as the plugin takes.
    fn offer(&mut self) -> Result<()> {
        // One request is kept for a flush.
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
        let (send, short, mut request) = (&self.plugin.table.send, narrow(size)?, null_mut());
        // SAFETY: the promise that `post` got, and each form is that of the table's version.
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
        let (receive, raw, mut request) = (&self.plugin.table.receive, self.raw, null_mut());
        let (at, size, short) =
            (&mut { buffer.address }, &mut { buffer.size }, &mut narrow(buffer.size)?);
        let (tag, region, event) = (&mut 0, &mut region(buffer.key), &mut null_mut());
        // SAFETY: the promise that `post` got, and each form is that of the table's version.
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
    unsafe fn test(&self, request: Opaque) -> Result<Option<Done>> {
        let (mut done, mut size) = (0, -1);
        // SAFETY: the caller's promise.
        call("test", || Some(unsafe { self.plugin.table.test?(request, &mut done, &mut size) }))?;
        Ok((done != 0).then(|| Done(size.try_into().ok())))
    }

    /// Moves transfers along, and returns the oldest if it has completed.
    pub(crate) fn poll(&mut self) -> Result<Option<Done>> {
        self.offer()?;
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
            let (at, size) = (&mut { memory.address }, &mut narrow(memory.size)?);
            let (region, mut request) = (&mut region(memory.key), null_mut());
            // SAFETY: the memory is registered.
            call("iflush", || unsafe {
                Some(self.plugin.table.flush?(self.raw, 1, at, size, region, &mut request))
            })?;
            self.flush = (!request.is_null()).then_some((request, memory.address));
            return Ok(request.is_null());
        };
        // SAFETY: the request is forgotten when it is done.
        let is_done = unsafe { self.test(request) }?.is_some();
        self.flush.take_if(|_| is_done);
        Ok(is_done && address == memory.address)
    }
}

impl Drop for Comm {
    /// The interface cannot cancel a request. This is what NCCL does when it aborts.
    fn drop(&mut self) {
        while let Some(&region) = self.regions.last() {
            note(self.deregister(region.addr() as u64));
        }
        let (name, close) = match self.sends {
            true => ("closeSend", self.plugin.table.close_send),
            false => ("closeRecv", self.plugin.table.close_receive),
        };
        // SAFETY: the connection is open, and is not used again.
        note(call(name, || Some(unsafe { close?(self.raw) })));
    }
}
