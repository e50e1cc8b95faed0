//! The meeting point: takes check-ins, sends out the verdict, and closes.
//!
//! Its port stays open until every rank has the verdict. A rank that still waits can therefore
//! take a closed port to mean that the meeting point has died.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, timeout, timeout_at};

use crate::door::Door;
use crate::handshake::{self, Identity, Key};
use crate::register::{CheckIn, Register};
use crate::roster::{self, MAX_RANKS, Roster};
use crate::{Error, background, wire};

/// How long past the deadline a verdict may take to arrive.
pub(crate) const OVERTIME: Duration = Duration::from_secs(5);
/// How long a meeting that cannot succeed stays open, so that latecomers hear why.
const LAST_CALL: Duration = Duration::from_secs(2);
/// How long one rank is given to take bad news.
const BAD_NEWS: Duration = Duration::from_secs(3);
const CALLS_AT_ONCE: usize = 32;

/// A running meeting point. Dropping this leaves it running.
pub(crate) struct Point(JoinHandle<()>);

impl Point {
    pub(crate) fn open(listener: TcpListener, secret: Key, until: Instant) -> Result<Point, Error> {
        let nonce = handshake::random().map_err(Error::system("draw a nonce"))?;
        background::run(async move {
            let door = Door::new(listener, Identity::of_meeting_point(&secret), wire::MAX_FRAME)?;
            Ok(Point(tokio::spawn(serve(door, secret, nonce, until))))
        })?
    }

    /// Gives it `grace` to finish. Its port is free when this returns.
    pub(crate) fn close(mut self, grace: Duration) -> Result<(), Error> {
        background::run(async move {
            if timeout(grace, &mut self.0).await.is_err() {
                self.0.abort();
                self.0.await.ok();
            }
        })
    }
}

async fn serve(mut door: Door, secret: Key, nonce: Key, mut deadline: Instant) {
    let mut register = Register::default();
    while !register.is_full() && Instant::now() < deadline {
        let Ok(call) = timeout_at(deadline, door.next()).await else { break };
        let Ok(guest) = wire::decode::<CheckIn>(&call.opening) else { continue };
        let Ok(reached) = call.stream.local_addr() else { continue };
        if guest.rank >= guest.size || guest.size > MAX_RANKS {
            continue;
        }
        // Once one rank gives up the job cannot meet, so all are told then who is missing.
        deadline = deadline.min(background::deadline(Some(guest.time_left)));
        register.add(guest, reached.ip().to_canonical());
        if register.has_clash() {
            deadline = deadline.min(Instant::now() + LAST_CALL);
        }
        call.confirm().await;
    }
    match register.verdict(nonce, door.turned_away) {
        Ok(roster) => drop(timeout_at(deadline + OVERTIME, roster.spread(&secret, [0])).await),
        Err(error) => break_the_news(&register, &secret, error).await,
    }
    door.close().await;
}

async fn break_the_news(register: &Register, secret: &Key, error: Error) {
    oxccl_log::info!(BOOTSTRAP, None, "the job failed to meet: {error}");
    let frame: Arc<[u8]> = wire::encode(&Err::<Roster, _>(error)).into();
    // Ranks in this process hear last, because it may exit as soon as they do.
    for ours in [false, true] {
        let mut calls = JoinSet::new();
        for guest in register.guests().filter(|g| (g.process == std::process::id()) == ours) {
            if calls.len() == CALLS_AT_ONCE {
                calls.join_next().await;
            }
            let identity = Identity::of_rank(secret, guest.rank, &guest.token);
            let door = (identity, (guest.member.address, guest.port).into());
            calls.spawn(roster::tell(door, frame.clone(), Some(BAD_NEWS)));
        }
        while calls.join_next().await.is_some() {}
    }
}
