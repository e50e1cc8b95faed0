//! One connection in the making. The side that connects proves, in its first message, that it
//! knows the job's secret; the side that listens sends nothing until then.

use std::collections::VecDeque;

use oxccl_abi::{ConnectionBox, ListenerBox, MemoryKind};

use crate::{
    Bytes, NetPart,
    net::{Demands, Rail, Tried, Way, host},
};

/// The most connections that may be waiting to prove themselves at one listener.
const CANDIDATES: usize = 16;

/// The longest address that a listener may have.
const LONGEST_ADDRESS: usize = 1024;

fn check_length(address: &[u8]) -> Tried<()> {
    if address.len() > LONGEST_ADDRESS {
        return Err(format!("a listener's address is over {LONGEST_ADDRESS} bytes").into());
    }
    Ok(())
}

/// One of a network's adapters.
#[derive(Clone, Copy)]
pub(super) struct Adapter<'a> {
    pub(super) net: &'a NetPart,
    /// A position in the network's rails.
    pub(super) rail: usize,
}

impl Adapter<'_> {
    fn device(self) -> Option<oxccl_abi::NetDevice> {
        let devices = self.net.net.devices().into_result().ok()?;
        devices.into_iter().nth(self.net.rails[self.rail])
    }

    pub(super) fn name(self) -> String {
        self.device().map_or_else(|| format!("rail {}", self.rail), |device| device.name.into())
    }

    fn greet(self, connection: ConnectionBox) -> Tried<Greeting> {
        let registration = self.net.properties.needs_registration;
        let kinds = registration.then(|| self.device()).flatten().map(|device| device.memory);
        let takes = |kind: &MemoryKind| kinds.as_ref().is_some_and(|kinds| kinds.contains(kind));
        let device = [MemoryKind::DEVICE, MemoryKind::DMA_BUF].into_iter().find(takes);
        let rail = Rail::new(connection, Demands { registration, device });
        // The handshake finds the limit behind any error of an end's.
        let proof = Bytes::new(blake3::OUT_LEN, "for a proof").map_err(|_| "out of memory")?;
        Ok(Greeting { rail, proof, is_posted: false })
    }

    /// An end that listens, and its address.
    pub(super) fn listen(self) -> Tried<(End, Vec<u8>)> {
        let listener = self.net.net.listen(self.net.rails[self.rail]).into_result()?;
        let address = listener.address().into_result()?.into_vec();
        check_length(&address)?;
        Ok((End::Listening(listener, VecDeque::new()), address))
    }

    pub(super) fn connect(self, address: &[u8]) -> Tried<End> {
        check_length(address)?;
        let connection = self.net.net.connect(self.net.rails[self.rail], address.into());
        Ok(End::Connecting(self.greet(connection.into_result()?)?))
    }
}

/// A connection whose first message, the proof, is on its way.
pub(super) struct Greeting {
    /// First, so that it is dropped before the memory that it may be using.
    rail: Rail,
    proof: Bytes,
    is_posted: bool,
}

impl Greeting {
    /// Sends `proof`, or receives one and compares it; true once that is done.
    fn advance(&mut self, proof: blake3::Hash, way: Way) -> Tried<bool> {
        let bytes = self.proof.all();
        if !self.is_posted {
            if !self.rail.is_ready()? {
                return Ok(false);
            }
            self.is_posted = true;
            // SAFETY: the bytes outlive the rail, or else its use of them.
            unsafe {
                if way == Way::Out {
                    bytes.write(*proof.as_bytes());
                }
                self.rail.post(host(bytes), way)?;
            }
        }
        let done = match way {
            Way::Out => self.rail.poll_send()? > 0,
            Way::In => self.rail.poll_receive()?.is_some(),
        };
        // SAFETY: the transfer has completed, so nothing else uses the bytes.
        if done && proof != unsafe { bytes.read::<[u8; blake3::OUT_LEN]>() } {
            return Err("a connection did not know the job's secret".into());
        }
        Ok(done)
    }
}

pub(super) enum End {
    /// It is this rank's to make, once the peer says where.
    Unaddressed,
    Connecting(Greeting),
    Listening(ListenerBox, VecDeque<Greeting>),
    Made(Rail),
    Failed,
}

impl End {
    /// Moves it along, given the proof that goes each way.
    pub(super) fn advance(
        &mut self,
        adapter: Adapter<'_>,
        proof: impl Fn(Way) -> blake3::Hash,
    ) -> Tried<()> {
        *self = match std::mem::replace(self, Self::Failed) {
            Self::Connecting(mut greeting) => match greeting.advance(proof(Way::Out), Way::Out)? {
                true => Self::Made(greeting.rail),
                false => Self::Connecting(greeting),
            },
            Self::Listening(mut listener, mut candidates) => {
                if let Some(connection) = listener.accept().into_result()?.into_option() {
                    candidates.truncate(CANDIDATES - 1);
                    candidates.push_front(adapter.greet(connection)?);
                }
                let mut waiting = VecDeque::new();
                for mut candidate in candidates {
                    match candidate.advance(proof(Way::In), Way::In) {
                        Ok(true) => {
                            *self = Self::Made(candidate.rail);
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
            other => other,
        };
        Ok(())
    }
}
