//! What travels on a connection between two ranks.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::council::Letter;

/// The channel of the last step of start-up.
pub(crate) const START_UP_CHANNEL: u64 = u64::MAX - 2;

#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    /// How many messages have arrived. It also opens a connection and serves as the heartbeat.
    Ack(u64),
    /// A message and its number. It is sent again on each new connection until acknowledged.
    Message(u64, Message),
    /// The job has declared the receiver dead, for this reason.
    Expelled(String),
    /// Asks for a heartbeat from a rank that would send none.
    Ping,
    /// Opens a lifeline, and gives the caller's address as the caller sees it.
    Lifeline(SocketAddr),
    /// The answer to that, and the last frame on a lifeline.
    LifelineAccepted { is_direct: bool },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Message {
    Mail { channel: u64, bytes: Vec<u8> },
    Council { channel: u64, letter: Letter },
    Closed { channel: u64 },
    Notice { channel: u64, from: u32, number: u64, bytes: Vec<u8> },
    LeftOut { channel: u64, rank: u32, why: String },
    Died { rank: u32, how: String },
    Goodbye,
    // Asks any rank that has proof of the rank's end to flood `Ended`.
    Refused { rank: u32 },
    // There is proof that the rank has left the job, or that its process has ended.
    Ended { rank: u32 },
}

impl Message {
    /// Roughly the memory that it takes.
    pub(crate) fn weight(&self) -> usize {
        size_of::<Message>()
            + match self {
                Message::Mail { bytes, .. } | Message::Notice { bytes, .. } => bytes.len(),
                _ => 0,
            }
    }
}

/// What a flooded message is about. Only the first on each topic counts.
///
/// A new peer is given the news in this order, so it hears who was left out before it hears the
/// proofs that could let it carry on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    Death(u32),
    Notice(u64),
    LeftOut(u64, u32),
    Refused(u32),
    Ended(u32),
}
