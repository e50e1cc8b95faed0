//! A connection as NCCL uses it: in one direction, with a request for each transfer and flush.

use std::{
    collections::VecDeque,
    ffi::c_int,
    mem::offset_of,
    ptr::{self, null_mut},
    sync::{Arc, Mutex, MutexGuard},
};

use oxccl_abi::ConnectionBox;
use oxccl_nccl_abi::{HOST_MEMORY, MESSAGE_LIMIT, Opaque, Out, Status};

use super::{ExportedNet, checked, into_opaque, run_exported};
use crate::{DmaBuf, Error, MemoryKind, NET_QUEUE, NetBuffer, Result};

/// Room for a full queue of transfers, and a flush for each.
const REQUESTS: usize = 2 * NET_QUEUE;

#[derive(Clone, Copy)]
enum NcclRequest {
    Free,
    /// Holds the size of the buffer.
    Transferring(usize),
    Flushing(NetBuffer),
    /// Holds the size of the message.
    Done(usize),
}

pub(super) struct NcclConnection {
    /// Each byte holds its own index. NCCL's request handle is the address of one of these bytes,
    /// from which both the request and the connection can be found.
    request_slots: [u8; REQUESTS],
    /// NCCL registers memory on one thread while another moves data.
    state: Mutex<ConnectionState>,
}

struct ConnectionState {
    connection: ConnectionBox,
    network: Arc<ExportedNet>,
    sends: bool,
    has_timers: bool,
    requests: [NcclRequest; REQUESTS],
    /// The request indices of the transfers in progress, and of the flushes, oldest first.
    transferring: VecDeque<usize>,
    flushing: VecDeque<usize>,
}

impl NcclConnection {
    pub(super) fn new(
        connection: ConnectionBox,
        network: Arc<ExportedNet>,
        sends: bool,
    ) -> Box<Self> {
        let (transferring, flushing) = Default::default();
        let requests = [NcclRequest::Free; REQUESTS];
        let state = Mutex::new(ConnectionState {
            connection,
            network,
            sends,
            has_timers: true,
            requests,
            transferring,
            flushing,
        });
        Box::new(Self { request_slots: std::array::from_fn(|position| position as u8), state })
    }
}

unsafe fn lock<'a>(comm: Opaque) -> MutexGuard<'a, ConnectionState> {
    // SAFETY: NCCL's plugin contract guarantees that `comm` is an open connection of ours.
    oxccl_os::lock(unsafe { &(*comm.cast::<NcclConnection>()).state })
}

fn request_handle(comm: Opaque, position: usize) -> Opaque {
    comm.wrapping_byte_add(offset_of!(NcclConnection, request_slots) + position)
}

impl ConnectionState {
    fn free_request(&self) -> Option<usize> {
        self.requests.iter().position(|request| matches!(request, NcclRequest::Free))
    }

    fn advance(&mut self) -> Result<()> {
        // NCCL calls a plugin only while it has a request, so timers run only then.
        self.has_timers = self.has_timers && checked(self.connection.run_timers())?.is_some();
        let mut sent = if self.sends { checked(self.connection.poll_send())? } else { 0 };
        while let Some(&oldest) = self.transferring.front() {
            let size = match self.requests[oldest] {
                NcclRequest::Transferring(size) if self.sends => (sent > 0).then_some(size),
                _ => checked(self.connection.poll_receive())?.into_option(),
            };
            let Some(size) = size else { break };
            sent = sent.saturating_sub(1);
            self.requests[oldest] = NcclRequest::Done(size);
            self.transferring.pop_front();
        }
        while let Some(&oldest) = self.flushing.front()
            && let NcclRequest::Flushing(buffer) = self.requests[oldest]
            && checked(self.connection.flush(buffer))?
        {
            self.requests[oldest] = NcclRequest::Done(buffer.size);
            self.flushing.pop_front();
        }
        Ok(())
    }
}

/// A part of a registered `region`, which points to the [`NetBuffer`] that was registered.
unsafe fn sub_buffer(region: Opaque, address: *mut u8, size: usize) -> Result<NetBuffer> {
    // SAFETY: NCCL's plugin contract guarantees that `region` is null or a live registration of
    // ours.
    let region = unsafe { region.cast::<NetBuffer>().as_ref() };
    let region = region.ok_or_else(|| Error::new("a buffer was not registered"))?;
    Ok(NetBuffer { address, size, ..*region })
}

pub(super) fn check_single_buffer(count: c_int) -> Result<()> {
    let error = || Error::new(format!("a request has {count} buffers, and this network takes one"));
    (count == 1).then_some(()).ok_or_else(error)
}

