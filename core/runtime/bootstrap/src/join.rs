//! A rank's side of start-up: find the meeting point, check in, await the verdict, link up.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use oxccl_ip::PortRange;
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    Error, Gone, Job, JobKey, Meeting, Member, Reach, background,
    descriptors::{self, Shortage},
    directory,
    door::{Call, Door},
    error,
    handshake::{self, Failure, Identity, Key, MEETING},
    marker::Marker,
    meeting::Venue,
    message::START_UP_CHANNEL,
    net::{self, Listener},
    node::{LocalHandles, Node},
    point::{self, Keeper, LAST_CALL, OVERTIME},
    register::{Business, CheckIn},
    roster::{self, MAX_CARD, MAX_HOST_NAME, MAX_RANKS, Roster, Verdict},
    wire,
};

/// Who a rank is, and on what terms it joins.
#[derive(Clone, Debug)]
pub struct Seat {
    /// This rank's number, below `size`.
    pub rank: u32,
    /// How many ranks the job has, up to 65,536.
    pub size: u32,
    /// This host's name, for messages; up to 255 bytes.
    pub host_name: String,
    /// Opaque facts about this rank, given to every rank; up to 1 KiB.
    pub card: Vec<u8>,
    /// Names and values that must be equal on all ranks, or every rank's join fails.
    pub agreed: Vec<(String, String)>,
    /// The limit on the whole start-up.
    pub timeout: Option<Duration>,
    /// A neighbour that is silent for this long is dead.
    pub peer_timeout: Option<Duration>,
    /// The ports on which this rank, and a meeting point that it opens for a store, may listen.
    pub ports: PortRange,
    /// The job key that goes with an id, or with one that this rank makes for a store.
    pub key: Option<JobKey>,
    /// Another job of this rank's, and those of its ranks that are to be the first of this one. If
    /// one of them goes, every rank's join fails at once.
    pub founders: Option<(Job, Arc<[u32]>)>,
}

/// A rank that has checked in.
struct Waiting {
    guest: CheckIn,
    listener: Listener,
    marker: Option<Marker>,
    secret: Key,
    point: SocketAddr,
    keeper: Keeper,
}

impl Job {
    /// Takes `seat` at `meeting`, and blocks until every rank has. A rank that dies just as the
    /// last checks in does not fail this call: its death is delivered when a channel is opened.
    pub fn join(mut meeting: Meeting<'_>, seat: Seat) -> Result<Job, Error> {
        let (deadline, shortage) = (background::deadline(seat.timeout), Shortage::watch());
        let named = |error: Error| error.of_rank(seat.rank, &seat.host_name);
        let guest = fill_in(&seat)?;
        // With an id there is a meeting point already, and checking in is what closes it.
        if seat.size == 1 && !matches!(meeting, Meeting::Id(_)) {
            let secret = handshake::random().map_err(Error::system("draw a secret"))?;
            let (members, doors) = (vec![guest.member], vec![(0, guest.token)]);
            let roster = Roster { nonce: Key::default(), peer_timeout: None, members, doors };
            return Ok(Job::new(Arc::new(Node::new(0, secret, roster, None))));
        }
        let point = match seat.rank {
            0 => meeting
                .host(seat.ports, seat.timeout, seat.key.as_ref(), &guest.member)
                .map_err(named)?,
            _ => None,
        };
        let waiting = check_in(&mut meeting, guest, deadline, &seat, shortage);
        let mut grace = if waiting.is_ok() { OVERTIME } else { Duration::ZERO };
        let founders = seat.founders.clone();
        let admit = |waiting: Waiting| waiting.admitted(deadline + OVERTIME, founders, shortage);
        let job = waiting.and_then(|waiting| background::run(admit(waiting))?);
        if let Err(error) = &job
            && error.is_own_shortage()
        {
            // This rank's sockets are closed by now, which leaves room to tell the others. A meeting
            // point in this process hears through the declaration.
            descriptors::declare_shortage();
            grace = OVERTIME;
            if point.is_none() {
                report_shortage(&mut meeting, &seat, named(error.clone()));
            }
        }
        let closed = point.map_or(Ok(()), |point| point.close(grace));
        let job = job.and_then(|job| closed.map(|()| job)).map_err(named)?;
        meet_neighbours(&job, deadline + OVERTIME, shortage).map_err(named)?;
        Ok(job)
    }
}

/// Tells the meeting point that this rank has run out of descriptors, if that can still be done.
fn report_shortage(meeting: &mut Meeting<'_>, seat: &Seat, error: Error) {
    let venue = meeting.locate(seat.key.as_ref(), Some(LAST_CALL));
    if let Ok(Venue { addresses: Ok(addresses), secret, .. }) = venue {
        background::run(point::call_off_early(addresses, secret, error)).ok();
    }
}

