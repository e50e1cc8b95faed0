//! The traits for networks.

use std::time::Duration;

use crate::{DmaBuf, Error, MemoryKind, NetBuffer, NetPeer, NetProperties, NetWake, Result};

/// A network: ordered, reliable messages between two ranks. No method may block.
///
/// The runtime frames, authenticates and acknowledges its messages, and reconnects after an error.
/// To implement [`Connection`], wrap a byte stream in
/// [`StreamConnection`](crate::StreamConnection), or a message transport in
/// [`MessageConnection`](crate::MessageConnection).
pub trait Net: Send + Sync {
    /// The network's name, if the plugin supports several networks and chose one at start-up.
    /// `OXCCL_NET` then accepts either name, and two ranks use the network only if they chose the
    /// same one.
    fn name(&self) -> Option<String> {
        None
    }

    /// The network's fixed properties.
    fn properties(&self) -> NetProperties;

    /// Whether connections are flows on an ordinary IP network, which others may read and which may
    /// cap each flow. Between hosts the runtime then encrypts by default, and spreads a busy link
    /// over several connections.
    fn is_ip(&self) -> bool {
        false
    }

    /// The network's adapters, best first. A network with no adapter is skipped.
    fn devices(&self) -> Result<Vec<NetDevice>>;

    /// Starts listening on an adapter.
    fn listen(&self, device: usize) -> Result<Box<dyn Listener>>;

    /// Starts connecting to a peer's [`Listener::address`].
    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>>;

    /// As [`Self::listen`], for a network that wants to know its peer. A job calls this. NCCL, and
    /// oxccl 0.1.0, know nothing of the peer and call `listen`.
    fn listen_for(&self, device: usize, _peer: &NetPeer) -> Result<Box<dyn Listener>> {
        self.listen(device)
    }

    /// As [`Self::connect`], for a network that wants to know its peer. See [`Self::listen_for`].
    fn connect_to(
        &self,
        device: usize,
        address: &[u8],
        _peer: &NetPeer,
    ) -> Result<Box<dyn Connection>> {
        self.connect(device, address)
    }

    /// Whether the runtime is to wait without limit for a connection or a message, and give a path
    /// up only after an error. Otherwise it gives up a path that is silent for some seconds. A call
    /// still has its deadline.
    fn needs_patience(&self) -> bool {
        false
    }
}

/// One adapter of a network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NetDevice {
    /// The name by which an administrator knows the adapter.
    pub name: String,
    /// The adapter's directory under `/sys/devices`, or empty.
    pub pci_path: String,
    /// Megabits a second, or 0 if unknown.
    pub speed: u64,
    /// The kinds of memory that the adapter can send from and receive into.
    pub memory: Vec<MemoryKind>,
}

impl NetDevice {
    /// An adapter for host memory, with an unknown position and speed.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            pci_path: String::new(),
            speed: 0,
            memory: vec![MemoryKind::HOST],
        }
    }
}

/// Waits for one peer's connection. Connections outlive the listener that accepted them.
pub trait Listener: Send {
    /// The address that the peer connects to.
    fn address(&self) -> Result<Vec<u8>>;

    /// Returns a connection, if one has arrived. The runtime drops a connection that fails to
    /// authenticate, and calls again.
    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>>;
}

