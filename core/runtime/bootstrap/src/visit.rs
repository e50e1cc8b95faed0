//! One letter and its answer, over a connection that is closed at once.
//!
//! Asking every rank this way takes a few descriptors, however large the job.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::{
    handshake::{Failure, Identity, VISITOR, persist},
    wire,
};

#[derive(Serialize, Deserialize)]
pub(crate) struct Query {
    /// A rank, or [`VISITOR`] for an outsider.
    pub(crate) from: u32,
    pub(crate) channel: u64,
    pub(crate) bytes: Vec<u8>,
}

/// What came of asking a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// What its inbox returned. There is nothing if it does not have the channel open.
    Given(Option<Vec<u8>>),
    /// Nothing came in time: it is stopped, or cannot be reached.
    Silence,
    /// It is not there any more.
    Refusal,
}

impl Query {
    pub(crate) async fn put(self, door: (Identity, SocketAddr), limit: Duration) -> Answer {
        let attempt = || async {
            let mut stream = door.0.dial(door.1, VISITOR).await?;
            stream.write_all(&wire::encode(&self)).await?;
            Ok::<_, Failure>(wire::decode(&wire::read(&mut stream, wire::MAX_FRAME).await?)?)
        };
        match timeout(limit, persist(door.1, attempt)).await {
            Ok(Some(bytes)) => Answer::Given(bytes),
            Ok(None) => Answer::Refusal,
            Err(_) => Answer::Silence,
        }
    }
}
