//! Networks: ordered, reliable messages between two ranks.

use abi_stable::{
    StableAbi, sabi_trait,
    std_types::{RBox, ROption, RSlice, RString, RVec},
};

use crate::{MemoryKind, Outcome};

/// The most sends, and the most receives, that are outstanding on a connection.
pub const NET_QUEUE: usize = 32;

/// What the runtime must know about a network.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct NetProperties {
    /// Two ranks use their common network of highest priority. TCP has 0, RDMA 50, and an external
    /// network usually 100. A network below zero is used only when the user names it.
    pub priority: i32,
    /// Whether a connection carries messages only from the side that connected.
    pub one_way: bool,
    /// Whether every buffer must be registered before it is posted.
    pub needs_registration: bool,
}

/// One adapter of a network.
#[repr(C)]
#[derive(Clone, Debug, StableAbi)]
pub struct NetDevice {
    /// The adapter's name, such as `eth0`.
    pub name: RString,
    /// The adapter's directory under `/sys/devices`, or empty.
    pub pci_path: RString,
    /// Megabits a second, or 0 if unknown.
    pub speed: u64,
    /// The kinds of memory that it sends from and receives into.
    pub memory: RVec<MemoryKind>,
}

/// Memory that is registered or posted.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct NetBuffer {
    /// The first byte.
    pub address: *mut u8,
    /// The number of bytes.
    pub size: usize,
    /// Whether the memory is on the host or on a device.
    pub kind: MemoryKind,
    /// The key that `register` returned, for a buffer that is posted or flushed.
    pub key: u64,
}

/// Where a device's memory lies in a dma-buf.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct DmaBuf {
    /// The dma-buf, which its owner may close once registration returns.
    pub descriptor: i32,
    /// The position in it of the memory's first byte.
    pub offset: u64,
}

/// A descriptor that becomes ready when polling a connection would make progress.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct NetWake {
    /// The descriptor, which the connection owns.
    pub descriptor: i32,
    /// Whether to wait for the descriptor to be writable, instead of readable.
    pub writable: bool,
}

/// The other end of a connection that is being made.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct NetPeer {
    /// The peer's rank in the job.
    pub rank: usize,
    /// The same at both ends of the connections that two ranks make, and later drop, together. It
    /// differs from that of any other connection of the job.
    pub group: u64,
    traffic_class: ROption<u8>,
}

impl NetPeer {
    /// Describes a peer.
    pub fn new(rank: usize, group: u64, traffic_class: Option<u8>) -> Self {
        Self { rank, group, traffic_class: traffic_class.into() }
    }

    /// The class that the user gave the job's traffic, if any. The network defines its meaning.
    pub fn traffic_class(&self) -> Option<u8> {
        self.traffic_class.into()
    }
}

/// A network.
#[sabi_trait]
pub trait Net: Send + Sync {
    /// The network's own name, if its plugin wraps several networks.
    fn name(&self) -> Outcome<ROption<RString>>;

    /// The network's fixed properties.
    fn properties(&self) -> Outcome<NetProperties>;

    /// The network's adapters, best first.
    fn devices(&self) -> Outcome<RVec<NetDevice>>;

    /// Starts listening on an adapter.
    fn listen(&self, device: usize) -> Outcome<ListenerBox>;

    /// Starts connecting to a listener's address.
    #[sabi(last_prefix_field)]
    fn connect(&self, device: usize, address: RSlice<'_, u8>) -> Outcome<ConnectionBox>;

    /// The error from the first panic in the network, its listeners or its connections.
    fn first_panic(&self) -> ROption<RString> {
        ROption::RNone
    }

    /// Whether connections are flows on an ordinary IP network, which others may read and which may
    /// cap each flow. Between hosts the runtime then encrypts, and may use several connections.
    fn is_ip(&self) -> bool {
        false
    }

    /// Starts listening on an adapter, for a known peer.
    fn listen_for(&self, device: usize, _peer: &NetPeer) -> Outcome<ListenerBox> {
        self.listen(device)
    }

    /// Starts connecting to a known peer's listener.
    fn connect_to(
        &self,
        device: usize,
        address: RSlice<'_, u8>,
        _peer: &NetPeer,
    ) -> Outcome<ConnectionBox> {
        self.connect(device, address)
    }

    /// Whether the runtime is to wait without limit for a connection or a message, and give a path
    /// up only after an error.
    fn needs_patience(&self) -> bool {
        false
    }
}

/// A [`Net`] from any plugin.
pub type NetBox = Net_TO<'static, RBox<()>>;

/// Waits for a connection.
#[sabi_trait]
pub trait Listener: Send {
    /// What a peer connects to.
    fn address(&self) -> Outcome<RVec<u8>>;

    /// A connection, if one has come.
    #[sabi(last_prefix_field)]
    fn accept(&mut self) -> Outcome<ROption<ConnectionBox>>;
}

/// A [`Listener`] from any plugin.
pub type ListenerBox = Listener_TO<'static, RBox<()>>;

/// Ordered messages to and from one peer. Dropping a connection ends its registrations, and it
/// touches no posted buffer afterwards.
#[sabi_trait]
pub trait Connection: Send {
    /// Whether the connection is established. No other method is called until it is.
    fn ready(&mut self) -> Outcome<bool>;

    /// Registers memory, and returns the key for buffers inside it.
    ///
    /// # Safety
    /// The memory must stay valid until it is deregistered or the connection is dropped.
    unsafe fn register(&mut self, buffer: NetBuffer) -> Outcome<u64>;

    /// Registers a device's memory that a dma-buf holds.
    ///
    /// # Safety
    /// As for `register`.
    unsafe fn register_dma_buf(&mut self, buffer: NetBuffer, source: DmaBuf) -> Outcome<u64>;

    /// Ends a registration.
    fn deregister(&mut self, key: u64) -> Outcome<()>;

    /// Queues a message.
    ///
    /// # Safety
    /// The buffer must stay valid and unchanged until the send completes or the connection is
    /// dropped.
    unsafe fn post_send(&mut self, buffer: NetBuffer) -> Outcome<()>;

    /// Queues a buffer for the next message, which is no larger.
    ///
    /// # Safety
    /// The buffer must stay valid and unused until the receive completes or the connection is
    /// dropped.
    unsafe fn post_receive(&mut self, buffer: NetBuffer) -> Outcome<()>;

    /// Progresses the sends, and returns how many more have completed.
    fn poll_send(&mut self) -> Outcome<usize>;

    /// Progresses the oldest receive, and returns the message's size if it has completed.
    fn poll_receive(&mut self) -> Outcome<ROption<usize>>;

    /// Whether what was received into device memory is visible to the device yet.
    fn flush(&mut self, buffer: NetBuffer) -> Outcome<bool>;

    /// Arms one wake-up for the sends, or else for the receives, and returns its descriptor.
    #[sabi(last_prefix_field)]
    fn wake(&mut self, sends: bool) -> Outcome<ROption<NetWake>>;

    /// Does the timed work that is due, and returns the nanoseconds within which to call this
    /// again. A connection that returns none is never asked again.
    fn run_timers(&mut self) -> Outcome<ROption<u64>> {
        Outcome::ROk(ROption::RNone)
    }

    /// The bytes that have arrived so far, counting parts of messages, or always 0.
    fn bytes_received(&mut self) -> Outcome<u64> {
        Outcome::ROk(0)
    }
}

/// A [`Connection`] from any plugin.
pub type ConnectionBox = Connection_TO<'static, RBox<()>>;
