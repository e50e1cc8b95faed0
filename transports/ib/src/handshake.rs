//! The two ends of a connection swap their queue pairs' numbers over TCP, which they then close.
//!
//! The caller sends its listener's token first. Without that it gets no answer, and costs the adapter
//! nothing.

use std::{
    io::{self, ErrorKind, Read},
    net::{IpAddr, SocketAddr, TcpStream},
};

use oxccl_sdk::{
    Error, Result,
    tcp::{self, Token, TokenListener},
};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use crate::port::Port;

/// More than any hello takes.
const LONGEST: u64 = 2048;

const HUNG_UP: &str = "the peer hung up. Check its log";

/// A listener's address.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub(crate) socket: SocketAddr,
    pub(crate) token: Token,
    pub(crate) port: Port,
    /// The most queue pairs that it will make.
    pub(crate) lanes: usize,
}

/// What each end tells the other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) port: Port,
    pub(crate) queue_pairs: Vec<u32>,
}

/// A TCP connection that carries one hello each way.
pub(crate) struct Call {
    socket: Socket,
    pub(crate) peer: IpAddr,
    unsent: Vec<u8>,
    heard: Vec<u8>,
}

impl Call {
    pub(crate) fn accepted(socket: TcpStream) -> io::Result<Self> {
        Ok(Self {
            peer: socket.peer_addr()?.ip(),
            socket: socket.into(),
            unsent: Vec::new(),
            heard: Vec::new(),
        })
    }

    pub(crate) fn dial(address: SocketAddr, token: Token) -> Result<Self> {
        let (peer, unsent) = (address.ip(), token.to_le_bytes().into());
        let socket = tcp::connect(address, None).map_err(|error| lost(peer, error))?.into();
        Ok(Self { socket, peer, unsent, heard: Vec::new() })
    }

    /// Sends a hello. On a call that is established it leaves at once, since the socket is empty.
    pub(crate) fn say(&mut self, hello: &Hello) -> Result<()> {
        self.unsent.extend(postcard::to_stdvec(hello)?);
        self.send()
    }

    fn send(&mut self) -> Result<()> {
        while !self.unsent.is_empty() {
            match self.socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(lost(self.peer, error)),
            }
        }
        Ok(())
    }

    /// The peer's hello, once it has come.
    pub(crate) fn hear(&mut self) -> Result<Option<Hello>> {
        self.send()?;
        let room = LONGEST - self.heard.len() as u64;
        let read = (&self.socket).take(room).read_to_end(&mut self.heard);
        match (postcard::from_bytes::<Hello>(&self.heard), read) {
            (Ok(hello), _) => Ok(Some(hello)),
            (Err(postcard::Error::DeserializeUnexpectedEnd), Err(error)) => match error.kind() {
                ErrorKind::WouldBlock => Ok(None),
                // A peer that closes with our hello unread resets the connection.
                ErrorKind::ConnectionReset => Err(lost(self.peer, HUNG_UP)),
                _ => Err(lost(self.peer, error)),
            },
            _ if self.heard.is_empty() => Err(lost(self.peer, HUNG_UP)),
            _ => Err(lost(self.peer, "something else answered")),
        }
    }
}

fn lost(peer: IpAddr, error: impl std::fmt::Display) -> Error {
    Error::new(format!("the handshake over TCP with {peer} failed: {error}"))
}

/// Waits for a caller that has its token, and then for that caller's hello.
pub(crate) struct Answerer {
    pub(crate) listener: TokenListener,
    pub(crate) call: Option<Call>,
}

impl Answerer {
    /// A caller that has said hello, and waits for the answer. One that fails first is dropped.
    pub(crate) fn caller(&mut self) -> Result<Option<(Call, Hello)>> {
        let newer = self.listener.accept()?.and_then(|socket| Call::accepted(socket).ok());
        let Some(mut call) = newer.or(self.call.take()) else { return Ok(None) };
        match call.hear() {
            Ok(Some(hello)) => return Ok(Some((call, hello))),
            Ok(None) => self.call = Some(call),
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
    fn a_caller_reaches_only_the_listener_whose_token_it_has() {
        let acceptor = Acceptor::new(vec![Ipv4Addr::LOCALHOST.into()], PortRange::default());
        let answerer = |()| Answerer { listener: acceptor.listen().unwrap(), call: None };
        let [mut wanted, mut other] = [(); 2].map(answerer);
        let (place, token) = (wanted.listener.places()[0], wanted.listener.token());
        let _silent = Vec::from_iter((0..32).map(|_| TcpStream::connect(place).unwrap()));
        TcpStream::connect(place).unwrap().write_all(&[0xff; 5000]).unwrap();
        let call = |token| {
            let mut call = Call::dial(place, token).unwrap();
            call.say(&hello()).unwrap();
            call
        };

        let mut stranger = call(!token);
        let error = until(|| {
            assert!(wanted.caller().unwrap().is_none());
            stranger.hear().err()
        });
        assert!(error.to_string().contains("with 127.0.0.1 failed: the peer hung up"), "{error}");

        let mut friend = call(token);
        let (mut answered, heard) = until(|| {
            assert!(friend.hear() == Ok(None) && other.caller().unwrap().is_none());
            wanted.caller().unwrap()
        });
        assert_eq!(heard, hello());
        answered.say(&heard).unwrap();
        drop(answered);
        assert_eq!(until(|| friend.hear().unwrap()), heard);
    }
}
