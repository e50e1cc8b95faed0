//! Builds a [`Connection`] on a non-blocking byte stream.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    ops::Range,
    os::fd::RawFd,
    time::Duration,
};

use crate::{Connection, Error, NET_QUEUE, NetWake, ReceiveBuffer, Result, SendBuffer};

/// Each message is preceded by its size, in this many little-endian bytes.
const PREFIX: usize = 8;

/// The size of the largest message that is not a frame.
const TINY: usize = 32;

/// The size of the read-ahead buffer: enough for any small frame to arrive in one read.
const READ_AHEAD: usize = 4352;

/// A byte stream whose reads and writes return [`ErrorKind::WouldBlock`] instead of waiting.
///
/// Writing to a closed stream must return an error, and never raise `SIGPIPE`. [`Write::flush`] is
/// never called, so a write must not buffer bytes that it reports as written.
pub trait Stream: Read + Write + Send {
    /// Whether the stream is connected yet.
    fn ready(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    /// A descriptor that is readable when a read would make progress, and writable when a write
    /// would.
    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    /// See [`Connection::run_timers`].
    fn run_timers(&mut self) -> io::Result<Option<Duration>> {
        Ok(None)
    }
}

/// Messages over a [`Stream`].
///
/// Sends that are posted together leave in one vectored write. A small message arrives in one
/// read, and a large one is read straight into its buffer.
#[derive(Debug)]
pub struct StreamConnection<S> {
    stream: S,
    sends: VecDeque<([u8; PREFIX], SendBuffer)>,
    /// Bytes written, counted from the prefix of the oldest send.
    written: usize,
    receives: VecDeque<ReceiveBuffer>,
    /// Once the size of the oldest receive's message is known, the range that has not arrived.
    missing: Option<Range<usize>>,
    ahead: Vec<u8>,
    /// The bytes of `ahead` that were read and are not yet delivered.
    unread: Range<usize>,
    bytes_received: u64,
}

/// The bytes that a read or write transferred, or `None` if it would have blocked.
fn moved(result: io::Result<usize>) -> Result<Option<usize>> {
    match result {
        Ok(0) => Err(Error::new("the peer closed the connection")),
        Ok(bytes) => Ok(Some(bytes)),
        Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        Err(e) => Err(e.into()),
    }
}

impl<S: Stream> StreamConnection<S> {
    /// Wraps `stream`.
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            sends: VecDeque::with_capacity(1),
            written: 0,
            receives: VecDeque::with_capacity(2),
            missing: None,
            ahead: Vec::new(),
            unread: 0..0,
            bytes_received: 0,
        }
    }

    fn take_written(&mut self) -> Option<SendBuffer> {
        let size = PREFIX + self.sends.front()?.1.raw().size;
        self.written = self.written.checked_sub(size)?;
        self.sends.pop_front().map(|send| send.1)
    }
}

// SAFETY: the connection owns the buffers, and the stream only borrows them during a call.
unsafe impl<S: Stream> Connection for StreamConnection<S> {
    fn ready(&mut self) -> Result<bool> {
        Ok(self.stream.ready()?)
    }

    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        // Make room for as many sends as the runtime posts at once, so that timing never decides
        // which call allocates. A connection for acknowledgements has one tiny send at a time.
        if buffer.raw().size > TINY && self.sends.capacity() < NET_QUEUE / 2 {
            self.sends.reserve_exact(NET_QUEUE / 2 - self.sends.len());
        }
        self.sends.push_back((buffer.raw().size.to_le_bytes(), buffer));
        Ok(())
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        let wanted = (PREFIX + buffer.raw().size).min(READ_AHEAD);
        if self.ahead.len() < wanted {
            self.ahead.reserve_exact(wanted - self.ahead.len());
            self.ahead.resize(wanted, 0);
        }
        self.receives.push_back(buffer);
        Ok(())
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        let done = self.take_written();
        if done.is_some() || self.sends.is_empty() {
            return Ok(done);
        }

        // Write as many queued messages as fit in one vectored write, skipping bytes already
        // written.
        let mut slices = [IoSlice::new(&[]); 16];
        let parts = self.sends.iter().flat_map(|(prefix, buffer)| [prefix, buffer.bytes()]);
        let used = slices.iter_mut().zip(parts).map(|(s, part)| *s = IoSlice::new(part)).count();
        let mut slices = &mut slices[..used];
        IoSlice::advance_slices(&mut slices, self.written);
        self.written += moved(self.stream.write_vectored(slices))?.unwrap_or(0);
        Ok(self.take_written())
    }

    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        let Some(buffer) = self.receives.front_mut() else { return Ok(None) };
        let room = buffer.bytes_mut();

        // Get the size prefix, reading ahead as needed.
        while self.missing.is_none() {
            if let Some(prefix) = self.ahead[self.unread.clone()].first_chunk() {
                let size = usize::from_le_bytes(*prefix);
                if size > room.len() {
                    let room = room.len();
                    return Err(Error::new(format!(
                        "received a message of {size} bytes, and the buffer holds only {room}"
                    )));
                }
                self.unread.start += PREFIX;
                self.missing = Some(0..size);
            } else {
                self.ahead.copy_within(self.unread.clone(), 0);
                self.unread = 0..self.unread.len();
                let read = self.stream.read(&mut self.ahead[self.unread.end..]);
                let Some(bytes) = moved(read)? else { return Ok(None) };
                self.unread.end += bytes;
                self.bytes_received += bytes as u64;
            }
        }

        // Copy what was read ahead. Read the rest directly into the buffer, and anything after it
        // into the read-ahead buffer.
        let missing = self.missing.get_or_insert_default();
        let ready = missing.len().min(self.unread.len());
        room[missing.start..][..ready].copy_from_slice(&self.ahead[self.unread.start..][..ready]);
        self.unread.start += ready;
        missing.start += ready;
        if missing.start < missing.end {
            let mut slices =
                [IoSliceMut::new(&mut room[missing.clone()]), IoSliceMut::new(&mut self.ahead)];
            let bytes = moved(self.stream.read_vectored(&mut slices))?.unwrap_or(0);
            self.bytes_received += bytes as u64;
            self.unread = 0..bytes.saturating_sub(missing.len());
            missing.start += bytes.min(missing.len());
        }
        let whole = self.missing.take_if(|missing| missing.start == missing.end);
        Ok(whole.and_then(|message| Some((self.receives.pop_front()?, message.end))))
    }

    fn wake(&mut self, sends: bool) -> Option<NetWake> {
        Some(NetWake { descriptor: self.stream.descriptor()?, writable: sends })
    }

    fn run_timers(&mut self) -> Result<Option<Duration>> {
        Ok(self.stream.run_timers()?)
    }

    fn bytes_received(&mut self) -> u64 {
        self.bytes_received
    }
}

#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
#[cfg(test)]
mod tests;