/// Waits for a connection to each neighbour. A rank that left before that could not say goodbye.
fn meet_neighbours(job: &Job, deadline: Instant, shortage: Shortage) -> Result<(), Error> {
    let (node, rank) = (job.node(), job.rank());
    loop {
        node.wait(descriptors::POLL, |state| state.unmet_neighbours().is_empty());
        if let Err(error) = shortage.check() {
            leave_with(node, &error);
            return Err(error);
        }
        let unmet = node.state().unmet_neighbours();
        if unmet.is_empty() {
            return Ok(());
        }
        if Instant::now() >= deadline {
            return Err(Error::Timeout(format!(
                "every rank checked in, but rank {rank} could not connect to {}; check that the \
                 hosts can reach each other on all TCP ports, or those of OXCCL_PORT_RANGE",
                error::list(&unmet)
            )));
        }
    }
}

/// Leaves a job that has met. The neighbours that this rank has reached pass its `error` on, and
/// every rank gets it in the last step of start-up.
fn leave_with(node: &Node, error: &Error) {
    let host = &node.roster.members[node.rank as usize].host_name;
    let news = wire::body(&error.clone().of_rank(node.rank, host));
    node.update(|state| {
        state.announce(START_UP_CHANNEL, news);
        state.leave();
    });
}

/// The outcome of opening something that a rank can do without, unless descriptors have run out.
fn optional<T>(opened: io::Result<T>, rank: u32, loss: &str) -> Result<Option<T>, Error> {
    match opened {
        Ok(opened) => Ok(Some(opened)),
        Err(cause) if descriptors::is_shortage(&cause) => Err(Error::out_of_descriptors(&cause)),
        Err(cause) => {
            oxccl_log::info!(BOOTSTRAP | RAS, rank as usize, "{loss}: {cause}");
            Ok(None)
        }
    }
}

/// Checks `seat`, and makes from it a check-in that lacks only addresses.
fn fill_in(seat: &Seat) -> Result<CheckIn, Error> {
    let Seat { rank, size, .. } = *seat;
    if rank >= size {
        return Err(Error::Invalid(format!(
            "rank {rank} is out of range for a world size of {size}; ranks count from 0"
        )));
    }
    for (what, amount, limit) in [
        ("the world size", size as usize, MAX_RANKS as usize),
        ("the length of the host name", seat.host_name.len(), MAX_HOST_NAME),
        ("the length of the card", seat.card.len(), MAX_CARD),
        ("the length of the agreed settings", wire::encode(&seat.agreed).len(), 32 << 10),
    ] {
        if amount > limit {
            return Err(Error::Invalid(format!("{what} is {amount}, over the limit of {limit}")));
        }
    }
    let (host_name, card) = (seat.host_name.clone(), seat.card.clone());
    Ok(CheckIn {
        rank,
        size,
        member: Member { host_name, address: Ipv4Addr::LOCALHOST.into(), card, namespace: None },
        ipv6: None,
        port: 0,
        token: handshake::random().map_err(Error::system("draw a token"))?,
        process: std::process::id(),
        agreed: seat.agreed.iter().cloned().collect(),
        time_left: Duration::ZERO,
        peer_timeout: seat.peer_timeout,
    })
}

/// Runs on the caller's thread, because stores and name servers block.
fn check_in(
    meeting: &mut Meeting<'_>,
    mut guest: CheckIn,
    deadline: Instant,
    seat: &Seat,
    shortage: Shortage,
) -> Result<Waiting, Error> {
    // The background thread is the one that looks for other ranks' markers.
    let token = guest.token;
    let marker = background::run(async move { Marker::bind(&token) })?;
    let marker = optional(marker, guest.rank, "it will be watched as if on another host")?;
    guest.member.namespace = marker.as_ref().map(|marker| marker.namespace);
    let (mut listening, mut pause, mut trouble) = (None, Duration::ZERO, String::new());
    loop {
        let Venue { addresses, reach, secret, has_other_key } = meeting
            .locate(seat.key.as_ref(), seat.timeout.map(|_| background::remaining(deadline)))?;
        if let Err(unresolved) = &addresses {
            trouble.clone_from(unresolved);
        }
        let addresses = addresses.unwrap_or_default();
        guest.ipv6 = addresses.iter().filter(|a| a.is_ipv6()).find_map(|a| net::ipv6_source(*a));
        for point in addresses {
            let (listener, port) = match listening.take() {
                Some(listening) => listening,
                None => {
                    let ip = (reach == Reach::ThisHost).then_some(point.ip());
                    net::listen_in(ip, seat.ports, Some(point.port()))?
                }
            };
            guest.port = port;
            let attempt = present(guest.clone(), secret, point, reach, deadline);
            let attempt = async move {
                tokio::select! {
                    outcome = timeout_at(deadline, attempt) => Ok(outcome),
                    error = shortage.arises() => Err(error),
                }
            };
            match background::run(attempt)?? {
                Ok(Ok(keeper)) => {
                    oxccl_log::info!(BOOTSTRAP, guest.rank as usize, "checked in at {point}");
                    return Ok(Waiting { guest, listener, marker, secret, point, keeper });
                }
                // It was dialled all the same, so that the meeting point counts this caller.
                Ok(Err(Failure::WrongKey)) if has_other_key => return Err(Error::WrongKey(point)),
                Ok(Err(failure)) => {
                    trouble = format!("{point}: {failure}");
                    meeting.may_retry(point, failure)?;
                }
                Err(_) if trouble.is_empty() => trouble = format!("{point}: no answer"),
                Err(_) => {}
            }
            listening = Some((listener, port));
        }
        shortage.check()?;
        pause = background::back_off(pause);
        std::thread::sleep(pause.min(background::remaining(deadline)));
        if Instant::now() >= deadline {
            return Err(Error::Timeout(format!(
                "rank {} could not reach the meeting point ({trouble}); check that rank 0 was \
                 started, and that its address and port are right",
                guest.rank
            )));
        }
    }
}

