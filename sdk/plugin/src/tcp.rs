//! What a network needs if it makes its connections, or swaps their details, over TCP.
//!
//! An [`Acceptor`] serves all of a rank's listeners on one port. Each listener is a random token, which
//! its peer sends first. So a rank needs one port however many links it is making, and the runtime
//! never sees a connection from someone who was not invited.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, ErrorKind, Read},
    net::{IpAddr, SocketAddr, TcpStream},
    sync::{Arc, Mutex, Weak},
};

use rustix::{
    io::Errno,
    rand::{GetRandomFlags, getrandom},
};
use socket2::{Domain, Socket, Type};

use crate::{Error, PortRange, Result, explain, lock};

pub use oxccl_ip::{Interface, InterfaceChoice, InterfaceError};

/// What a connection sends first, in little-endian order, to say which listener it is for.
pub type Token = u128;

/// How many more connections than there are listeners may be yet to send a token. Beyond that the
/// oldest is dropped. It is also the most that one look accepts.
const STRANGERS: usize = 64;

const BACKLOG: i32 = 1024;

/// Makes listeners that share a port, which is open only while any of them lives.
pub struct Acceptor {
    addresses: Vec<IpAddr>,
    ports: PortRange,
    door: Mutex<Weak<Door>>,
}

impl Acceptor {
    /// It listens at the first of `addresses` and at any of the others that it can, on one of `ports`.
    pub fn new(addresses: Vec<IpAddr>, ports: PortRange) -> Self {
        Self { addresses, ports, door: Mutex::default() }
    }

    /// A listener with a new token.
    pub fn listen(&self) -> Result<TokenListener> {
        let mut latest = lock(&self.door);
        let open = || Door::open(&self.addresses, self.ports).map(Arc::new);
        let door = latest.upgrade().map_or_else(open, Ok)?;
        *latest = Arc::downgrade(&door);
        TokenListener::at(door)
    }
}

/// A socket that does not block, and has begun to connect to `place`, from `source` if there is one.
pub fn connect(place: SocketAddr, source: Option<IpAddr>) -> io::Result<TcpStream> {
    let socket = socket(place)?;
    source.map_or(Ok(()), |source| socket.bind(&SocketAddr::new(source, 0).into()))?;
    match socket.connect(&place.into()) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
        _ => Ok(socket.into()),
    }
}

fn socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

struct Door {
    sockets: Vec<(Socket, SocketAddr)>,
    hall: Mutex<Hall>,
}

#[derive(Default)]
struct Hall {
    /// Each listener's token, and the connection that has sent it.
    expected: HashMap<Token, Option<Socket>>,
    /// Oldest first, each with what it has sent of a token.
    unknown: VecDeque<(Socket, Vec<u8>)>,
    looks: u64,
}

fn listen(address: IpAddr, ports: PortRange) -> io::Result<(Socket, SocketAddr)> {
    ports.take(|port| {
        let address = SocketAddr::new(address, port);
        let socket = socket(address)?;
        socket.set_reuse_address(port != 0)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let bound = socket.local_addr()?.as_socket().ok_or(ErrorKind::AddrNotAvailable)?;
        Ok((socket, bound))
    })
}

impl Door {
    fn open(addresses: &[IpAddr], ports: PortRange) -> Result<Self> {
        let (&first, others) = addresses
            .split_first()
            .ok_or_else(|| Error::new("there is no address to listen on"))?;
        let failed = |e| Error::new(format!("cannot listen on {first}: {}", explain(e)));
        let first = listen(first, ports).map_err(failed)?;
        let others = others.iter().flat_map(|&address| listen(address, ports));
        Ok(Self { sockets: [first].into_iter().chain(others).collect(), hall: Mutex::default() })
    }

    /// Lets new connections in, and gives each that has sent a token to its listener.
    fn look(&self, hall: &mut Hall) -> io::Result<()> {
        hall.looks += 1;
        for (socket, _) in &self.sockets {
            for _ in 0..STRANGERS {
                match socket.accept() {
                    Ok((socket, _)) => {
                        socket.set_nonblocking(true)?;
                        hall.unknown.push_back((socket, Vec::new()));
                    }
                    Err(e) if e.kind() == ErrorKind::WouldBlock => break,
                    Err(e) if e.kind() == ErrorKind::ConnectionAborted => {}
                    Err(e) => return Err(e),
                }
            }
        }
        for (socket, mut sent) in std::mem::take(&mut hall.unknown) {
            let missing = (size_of::<Token>() - sent.len()) as u64;
            match (&socket).take(missing).read_to_end(&mut sent) {
                Err(e) if e.kind() == ErrorKind::WouldBlock => {
                    hall.unknown.push_back((socket, sent))
                }
                _ => {
                    let token = sent.try_into().map(Token::from_le_bytes).ok();
                    if let Some(place) = token.and_then(|token| hall.expected.get_mut(&token)) {
                        place.get_or_insert(socket);
                    }
                }
            }
        }
        hall.unknown.drain(..hall.unknown.len().saturating_sub(hall.expected.len() + STRANGERS));
        Ok(())
    }
}

/// Waits for the connection that sends its token.
pub struct TokenListener {
    door: Arc<Door>,
    token: Token,
    /// The door's count of looks when this last asked. Listeners that are polled in turn share one.
    looks: u64,
}

impl TokenListener {
    fn at(door: Arc<Door>) -> Result<Self> {
        let mut token = [0; size_of::<Token>()];
        // Reads of up to 256 bytes are never cut short.
        getrandom(&mut token[..], GetRandomFlags::empty()).map_err(io::Error::from)?;
        let (token, mut hall) = (Token::from_le_bytes(token), lock(&door.hall));
        hall.expected.insert(token, None);
        let looks = hall.looks;
        drop(hall);
        Ok(Self { door, token, looks })
    }

    /// What its peer must send first.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Where its peer may connect, best first. There is at least one place.
    pub fn places(&self) -> Vec<SocketAddr> {
        self.door.sockets.iter().map(|socket| socket.1).collect()
    }

    /// A connection that has sent the token, if one has come. It does not block.
    pub fn accept(&mut self) -> Result<Option<TcpStream>> {
        let mut hall = lock(&self.door.hall);
        if self.looks == hall.looks {
            let failed = |e| Error::new(format!("cannot accept a connection: {}", explain(e)));
            self.door.look(&mut hall).map_err(failed)?;
        }
        self.looks = hall.looks;
        Ok(hall.expected.get_mut(&self.token).and_then(Option::take).map(Into::into))
    }
}

impl Drop for TokenListener {
    fn drop(&mut self) {
        lock(&self.door.hall).expected.remove(&self.token);
    }
}

#[cfg(test)]
mod tests;
