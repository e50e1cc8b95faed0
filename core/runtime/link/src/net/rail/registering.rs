//! A connection whose network must register every buffer.
//!
//! A [stable range](stable_range) is registered whole, and stays registered until it ends. Other
//! memory is registered for one message. Host memory that the network refuses to register, or that
//! is cheaper to copy, goes through a *bounce buffer* of the connection's own.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use oxccl_abi::{ConnectionBox, MemoryKind, NetBuffer};
use oxccl_os::lock;

use super::{Direction, MAX_POSTED, MemoryRules, NetResult, host_buffer, post};
use crate::{
    AlignedBuf, RawBuf,
    frame::MAX_COPIED,
    stable_range::{self, RangeInfo, RegistrationCache, StableRangeId},
};

/// The most registrations that a connection keeps between messages.
const MAX_CACHED: usize = 64;
const _: () = assert!(2 * MAX_POSTED < MAX_CACHED);

/// How long a refused range is copied before registering it is tried again. A limit on locked
/// memory may have been reached only briefly.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The idle bounce buffers that a connection keeps while no range is refused.
const SPARE_BOUNCE_BUFFERS: usize = 2;

/// Empty once the rail is dropped.
pub(super) struct LockedConn(Mutex<Option<RegisteringConn>>);

pub(super) struct RegisteringConn {
    /// First, so that it is dropped before the bounce buffers that it may be using.
    pub(super) connection: ConnectionBox,
    pub(super) rules: MemoryRules,
    /// The most recently used is last.
    cached: Vec<Cached>,
    /// The outstanding buffers in each direction, oldest first.
    posted: [VecDeque<(NetBuffer, Registration)>; 2],
    idle_bounce_buffers: Vec<BounceBuffer>,
    /// The size of the oldest receive's message, while it is on its way to a device.
    flushing: Option<usize>,
}

// SAFETY: the pointers are those of posted buffers, which any polling thread may use.
unsafe impl Send for RegisteringConn {}

/// A stable range with its key, or else with the time at which the network refused it.
struct Cached {
    range: RangeInfo,
    key: Result<u64, Instant>,
}

struct BounceBuffer {
    memory: AlignedBuf,
    key: u64,
}

/// The registration under which a buffer is posted.
enum Registration {
    OfRange(StableRangeId, u64),
    /// It ends when the message completes.
    OfMessage(u64),
    /// This is posted in the buffer's place.
    Bounce(BounceBuffer),
}

impl LockedConn {
    pub(super) fn new(connection: ConnectionBox, rules: MemoryRules) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(RegisteringConn {
            connection,
            rules,
            cached: Vec::new(),
            posted: Default::default(),
            idle_bounce_buffers: Vec::new(),
            flushing: None,
        }))))
    }

    pub(super) fn with<T>(
        &self,
        work: impl FnOnce(&mut RegisteringConn) -> NetResult<T>,
    ) -> NetResult<T> {
        let mut registering = lock(&self.0);
        work(registering.as_mut().ok_or("a registration could not be ended")?)
    }

    pub(super) fn close(&self) {
        *lock(&self.0) = None;
    }
}

impl RegistrationCache for LockedConn {
    fn release(&self, stable_range: StableRangeId) {
        // Dropping the connection is the other way to end a registration. The link then resumes on
        // a new connection.
        if self.with(|registering| registering.release(stable_range)).is_err() {
            self.close();
        }
    }
}

