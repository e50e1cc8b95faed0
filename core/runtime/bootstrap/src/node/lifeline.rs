//! How a rank proves that a neighbour on another host has ended.
//!
//! A reset or a refusal proves nothing, since a firewall sends the same. An orderly close (a FIN)
//! does come from the peer's kernel, but a killed process gives one only on a connection with no
//! unread data. So two such neighbours keep a second connection, a lifeline, on which nothing is
//! ever sent. A live process only ever resets it, and so an orderly close means that it has ended.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::handshake::{self, Failure, Identity};
use crate::message::Frame;
use crate::net::Stream;
use crate::{background, wire};

/// Keeps an idle connection in the tables of firewalls.
const KEEPALIVE: Duration = Duration::from_secs(60);

pub(crate) struct Lifeline {
    stream: Stream,
    /// Whether both ends see the same address and port for the caller. If not, there may be a proxy
    /// between them, and a close may be the proxy's.
    is_direct: bool,
}

impl Lifeline {
    fn new(stream: Stream, is_direct: bool) -> Lifeline {
        SockRef::from(&*stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE)).ok();
        Lifeline { stream, is_direct }
    }

    /// Answers a call that opened with [`Frame::Lifeline`] and the `caller`'s own address.
    pub(crate) fn accept(stream: Stream, caller: SocketAddr) -> Lifeline {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        let is_direct = stream.peer_addr().is_ok_and(|seen| plain(seen) == plain(caller));
        // If this fails, the caller gives up and dials again.
        stream.try_write(&wire::encode(&Frame::LifelineAccepted { is_direct })).ok();
        Lifeline::new(stream, is_direct)
    }

    async fn dial(door: (Identity, SocketAddr), rank: u32) -> Result<Lifeline, Failure> {
        // It is wrapped before the peer hears what it is for, so that any failure resets it.
        let mut lifeline = Lifeline::new(door.0.dial(door.1, rank).await?, false);
        let opening = Frame::Lifeline(lifeline.stream.local_addr()?);
        lifeline.stream.write_all(&wire::encode(&opening)).await?;
        let answer = wire::read(&mut lifeline.stream, wire::MAX_FRAME).await?;
        let Frame::LifelineAccepted { is_direct } = wire::decode(&answer)? else {
            return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into());
        };
        lifeline.is_direct = is_direct;
        Ok(lifeline)
    }

    /// Chooses whether closing the socket, as the end of this process does, resets the connection.
    fn reset_on_close(&self, resets: bool) {
        SockRef::from(&*self.stream).set_linger(resets.then_some(Duration::ZERO)).ok();
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        self.reset_on_close(true);
    }
}

/// What the lifelines to a peer say of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Evidence {
    /// There has been no lifeline yet.
    #[default]
    Missing,
    /// None has been closed in order.
    NotClosed,
    /// One was closed, perhaps by a proxy.
    ClosedIndirectly,
    /// One was closed by the peer's kernel.
    Closed,
}

/// The lifelines to one peer. There are two if both ends dialled.
#[derive(Default)]
pub(crate) struct Lifelines {
    held: Vec<Lifeline>,
    dialling: JoinSet<Lifeline>,
    evidence: Evidence,
    is_withheld: bool,
}

impl Lifelines {
    pub(crate) fn add(&mut self, lifeline: Lifeline) {
        // This drops those that the new one replaces.
        self.check();
        self.hold(lifeline);
    }

    fn hold(&mut self, lifeline: Lifeline) {
        lifeline.reset_on_close(self.is_withheld);
        self.held.push(lifeline);
        self.evidence = Evidence::NotClosed;
    }

    /// Starts dialling the peer's `door` as `rank`, unless there is a lifeline or a dial.
    pub(crate) fn ensure(&mut self, door: impl FnOnce() -> (Identity, SocketAddr), rank: u32) {
        if !self.held.is_empty() || !self.dialling.is_empty() {
            return;
        }
        let door = door();
        self.dialling.spawn(async move {
            let mut pause = Duration::ZERO;
            loop {
                if let Ok(Ok(made)) = timeout(handshake::LIMIT, Lifeline::dial(door, rank)).await {
                    return made;
                }
                pause = background::back_off(pause);
                sleep(pause).await;
            }
        });
    }

    /// Chooses whether the peer is to get no proof, should this process end now.
    pub(crate) fn withhold_proof(&mut self, is_withheld: bool) {
        if self.is_withheld != is_withheld {
            self.is_withheld = is_withheld;
            self.check();
            self.held.iter().for_each(|lifeline| lifeline.reset_on_close(is_withheld));
        }
    }

    /// Looks at each lifeline without waiting, and drops those that are over.
    pub(crate) fn check(&mut self) -> Evidence {
        if let Some(Ok(dialled)) = self.dialling.try_join_next() {
            self.hold(dialled);
        }
        self.held.retain(|lifeline| {
            // A reset is reported once, and would read as an orderly close if the socket were kept.
            match SockRef::from(&*lifeline.stream).peek(&mut [MaybeUninit::uninit()]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                Ok(0) if lifeline.is_direct => self.evidence = Evidence::Closed,
                Ok(0) => self.evidence = Evidence::ClosedIndirectly,
                _ => {}
            }
            false
        });
        self.evidence
    }

    /// Closes every socket before it returns, which dropping does not.
    pub(crate) async fn close(&mut self) {
        self.held.clear();
        self.dialling.shutdown().await;
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;
    use crate::net;

    /// What a lifeline says once the peer, which gave `port_offset` more than its port, has done
    /// `end` with its own side.
    fn evidence_after(port_offset: u16, end: fn(Lifelines)) -> Evidence {
        let observe = async move {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let dialled = net::connect(listener.local_addr().unwrap()).await.unwrap();
            let accepted = listener.accept().unwrap().0;
            accepted.set_nonblocking(true).unwrap();
            let accepted = Stream::new(|| tokio::net::TcpStream::from_std(accepted)).unwrap();
            accepted.writable().await.unwrap();

            let mut caller = dialled.local_addr().unwrap();
            caller.set_port(caller.port().wrapping_add(port_offset));
            let (mut own, mut peers) = (Lifelines::default(), Lifelines::default());
            own.add(Lifeline::accept(accepted, caller));
            let mut lifeline = Lifeline::new(dialled, true);
            wire::read(&mut lifeline.stream, wire::MAX_FRAME).await.unwrap();
            peers.add(lifeline);

            end(peers);
            while !own.held.is_empty() {
                own.check();
                sleep(Duration::from_millis(1)).await;
            }
            own.check()
        };
        background::run(observe).unwrap()
    }

    /// Closes the sockets as the end of a process does, with no destructor of a lifeline's.
    fn exit(mut lifelines: Lifelines) {
        for lifeline in lifelines.held.drain(..) {
            let lifeline = std::mem::ManuallyDrop::new(lifeline);
            // SAFETY: the lifeline is never used or dropped, so this is its stream's only owner.
            drop(unsafe { std::ptr::read(&lifeline.stream) });
        }
    }

    #[test]
    fn only_the_end_of_a_process_that_is_reached_directly_is_proof() {
        assert_eq!(evidence_after(0, exit), Evidence::Closed);
        assert_eq!(evidence_after(1, exit), Evidence::ClosedIndirectly);
        assert_eq!(evidence_after(0, drop), Evidence::NotClosed);
        let exit_while_excluding = |mut lifelines: Lifelines| {
            lifelines.withhold_proof(true);
            exit(lifelines);
        };
        assert_eq!(evidence_after(0, exit_while_excluding), Evidence::NotClosed);
    }
}
