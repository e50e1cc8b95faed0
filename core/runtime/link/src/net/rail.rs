//! One of a plugin's connections, with whatever registration its buffers need.

use std::{
    collections::VecDeque,
    os::fd::RawFd,
    sync::{Arc, Mutex},
};

use abi_stable::std_types::RString;
use oxccl_abi::{ConnectionBox, MemoryKind, NetBuffer};
use oxccl_os::lock;

use crate::{
    RawBuf,
    lease::{self, Holder, LeaseId, Terms},
};

/// What a plugin's method gives: after an error, the connection is of no more use.
pub(crate) type Tried<T> = Result<T, RString>;

/// The most registrations that a connection keeps between messages.
const REGISTRATIONS_KEPT: usize = 64;

/// The most messages that are outstanding each way on a rail.
pub(super) const POSTED: usize = 16;
const _: () = assert!(POSTED <= oxccl_abi::NET_QUEUE && 2 * POSTED < REGISTRATIONS_KEPT);

/// Which way a message goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    In,
    Out,
}

/// What an adapter asks of the memory that it is given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demands {
    pub(crate) registration: bool,
    /// The kind by which it takes a device's memory, if it does.
    pub(crate) device: Option<MemoryKind>,
}

pub(crate) struct Rail(Kind);

enum Kind {
    Plain(ConnectionBox),
    /// Behind a lock, because whichever thread ends a lease must end its registrations.
    Registering(Arc<Shared>),
}

/// Empty once the rail is dropped.
struct Shared(Mutex<Option<Registrar>>);

struct Registrar {
    connection: ConnectionBox,
    device: Option<MemoryKind>,
    /// Leases that are registered, with their keys; the most recently used is last.
    kept: Vec<(Terms, u64)>,
    /// Outstanding buffers each way, oldest first, each with its lease unless its registration ends
    /// with it.
    posted: [VecDeque<(NetBuffer, Option<LeaseId>)>; 2],
    /// The size of the oldest receive's message, while it is on its way to a device.
    flushing: Option<usize>,
}

// SAFETY: the pointers are only handed to the connection, to which they are lent.
unsafe impl Send for Registrar {}

impl Shared {
    fn with<T>(&self, work: impl FnOnce(&mut Registrar) -> Tried<T>) -> Tried<T> {
        let mut registrar = lock(&self.0);
        work(registrar.as_mut().ok_or("a registration could not be ended")?)
    }

    fn close(&self) {
        *lock(&self.0) = None;
    }
}

impl Holder for Shared {
    fn release(&self, lease: LeaseId) {
        let released = self.with(|registrar| {
            let mut found = registrar.kept.extract_if(.., |kept| kept.0.id == lease);
            found.try_for_each(|(_, key)| registrar.connection.deregister(key).into_result())
        });
        // Dropping the connection is the other way to end a registration.
        if released.is_err() {
            self.close();
        }
    }
}

impl Registrar {
    /// Gives a buffer its key, and returns the lease that the key is kept for.
    ///
    /// # Safety
    /// The buffer must be valid until it is posted and has completed.
    unsafe fn register(
        &mut self,
        buffer: &mut NetBuffer,
        holder: &Arc<Shared>,
    ) -> Tried<Option<LeaseId>> {
        let addresses = buffer.address.addr()..buffer.address.addr() + buffer.size;
        if buffer.kind != MemoryKind::HOST {
            buffer.kind = self.device.ok_or("the adapter takes no device memory")?;
        }
        if let Some(known) = self.kept.iter().rposition(|kept| kept.0.covers(&addresses)) {
            self.kept[known..].rotate_left(1);
        } else if let Some(terms) = lease::hold(&addresses, holder) {
            self.make_room()?;
            let address = std::ptr::with_exposed_provenance_mut(terms.addresses.start);
            let whole = NetBuffer { address, size: terms.addresses.len(), ..*buffer };
            // SAFETY: the memory lasts as long as the lease, whose end ends the registration.
            let key = unsafe {
                match (buffer.kind, terms.dma_buf) {
                    (MemoryKind::DMA_BUF, None) => return Err("the memory has no dma-buf".into()),
                    (MemoryKind::DMA_BUF, Some(at)) => self.connection.register_dma_buf(whole, at),
                    _ => self.connection.register(whole),
                }
            };
            self.kept.push((terms, key.into_result()?));
        } else {
            // SAFETY: the caller's promise; the registration ends as the buffer completes.
            buffer.key = unsafe { self.connection.register(*buffer) }.into_result()?;
            return Ok(None);
        }
        let (terms, key) = &self.kept[self.kept.len() - 1];
        buffer.key = *key;
        Ok(Some(terms.id))
    }

    /// At the limit, ends the registration that has been idle longest.
    fn make_room(&mut self) -> Tried<()> {
        let is_idle = |id| self.posted.iter().flatten().all(|posted| posted.1 != Some(id));
        if self.kept.len() == REGISTRATIONS_KEPT
            && let Some(idle) = self.kept.iter().position(|kept| is_idle(kept.0.id))
        {
            self.connection.deregister(self.kept.remove(idle).1).into_result()?;
        }
        Ok(())
    }

