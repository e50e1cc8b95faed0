//! How a rank proves that a neighbour on another host has ended.
//!
//! A reset or a refused connection proves nothing, since a firewall sends the same. An orderly
//! close (a FIN) does come from the peer's kernel, but a killed process sends a FIN only on a
//! connection with no unread data. So two such neighbours keep a second connection, the liveness
//! connection, on which nothing is ever sent. A live process only ever resets it, so an orderly
//! close means that the process has ended.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::endpoint::Endpoint;
use crate::handshake::{self, HandshakeError};
use crate::message::Frame;
use crate::net::Stream;
use crate::secure_stream::SecureStream;
use crate::{background, wire};

/// Keeps an idle connection in the tables of firewalls.
const KEEPALIVE: Duration = Duration::from_secs(60);

pub(crate) struct LivenessConn {
    stream: Stream,
    /// Whether both ends see the same address and port for the client. If not, there may be a proxy
    /// between them, and a close may be the proxy's.
    is_direct: bool,
}

impl LivenessConn {
    fn new(stream: Stream, is_direct: bool) -> LivenessConn {
        SockRef::from(&*stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE)).ok();
        LivenessConn { stream, is_direct }
    }

    /// Accepts a connection that opened with [`Frame::LivenessConn`] and the `client`'s own
    /// address.
    pub(crate) fn accept(mut stream: SecureStream, client: SocketAddr) -> LivenessConn {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        let is_direct = stream.socket().peer_addr().is_ok_and(|seen| plain(seen) == plain(client));
        // If this write fails, the client gives up and connects again.
        stream.try_send_last(&Frame::LivenessConnAccepted { is_direct });
        LivenessConn::new(stream.into_socket(), is_direct)
    }

    async fn connect(endpoint: &Endpoint, rank: u32) -> Result<LivenessConn, HandshakeError> {
        let mut stream = endpoint.connect(rank).await?;
        // Once the peer has heard what the connection is for, any failure must reset it.
        SockRef::from(stream.socket()).set_linger(Some(Duration::ZERO))?;
        stream.send(&Frame::LivenessConn(stream.socket().local_addr()?)).await?;
        let answer = stream.receive(wire::MAX_FRAME).await?;
        let Frame::LivenessConnAccepted { is_direct } = wire::decode(&answer)? else {
            return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into());
        };
        let liveness_conn = LivenessConn::new(stream.into_socket(), is_direct);
        liveness_conn.reset_on_close(false);
        Ok(liveness_conn)
    }

    /// Chooses whether closing the socket, as the end of this process does, resets the connection.
    fn reset_on_close(&self, resets: bool) {
        SockRef::from(&*self.stream).set_linger(resets.then_some(Duration::ZERO)).ok();
    }
}

impl Drop for LivenessConn {
    fn drop(&mut self) {
        self.reset_on_close(true);
    }
}

/// What the liveness connections to a peer show about that peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Liveness {
    /// There has been no liveness connection yet.
    #[default]
    Missing,
    /// No connection has been closed with a FIN.
    NoFin,
    /// A connection was closed, perhaps by a proxy.
    FinMaybeFromProxy,
    /// A connection was closed by the peer's kernel.
    FinFromPeer,
}

/// The liveness connections to one peer. There are two if both ends connected.
#[derive(Default)]
pub(crate) struct LivenessConns {
    held: Vec<LivenessConn>,
    connecting: JoinSet<LivenessConn>,
    liveness: Liveness,
    is_withheld: bool,
}

impl LivenessConns {
    pub(crate) fn add(&mut self, liveness_conn: LivenessConn) {
        // Checking drops the dead connections that the new one replaces.
        self.check();
        self.hold(liveness_conn);
    }

    fn hold(&mut self, liveness_conn: LivenessConn) {
        liveness_conn.reset_on_close(self.is_withheld);
        self.held.push(liveness_conn);
        self.liveness = Liveness::NoFin;
    }

