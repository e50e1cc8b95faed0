//! The frames and messages of a control connection between two ranks.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::agreement::AgreementMsg;

/// The channel of [`Job::exchange`](crate::Job::exchange), the last step of start-up.
pub(crate) const START_UP_CHANNEL: u64 = u64::MAX - 2;

#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    /// How many messages have arrived. It also opens a connection and serves as the heartbeat.
    Ack(u64),
    /// A message and its number. It is sent again on each new connection until acknowledged.
    Message(u64, Message),
    /// The job has declared the receiver dead, for this reason.
    DeclaredDead(String),
    /// Asks for a heartbeat from a rank that would send none.
    Ping,
    /// Opens a liveness connection, and gives the client's address as the client sees it.
    LivenessConn(SocketAddr),
    /// The answer to that, and the last frame on a liveness connection.
    LivenessConnAccepted { is_direct: bool },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Message {
    Direct { channel: u64, bytes: Vec<u8> },
    Agreement { channel: u64, message: AgreementMsg },
    Closed { channel: u64 },
    Announcement { channel: u64, from: u32, number: u64, bytes: Vec<u8> },
    LeftOut { channel: u64, rank: u32, why: String },
    Died { rank: u32, how: String },
    Goodbye,
    // Asks any rank that has proof of the rank's end to flood `Ended`.
    ProofRequest { rank: u32 },
    // There is proof that the rank has left the job, or that its process has ended.
    Ended { rank: u32 },
}

impl Message {
    /// Roughly the bytes of memory that the message takes.
    pub(crate) fn memory_size(&self) -> usize {
        size_of::<Message>()
            + match self {
                Message::Direct { bytes, .. } | Message::Announcement { bytes, .. } => bytes.len(),
                _ => 0,
            }
    }
}

/// What a flooded message is about. Only the first message on each topic counts.
///
/// A new peer gets the flooded messages in this order, so it hears who was left out before it hears
/// the proofs that could give it a quorum.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    Death(u32),
    Announcement(u64),
    LeftOut(u64, u32),
    ProofRequest(u32),
    Ended(u32),
}
