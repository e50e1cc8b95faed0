//! One port that serves all of a rank's listeners on an interface.
//!
//! A listener is a random token, which its peer sends first. So a rank needs one port however many
//! links it is making, and the runtime never sees a connection from someone who was not invited.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, ErrorKind, Read},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use oxccl_sdk::{
    Connection, Error, Listener, PortRange, Result, StreamConnection, unstable::explain,
};
use socket2::Socket;

use crate::{
    address::{Address, Token},
    socket,
    stream::TcpStream,
};

/// How many more connections than there are listeners may be yet to send a token. Beyond that the
/// oldest is dropped. It is also the most that one look accepts.
const STRANGERS: usize = 64;

const BACKLOG: i32 = 1024;

/// It is open while it has listeners.
pub(crate) struct Door {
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
    /// Listens at the first of `addresses`, and at any of the others that it can.
    pub(crate) fn open(addresses: &[IpAddr], ports: PortRange) -> Result<Self> {
        let first = listen(addresses[0], ports).map_err(|e| {
            Error::new(format!("cannot listen on {}: {}", addresses[0], explain(e)))
        })?;
        let others = addresses[1..].iter().flat_map(|&address| listen(address, ports));
        Ok(Self { sockets: [first].into_iter().chain(others).collect(), hall: Mutex::default() })
    }

    fn hall(&self) -> MutexGuard<'_, Hall> {
        self.hall.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets new connections in, and gives each that has sent a token to its listener.
    fn look(&self, hall: &mut Hall) -> io::Result<()> {
        hall.looks += 1;
        for (socket, _) in &self.sockets {
            for _ in 0..STRANGERS {
                match socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                    Ok((socket, _)) => hall.unknown.push_back((socket, Vec::new())),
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

pub(crate) struct TcpListener {
    door: Arc<Door>,
    token: Token,
    /// The door's count of looks when this last asked. Listeners that are polled in turn share one.
    looks: u64,
}

impl TcpListener {
    pub(crate) fn at(door: Arc<Door>) -> Result<Self> {
        let mut token = [0; _];
        getrandom::fill(&mut token).map_err(Error::new)?;
        let (token, mut hall) = (Token::from_le_bytes(token), door.hall());
        hall.expected.insert(token, None);
        let looks = hall.looks;
        drop(hall);
        Ok(Self { door, token, looks })
    }
}

impl Listener for TcpListener {
    fn address(&self) -> Result<Vec<u8>> {
        let places = self.door.sockets.iter().map(|socket| socket.1).collect();
        Ok(Address { token: self.token, places }.to_string().into())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let mut hall = self.door.hall();
        if self.looks == hall.looks {
            let failed = |e| Error::new(format!("cannot accept a connection: {}", explain(e)));
            self.door.look(&mut hall).map_err(failed)?;
        }
        self.looks = hall.looks;
        let Some(socket) = hall.expected.get_mut(&self.token).and_then(Option::take) else {
            return Ok(None);
        };
        Ok(Some(Box::new(StreamConnection::new(TcpStream::new(socket, None)?))))
    }
}

impl Drop for TcpListener {
    fn drop(&mut self) {
        self.door.hall().expected.remove(&self.token);
    }
}

#[cfg(test)]
mod tests;