/// Ordered messages to and from one peer.
///
/// Each receive takes one whole message. The runtime sends none that is larger than its buffer, so
/// such a message is from a stranger or damaged: return an error, and never a part of it. At most
/// [`NET_QUEUE`](crate::NET_QUEUE) sends, and as many receives, are outstanding. They complete in
/// order, by returning their buffers. After an error the runtime starts no more sends or receives
/// on the connection, and drops it, though perhaps not at once.
///
/// # Safety
/// Dropping the connection must end all use of its buffers and registrations, by any thread or
/// adapter. [`Stream`](crate::Stream) and [`Messages`](crate::Messages) are safe to implement.
pub unsafe trait Connection: Send {
    /// Whether the connection is established. No other method is called until it is.
    fn ready(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Registers memory, and returns the key with which buffers inside it are posted. It is called
    /// only if [`NetProperties::needs_registration`] is set.
    ///
    /// The memory is valid only until it is deregistered, after which other memory may take its
    /// address. Registrations may overlap, and memory that is only sent from may be read-only.
    ///
    /// An error for host memory does not end the connection: the runtime copies that memory through
    /// a buffer of its own, and drops the connection only if it cannot register that either.
    fn register(&mut self, _memory: NetBuffer) -> Result<u64> {
        Ok(0)
    }

    /// Registers memory of the kind [`MemoryKind::DMA_BUF`], on an adapter that supports it.
    fn register_dma_buf(&mut self, _memory: NetBuffer, _source: DmaBuf) -> Result<u64> {
        Err(Error::new("this network takes no dma-buf"))
    }

    /// Ends a registration.
    fn deregister(&mut self, _key: u64) -> Result<()> {
        Ok(())
    }

    /// Queues a message. Sending may be delayed until the next poll, to batch several messages.
    fn post_send(&mut self, buffer: SendBuffer) -> Result<()>;

    /// Queues a buffer for the next message.
    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()>;

    /// Progresses the sends, and returns the oldest buffer if its send has completed.
    fn poll_send(&mut self) -> Result<Option<SendBuffer>>;

    /// Progresses the receives, and returns the oldest buffer and its message's size if the receive
    /// has completed.
    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>>;

    /// Whether data that was received into device memory is visible to the device yet.
    fn flush(&mut self, _memory: NetBuffer) -> Result<bool> {
        Ok(true)
    }

    /// A descriptor to sleep on until polling would make progress: on the sends if `sends` is true,
    /// and otherwise on the receives. It is called before each sleep, so it may arm an interrupt.
    /// If it returns `None`, a waiting rank polls with short sleeps instead.
    fn wake(&mut self, _sends: bool) -> Option<NetWake> {
        None
    }

    /// Does the timed work that is due, such as retransmitting, and returns the time within which
    /// to call this again. The runtime keeps that deadline even while the program makes no calls.
    /// It also calls this before it sleeps, so a send may bring the deadline forward. Return zero if
    /// the work has let a send or a receive complete, so that the runtime polls before it sleeps.
    ///
    /// A connection that returns `None` is never asked again. It is then polled only while the
    /// runtime awaits one of its sends or receives.
    fn run_timers(&mut self) -> Result<Option<Duration>> {
        Ok(None)
    }

    /// The bytes that have arrived so far, counting parts of messages. While this rises, the
    /// runtime takes the connection for slow, and not for dead. A connection that always returns 0
    /// must deliver a whole message every 2 s.
    fn bytes_received(&mut self) -> u64 {
        0
    }
}

/// A message to send. The connection may use the memory until it returns the buffer or is dropped.
#[derive(Debug)]
pub struct SendBuffer(pub(crate) NetBuffer);

/// Space for a message. The connection may use the memory until it returns the buffer or is
/// dropped.
#[derive(Debug)]
pub struct ReceiveBuffer(pub(crate) NetBuffer);

// SAFETY: no thread of the runtime writes the memory while the connection has the buffer.
unsafe impl Send for SendBuffer {}
// SAFETY: no thread of the runtime accesses the memory while the connection has the buffer.
unsafe impl Send for ReceiveBuffer {}

impl SendBuffer {
    /// The buffer's address, size, kind and registration key.
    pub fn raw(&self) -> NetBuffer {
        self.0
    }

    /// The message.
    ///
    /// # Panics
    /// If the buffer is not in host memory. That happens only on adapters that accept other kinds.
    pub fn bytes(&self) -> &[u8] {
        assert_eq!(self.0.kind, MemoryKind::HOST);
        // SAFETY: the runtime keeps the memory valid and unchanged while the connection has the
        // buffer.
        unsafe { std::slice::from_raw_parts(self.0.address, self.0.size) }
    }
}

impl ReceiveBuffer {
    /// The buffer's address, size, kind and registration key.
    pub fn raw(&self) -> NetBuffer {
        self.0
    }

    /// The space for the message.
    ///
    /// # Panics
    /// If the buffer is not in host memory. That happens only on adapters that accept other kinds.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert_eq!(self.0.kind, MemoryKind::HOST);
        // SAFETY: the runtime keeps the memory valid and does not access it while the connection
        // has the buffer.
        unsafe { std::slice::from_raw_parts_mut(self.0.address, self.0.size) }
    }
}
