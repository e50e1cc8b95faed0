//! A network for tests, as awkward as the `Net` contract allows: it is one-way, demands
//! registration, moves few bytes at a time and often has nothing to say. It ends the process if
//! the runtime breaks the contract, since an error would only be mended by reconnecting.
//!
//! `OXCCL_STRICT_FAULT` makes it fail: `reset=N` cuts each connection after about N bytes,
//! `refuse` lets none be made, `panic` panics in connecting, and `unavailable` does not start.
//! `dead=N` lets none be made on device N. `OXCCL_STRICT_DEVICES` is the number of devices, each of
//! which reaches only the peer's of the same number. Each connection that sent adds a line to the
//! file `OXCCL_STRICT_TALLY` as it closes: its device, and the bytes of its messages.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::File,
    io::{self, ErrorKind, Read, Write},
    ops::Range,
    os::unix::ffi::OsStrExt,
    sync::atomic::{AtomicUsize, Ordering},
};

use oxccl_sdk::{
    Connection, Error, Host, Listener, NET_QUEUE, Net, NetBuffer, NetDevice, NetProperties, Plugin,
    ReceiveBuffer, Result, SendBuffer, Stream, StreamConnection,
};
use socket2::{Domain, SockAddr, Socket, Type};

fn demand(holds: bool, rule: &str) {
    if !holds {
        eprintln!("the runtime broke the Net contract: {rule}");
        std::process::abort();
    }
}

struct Strict {
    fault: String,
    devices: usize,
    tally: Option<String>,
}

fn start(host: &Host) -> Result<Box<dyn Net>> {
    let devices = host.setting("STRICT_DEVICES").map_or(Ok(1), |count| count.parse())?;
    match host.setting("STRICT_FAULT").unwrap_or_default() {
        fault if fault == "unavailable" => Err(Error::new("it was told not to start")),
        fault => Ok(Box::new(Strict { fault, devices, tally: host.setting("STRICT_TALLY") })),
    }
}

fn socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

impl Net for Strict {
    fn properties(&self) -> NetProperties {
        NetProperties { priority: 100, one_way: true, needs_registration: true }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok((0..self.devices).map(|device| NetDevice::new(format!("strict{device}"))).collect())
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        let socket = socket()?;
        socket.bind(&SockAddr::unix("")?)?;
        socket.listen(8)?;
        Ok(Box::new(Door(socket, device as u8)))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);
        assert_ne!(self.fault, "panic", "it was told to");
        demand(usize::from(address[0]) == device, "unlike devices are paired");
        if self.fault == "refuse" || self.fault == format!("dead={device}") {
            return Err(Error::new("it was told to refuse"));
        }
        let socket = socket()?;
        socket.connect(&SockAddr::unix(OsStr::from_bytes(&address[1..]))?)?;
        let limit: Option<usize> = self.fault.strip_prefix("reset=").map(str::parse).transpose()?;
        let scatter = CONNECTIONS.fetch_add(7919, Ordering::Relaxed);
        let life = limit.map_or(usize::MAX, |limit| limit + scatter % limit);
        let mut connection = Checked::boxed(socket, true, life);
        connection.tally = self.tally.clone().map(|path| Tally { path, device, bytes: 0 });
        Ok(connection)
    }
}

struct Door(Socket, u8);

impl Listener for Door {
    fn address(&self) -> Result<Vec<u8>> {
        Ok([&[self.1, 0], self.0.local_addr()?.as_abstract_namespace().unwrap_or_default()]
            .concat())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        match self.0.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
            Ok((socket, _)) => Ok(Some(Checked::boxed(socket, false, usize::MAX))),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

struct Fitful {
    socket: Socket,
    calls: usize,
    /// Bytes that may still be written.
    life: usize,
}

impl Fitful {
    /// How many of `len` bytes this call moves.
    fn share(&mut self, len: usize) -> io::Result<usize> {
        self.calls += 1;
        match self.calls % 7 {
            0 | 3 => Err(ErrorKind::WouldBlock.into()),
            1 => Ok(len.min(5)),
            _ => Ok(len.min(60_001)),
        }
    }
}

impl Stream for Fitful {}

impl Read for Fitful {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.share(buffer.len())?;
        self.socket.read(&mut buffer[..len])
    }
}

impl Write for Fitful {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        if self.life == 0 {
            return Err(ErrorKind::ConnectionReset.into());
        }
        let len = self.share(buffer.len())?.min(self.life);
        let written = self.socket.send_with_flags(&buffer[..len], libc::MSG_NOSIGNAL)?;
        self.life -= written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Tally {
    path: String,
    device: usize,
    bytes: usize,
}

impl Drop for Tally {
    fn drop(&mut self) {
        let mut file = File::options().append(true).create(true).open(&self.path).unwrap();
        file.write_all(format!("{} {}\n", self.device, self.bytes).as_bytes()).unwrap();
    }
}

struct Checked {
    inner: StreamConnection<Fitful>,
    sends: bool,
    polls_until_ready: usize,
    registered: HashMap<u64, Range<usize>>,
    next_key: u64,
    /// The key of each buffer that is posted, oldest first.
    posted: Vec<u64>,
    tally: Option<Tally>,
}

impl Checked {
    fn boxed(socket: Socket, sends: bool, life: usize) -> Box<Self> {
        let inner = StreamConnection::new(Fitful { socket, calls: 0, life });
        let (registered, posted, tally) = Default::default();
        Box::new(Self {
            inner,
            sends,
            polls_until_ready: 3,
            registered,
            next_key: 1,
            posted,
            tally,
        })
    }

    fn post(&mut self, buffer: NetBuffer, sends: bool) {
        let (start, end) = (buffer.address.addr(), buffer.address.addr() + buffer.size);
        let range = self.registered.get(&buffer.key);
        demand(sends == self.sends, "a message goes the wrong way");
        demand(
            range.is_some_and(|r| r.start <= start && end <= r.end),
            "a buffer is not registered",
        );
        demand(self.posted.len() < NET_QUEUE, "too many buffers are posted");
        self.posted.push(buffer.key);
    }

    fn complete<T>(&mut self, done: Option<T>) -> Option<T> {
        done.inspect(|_| _ = self.posted.remove(0))
    }
}

// SAFETY: the buffers go straight to the inner connection, which is dropped with this one.
unsafe impl Connection for Checked {
    fn ready(&mut self) -> Result<bool> {
        self.polls_until_ready = self.polls_until_ready.saturating_sub(1);
        Ok(self.polls_until_ready == 0)
    }

    fn register(&mut self, memory: NetBuffer) -> Result<u64> {
        demand(self.polls_until_ready == 0, "a connection is used before it is ready");
        demand(self.registered.len() <= NET_QUEUE, "registrations leak");
        self.next_key += 1;
        self.registered
            .insert(self.next_key, memory.address.addr()..memory.address.addr() + memory.size);
        Ok(self.next_key)
    }

    fn deregister(&mut self, key: u64) -> Result<()> {
        demand(!self.posted.contains(&key), "a posted buffer is deregistered");
        demand(self.registered.remove(&key).is_some(), "an unknown key is deregistered");
        Ok(())
    }

    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        self.post(buffer.raw(), true);
        self.tally.iter_mut().for_each(|tally| tally.bytes += buffer.raw().size);
        self.inner.post_send(buffer)
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        self.post(buffer.raw(), false);
        self.inner.post_receive(buffer)
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        self.inner.poll_send().map(|done| self.complete(done))
    }

    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        self.inner.poll_receive().map(|done| self.complete(done))
    }
}

oxccl_sdk::plugin!(Plugin::new("strict").net(start));