async fn present(
    mut guest: CheckIn,
    secret: Key,
    point: SocketAddr,
    reach: Reach,
    deadline: Instant,
) -> Result<Keeper, Failure> {
    let mut stream = Identity::of_meeting_point(&secret).dial(point, guest.rank).await?;
    guest.member.address = match reach {
        Reach::ThisHost => point.ip(),
        Reach::Network | Reach::At(_) => stream.local_addr()?.ip().to_canonical(),
    };
    guest.time_left = background::remaining(deadline);
    stream.write_all(&wire::encode(&Business::Ok(guest))).await?;
    Ok(wire::decode(&wire::read(&mut stream, wire::MAX_FRAME).await?)?)
}

impl Waiting {
    /// Awaits the verdict; with a roster, starts the rank and serves its part of the tree.
    async fn admitted(
        self,
        deadline: Instant,
        founders: Option<(Job, Arc<[u32]>)>,
        shortage: Shortage,
    ) -> Result<Job, Error> {
        let Waiting { guest, listener, marker, secret, point, keeper } = self;
        let identities = [
            Identity::of_rank(&secret, guest.rank, &guest.token),
            Identity::for_enquirers(&secret),
        ];
        let mut door = Door::new(listener, identities, roster::verdict_limit(guest.size))?;
        let mut early = Vec::new();
        let (call, verdict) = tokio::select! {
            biased;
            news = verdict(&mut door, &mut early, guest.size) => news,
            error = shortage.arises() => return Err(error),
            () = vanished(point, guest.size) => return Err(match keeper {
                Some((rank, member)) => {
                    let how = format!("its meeting point at {point} has closed");
                    Error::lost(rank, &member.host_name, &Gone::Died(how))
                }
                None => Error::Closed(point),
            }),
            error = lost_founder(founders) => {
                point::call_off(point, secret, error.clone()).await;
                return Err(error);
            }
            () = tokio::time::sleep_until(deadline) => return Err(Error::Timeout(format!(
                "rank {0} checked in at {point} but heard no more; check that the meeting point's \
                 process is running, and that other hosts can reach port {1} of rank {0}",
                guest.rank, guest.port
            ))),
        };
        let roster = match verdict {
            Ok(roster) => roster,
            Err(error) => {
                call.confirm().await;
                return Err(error);
            }
        };
        let node = Arc::new(Node::new(guest.rank, secret, roster, guest.peer_timeout));
        if guest.size > 1 {
            let directory = directory::publish(&secret, &node.roster);
            let directory = optional(directory, guest.rank, "this process will show no job")?;
            node.start(door, early, LocalHandles { _marker: marker, _directory: directory });
        }
        let children = roster::children(guest.rank, guest.size);
        tokio::select! {
            _ = timeout_at(deadline, node.roster.spread(&secret, children)) => call.confirm().await,
            // The caller fails next. With no confirmation, the parent serves this rank's children.
            error = shortage.arises() => leave_with(&node, &error),
        }
        Ok(Job::new(node))
    }
}

/// Waits for the verdict, and keeps in `early` the calls of ranks that had it sooner.
async fn verdict(door: &mut Door, early: &mut Vec<Call>, size: u32) -> (Call, Verdict) {
    loop {
        let call = door.next().await;
        if call.from != MEETING {
            early.push(call);
        } else if let Ok(verdict) = wire::decode::<Verdict>(&call.opening)
            && !verdict.as_ref().is_ok_and(|roster| roster.size() != size)
        {
            return (call, verdict);
        }
    }
}

/// Returns once the meeting point's port has closed.
async fn vanished(point: SocketAddr, size: u32) {
    let period = net::knock_period(size as usize);
    loop {
        sleep(period).await;
        if net::is_closed(point).await {
            // Its process may have ended in good order with the roster still on its way.
            return sleep(period).await;
        }
    }
}

/// Returns once one of the founders is gone from their job.
async fn lost_founder(founders: Option<(Job, Arc<[u32]>)>) -> Error {
    let Some((job, ranks)) = founders else { return std::future::pending().await };
    loop {
        sleep(net::knock_period(0)).await;
        let state = job.node().state();
        let mut fates =
            (0..).zip(&*ranks).filter_map(|(i, &rank)| Some((i, rank, state.fate(rank)?)));
        if let Some((place, rank, why)) = fates.next() {
            return Error::lost(place, &job.members()[rank as usize].host_name, why);
        }
    }
}
