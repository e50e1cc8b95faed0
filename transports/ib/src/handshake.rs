//! The two ends of a connection exchange their queue pair numbers over TCP, and then close the
//! socket.
//!
//! The connecting end sends the listener's token first. Without the token it gets no reply, and
//! uses none of the adapter's resources.

use std::{
    io::{self, ErrorKind, Read},
    net::{IpAddr, SocketAddr, TcpStream},
};

use oxccl_sdk::{
    Error, Result,
    tcp::{Connector, Route, Token, TokenListener},
};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use crate::port::Port;

/// Longer than any valid hello.
const MAX_HELLO_BYTES: u64 = 2048;

const HUNG_UP: &str = "the peer hung up. Check its log";

/// A listener's address.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RdmaAddress {
    /// Best first.
    pub(crate) sockets: Vec<SocketAddr>,
    pub(crate) token: Token,
    pub(crate) port: Port,
    /// The most queue pairs that the listener will create.
    pub(crate) qps: usize,
}

/// What each end sends to the other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) port: Port,
    pub(crate) queue_pairs: Vec<u32>,
}

/// A TCP connection that carries one hello each way.
pub(crate) struct HandshakeSocket {
    socket: State,
    /// The peer's address or, while connecting, its best address.
    pub(crate) peer: IpAddr,
    unsent: Vec<u8>,
    received: Vec<u8>,
}

enum State {
    Connecting(Box<Connector>),
    Connected(Socket),
}

impl HandshakeSocket {
    pub(crate) fn accepted(socket: TcpStream) -> io::Result<Self> {
        Ok(Self {
            peer: socket.peer_addr()?.ip().to_canonical(),
            socket: State::Connected(socket.into()),
            unsent: Vec::new(),
            received: Vec::new(),
        })
    }

    pub(crate) fn connect(places: &[SocketAddr], token: Token) -> Result<Self> {
        let peer = places.first().ok_or_else(|| Error::new("the peer has no IP address"))?.ip();
        let connector = Connector::new(Route::to_each(places), token);
        let socket =
            State::Connecting(connector.map_err(|error| handshake_error(peer, error))?.into());
        Ok(Self { socket, peer, unsent: Vec::new(), received: Vec::new() })
    }

    /// Sends a hello. On an established socket this completes at once, since its buffer is empty.
    pub(crate) fn send_hello(&mut self, hello: &Hello) -> Result<()> {
        self.unsent.extend(postcard::to_stdvec(hello)?);
        self.send()
    }

    fn send(&mut self) -> Result<()> {
        if let State::Connecting(connector) = &mut self.socket
            && let Some((socket, route)) =
                connector.poll().map_err(|error| handshake_error(self.peer, error))?
        {
            self.peer = route.place.ip();
            self.socket = State::Connected(socket.into());
        }
        let State::Connected(socket) = &self.socket else { return Ok(()) };
        while !self.unsent.is_empty() {
            match socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(handshake_error(self.peer, error)),
            }
        }
        Ok(())
    }

    /// The peer's hello, once it has arrived.
    pub(crate) fn receive_hello(&mut self) -> Result<Option<Hello>> {
        self.send()?;
        let State::Connected(socket) = &self.socket else { return Ok(None) };
        let room = MAX_HELLO_BYTES - self.received.len() as u64;
        let read = socket.take(room).read_to_end(&mut self.received);
        match (postcard::from_bytes::<Hello>(&self.received), read) {
            (Ok(hello), _) => Ok(Some(hello)),
            (Err(postcard::Error::DeserializeUnexpectedEnd), Err(error)) => match error.kind() {
                ErrorKind::WouldBlock => Ok(None),
                // A peer that closes with our hello unread resets the connection.
                ErrorKind::ConnectionReset => Err(handshake_error(self.peer, HUNG_UP)),
                _ => Err(handshake_error(self.peer, error)),
            },
            _ if self.received.is_empty() => Err(handshake_error(self.peer, HUNG_UP)),
            _ => Err(handshake_error(self.peer, "something else answered")),
        }
    }
}

fn handshake_error(peer: IpAddr, error: impl std::fmt::Display) -> Error {
    Error::new(format!("the handshake over TCP with {peer} failed: {error}"))
}

/// Waits for a connection that sends the token, and then for that connection's hello.
pub(crate) struct HandshakeListener {
    pub(crate) listener: TokenListener,
    pub(crate) handshake: Option<HandshakeSocket>,
}

impl HandshakeListener {
    /// Returns a connection whose hello has arrived. A connection that fails before that is
    /// dropped.
    pub(crate) fn poll_hello(&mut self) -> Result<Option<(HandshakeSocket, Hello)>> {
        let newer =
            self.listener.accept()?.and_then(|socket| HandshakeSocket::accepted(socket).ok());
        let Some(mut handshake) = newer.or(self.handshake.take()) else { return Ok(None) };
        match handshake.receive_hello() {
            Ok(Some(hello)) => return Ok(Some((handshake, hello))),
            Ok(None) => self.handshake = Some(handshake),
            Err(_) => {}
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        net::{Ipv4Addr, TcpStream},
        thread,
        time::Duration,
    };

    use oxccl_sdk::{PortRange, tcp::Acceptor};

    use super::*;
    use crate::port::{Fabric, tests::port};

    fn hello() -> Hello {
        Hello { port: port(Fabric::Roce, "fe80::1"), queue_pairs: vec![u32::MAX; 128] }
    }

    fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
        let rest = || thread::sleep(Duration::from_millis(1));
        (0..30_000).find_map(|_| attempt().ok_or_else(rest).ok()).expect("it never happened")
    }

    #[test]
    fn a_connection_reaches_only_the_listener_whose_token_it_has() {
        let acceptor = Acceptor::new(vec![Ipv4Addr::LOCALHOST.into()], PortRange::default());
        let handshake_listener =
            |()| HandshakeListener { listener: acceptor.listen().unwrap(), handshake: None };
        let [mut wanted, mut other] = [(); 2].map(handshake_listener);
        let place = wanted.listener.places()[0];
        let token = wanted.listener.token();
        let _silent = Vec::from_iter((0..32).map(|_| TcpStream::connect(place).unwrap()));
        TcpStream::connect(place).unwrap().write_all(&[0xff; 5000]).unwrap();
        let handshake = |token| {
            let mut handshake = HandshakeSocket::connect(&[place], token).unwrap();
            handshake.send_hello(&hello()).unwrap();
            handshake
        };

        let mut wrong_token = handshake(!token);
        let error = until(|| {
            assert!(wanted.poll_hello().unwrap().is_none());
            wrong_token.receive_hello().err()
        });
        assert!(error.to_string().contains("with 127.0.0.1 failed: the peer hung up"), "{error}");

        let mut right_token = handshake(token);
        let (mut answered, received) = until(|| {
            assert!(
                right_token.receive_hello() == Ok(None) && other.poll_hello().unwrap().is_none()
            );
            wanted.poll_hello().unwrap()
        });
        assert_eq!(received, hello());
        answered.send_hello(&received).unwrap();
        drop(answered);
        assert_eq!(until(|| right_token.receive_hello().unwrap()), received);
    }
}
