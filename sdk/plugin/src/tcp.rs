//! Helpers for a network that connects, or exchanges connection details, over TCP.
//!
//! An [`Acceptor`] serves all of a rank's listeners on one port. Each listener has a random token,
//! which its peer sends first. A rank therefore needs one port for any number of links, and the
//! runtime never sees a connection without a valid token. A [`Connector`] is the other end. It finds
//! an address of the listener that works.

mod connector;

use std::{
    collections::{HashMap, VecDeque},
    io::{self, ErrorKind, Read},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    os::fd::{AsFd, AsRawFd},
    sync::{Arc, Mutex, Weak},
};

use oxccl_os::{keep_descriptors_spare, raise_descriptor_limit};
use rustix::{
    io::Errno,
    net::SendFlags,
    rand::{GetRandomFlags, getrandom},
};
use socket2::{Domain, Socket, Type};

use crate::{Error, Host, PortRange, Result, explain, lock};

pub use connector::{Connector, Route};
pub use oxccl_ip::{Interface, InterfaceChoice, InterfaceError, MAX_ADDRESSES};

/// The first bytes that a connection sends, in little-endian order, to select its listener.
pub type Token = u128;

/// No token has this bit. A client that sets it is sent one byte if its connection is accepted.
const CONFIRM: Token = 1 << 127;

/// How many connections may be waiting to send a token, beyond one per listener. Past this limit
/// the oldest is dropped. It is also the most connections that one poll accepts.
const MAX_UNIDENTIFIED: usize = 64;

const BACKLOG: i32 = 1024;

/// Creates listeners that share a port. The port is open only while a listener exists.
pub struct Acceptor {
    addresses: Vec<IpAddr>,
    /// Whether one socket serves all the addresses.
    is_wildcard: bool,
    ports: PortRange,
    shared_port: Mutex<Weak<SharedPort>>,
}

impl Acceptor {
    /// Listens on one of `ports`, at the first of `addresses` and at any others that work.
    pub fn new(addresses: Vec<IpAddr>, ports: PortRange) -> Self {
        Self { addresses, is_wildcard: false, ports, shared_port: Mutex::default() }
    }

    /// Listens at `first`, and wherever else the settings let the job's other hosts reach this rank.
    /// A job on one host uses `first` alone.
    pub fn for_rank(host: &Host, first: IpAddr) -> Result<Self> {
        if first.is_loopback() {
            return Ok(Self::new(vec![first], host.ports()));
        }
        let choice = InterfaceChoice::new(|name| host.setting(name))?;
        let own =
            host.address().filter(|&own| !choice.has_pattern() && choice.allows_family_of(own));
        let mut addresses = vec![first];
        for address in own.into_iter().chain(choice.advertised(&Interface::all())) {
            if !addresses.contains(&address) && addresses.len() < MAX_ADDRESSES {
                addresses.push(address);
            }
        }
        let is_wildcard = !choice.has_pattern() && addresses.len() > 1;
        Ok(Self { is_wildcard, ..Self::new(addresses, host.ports()) })
    }

    /// Creates a listener with a new token.
    pub fn listen(&self) -> Result<TokenListener> {
        let mut latest = lock(&self.shared_port);
        let open = if self.is_wildcard { SharedPort::open_wildcard } else { SharedPort::open };
        let open = || open(&self.addresses, self.ports).map(Arc::new);
        let shared_port = latest.upgrade().map_or_else(open, Ok)?;
        *latest = Arc::downgrade(&shared_port);
        TokenListener::at(shared_port)
    }
}

/// Starts a non-blocking connection to `place`, from the address `source` if given.
pub fn connect(place: SocketAddr, source: Option<IpAddr>) -> io::Result<TcpStream> {
    let socket = socket(place)?;
    source.map_or(Ok(()), |source| socket.bind(&SocketAddr::new(source, 0).into()))?;
    match socket.connect(&place.into()) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
        _ => Ok(socket.into()),
    }
}

fn socket(address: SocketAddr) -> io::Result<Socket> {
    let open = || Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
    with_room(open)
}

/// Opens a socket, and raises the soft limit on descriptors if that is reached or near.
fn with_room(open: impl Fn() -> io::Result<Socket>) -> io::Result<Socket> {
    let socket = match open() {
        Err(e) if Errno::from_io_error(&e) == Some(Errno::MFILE) && raise_descriptor_limit(0) => {
            open()
        }
        opened => opened,
    }?;
    keep_descriptors_spare(socket.as_raw_fd());
    Ok(socket)
}

/// Writes without raising `SIGPIPE`.
fn send(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL)?)
}

struct SharedPort {
    sockets: Vec<(Socket, SocketAddr)>,
    /// Where peers may connect, best first.
    places: Vec<SocketAddr>,
    pending: Mutex<PendingAccepts>,
}

#[derive(Default)]
struct PendingAccepts {
    /// Each listener's token, and the connection that has sent the token, if any.
    expected: HashMap<Token, Option<Socket>>,
    /// Connections that have not sent a whole token, oldest first, with the bytes that they sent.
    unidentified: VecDeque<(Socket, Vec<u8>)>,
    polls: u64,
}