impl RegisteringConn {
    /// # Safety
    /// As for [`RailConn::post`](super::RailConn::post).
    pub(super) unsafe fn post(
        &mut self,
        mut buffer: NetBuffer,
        direction: Direction,
        cache: &Arc<LockedConn>,
    ) -> NetResult<()> {
        if buffer.kind != MemoryKind::HOST {
            let usual = self.rules.device.ok_or("the adapter takes no device memory")?;
            let has_dma_buf = self.find_range(buffer, cache).is_some_and(|it| it.dma_buf.is_some());
            buffer.kind =
                if has_dma_buf && self.rules.takes_dma_buf { MemoryKind::DMA_BUF } else { usual };
        }
        // SAFETY: the caller keeps the buffer valid until it completes.
        let registration = match unsafe { self.register(buffer, cache) }? {
            Some(registration) => registration,
            None => Registration::Bounce(self.take_bounce_buffer(buffer.size)?),
        };
        let registered = match &registration {
            &(Registration::OfRange(_, key) | Registration::OfMessage(key)) => {
                buffer.key = key;
                buffer
            }
            Registration::Bounce(BounceBuffer { memory, key }) => {
                let copy = memory.all().first(buffer.size);
                if direction == Direction::Out {
                    // SAFETY: the buffer is valid host memory, and the bounce buffer is idle.
                    unsafe { copy.copy_from(RawBuf::new(buffer.address, buffer.size)) };
                }
                NetBuffer { key: *key, ..host_buffer(copy) }
            }
        };
        self.posted[direction as usize].push_back((buffer, registration));
        // SAFETY: the memory is registered. It is the caller's, or else is kept in `posted`.
        unsafe { post(&mut self.connection, registered, direction) }
    }

    /// The stable range that has `buffer`. Only the process's table knows whether a call's range may
    /// be used, since that depends on the other calls that are under way.
    fn find_range(&self, buffer: NetBuffer, cache: &Arc<LockedConn>) -> Option<RangeInfo> {
        let addresses = buffer.address.addr()..buffer.address.addr() + buffer.size;
        let mut lasting = self.cached.iter().map(|it| &it.range).filter(|it| !it.is_of_call);
        let known = lasting.rfind(|range| range.covers(&addresses)).cloned();
        known.or_else(|| stable_range::find_and_subscribe(&addresses, cache))
    }

    /// Registers a buffer. Returns `None` if it is host memory that is to be copied instead.
    ///
    /// # Safety
    /// The buffer must be valid until it is posted and has completed.
    unsafe fn register(
        &mut self,
        buffer: NetBuffer,
        cache: &Arc<LockedConn>,
    ) -> NetResult<Option<Registration>> {
        let is_host = buffer.kind == MemoryKind::HOST;
        let Some(range) = self.find_range(buffer, cache) else {
            // SAFETY: the caller keeps the buffer valid until it completes, which deregisters it.
            return match unsafe { self.connection.register(buffer) }.into_result() {
                Err(_) if is_host => Ok(None),
                key => Ok(Some(Registration::OfMessage(key?))),
            };
        };
        if is_host && range.is_of_call && range.addresses.len() <= MAX_COPIED {
            return Ok(None);
        }

        // Register the whole range, unless that is done or was lately refused.
        let position = self.cached.iter().position(|cached| cached.range.id == range.id);
        let key = match position.map(|position| self.cached.remove(position).key) {
            Some(Ok(key)) => Ok(key),
            Some(Err(refused)) if refused.elapsed() < RETRY_AFTER => Err(refused),
            _ => {
                self.make_room()?;
                match self.register_range(&range, buffer.kind) {
                    Err(_) if is_host => Err(Instant::now()),
                    key => Ok(key?),
                }
            }
        };
        let id = range.id;
        self.cached.push(Cached { range, key });
        Ok(key.ok().map(|key| Registration::OfRange(id, key)))
    }

    fn register_range(&mut self, range: &RangeInfo, kind: MemoryKind) -> NetResult<u64> {
        let address = std::ptr::with_exposed_provenance_mut(range.addresses.start);
        let whole = NetBuffer { address, size: range.addresses.len(), kind, key: 0 };
        // SAFETY: the memory lasts as long as the stable range, whose end ends the registration.
        let key = unsafe {
            match (kind, range.dma_buf) {
                (MemoryKind::DMA_BUF, None) => return Err("the memory has no dma-buf".into()),
                (MemoryKind::DMA_BUF, Some(at)) => self.connection.register_dma_buf(whole, at),
                _ => self.connection.register(whole),
            }
        };
        key.into_result()
    }

