//! One connection while it is being made. The side that connects proves, in its first message, that
//! it knows the job's secret. The side that listens sends nothing until then.

use std::collections::VecDeque;

use oxccl_abi::{ConnectionBox, ListenerBox, MemoryKind, NetPeer};

use crate::{
    AlignedBuf, Network,
    net::{Direction, MemoryRules, NetResult, RailConn, host_buffer},
};

/// The most connections that may be waiting to authenticate at one listener.
const MAX_UNAUTHENTICATED: usize = 16;

/// The longest address that a listener may have.
const MAX_ADDRESS: usize = 1024;

fn check_length(address: &[u8]) -> NetResult<()> {
    if address.len() > MAX_ADDRESS {
        return Err(format!("a listener's address is over {MAX_ADDRESS} bytes").into());
    }
    Ok(())
}

/// One of a network's adapters.
#[derive(Clone, Copy)]
pub(super) struct Adapter<'a> {
    pub(super) net: &'a Network,
    /// A position in the network's adapters.
    pub(super) rail: usize,
}

impl Adapter<'_> {
    fn device(self) -> Option<oxccl_abi::NetDevice> {
        let devices = self.net.net.devices().into_result().ok()?;
        devices.into_iter().nth(self.rail)
    }

    pub(super) fn name(self) -> String {
        self.device().map_or_else(|| format!("rail {}", self.rail), |device| device.name.into())
    }

    fn start_auth(self, connection: ConnectionBox) -> NetResult<AuthExchange> {
        let registration = self.net.properties.needs_registration;
        let kinds = registration.then(|| self.device()).flatten().map(|device| device.memory);
        let takes = |kind: &MemoryKind| kinds.as_ref().is_some_and(|kinds| kinds.contains(kind));
        let device = [MemoryKind::DEVICE, MemoryKind::DMA_BUF].into_iter().find(takes);
        let takes_dma_buf = takes(&MemoryKind::DMA_BUF);
        let rail = RailConn::new(connection, MemoryRules { registration, device, takes_dma_buf });
        // The handshake finds the system limit behind any error here.
        let proof = AlignedBuf::stable(blake3::OUT_LEN, "for a proof");
        let proof = proof.map_err(|_| "out of memory")?;
        Ok(AuthExchange { rail, proof, is_posted: false })
    }

    /// Starts listening, and returns the pending connection and its address.
    pub(super) fn listen(self, peer: &NetPeer) -> NetResult<(PendingConn, Vec<u8>)> {
        let listener = self.net.net.listen_for(self.rail, peer).into_result()?;
        let address = listener.address().into_result()?.into_vec();
        check_length(&address)?;
        Ok((PendingConn::Listening(listener, VecDeque::new()), address))
    }

    pub(super) fn connect(self, address: &[u8], peer: &NetPeer) -> NetResult<PendingConn> {
        check_length(address)?;
        let connection = self.net.net.connect_to(self.rail, address.into(), peer);
        Ok(PendingConn::Connecting(self.start_auth(connection.into_result()?)?))
    }
}

/// A connection whose first message, the proof, is in flight.
pub(super) struct AuthExchange {
    /// First, so that it is dropped before the memory that it may be using.
    rail: RailConn,
    proof: AlignedBuf,
    is_posted: bool,
}

impl AuthExchange {
    /// Sends the `proof`, or receives the peer's and compares the two. Returns true once done.
    fn advance(
        &mut self,
        proof: impl Fn(Direction) -> blake3::Hash,
        direction: Direction,
    ) -> NetResult<bool> {
        let bytes = self.proof.all();
        if !self.is_posted {
            if !self.rail.is_ready()? {
                return Ok(false);
            }
            self.is_posted = true;
            // SAFETY: `rail` is dropped before `proof`, so the bytes outlive its use of them.
            unsafe {
                if direction == Direction::Out {
                    bytes.write(*proof(direction).as_bytes());
                }
                self.rail.post(host_buffer(bytes), direction)?;
            }
        }
        self.rail.run_timers()?;
        let done = match direction {
            Direction::Out => self.rail.poll_send()? > 0,
            Direction::In => self.rail.poll_receive()?.is_some(),
        };
        // SAFETY: the transfer has completed, so nothing else uses the bytes.
        if done && proof(direction) != unsafe { bytes.read::<[u8; blake3::OUT_LEN]>() } {
            return Err("a connection did not know the job's secret".into());
        }
        Ok(done)
    }
}

pub(super) enum PendingConn {
    /// This rank will connect, once the peer sends its address.
    AwaitingAddress,
    Connecting(AuthExchange),
    Listening(ListenerBox, VecDeque<AuthExchange>),
    Connected(RailConn),
    Failed,
}

impl PendingConn {
    /// Advances the connection. `proof` gives the proof for each direction.
    pub(super) fn advance(
        &mut self,
        adapter: Adapter<'_>,
        proof: impl Fn(Direction) -> blake3::Hash,
    ) -> NetResult<()> {
        *self = match std::mem::replace(self, Self::Failed) {
            Self::Connecting(mut auth) => match auth.advance(&proof, Direction::Out)? {
                true => Self::Connected(auth.rail),
                false => Self::Connecting(auth),
            },
            Self::Listening(mut listener, mut candidates) => {
                // Accept any number of clients. The first to send the right proof is the peer.
                if let Some(connection) = listener.accept().into_result()?.into_option() {
                    candidates.truncate(MAX_UNAUTHENTICATED - 1);
                    candidates.push_front(adapter.start_auth(connection)?);
                }
                let mut waiting = VecDeque::new();
                for mut candidate in candidates {
                    match candidate.advance(&proof, Direction::In) {
                        Ok(true) => {
                            *self = Self::Connected(candidate.rail);
                            return Ok(());
                        }
                        Ok(false) => waiting.push_back(candidate),
                        Err(reason) if adapter.net.first_panic().is_some() => return Err(reason),
                        Err(reason) => {
                            oxccl_log::info!(NET, None, "dropped a connection: {reason}")
                        }
                    }
                }
                Self::Listening(listener, waiting)
            }
            Self::Connected(mut rail) => {
                // The peer may have closed it already, which the link finds when it takes over.
                let _ = rail.run_timers();
                Self::Connected(rail)
            }
            other => other,
        };
        Ok(())
    }
}
