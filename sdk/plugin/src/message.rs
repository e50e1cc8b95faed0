//! Builds a [`Connection`] on a transport that moves one message at a time.

use std::{collections::VecDeque, time::Duration};

use crate::{Connection, NetWake, ReceiveBuffer, Result, SendBuffer};

/// Ordered, reliable messages in host memory, one at a time in each direction. No method may block.
///
/// A message may take several calls. The same buffer is passed again until the message is complete.
pub trait Messages: Send {
    /// Whether the transport is connected yet.
    fn ready(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Sends as much of `message` as possible. Returns true once the buffer is no longer needed. A
    /// message may be empty.
    fn send(&mut self, message: &[u8]) -> Result<bool>;

    /// Receives as much of the next message as has arrived. Returns its size once it is complete.
    /// A message that is larger than `room` is an error.
    fn receive(&mut self, room: &mut [u8]) -> Result<Option<usize>>;

    /// See [`Connection::wake`].
    fn wake(&mut self, _sends: bool) -> Option<NetWake> {
        None
    }

    /// See [`Connection::run_timers`].
    fn run_timers(&mut self) -> Result<Option<Duration>> {
        Ok(None)
    }
}

/// A connection over [`Messages`].
#[derive(Debug)]
pub struct MessageConnection<M> {
    messages: M,
    sends: VecDeque<SendBuffer>,
    receives: VecDeque<ReceiveBuffer>,
}

impl<M: Messages> MessageConnection<M> {
    /// Wraps `messages`.
    pub fn new(messages: M) -> Self {
        Self { messages, sends: VecDeque::new(), receives: VecDeque::new() }
    }
}

// SAFETY: the connection owns the buffers, and `Messages` only borrows them during a call.
unsafe impl<M: Messages> Connection for MessageConnection<M> {
    fn ready(&mut self) -> Result<bool> {
        self.messages.ready()
    }

    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        self.sends.push_back(buffer);
        Ok(())
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        self.receives.push_back(buffer);
        Ok(())
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        let Some(oldest) = self.sends.front() else { return Ok(None) };
        Ok(if self.messages.send(oldest.bytes())? { self.sends.pop_front() } else { None })
    }

    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        let Some(oldest) = self.receives.front_mut() else { return Ok(None) };
        let size = self.messages.receive(oldest.bytes_mut())?;
        Ok(size.and_then(|size| Some((self.receives.pop_front()?, size))))
    }

    fn wake(&mut self, sends: bool) -> Option<NetWake> {
        self.messages.wake(sends)
    }

    fn run_timers(&mut self) -> Result<Option<Duration>> {
        self.messages.run_timers()
    }
}
