//! One-shot queries: one message and its answer, over a connection that is closed at once.
//!
//! Asking every rank this way takes a few descriptors, however large the job.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{endpoint::Endpoint, handshake::QUERY_CLIENT, secure_stream::SecureStream, wire};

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
    pub(crate) async fn ask(&self, endpoint: Endpoint, limit: Duration) -> Answer {
        let exchange = |mut stream: SecureStream| async move {
            stream.send(self).await?;
            wire::decode(&stream.receive(wire::MAX_FRAME).await?)
        };
        match timeout(limit, endpoint.retry(QUERY_CLIENT, exchange)).await {
            Ok(Some(bytes)) => Answer::Replied(bytes),
            Ok(None) => Answer::Refused,
            Err(_) => Answer::TimedOut,
        }
    }
}
