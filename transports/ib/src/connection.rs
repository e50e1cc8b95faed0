//! The SDK's [`Connection`] over a channel, from the handshake to closing.

use std::{collections::VecDeque, os::fd::BorrowedFd, sync::Arc, time::Duration};

use oxccl_sdk::{
    Connection, DmaBuf, Error, NET_QUEUE, NetBuffer, NetWake, ReceiveBuffer, Result, SendBuffer,
    tcp::Token,
};

use crate::{
    channel::RdmaChannel,
    handshake::{HandshakeSocket, Hello},
    options::IbOptions,
    port::Port,
    queues::MemoryRange,
    verbs::{Domain, QueuePairs},
};

/// How long a dropped connection waits for its last messages to arrive. They take microseconds,
/// unless the path is dead.
const LINGER: Duration = Duration::from_millis(5);

pub(crate) struct RdmaConnection {
    channel: RdmaChannel<QueuePairs>,
    sends: VecDeque<SendBuffer>,
    receives: VecDeque<ReceiveBuffer>,
    /// Until the queue pairs are connected.
    setup: Option<Setup>,
    /// Both ports, and the peer's host, for errors.
    name: String,
    failure: Option<Error>,
}

/// The connecting end sends its hello first. The accepting end connects its queue pairs before it
/// answers, so that the connecting end may send as soon as it has connected its own.
struct Setup {
    socket: HandshakeSocket,
    token: Token,
    /// At the accepting end, the hello to answer with.
    answer: Option<Hello>,
    /// The peer's hello, once it has arrived.
    received: Option<Hello>,
}

impl Setup {
    /// Returns whether the queue pairs are connected.
    fn advance(&mut self, channel: &mut RdmaChannel<QueuePairs>) -> Result<bool> {
        if self.received.is_none() {
            self.received = self.socket.receive_hello()?;
        }
        let Some(Hello { port, queue_pairs }) = &self.received else { return Ok(false) };
        if !channel.queues().connect(port, queue_pairs, self.token as u32)? {
            return Ok(false);
        }
        match &self.answer {
            Some(answer) => self.socket.send_hello(answer)?,
            None => channel.greet()?,
        }
        Ok(true)
    }
}

// SAFETY: its raw pointers refer to its own memory, or to buffers that are posted to it.
unsafe impl Send for RdmaConnection {}

/// This end of a connection that is about to be made.
#[derive(Clone)]
pub(crate) struct LocalEndpoint {
    pub(crate) domain: Arc<Domain>,
    pub(crate) port: Port,
    pub(crate) options: IbOptions,
}

impl LocalEndpoint {
    /// Limits the number of queue pairs to the peer's.
    pub(crate) fn with_at_most(mut self, qps: usize) -> Self {
        self.options.qps = qps.clamp(1, self.options.qps);
        self
    }
}

impl RdmaConnection {
    /// Creates the queue pairs, and starts to connect them. The accepting end passes the hello that
    /// it has `received`, and the connecting end passes `None`.
    pub(crate) fn new(
        LocalEndpoint { domain, port, options }: LocalEndpoint,
        peer: &Port,
        (mut socket, token): (HandshakeSocket, Token),
        received: Option<Hello>,
    ) -> Result<Self> {
        port.route(peer)?;
        let name = format!("{port}, to {peer} on host {}", socket.peer);
        let start = || {
            let mut channel =
                RdmaChannel::new(QueuePairs::new(domain, port.clone(), peer, options)?)?;
            let hello = Hello { port, queue_pairs: channel.queues().numbers() };
            if received.is_none() {
                socket.send_hello(&hello)?;
                return Ok((channel, Some(Setup { socket, token, answer: None, received })));
            }
            let mut setup = Setup { socket, token, answer: Some(hello), received };
            let is_connected = setup.advance(&mut channel)?;
            Ok((channel, (!is_connected).then_some(setup)))
        };
        let (channel, setup) =
            start().map_err(|error: Error| Error::new(format!("{name}: {error}")))?;
        Ok(Self {
            channel,
            sends: VecDeque::with_capacity(NET_QUEUE),
            receives: VecDeque::with_capacity(NET_QUEUE),
            setup,
            name,
            failure: None,
        })
    }

    /// Runs `work`, unless the connection has failed. An error fails the connection permanently.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        work(self).map_err(|error| {
            self.failure.insert(Error::new(format!("{}: {error}", self.name))).clone()
        })
    }
}

// SAFETY: dropping the channel destroys the queue pairs, and then ends its registrations.
unsafe impl Connection for RdmaConnection {
    fn ready(&mut self) -> Result<bool> {
        self.attempt(|Self { channel, setup, .. }| {
            if let Some(unfinished) = setup
                && !unfinished.advance(channel)?
            {
                return Ok(false);
            }
            *setup = None;
            channel.is_open()
        })
    }

    fn register(&mut self, memory: NetBuffer) -> Result<u64> {
        Ok(self.channel.registrations.insert(MemoryRange::of(memory)))
    }

    fn register_dma_buf(&mut self, memory: NetBuffer, source: DmaBuf) -> Result<u64> {
        if source.descriptor < 0 {
            return Err(Error::new("a dma-buf has no descriptor"));
        }
        // SAFETY: the SDK guarantees that the descriptor is open until this returns.
        let file = unsafe { BorrowedFd::borrow_raw(source.descriptor) }.try_clone_to_owned()?;
        let memory =
            MemoryRange { dma_buf: Some((file, source.offset)), ..MemoryRange::of(memory) };
        Ok(self.channel.registrations.insert(memory))
    }

    fn deregister(&mut self, key: u64) -> Result<()> {
        self.channel.registrations.remove(key)
    }

    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        let raw = buffer.raw();
        self.sends.push_back(buffer);
        // SAFETY: `self.sends` keeps the buffer until the send has completed.
        self.attempt(|this| unsafe { this.channel.post_send(raw) })
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        let raw = buffer.raw();
        self.receives.push_back(buffer);
        // SAFETY: `self.receives` keeps the buffer until the receive has completed.
        self.attempt(|this| unsafe { this.channel.post_receive(raw) })
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        let is_sent = self.attempt(|this| this.channel.poll_send())?;
        Ok(self.sends.pop_front_if(|_| is_sent))
    }

    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        let size = self.attempt(|this| this.channel.poll_receive())?;
        Ok(size.and_then(|size| Some((self.receives.pop_front()?, size))))
    }

    fn flush(&mut self, memory: NetBuffer) -> Result<bool> {
        self.attempt(|this| this.channel.flush(memory))
    }

    fn wake(&mut self, sends: bool) -> Option<NetWake> {
        let arm = |Self { channel, .. }: &mut Self| {
            let descriptor = channel.queues().arm()?;
            // A completion from before arming raises no event, so poll once more.
            channel.progress()?;
            Ok((!channel.has_result(sends)).then_some(NetWake { descriptor, writable: false }))
        };
        self.attempt(arm).ok()?
    }
}

impl Drop for RdmaConnection {
    fn drop(&mut self) {
        if self.failure.is_none() && !self.channel.queues().are_inherited() {
            // If this fails, the peer finds out when it probes.
            let _ = self.channel.close(LINGER);
        }
    }
}
