//! The traits for networks.

use crate::{DmaBuf, Error, MemoryKind, NetBuffer, NetProperties, NetWake, Result};

/// A network: ordered, reliable messages between two ranks. No method may block.
///
/// The runtime frames, authenticates and acknowledges what it sends, and reconnects after an
/// error. [`StreamConnection`](crate::StreamConnection) makes a connection from a byte stream, and
/// [`MessageConnection`](crate::MessageConnection) from whatever moves one message at a time.
pub trait Net: Send + Sync {
    /// Its own name, if the plugin stands for several networks and has picked one as it started.
    /// `OXCCL_NET` then takes either name, and two ranks use it only if they picked the same.
    fn name(&self) -> Option<String> {
        None
    }

    /// Its fixed properties.
    fn properties(&self) -> NetProperties;

    /// Its adapters, best first. A network with none is skipped.
    fn devices(&self) -> Result<Vec<NetDevice>>;

    /// Starts listening on an adapter.
    fn listen(&self, device: usize) -> Result<Box<dyn Listener>>;

    /// Starts connecting to a peer's [`Listener::address`].
    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>>;
}

/// One adapter of a network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NetDevice {
    /// The name that an administrator knows it by.
    pub name: String,
    /// Its folder under `/sys/devices`, or empty.
    pub pci_path: String,
    /// Megabits a second, or 0 if unknown.
    pub speed: u64,
    /// The kinds of memory that it sends from and receives into.
    pub memory: Vec<MemoryKind>,
}

impl NetDevice {
    /// An adapter for host memory, of unknown place and speed.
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
    /// What the peer connects to.
    fn address(&self) -> Result<Vec<u8>>;

    /// A connection, if one has come. The runtime drops a stranger's and asks again.
    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>>;
}

/// Ordered messages to and from one peer.
///
/// Each receive takes one whole message, which is no larger than its buffer. At most
/// [`NET_QUEUE`](crate::NET_QUEUE) sends, and as many receives, are outstanding. They complete
/// in order, by giving their buffers back. After an error the connection is dropped.
///
/// # Safety
/// Dropping it must end all use of the buffers and registrations that it was given, by any thread
/// or adapter. [`Stream`](crate::Stream) and [`Messages`](crate::Messages) need no such promise.
pub unsafe trait Connection: Send {
    /// Whether it is established. Nothing else is called before it is.
    fn ready(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Registers memory, and returns the key that buffers inside it are posted with. It is called
    /// only if [`NetProperties::needs_registration`] is set.
    ///
    /// The memory is valid until it is deregistered, and no longer: other memory may then take its
    /// address. Registrations may overlap, and memory that is only sent from may be read-only.
    fn register(&mut self, _memory: NetBuffer) -> Result<u64> {
        Ok(0)
    }

    /// Registers memory of the kind [`MemoryKind::DMA_BUF`], on an adapter that takes it.
    fn register_dma_buf(&mut self, _memory: NetBuffer, _source: DmaBuf) -> Result<u64> {
        Err(Error::new("this network takes no dma-buf"))
    }

    /// Ends a registration.
    fn deregister(&mut self, _key: u64) -> Result<()> {
        Ok(())
    }

    /// Queues a message. It may wait for the next poll, so that several leave together.
    fn post_send(&mut self, buffer: SendBuffer) -> Result<()>;

    /// Queues a buffer for the next message.
    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()>;

    /// Moves sends along, and gives back the oldest if it has completed.
    fn poll_send(&mut self) -> Result<Option<SendBuffer>>;

    /// Moves receives along, and gives back the oldest, with its message's size, if it has
    /// completed.
    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>>;

    /// Whether what was received into device memory is visible to the device yet.
    fn flush(&mut self, _memory: NetBuffer) -> Result<bool> {
        Ok(true)
    }

    /// What to sleep on until polling the sends, or else the receives, would make progress. It is
    /// asked before each sleep, so it may arm an interrupt. Without an answer, a rank that has
    /// waited long takes short naps.
    fn wake(&mut self, _sends: bool) -> Option<NetWake> {
        None
    }
}

/// A message to send, lent to a connection until it gives it back or is dropped.
#[derive(Debug)]
pub struct SendBuffer(pub(crate) NetBuffer);

/// Room for a message, lent to a connection until it gives it back or is dropped.
#[derive(Debug)]
pub struct ReceiveBuffer(pub(crate) NetBuffer);

// SAFETY: the runtime does not write the memory while it is lent, on any thread.
unsafe impl Send for SendBuffer {}
// SAFETY: the runtime does not touch the memory while it is lent, on any thread.
unsafe impl Send for ReceiveBuffer {}

impl SendBuffer {
    /// Its address, size, kind and registration.
    pub fn raw(&self) -> NetBuffer {
        self.0
    }

    /// The message.
    ///
    /// # Panics
    /// If it is not in host memory, which happens only on adapters that take other kinds.
    pub fn bytes(&self) -> &[u8] {
        assert_eq!(self.0.kind, MemoryKind::HOST);
        // SAFETY: the runtime keeps the memory valid and unchanged while it is lent.
        unsafe { std::slice::from_raw_parts(self.0.address, self.0.size) }
    }
}

impl ReceiveBuffer {
    /// Its address, size, kind and registration.
    pub fn raw(&self) -> NetBuffer {
        self.0
    }

    /// The room.
    ///
    /// # Panics
    /// If it is not in host memory, which happens only on adapters that take other kinds.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert_eq!(self.0.kind, MemoryKind::HOST);
        // SAFETY: the runtime keeps the memory valid and leaves it alone while it is lent.
        unsafe { std::slice::from_raw_parts_mut(self.0.address, self.0.size) }
    }
}
