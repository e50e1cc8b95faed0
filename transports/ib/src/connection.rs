//! A channel as the runtime sees it, from its handshake to its farewell.

use std::{collections::VecDeque, os::fd::BorrowedFd, sync::Arc, time::Duration};

use oxccl_sdk::{
    Connection, DmaBuf, Error, NET_QUEUE, NetBuffer, NetWake, ReceiveBuffer, Result, SendBuffer,
    tcp::Token,
};

use crate::{
    channel::Channel,
    handshake::{Call, Hello},
    options::Options,
    port::Port,
    queues::Memory,
    verbs::{Domain, QueuePairs},
};

/// How long a connection that is dropped waits for its last messages to arrive. They take
/// microseconds, unless the path is dead.
const LINGER: Duration = Duration::from_millis(5);

pub(crate) struct Reliable {
    channel: Channel<QueuePairs>,
    sends: VecDeque<SendBuffer>,
    receives: VecDeque<ReceiveBuffer>,
    /// At the end that dialled, the call and its token until the answer comes.
    call: Option<(Call, Token)>,
    /// Both ports, and the peer's host, for errors.
    name: String,
    failure: Option<Error>,
}

// SAFETY: the pointers lead into its own memory, or into buffers that are lent to it.
unsafe impl Send for Reliable {}

/// This end of a connection that is about to be made.
#[derive(Clone)]
pub(crate) struct End {
    pub(crate) domain: Arc<Domain>,
    pub(crate) port: Port,
    pub(crate) options: Options,
}

impl End {
    /// The same, with no more lanes than the peer has.
    pub(crate) fn with_at_most(mut self, lanes: usize) -> Self {
        self.options.lanes = lanes.clamp(1, self.options.lanes);
        self
    }
}

impl Reliable {
    /// Makes the queues, and says hello. `heard` is what a caller has said; without it, this end
    /// is the caller.
    pub(crate) fn new(
        End { domain, port, options }: End,
        peer: &Port,
        (mut call, token): (Call, Token),
        heard: Option<&[u32]>,
    ) -> Result<Self> {
        port.route(peer)?;
        let name = format!("{port}, to {peer} on host {}", call.peer);
        let start = || {
            let mut channel = Channel::new(QueuePairs::new(domain, port.clone(), peer, options)?)?;
            if let Some(numbers) = heard {
                channel.queues().connect(peer, numbers, token as u32)?;
            }
            call.say(&Hello { port, queue_pairs: channel.queues().numbers() })?;
            Ok(channel)
        };
        Ok(Self {
            channel: start().map_err(|error: Error| Error::new(format!("{name}: {error}")))?,
            sends: VecDeque::with_capacity(NET_QUEUE),
            receives: VecDeque::with_capacity(NET_QUEUE),
            call: heard.is_none().then_some((call, token)),
            name,
            failure: None,
        })
    }

    /// Runs `work`, unless the connection has failed. Its error is the connection's from then on.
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
unsafe impl Connection for Reliable {
    fn ready(&mut self) -> Result<bool> {
        self.attempt(|Self { channel, call, .. }| {
            if let Some((open, token)) = call {
                let Some(answer) = open.hear()? else { return Ok(false) };
                channel.queues().connect(&answer.port, &answer.queue_pairs, *token as u32)?;
                channel.greet()?;
                *call = None;
            }
            channel.is_open()
        })
    }

    fn register(&mut self, memory: NetBuffer) -> Result<u64> {
        Ok(self.channel.registry.insert(Memory::of(memory)))
    }

    fn register_dma_buf(&mut self, memory: NetBuffer, source: DmaBuf) -> Result<u64> {
        if source.descriptor < 0 {
            return Err(Error::new("a dma-buf has no descriptor"));
        }
        // SAFETY: the descriptor is open until this returns.
        let file = unsafe { BorrowedFd::borrow_raw(source.descriptor) }.try_clone_to_owned()?;
        let memory = Memory { dma_buf: Some((file, source.offset)), ..Memory::of(memory) };
        Ok(self.channel.registry.insert(memory))
    }

    fn deregister(&mut self, key: u64) -> Result<()> {
        self.channel.registry.remove(key)
    }

    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        let raw = buffer.raw();
        self.sends.push_back(buffer);
        // SAFETY: the buffer is lent until it is given back, when the send has completed.
        self.attempt(|this| unsafe { this.channel.post_send(raw) })
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        let raw = buffer.raw();
        self.receives.push_back(buffer);
        // SAFETY: the buffer is lent until it is given back, when the receive has completed.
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
            // What completed before the interrupt was armed does not raise it.
            channel.progress()?;
            Ok((!channel.has_news(sends)).then_some(NetWake { descriptor, writable: false }))
        };
        self.attempt(arm).ok()?
    }
}

impl Drop for Reliable {
    fn drop(&mut self) {
        if self.failure.is_none() && !self.channel.queues().are_inherited() {
            // If this fails, the peer finds out by probing.
            let _ = self.channel.leave(LINGER);
        }
    }
}