fn listen(address: IpAddr, ports: PortRange) -> io::Result<(Socket, SocketAddr)> {
    ports.take(|port| {
        let address = SocketAddr::new(address, port);
        let socket = socket(address)?;
        socket.set_reuse_address(port != 0)?;
        if address.ip() == Ipv6Addr::UNSPECIFIED {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let bound = socket.local_addr()?.as_socket().ok_or(ErrorKind::AddrNotAvailable)?;
        Ok((socket, bound))
    })
}

impl SharedPort {
    fn open(addresses: &[IpAddr], ports: PortRange) -> Result<Self> {
        let (&first, others) = addresses
            .split_first()
            .ok_or_else(|| Error::new("there is no address to listen on"))?;
        let failed = |e| Error::new(format!("cannot listen on {first}: {}", explain(e)));
        let first = listen(first, ports).map_err(failed)?;
        let others = others.iter().flat_map(|&address| listen(address, ports));
        let sockets = Vec::from_iter([first].into_iter().chain(others));
        let places = sockets.iter().map(|socket| socket.1).collect();
        Ok(Self { sockets, places, pending: Mutex::default() })
    }

    /// Serves all the `addresses` with one socket, so that they cost one port.
    fn open_wildcard(addresses: &[IpAddr], ports: PortRange) -> Result<Self> {
        let any = match addresses.iter().any(IpAddr::is_ipv6) {
            true => IpAddr::from(Ipv6Addr::UNSPECIFIED),
            false => Ipv4Addr::UNSPECIFIED.into(),
        };
        let mut shared_port = Self::open(&[any], ports)?;
        let port = shared_port.places[0].port();
        shared_port.places = addresses.iter().map(|&address| (address, port).into()).collect();
        Ok(shared_port)
    }

    /// Accepts new connections, and hands each connection that has sent a token to its listener.
    fn poll(&self, pending: &mut PendingAccepts) -> io::Result<()> {
        pending.polls += 1;
        for (socket, _) in &self.sockets {
            for _ in 0..MAX_UNIDENTIFIED {
                match with_room(|| Ok(socket.accept()?.0)) {
                    Ok(socket) => {
                        socket.set_nonblocking(true)?;
                        pending.unidentified.push_back((socket, Vec::new()));
                    }
                    Err(e) if e.kind() == ErrorKind::WouldBlock => break,
                    Err(e) if e.kind() == ErrorKind::ConnectionAborted => {}
                    Err(e) => return Err(e),
                }
            }
        }
        for (socket, mut sent) in std::mem::take(&mut pending.unidentified) {
            let missing = (size_of::<Token>() - sent.len()) as u64;
            match (&socket).take(missing).read_to_end(&mut sent) {
                Err(e) if e.kind() == ErrorKind::WouldBlock => {
                    pending.unidentified.push_back((socket, sent))
                }
                _ => {
                    let Ok(token) = sent.try_into().map(Token::from_le_bytes) else { continue };
                    let confirm = || send(&socket, &[1]).is_ok();
                    if let Some(place @ None) = pending.expected.get_mut(&(token & !CONFIRM))
                        && (token & CONFIRM == 0 || confirm())
                    {
                        *place = Some(socket);
                    }
                }
            }
        }
        pending.unidentified.drain(
            ..pending.unidentified.len().saturating_sub(pending.expected.len() + MAX_UNIDENTIFIED),
        );
        Ok(())
    }
}

/// Waits for the connection that sends its token.
pub struct TokenListener {
    shared_port: Arc<SharedPort>,
    token: Token,
    /// The port's poll count at this listener's last `accept`. Listeners that are polled in turn
    /// share one poll.
    polls: u64,
}

impl TokenListener {
    fn at(shared_port: Arc<SharedPort>) -> Result<Self> {
        let mut token = [0; size_of::<Token>()];
        // Reads of up to 256 bytes are never cut short.
        getrandom(&mut token[..], GetRandomFlags::empty()).map_err(io::Error::from)?;
        let token = Token::from_le_bytes(token) & !CONFIRM;
        let mut pending = lock(&shared_port.pending);
        pending.expected.insert(token, None);
        let polls = pending.polls;
        drop(pending);
        Ok(Self { shared_port, token, polls })
    }

    /// The token that the peer must send first.
    pub fn token(&self) -> Token {
        self.token
    }

    /// The addresses to which the peer may connect, best first. There is at least one.
    pub fn places(&self) -> Vec<SocketAddr> {
        self.shared_port.places.clone()
    }

    /// Returns the connection that has sent the token, if it has arrived. It does not block.
    pub fn accept(&mut self) -> Result<Option<TcpStream>> {
        let mut pending = lock(&self.shared_port.pending);
        if self.polls == pending.polls {
            let failed = |e| Error::new(format!("cannot accept a connection: {}", explain(e)));
            self.shared_port.poll(&mut pending).map_err(failed)?;
        }
        self.polls = pending.polls;
        Ok(pending.expected.get_mut(&self.token).and_then(Option::take).map(Into::into))
    }
}

impl Drop for TokenListener {
    fn drop(&mut self) {
        lock(&self.shared_port.pending).expected.remove(&self.token);
    }
}

#[cfg(test)]
mod tests;