    fn is_posted(&self, range: StableRangeId) -> bool {
        let mut posted = self.posted.iter().flatten();
        posted.any(|posted| matches!(posted.1, Registration::OfRange(id, _) if id == range))
    }

    /// At the limit, ends the registration that has been idle longest.
    fn make_room(&mut self) -> NetResult<()> {
        let mut ranges = self.cached.iter().map(|cached| cached.range.id);
        match ranges.find(|&range| self.cached.len() == MAX_CACHED && !self.is_posted(range)) {
            Some(idle) => self.release(idle),
            None => Ok(()),
        }
    }

    /// Ends the registration of a range. It fails if a buffer is posted under that registration, as
    /// one can be that also lies in an overlapping range.
    fn release(&mut self, range: StableRangeId) -> NetResult<()> {
        if self.is_posted(range) {
            return Err("its memory is in use".into());
        }
        match self.cached.extract_if(.., |cached| cached.range.id == range).next() {
            Some(Cached { key: Ok(key), .. }) => self.connection.deregister(key).into_result(),
            _ => Ok(()),
        }?;
        self.free_bounce_buffers()
    }

    fn take_bounce_buffer(&mut self, size: usize) -> NetResult<BounceBuffer> {
        let idle = &mut self.idle_bounce_buffers;
        if let Some(fitting) = idle.iter().rposition(|it| it.memory.all().size() >= size) {
            return Ok(idle.remove(fitting));
        }
        // A new buffer replaces one that is too small, so there are no more than are ever posted.
        if let Some(small) = idle.pop() {
            self.free(small)?;
        }
        let memory = AlignedBuf::in_own_pages(size.next_power_of_two().max(MAX_COPIED), "to copy");
        let memory = memory.map_err(|_| "there is no memory to copy a buffer through")?;
        // SAFETY: the memory is freed only by `free`, or after the connection is dropped.
        let key = unsafe { self.connection.register(host_buffer(memory.all())) }.into_result()?;
        Ok(BounceBuffer { memory, key })
    }

    /// Frees all but a few of the idle bounce buffers, unless a refused range will need them again.
    fn free_bounce_buffers(&mut self) -> NetResult<()> {
        while self.idle_bounce_buffers.len() > SPARE_BOUNCE_BUFFERS
            && self.cached.iter().all(|cached| cached.key.is_ok())
            && let Some(idle) = self.idle_bounce_buffers.pop()
        {
            self.free(idle)?;
        }
        Ok(())
    }

    fn free(&mut self, bounce_buffer: BounceBuffer) -> NetResult<()> {
        let ended = self.connection.deregister(bounce_buffer.key).into_result();
        // Memory that is still registered must outlast the connection.
        ended.inspect_err(|_| self.idle_bounce_buffers.push(bounce_buffer))
    }

    /// Ends the oldest message in a direction, of which `received` bytes have arrived.
    fn complete(&mut self, direction: Direction, received: usize) -> NetResult<()> {
        match self.posted[direction as usize].pop_front() {
            Some((_, Registration::OfMessage(key))) => {
                self.connection.deregister(key).into_result()
            }
            Some((buffer, Registration::Bounce(bounce_buffer))) => {
                let bytes = bounce_buffer.memory.all().first(received.min(buffer.size));
                if direction == Direction::In {
                    // SAFETY: the buffer is host memory that is valid until now, and the network
                    // has finished with the bounce buffer.
                    unsafe { RawBuf::new(buffer.address, buffer.size).copy_from(bytes) };
                }
                self.idle_bounce_buffers.push(bounce_buffer);
                self.free_bounce_buffers()
            }
            _ => Ok(()),
        }
    }

    pub(super) fn poll_send(&mut self) -> NetResult<usize> {
        let completed = self.connection.poll_send().into_result()?.min(MAX_POSTED);
        (0..completed).try_for_each(|_| self.complete(Direction::Out, 0))?;
        Ok(completed)
    }

    pub(super) fn poll_receive(&mut self) -> NetResult<Option<usize>> {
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
        self.complete(Direction::In, size).map(|()| Some(size))
    }
}
