//! One connection of a network plugin, with whatever registration its buffers need.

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
    stable_range::{self, RangeInfo, RegistrationCache, StableRangeId},
};

/// The result of a plugin's method. After an error, the connection is unusable.
pub(crate) type NetResult<T> = Result<T, RString>;

/// The most registrations that a connection keeps between messages.
const MAX_CACHED: usize = 64;

/// The most messages that are outstanding each way on a rail.
pub(super) const MAX_POSTED: usize = 16;
const _: () = assert!(MAX_POSTED <= oxccl_abi::NET_QUEUE && 2 * MAX_POSTED < MAX_CACHED);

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
}

pub(crate) struct RailConn(RailKind);

enum RailKind {
    Plain(ConnectionBox),
    /// Behind a lock, because whichever thread drops a stable range must end its registrations.
    Registering(Arc<LockedConn>),
}

/// Empty once the rail is dropped.
struct LockedConn(Mutex<Option<RegisteringConn>>);

struct RegisteringConn {
    connection: ConnectionBox,
    device: Option<MemoryKind>,
    /// The stable ranges that are registered, with their keys. The most recently used is last.
    cached: Vec<(RangeInfo, u64)>,
    /// The outstanding buffers in each direction, oldest first. Each has its stable range, or none
    /// if its registration ends when it completes.
    posted: [VecDeque<(NetBuffer, Option<StableRangeId>)>; 2],
    /// The size of the oldest receive's message, while it is on its way to a device.
    flushing: Option<usize>,
}

// SAFETY: the pointers are never dereferenced here, only passed to the connection.
unsafe impl Send for RegisteringConn {}

impl LockedConn {
    fn with<T>(&self, work: impl FnOnce(&mut RegisteringConn) -> NetResult<T>) -> NetResult<T> {
        let mut registering = lock(&self.0);
        work(registering.as_mut().ok_or("a registration could not be ended")?)
    }

    fn close(&self) {
        *lock(&self.0) = None;
    }
}

impl RegistrationCache for LockedConn {
    fn release(&self, stable_range: StableRangeId) {
        let released = self.with(|registering| {
            let mut found = registering.cached.extract_if(.., |cached| cached.0.id == stable_range);
            found.try_for_each(|(_, key)| registering.connection.deregister(key).into_result())
        });
        // Dropping the connection is the other way to end a registration.
        if released.is_err() {
            self.close();
        }
    }
}

impl RegisteringConn {
    /// Sets a buffer's key, and returns the stable range for which that key is cached.
    ///
    /// # Safety
    /// The buffer must be valid until it is posted and has completed.
    unsafe fn register(
        &mut self,
        buffer: &mut NetBuffer,
        cache: &Arc<LockedConn>,
    ) -> NetResult<Option<StableRangeId>> {
        let addresses = buffer.address.addr()..buffer.address.addr() + buffer.size;
        if buffer.kind != MemoryKind::HOST {
            buffer.kind = self.device.ok_or("the adapter takes no device memory")?;
        }

        // Use a cached registration, or register the whole stable range and cache that, or else
        // register this buffer for one message.
        if let Some(known) = self.cached.iter().rposition(|cached| cached.0.covers(&addresses)) {
            self.cached[known..].rotate_left(1);
        } else if let Some(info) = stable_range::find_and_subscribe(&addresses, cache) {
            self.make_room()?;
            let address = std::ptr::with_exposed_provenance_mut(info.addresses.start);
            let whole = NetBuffer { address, size: info.addresses.len(), ..*buffer };
            // SAFETY: the memory lasts as long as the stable range, whose end ends the
            // registration.
            let key = unsafe {
                match (buffer.kind, info.dma_buf) {
                    (MemoryKind::DMA_BUF, None) => return Err("the memory has no dma-buf".into()),
                    (MemoryKind::DMA_BUF, Some(at)) => self.connection.register_dma_buf(whole, at),
                    _ => self.connection.register(whole),
                }
            };
            self.cached.push((info, key.into_result()?));
        } else {
            // SAFETY: the caller keeps the buffer valid until it completes, which deregisters it.
            buffer.key = unsafe { self.connection.register(*buffer) }.into_result()?;
            return Ok(None);
        }
        let (info, key) = &self.cached[self.cached.len() - 1];
        buffer.key = *key;
        Ok(Some(info.id))
    }

