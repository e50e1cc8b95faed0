//! The meeting point: takes check-ins, sends out the verdict, and closes.
//!
//! Its port stays open until every rank has the verdict. A rank that still waits can therefore
//! take a closed port to mean that the meeting point has died.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::descriptors::Shortage;
use crate::door::Door;
use crate::handshake::{self, Identity, Key, VISITOR};
use crate::net::{self, Listener};
use crate::register::{Business, Register};
use crate::roster::{self, Roster};
use crate::{Error, Gone, Member, background, error, wire};

/// How long past the deadline a verdict may take to arrive.
pub(crate) const OVERTIME: Duration = Duration::from_secs(5);
/// How long a meeting that cannot succeed stays open, so that latecomers hear why.
pub(crate) const LAST_CALL: Duration = Duration::from_secs(2);
/// The same after a death, of which those who have come must hear soon.
const BRIEF_LAST_CALL: Duration = Duration::from_millis(300);
/// How long one rank is given to take bad news.
const BAD_NEWS: Duration = Duration::from_secs(3);
const CALLS_AT_ONCE: usize = 32;

/// The rank whose process holds the meeting point, if one is known to.
pub(crate) type Keeper = Option<(u32, Member)>;

/// A running meeting point. Dropping this leaves it running.
pub(crate) struct Point(JoinHandle<()>);

impl Point {
    pub(crate) fn open(
        listener: Listener,
        secret: Key,
        limit: Option<Duration>,
        keeper: Keeper,
    ) -> Result<Point, Error> {
        let nonce = handshake::random().map_err(Error::system("draw a nonce"))?;
        let shortage = Shortage::watch();
        background::run(async move {
            let door =
                Door::new(listener, [Identity::of_meeting_point(&secret); 2], wire::MAX_FRAME)?;
            Ok(Point(tokio::spawn(serve(door, secret, nonce, limit, keeper, shortage))))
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

async fn serve(
    mut door: Door,
    secret: Key,
    nonce: Key,
    limit: Option<Duration>,
    mut keeper: Keeper,
    shortage: Shortage,
) {
    let (mut register, mut deadline) = (Register::default(), background::deadline(limit));
    let mut round = pin!(find_death(Vec::new()));
    let after = oxccl_log::warn_after(limit);
    // An id may be made long before it is used, so the wait starts with the first check-in.
    let mut warning = None;
    let mut is_out_of_descriptors = false;
    while !register.is_full() && Instant::now() < deadline {
        let objection = tokio::select! {
            call = door.next() => 'call: {
                let guest = match wire::decode::<Business>(&call.opening) {
                    Ok(Ok(guest)) if guest.is_sound() => guest,
                    business => break 'call business.ok().and_then(Result::err),
                };
                let Ok(reached) = call.stream.local_addr() else { break 'call None };
                let reached = reached.ip().to_canonical();
                if guest.process == std::process::id() && guest.member.address == reached {
                    keeper.get_or_insert_with(|| (guest.rank, guest.member.clone()));
                }
                // Once one rank gives up the job cannot meet, so all are told then who is missing.
                deadline = deadline.min(background::deadline(Some(guest.time_left)));
                if register.guests().next().is_none() {
                    warning = Some(Instant::now() + after);
                }
                register.add(guest, reached);
                if register.has_clash() {
                    deadline = deadline.min(Instant::now() + LAST_CALL);
                }
                call.reply(&keeper).await;
                None
            },
            // The ranks in this process fail too, which frees descriptors for telling the others.
            error = shortage.arises(), if !register.has_clash() => Some(error),
            death = &mut round => {
                let guests = register.guests().map(|g| (g.rank, g.member.clone(), g.door()));
                round.set(find_death(guests.collect()));
                death.map(|death| shortage.check().err().unwrap_or(death))
            }
            () = sleep_until(warning.map_or(deadline, |due: Instant| due.min(deadline))) => {
                let missing = register.missing();
                let is_waiting = Instant::now() < deadline && !register.has_clash();
                if warning.take().is_some() && is_waiting && !missing.is_empty() {
                    let missing = error::list(&missing);
                    oxccl_log::warn!(None, "start-up has waited {after:?} for {missing} to join");
                }
                None
            }
        };
        if let Some(error) = objection.filter(|_| !is_out_of_descriptors) {
            // Such a rank fails at the very start, when many others have yet to come.
            is_out_of_descriptors = matches!(error, Error::OutOfDescriptors { .. });
            let last_call = if is_out_of_descriptors { LAST_CALL } else { BRIEF_LAST_CALL };
            register.object(name_keeper(error, &keeper));
            deadline = deadline.min(Instant::now() + last_call);
        }
    }
    let failure = match register.verdict(nonce, door.turned_away) {
        Ok(roster) => tokio::select! {
            _ = timeout_at(deadline + OVERTIME, roster.spread(&secret, [0])) => None,
            error = shortage.arises() => Some(name_keeper(error, &keeper)),
        },
        Err(error) => Some(error),
    };
    if let Some(error) = failure {
        break_the_news(&register, &secret, error).await;
    }
    door.close().await;
}

/// Says whose process it is, if `error` is that the meeting point's has run out of descriptors.
fn name_keeper(error: Error, keeper: &Keeper) -> Error {
    match (error, keeper) {
        (error, Some((rank, member))) => error.of_rank(*rank, &member.host_name),
        (Error::OutOfDescriptors { rank: None, limit }, None) => Error::CalledOff(format!(
            "the process that created the id ran out of file descriptors: {limit}"
        )),
        (error, None) => error,
    }
}

/// Has the meeting point at `address` give `error` to every rank, and returns whether it was there.
pub(crate) async fn call_off(address: SocketAddr, secret: Key, error: Error) -> bool {
    let attempt = async {
        let mut stream = Identity::of_meeting_point(&secret).dial(address, VISITOR).await.ok()?;
        stream.write_all(&wire::encode(&Business::Err(error))).await.ok()?;
        // It hangs up once it has read that.
        stream.read_u8().await.ok();
        Some(())
    };
    timeout(BAD_NEWS, attempt).await == Ok(Some(()))
}

/// As [`call_off`], where the meeting point may not be open yet. It tries for a moment only.
pub(crate) async fn call_off_early(addresses: Vec<SocketAddr>, secret: Key, error: Error) {
    let attempts = async {
        for &address in addresses.iter().cycle() {
            if call_off(address, secret, error.clone()).await {
                return;
            }
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(LAST_CALL, attempts).await.ok();
}

/// Waits a moment, and knocks at the door of each rank that has checked in.
async fn find_death(guests: Vec<(u32, Member, SocketAddr)>) -> Option<Error> {
    sleep(net::knock_period(guests.len())).await;
    for (rank, member, door) in guests {
        if net::is_closed(door).await {
            let how = format!("it checked in, but now refuses connections to {door}");
            return Some(Error::lost(rank, &member.host_name, &Gone::Died(how)));
        }
    }
    None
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
            let door = (identity, guest.door());
            calls.spawn(roster::tell(door, frame.clone(), Some(BAD_NEWS)));
        }
        while calls.join_next().await.is_some() {}
    }
}
