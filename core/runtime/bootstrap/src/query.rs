//! One-shot queries: one message and its answer, over a connection that is closed at once.
//!
//! Asking every rank this way takes a few descriptors, however large the job.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::{
    handshake::{HandshakeError, Identity, QUERY_CLIENT, retry},
    wire,
};

#[derive(Serialize, Deserialize)]
pub(crate) struct Query {
    /// The sender's rank, or [`QUERY_CLIENT`] for an outside process.
    pub(crate) from: u32,
    pub(crate) channel: u64,
    pub(crate) bytes: Vec<u8>,
}

/// The result of a query to a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// What the rank's handler returned. There is nothing if the rank does not have the channel
    /// open.
    Replied(Option<Vec<u8>>),
    /// Nothing came in time: the rank is stopped, or cannot be reached.
    TimedOut,
    /// The rank is no longer there.
    Refused,
}

impl Query {
    pub(crate) async fn ask(self, endpoint: (Identity, SocketAddr), limit: Duration) -> Answer {
        let attempt = || async {
            let mut stream = endpoint.0.connect(endpoint.1, QUERY_CLIENT).await?;
            stream.write_all(&wire::encode(&self)).await?;
            Ok::<_, HandshakeError>(wire::decode(&wire::read(&mut stream, wire::MAX_FRAME).await?)?)
        };
        match timeout(limit, retry(endpoint.1, attempt)).await {
            Ok(Some(bytes)) => Answer::Replied(bytes),
            Ok(None) => Answer::Refused,
            Err(_) => Answer::TimedOut,
        }
    }
}