    /// At the limit, ends the registration that has been idle longest.
    fn make_room(&mut self) -> NetResult<()> {
        let is_idle = |id| self.posted.iter().flatten().all(|posted| posted.1 != Some(id));
        if self.cached.len() == MAX_CACHED
            && let Some(idle) = self.cached.iter().position(|cached| is_idle(cached.0.id))
        {
            self.connection.deregister(self.cached.remove(idle).1).into_result()?;
        }
        Ok(())
    }

    fn complete(&mut self, direction: Direction) -> NetResult<()> {
        match self.posted[direction as usize].pop_front() {
            Some((buffer, None)) => self.connection.deregister(buffer.key).into_result(),
            _ => Ok(()),
        }
    }

    fn poll_receive(&mut self) -> NetResult<Option<usize>> {
        if self.flushing.is_none() {
            self.flushing = self.connection.poll_receive().into_result()?.into_option();
        }
        let Some((size, &(buffer, _))) =
            self.flushing.zip(self.posted[Direction::In as usize].front())
        else {
            return Ok(None);
        };
        if buffer.kind != MemoryKind::HOST && !self.connection.flush(buffer).into_result()? {
            return Ok(None);
        }
        self.flushing = None;
        self.complete(Direction::In).map(|()| Some(size))
    }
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
        if !rules.registration {
            return Self(RailKind::Plain(connection));
        }
        let registering = RegisteringConn {
            connection,
            device: rules.device,
            cached: Vec::new(),
            posted: Default::default(),
            flushing: None,
        };
        Self(RailKind::Registering(Arc::new(LockedConn(Mutex::new(Some(registering))))))
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut ConnectionBox) -> NetResult<T>) -> NetResult<T> {
        match &mut self.0 {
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
        matches!(self.0, RailKind::Registering(_))
    }

    pub(super) fn takes_device_memory(&self) -> bool {
        let RailKind::Registering(locked) = &self.0 else { return false };
        locked.with(|registering| Ok(registering.device.is_some())) == Ok(true)
    }

    /// Posts a send or a receive.
    ///
    /// # Safety
    /// The buffer must stay valid, and unchanged or else unused, until it has completed or the rail
    /// is dropped.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        mut buffer: NetBuffer,
        direction: Direction,
    ) -> NetResult<()> {
        match &mut self.0 {
            RailKind::Plain(_) if buffer.kind != MemoryKind::HOST => {
                Err("the network takes no device memory".into())
            }
            // SAFETY: the caller keeps the buffer valid, and this network needs no registration.
            RailKind::Plain(connection) => unsafe { post(connection, buffer, direction) },
            // SAFETY: the caller keeps the buffer valid, and it is registered before it is posted.
            RailKind::Registering(locked) => locked.with(|registering| unsafe {
                let stable_range = registering.register(&mut buffer, locked)?;
                registering.posted[direction as usize].push_back((buffer, stable_range));
                post(&mut registering.connection, buffer, direction)
            }),
        }
    }

    /// How many more sends have completed.
    #[inline]
    pub(crate) fn poll_send(&mut self) -> NetResult<usize> {
        match &mut self.0 {
            RailKind::Plain(connection) => connection.poll_send().into_result(),
            RailKind::Registering(locked) => locked.with(|registering| {
                let completed = registering.connection.poll_send().into_result()?.min(MAX_POSTED);
                (0..completed).try_for_each(|_| registering.complete(Direction::Out))?;
                Ok(completed)
            }),
        }
    }

    /// The size of the oldest receive's message, once it can be used.
    #[inline]
    pub(crate) fn poll_receive(&mut self) -> NetResult<Option<usize>> {
        match &mut self.0 {
            RailKind::Plain(connection) => {
                Ok(connection.poll_receive().into_result()?.into_option())
            }
            RailKind::Registering(locked) => locked.with(RegisteringConn::poll_receive),
        }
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
        if let RailKind::Registering(locked) = &self.0 {
            locked.close();
        }
    }
}

/// Host memory, to be posted.
#[inline]
pub(crate) fn host_buffer(bytes: RawBuf) -> NetBuffer {
    NetBuffer { address: bytes.start(), size: bytes.size(), kind: MemoryKind::HOST, key: 0 }
}