unsafe fn register_memory(
    comm: Opaque,
    mut memory: NetBuffer,
    source: Option<DmaBuf>,
    out: Out,
) -> Result<()> {
    // SAFETY: NCCL's plugin contract guarantees that the memory is valid until it is deregistered.
    unsafe {
        let mut state = lock(comm);
        if state.network.needs_registration {
            memory.key = checked(match source {
                Some(source) => state.connection.register_dma_buf(memory, source),
                None => state.connection.register(memory),
            })?;
        }
        out.write(into_opaque(Some(Box::new(memory))));
    }
    Ok(())
}

pub(super) unsafe fn register(
    comm: Opaque,
    address: *mut u8,
    size: usize,
    kind: c_int,
    out: Out,
) -> Result<()> {
    let kind = if kind == HOST_MEMORY { MemoryKind::HOST } else { MemoryKind::DEVICE };
    // SAFETY: NCCL's plugin contract guarantees a live connection, valid memory and a writable
    // `out`.
    unsafe { register_memory(comm, NetBuffer { address, size, kind, key: 0 }, None, out) }
}

pub(super) unsafe extern "C" fn register_dma_buf(
    comm: Opaque,
    address: *mut u8,
    size: usize,
    _kind: c_int,
    offset: u64,
    descriptor: c_int,
    out: Out,
) -> Status {
    let memory = NetBuffer { address, size, kind: MemoryKind::DMA_BUF, key: 0 };
    // SAFETY: NCCL's plugin contract guarantees a live connection, valid memory and a writable
    // `out`.
    run_exported(|| unsafe {
        register_memory(comm, memory, Some(DmaBuf { descriptor, offset }), out)
    })
}

pub(super) unsafe fn deregister(comm: Opaque, region: Opaque) -> Result<()> {
    let Some(region) = ptr::NonNull::new(region.cast::<NetBuffer>()) else { return Ok(()) };
    // SAFETY: NCCL's plugin contract guarantees a live connection, and a registration that came
    // from `register_memory` and is not used again.
    let (mut state, region) = unsafe { (lock(comm), Box::from_raw(region.as_ptr())) };
    match state.network.needs_registration {
        true => checked(state.connection.deregister(region.key)),
        false => Ok(()),
    }
}

/// Starts a send or a receive, according to the connection's direction, unless the queue is full.
pub(super) unsafe fn post(
    comm: Opaque,
    address: *mut u8,
    size: usize,
    region: Opaque,
    out: Out,
) -> Result<()> {
    if size > MESSAGE_LIMIT {
        return Err(Error::new(format!("{size} bytes exceed the limit of {MESSAGE_LIMIT}")));
    }
    // SAFETY: NCCL's plugin contract guarantees that the buffer is ours until its request is done.
    unsafe {
        out.write(null_mut());
        let mut state = lock(comm);
        let buffer = sub_buffer(region, address, size)?;
        if let Some(position) =
            state.free_request().filter(|_| state.transferring.len() < NET_QUEUE)
        {
            checked(match state.sends {
                true => state.connection.post_send(buffer),
                false => state.connection.post_receive(buffer),
            })?;
            state.requests[position] = NcclRequest::Transferring(size);
            state.transferring.push_back(position);
            out.write(request_handle(comm, position));
        }
    }
    Ok(())
}

pub(super) unsafe extern "C" fn flush(
    comm: Opaque,
    count: c_int,
    address: *mut *mut u8,
    size: *mut c_int,
    region: *mut Opaque,
    out: Out,
) -> Status {
    // SAFETY: NCCL's plugin contract guarantees a live connection, and arrays of `count` entries.
    run_exported(|| unsafe {
        check_single_buffer(count)?;
        let mut state = lock(comm);
        let buffer = sub_buffer(*region, *address, (*size).try_into()?)?;
        let position = state.free_request().ok_or_else(|| Error::new("too many flushes"))?;
        state.requests[position] = NcclRequest::Flushing(buffer);
        state.flushing.push_back(position);
        out.write(request_handle(comm, position));
        Ok(())
    })
}

pub(super) unsafe fn test(request: Opaque, done: *mut c_int, size: *mut c_int) -> Result<()> {
    // SAFETY: NCCL's plugin contract guarantees that `request` came from `request_handle` and is
    // not done.
    unsafe {
        let position = usize::from(*request.cast::<u8>());
        let mut state =
            lock(request.byte_sub(offset_of!(NcclConnection, request_slots) + position));
        if !matches!(state.requests[position], NcclRequest::Done(_)) {
            state.advance()?;
        }
        done.write(0);
        if let NcclRequest::Done(bytes) = state.requests[position] {
            state.requests[position] = NcclRequest::Free;
            done.write(1);
            if !size.is_null() {
                size.write(bytes.try_into()?);
            }
        }
    }
    Ok(())
}
