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

use super::{Network, checked, give, serve};
use crate::{DmaBuf, Error, MemoryKind, NET_QUEUE, NetBuffer, Result};

/// Room for a full queue of transfers, and a flush for each.
const REQUESTS: usize = 2 * NET_QUEUE;

#[derive(Clone, Copy)]
enum Request {
    Free,
    /// With the size of its buffer.
    Moving(usize),
    Flushing(NetBuffer),
    /// With the size of its message.
    Done(usize),
}

pub(super) struct Channel {
    /// Each holds its own position. A request, to NCCL, is the address of one, from which both
    /// the request and the channel can be found.
    tickets: [u8; REQUESTS],
    /// NCCL registers memory on one thread while another moves data.
    state: Mutex<State>,
}

struct State {
    connection: ConnectionBox,
    network: Arc<Network>,
    sends: bool,
    requests: [Request; REQUESTS],
    /// The positions of the transfers that are under way, oldest first, and likewise of flushes.
    moving: VecDeque<usize>,
    flushing: VecDeque<usize>,
}

impl Channel {
    pub(super) fn new(connection: ConnectionBox, network: Arc<Network>, sends: bool) -> Box<Self> {
        let (moving, flushing) = Default::default();
        let requests = [Request::Free; REQUESTS];
        let state = Mutex::new(State { connection, network, sends, requests, moving, flushing });
        Box::new(Self { tickets: std::array::from_fn(|position| position as u8), state })
    }
}

unsafe fn lock<'a>(channel: Opaque) -> MutexGuard<'a, State> {
    // SAFETY: NCCL's contract.
    oxccl_os::lock(unsafe { &(*channel.cast::<Channel>()).state })
}

fn ticket(channel: Opaque, position: usize) -> Opaque {
    channel.wrapping_byte_add(offset_of!(Channel, tickets) + position)
}

impl State {
    fn free_request(&self) -> Option<usize> {
        self.requests.iter().position(|request| matches!(request, Request::Free))
    }

    fn advance(&mut self) -> Result<()> {
        let mut sent = if self.sends { checked(self.connection.poll_send())? } else { 0 };
        while let Some(&oldest) = self.moving.front() {
            let size = match self.requests[oldest] {
                Request::Moving(size) if self.sends => (sent > 0).then_some(size),
                _ => checked(self.connection.poll_receive())?.into_option(),
            };
            let Some(size) = size else { break };
            sent = sent.saturating_sub(1);
            self.requests[oldest] = Request::Done(size);
            self.moving.pop_front();
        }
        while let Some(&oldest) = self.flushing.front()
            && let Request::Flushing(buffer) = self.requests[oldest]
            && checked(self.connection.flush(buffer))?
        {
            self.requests[oldest] = Request::Done(buffer.size);
            self.flushing.pop_front();
        }
        Ok(())
    }
}

/// Part of a region, which is the [`NetBuffer`] that was registered.
unsafe fn within(region: Opaque, address: *mut u8, size: usize) -> Result<NetBuffer> {
    // SAFETY: NCCL's contract.
    let region = unsafe { region.cast::<NetBuffer>().as_ref() };
    let region = region.ok_or_else(|| Error::new("a buffer was not registered"))?;
    Ok(NetBuffer { address, size, ..*region })
}

pub(super) fn single(count: c_int) -> Result<()> {
    let error = || Error::new(format!("a request has {count} buffers, and this network takes one"));
    (count == 1).then_some(()).ok_or_else(error)
}

unsafe fn admit(
    channel: Opaque,
    mut memory: NetBuffer,
    source: Option<DmaBuf>,
    out: Out,
) -> Result<()> {
    // SAFETY: NCCL's contract, by which the memory is valid until it is deregistered.
    unsafe {
        let mut state = lock(channel);
        if state.network.needs_registration {
            memory.key = checked(match source {
                Some(source) => state.connection.register_dma_buf(memory, source),
                None => state.connection.register(memory),
            })?;
        }
        out.write(give(Some(Box::new(memory))));
    }
    Ok(())
}

