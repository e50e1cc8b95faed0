//! A listener that lets through only callers who prove that they know the secret.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::Duration;

use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};

use crate::fork::Private;
use crate::handshake::{self, Failure, Identity};
use crate::net::{Listener, Stream};
use crate::{Error, descriptors, wire};

/// Beyond this many unproved callers the oldest is dropped. A rank that is hit dials again.
const MAX_UNPROVED: usize = 128;
/// This many are left to finish when no descriptor is free, or with few to spare none ever would.
const MIN_UNPROVED: usize = 4;

pub(crate) struct Door {
    listener: Private<TcpListener>,
    identity: Identity,
    /// Whom it stands for to a caller that does not know its token.
    public: Identity,
    frame_limit: usize,
    handshakes: JoinSet<Result<Call, Failure>>,
    by_age: VecDeque<AbortHandle>,
    /// How many callers spoke our protocol with a wrong key or version.
    pub(crate) turned_away: u32,
}

/// A proved connection, and the first frame that came over it.
pub(crate) struct Call {
    pub(crate) from: u32,
    pub(crate) stream: Stream,
    pub(crate) opening: Vec<u8>,
}

impl Call {
    /// Tells the caller that its frame was acted on, and hangs up.
    pub(crate) async fn confirm(mut self) {
        self.stream.write_u8(1).await.ok();
    }

    /// Gives the caller a frame, and hangs up.
    pub(crate) fn reply<T: Serialize>(mut self, reply: &T) -> impl Future<Output = ()> + use<T> {
        let frame = wire::encode(reply);
        async move { drop(tokio::time::timeout(handshake::LIMIT, self.stream.write_all(&frame)).await) }
    }
}

impl Door {
    pub(crate) fn new(
        listener: Listener,
        [identity, public]: [Identity; 2],
        frame_limit: usize,
    ) -> Result<Door, Error> {
        Ok(Door {
            listener: listener
                .convert(TcpListener::from_std)
                .map_err(Error::system("watch a listener"))?,
            identity,
            public,
            frame_limit,
            handshakes: JoinSet::new(),
            by_age: VecDeque::new(),
            turned_away: 0,
        })
    }

    /// Waits for the next proved caller. Cancelling this loses none.
    pub(crate) async fn next(&mut self) -> Call {
        loop {
            tokio::select! {
                accepted = accept(&self.listener) => match accepted {
                    Ok(stream) => self.challenge(stream),
                    Err(error) => {
                        oxccl_log::trace!(BOOTSTRAP, None, "could not accept a caller: {error}");
                        self.make_room((self.handshakes.len() / 2).max(MIN_UNPROVED) + 1);
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                },
                Some(outcome) = self.handshakes.join_next() => match outcome {
                    Ok(Ok(call)) => {
                        descriptors::note_progress();
                        return call;
                    }
                    Ok(Err(failure @ (Failure::WrongKey | Failure::Version(_)))) => {
                        oxccl_log::info!(BOOTSTRAP, None, "turned a caller away: {failure}");
                        self.turned_away = self.turned_away.saturating_add(1);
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

    fn challenge(&mut self, mut stream: Stream) {
        let (identity, public, frame_limit) = (self.identity, self.public, self.frame_limit);
        let handshake = tokio::time::timeout(handshake::LIMIT, async move {
            let from = identity.answer(public, &mut stream).await?;
            let opening = wire::read(&mut stream, frame_limit).await?;
            Ok(Call { from, stream, opening })
        });
        self.make_room(MAX_UNPROVED);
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
        let accepted = Private::new(|| match listener.poll_accept(context) {
            Poll::Ready(accepted) => Ok(accepted?.0),
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        });
        match accepted {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            accepted => Poll::Ready(accepted),
        }
    })
    .await
}