    /// Starts connecting to the peer's `endpoint` as `rank`, unless a connection exists or is being
    /// made.
    pub(crate) fn ensure(&mut self, endpoint: impl FnOnce() -> Endpoint, rank: u32) {
        if !self.held.is_empty() || !self.connecting.is_empty() {
            return;
        }
        let endpoint = endpoint();
        self.connecting.spawn(async move {
            let mut pause = Duration::ZERO;
            loop {
                if let Ok(Ok(made)) =
                    timeout(handshake::LIMIT, LivenessConn::connect(&endpoint, rank)).await
                {
                    return made;
                }
                pause = background::back_off(pause);
                sleep(pause).await;
            }
        });
    }

    /// Chooses whether the peer is denied proof, if this process ends now.
    pub(crate) fn withhold_proof(&mut self, is_withheld: bool) {
        if self.is_withheld != is_withheld {
            self.is_withheld = is_withheld;
            self.check();
            self.held.iter().for_each(|liveness_conn| liveness_conn.reset_on_close(is_withheld));
        }
    }

    /// Polls each connection without waiting, and drops those that have ended.
    pub(crate) fn check(&mut self) -> Liveness {
        if let Some(Ok(connected)) = self.connecting.try_join_next() {
            self.hold(connected);
        }
        self.held.retain(|liveness_conn| {
            // A reset is reported once, and would read as an orderly close if the socket were kept.
            match SockRef::from(&*liveness_conn.stream).peek(&mut [MaybeUninit::uninit()]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                Ok(0) if liveness_conn.is_direct => self.liveness = Liveness::FinFromPeer,
                Ok(0) => self.liveness = Liveness::FinMaybeFromProxy,
                _ => {}
            }
            false
        });
        self.liveness
    }

    /// Closes every socket before it returns, which dropping does not.
    pub(crate) async fn close(&mut self) {
        self.held.clear();
        self.connecting.shutdown().await;
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;
    use crate::{handshake::Identity, net};

    /// What a liveness connection shows after the peer has called `end` on its side. The peer
    /// reported a port that is `port_offset` higher than its real port.
    fn evidence_after(port_offset: u16, end: fn(LivenessConns)) -> Liveness {
        let observe = async move {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let connected = net::connect(listener.local_addr().unwrap()).await.unwrap();
            let accepted = listener.accept().unwrap().0;
            accepted.set_nonblocking(true).unwrap();
            let accepted = Stream::new(|| tokio::net::TcpStream::from_std(accepted)).unwrap();
            let identity = Identity::of_server(&[1; _]);
            let (connected, accepted) =
                tokio::join!(identity.initiate(connected, 0), identity.answer(identity, accepted));
            let mut connected = connected.unwrap();

            let mut client = connected.socket().local_addr().unwrap();
            client.set_port(client.port().wrapping_add(port_offset));
            let mut own = LivenessConns::default();
            let mut peers = LivenessConns::default();
            own.add(LivenessConn::accept(accepted.unwrap().1, client));
            connected.receive(wire::MAX_FRAME).await.unwrap();
            peers.add(LivenessConn::new(connected.into_socket(), true));

            end(peers);
            while !own.held.is_empty() {
                own.check();
                sleep(Duration::from_millis(1)).await;
            }
            own.check()
        };
        background::run(observe).unwrap()
    }

    /// Closes the sockets as a process's exit does, without running `LivenessConn`'s destructor.
    fn exit(mut liveness_conns: LivenessConns) {
        for liveness_conn in liveness_conns.held.drain(..) {
            let liveness_conn = std::mem::ManuallyDrop::new(liveness_conn);
            // SAFETY: the liveness connection is never used or dropped, so this is its stream's
            // only owner.
            drop(unsafe { std::ptr::read(&liveness_conn.stream) });
        }
    }

    #[test]
    fn only_the_end_of_a_process_that_is_reached_directly_is_proof() {
        assert_eq!(evidence_after(0, exit), Liveness::FinFromPeer);
        assert_eq!(evidence_after(1, exit), Liveness::FinMaybeFromProxy);
        assert_eq!(evidence_after(0, drop), Liveness::NoFin);
        let exit_while_excluding = |mut liveness_conns: LivenessConns| {
            liveness_conns.withhold_proof(true);
            exit(liveness_conns);
        };
        assert_eq!(evidence_after(0, exit_while_excluding), Liveness::NoFin);
    }
}