pub(super) unsafe fn register(
    channel: Opaque,
    address: *mut u8,
    size: usize,
    kind: c_int,
    out: Out,
) -> Result<()> {
    let kind = if kind == HOST_MEMORY { MemoryKind::HOST } else { MemoryKind::DEVICE };
    // SAFETY: NCCL's contract.
    unsafe { admit(channel, NetBuffer { address, size, kind, key: 0 }, None, out) }
}

pub(super) unsafe extern "C" fn register_dma_buf(
    channel: Opaque,
    address: *mut u8,
    size: usize,
    _kind: c_int,
    offset: u64,
    descriptor: c_int,
    out: Out,
) -> Status {
    let memory = NetBuffer { address, size, kind: MemoryKind::DMA_BUF, key: 0 };
    // SAFETY: NCCL's contract.
    serve(|| unsafe { admit(channel, memory, Some(DmaBuf { descriptor, offset }), out) })
}

pub(super) unsafe fn deregister(channel: Opaque, region: Opaque) -> Result<()> {
    let Some(region) = ptr::NonNull::new(region.cast::<NetBuffer>()) else { return Ok(()) };
    // SAFETY: NCCL's contract.
    let (mut state, region) = unsafe { (lock(channel), Box::from_raw(region.as_ptr())) };
    match state.network.needs_registration {
        true => checked(state.connection.deregister(region.key)),
        false => Ok(()),
    }
}

/// Starts a send or a receive, whichever the channel is for, unless its queue is full.
pub(super) unsafe fn post(
    channel: Opaque,
    address: *mut u8,
    size: usize,
    region: Opaque,
    out: Out,
) -> Result<()> {
    if size > MESSAGE_LIMIT {
        return Err(Error::new(format!("{size} bytes exceed the limit of {MESSAGE_LIMIT}")));
    }
    // SAFETY: NCCL's contract, by which the buffer is lent until its request is done.
    unsafe {
        out.write(null_mut());
        let (mut state, buffer) = (lock(channel), within(region, address, size)?);
        if let Some(position) = state.free_request().filter(|_| state.moving.len() < NET_QUEUE) {
            checked(match state.sends {
                true => state.connection.post_send(buffer),
                false => state.connection.post_receive(buffer),
            })?;
            state.requests[position] = Request::Moving(size);
            state.moving.push_back(position);
            out.write(ticket(channel, position));
        }
    }
    Ok(())
}

pub(super) unsafe extern "C" fn flush(
    channel: Opaque,
    count: c_int,
    address: *mut *mut u8,
    size: *mut c_int,
    region: *mut Opaque,
    out: Out,
) -> Status {
    // SAFETY: NCCL's contract.
    serve(|| unsafe {
        single(count)?;
        let (mut state, buffer) = (lock(channel), within(*region, *address, (*size).try_into()?)?);
        let position = state.free_request().ok_or_else(|| Error::new("too many flushes"))?;
        state.requests[position] = Request::Flushing(buffer);
        state.flushing.push_back(position);
        out.write(ticket(channel, position));
        Ok(())
    })
}

pub(super) unsafe fn test(request: Opaque, done: *mut c_int, size: *mut c_int) -> Result<()> {
    // SAFETY: NCCL's contract, by which the request is what `ticket` returned.
    unsafe {
        let position = usize::from(*request.cast::<u8>());
        let mut state = lock(request.byte_sub(offset_of!(Channel, tickets) + position));
        if !matches!(state.requests[position], Request::Done(_)) {
            state.advance()?;
        }
        done.write(0);
        if let Request::Done(bytes) = state.requests[position] {
            state.requests[position] = Request::Free;
            done.write(1);
            if !size.is_null() {
                size.write(bytes.try_into()?);
            }
        }
    }
    Ok(())
}
