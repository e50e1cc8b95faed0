//! A listener that passes on only the connections that prove knowledge of the job's secret.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::time::Duration;

use serde::Serialize;
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};

use crate::fork::CloseOnFork;
use crate::handshake::{self, HandshakeError, Identity};
use crate::net::{Listener, Stream};
use crate::secure_stream::SecureStream;
use crate::{Error, descriptors, wire};

/// Beyond this many unfinished handshakes, the oldest is dropped. A rank that is dropped retries.
const MAX_UNAUTHENTICATED: usize = 128;
/// This many handshakes may finish when no descriptor is free. Otherwise none might ever finish.
const MIN_UNAUTHENTICATED: usize = 4;

pub(crate) struct Acceptor {
    listener: CloseOnFork<TcpListener>,
    identity: Identity,
    /// The identity shown to a client that has the secret but not this listener's token.
    public: Identity,
    frame_limit: usize,
    handshakes: JoinSet<Result<Incoming, HandshakeError>>,
    by_age: VecDeque<AbortHandle>,
    /// How many clients spoke our protocol with a wrong key or version.
    pub(crate) rejected: u32,
}

/// An authenticated connection, and the first frame that came over it.
pub(crate) struct Incoming {
    pub(crate) from: u32,
    pub(crate) stream: SecureStream,
    pub(crate) first_frame: Vec<u8>,
}

impl Incoming {
    /// Tells the client that its frame was handled, and closes the connection.
    pub(crate) async fn confirm(mut self) {
        self.stream.send(&()).await.ok();
    }

    /// Sends the client a frame, and closes the connection.
    pub(crate) fn reply<T: Serialize>(mut self, reply: &T) -> impl Future<Output = ()> + use<T> {
        self.stream.queue(&wire::encode(reply));
        async move { drop(tokio::time::timeout(handshake::LIMIT, self.stream.flush()).await) }
    }
}

impl Acceptor {
    pub(crate) fn new(
        listener: Listener,
        [identity, public]: [Identity; 2],
        frame_limit: usize,
    ) -> Result<Acceptor, Error> {
        Ok(Acceptor {
            listener: listener
                .convert(TcpListener::from_std)
                .map_err(Error::system("watch a listener"))?,
            identity,
            public,
            frame_limit,
            handshakes: JoinSet::new(),
            by_age: VecDeque::new(),
            rejected: 0,
        })
    }

    /// Waits for the next authenticated connection. Cancelling the wait loses no connection.
    pub(crate) async fn next(&mut self) -> Incoming {
        loop {
            tokio::select! {
                accepted = accept(&self.listener) => match accepted {
                    Ok(stream) => self.challenge(stream),
                    Err(error) => {
                        oxccl_log::trace!(BOOTSTRAP, None, "could not accept a connection: {error}");
                        self.make_room((self.handshakes.len() / 2).max(MIN_UNAUTHENTICATED) + 1);
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                },
                Some(outcome) = self.handshakes.join_next() => match outcome {
                    Ok(Ok(call)) => {
                        descriptors::note_progress();
                        return call;
                    }
                    Ok(Err(failure @ (HandshakeError::WrongKey | HandshakeError::Version(_)))) => {
                        oxccl_log::info!(BOOTSTRAP, None, "rejected a connection: {failure}");
                        self.rejected = self.rejected.saturating_add(1);
                    }
                    _ => {}
                },
            }
        }
    }

    /// Closes every socket before it returns, which dropping does not.
    pub(crate) async fn close(mut self) {
        drop(self.listener);
        self.handshakes.shutdown().await;
    }

    fn challenge(&mut self, stream: Stream) {
        let identity = self.identity;
        let public = self.public;
        let frame_limit = self.frame_limit;
        let handshake = tokio::time::timeout(handshake::LIMIT, async move {
            let (from, mut stream) = identity.answer(public, stream).await?;
            let first_frame = stream.receive(frame_limit).await?;
            Ok(Incoming { from, stream, first_frame })
        });
        self.make_room(MAX_UNAUTHENTICATED);
        let task = self.handshakes.spawn(async { handshake.await.map_err(io::Error::from)? });
        self.by_age.push_back(task);
    }

    /// Drops the oldest handshakes until fewer than `limit` are under way.
    fn make_room(&mut self, limit: usize) {
        self.by_age.retain(|task| !task.is_finished());
        let excess = (self.by_age.len() + 1).saturating_sub(limit);
        self.by_age.drain(..excess).for_each(|task| task.abort());
    }
}

async fn accept(listener: &TcpListener) -> io::Result<Stream> {
    poll_fn(|context| {
        CloseOnFork::poll_new(|| listener.poll_accept(context).map_ok(|(stream, _)| stream))
    })
    .await
}