    fn complete(&mut self, way: Way) -> Tried<()> {
        match self.posted[way as usize].pop_front() {
            Some((buffer, None)) => self.connection.deregister(buffer.key).into_result(),
            _ => Ok(()),
        }
    }

    fn poll_receive(&mut self) -> Tried<Option<usize>> {
        if self.flushing.is_none() {
            self.flushing = self.connection.poll_receive().into_result()?.into_option();
        }
        let Some((size, &(buffer, _))) = self.flushing.zip(self.posted[Way::In as usize].front())
        else {
            return Ok(None);
        };
        if buffer.kind != MemoryKind::HOST && !self.connection.flush(buffer).into_result()? {
            return Ok(None);
        }
        self.flushing = None;
        self.complete(Way::In).map(|()| Some(size))
    }
}

/// # Safety
/// As for [`Rail::post`], and the buffer must be registered if the network needs that.
#[inline]
unsafe fn post(connection: &mut ConnectionBox, buffer: NetBuffer, way: Way) -> Tried<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match way {
            Way::In => connection.post_receive(buffer).into_result(),
            Way::Out => connection.post_send(buffer).into_result(),
        }
    }
}

impl Rail {
    pub(crate) fn new(connection: ConnectionBox, demands: Demands) -> Self {
        if !demands.registration {
            return Self(Kind::Plain(connection));
        }
        let (kept, posted, flushing) = Default::default();
        let registrar = Registrar { connection, device: demands.device, kept, posted, flushing };
        Self(Kind::Registering(Arc::new(Shared(Mutex::new(Some(registrar))))))
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut ConnectionBox) -> Tried<T>) -> Tried<T> {
        match &mut self.0 {
            Kind::Plain(connection) => work(connection),
            Kind::Registering(shared) => shared.with(|registrar| work(&mut registrar.connection)),
        }
    }

    pub(crate) fn is_ready(&mut self) -> Tried<bool> {
        self.with(|connection| connection.ready().into_result())
    }

    pub(super) fn registers(&self) -> bool {
        matches!(self.0, Kind::Registering(_))
    }

    pub(super) fn takes_device_memory(&self) -> bool {
        let Kind::Registering(shared) = &self.0 else { return false };
        shared.with(|registrar| Ok(registrar.device.is_some())) == Ok(true)
    }

    /// Queues a message, or room for one.
    ///
    /// # Safety
    /// The buffer must stay valid, and unchanged or else unused, until it has completed or the rail
    /// is dropped.
    #[inline]
    pub(crate) unsafe fn post(&mut self, mut buffer: NetBuffer, way: Way) -> Tried<()> {
        match &mut self.0 {
            Kind::Plain(_) if buffer.kind != MemoryKind::HOST => {
                Err("the network takes no device memory".into())
            }
            // SAFETY: the caller's promise.
            Kind::Plain(connection) => unsafe { post(connection, buffer, way) },
            // SAFETY: the caller's promise.
            Kind::Registering(shared) => shared.with(|registrar| unsafe {
                let lease = registrar.register(&mut buffer, shared)?;
                registrar.posted[way as usize].push_back((buffer, lease));
                post(&mut registrar.connection, buffer, way)
            }),
        }
    }

    /// How many more sends have completed.
    #[inline]
    pub(crate) fn poll_send(&mut self) -> Tried<usize> {
        match &mut self.0 {
            Kind::Plain(connection) => connection.poll_send().into_result(),
            Kind::Registering(shared) => shared.with(|registrar| {
                let completed = registrar.connection.poll_send().into_result()?.min(POSTED);
                (0..completed).try_for_each(|_| registrar.complete(Way::Out))?;
                Ok(completed)
            }),
        }
    }

    /// The size of the oldest receive's message, once it can be used.
    #[inline]
    pub(crate) fn poll_receive(&mut self) -> Tried<Option<usize>> {
        match &mut self.0 {
            Kind::Plain(connection) => Ok(connection.poll_receive().into_result()?.into_option()),
            Kind::Registering(shared) => shared.with(Registrar::poll_receive),
        }
    }

    /// The descriptor on which progress would show, and whether it is awaited for writing.
    pub(super) fn descriptor(&mut self, way: Way) -> Option<(RawFd, bool)> {
        let wake = self.with(|connection| connection.wake(way == Way::Out).into_result());
        wake.ok()?.into_option().map(|wake| (wake.descriptor, wake.writable))
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        // A thread that is ending a lease may hold the other reference.
        if let Kind::Registering(shared) = &self.0 {
            shared.close();
        }
    }
}

/// Host memory, to be posted.
#[inline]
pub(crate) fn host(bytes: RawBuf) -> NetBuffer {
    NetBuffer { address: bytes.start(), size: bytes.size(), kind: MemoryKind::HOST, key: 0 }
}
