//! A rank's side of start-up: find the meeting point, check in, await the verdict, link up.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use oxccl_ports::PortRange;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout_at};

use crate::door::{Call, Door};
use crate::handshake::{self, Failure, Identity, Key, MEETING};
use crate::marker::Marker;
use crate::meeting::Venue;
use crate::net::Listener;
use crate::node::Node;
use crate::point::{self, Keeper, OVERTIME};
use crate::register::{Business, CheckIn};
use crate::roster::{self, MAX_CARD, MAX_HOST_NAME, MAX_RANKS, Roster, Verdict};
use crate::{Error, Gone, Job, JobKey, Meeting, Member, Reach, background, error, net, wire};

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
    secret: Key,
    point: SocketAddr,
    keeper: Keeper,
}

pub(crate) fn join(mut meeting: Meeting<'_>, seat: Seat) -> Result<Job, Error> {
    let deadline = background::deadline(seat.timeout);
    let mut guest = fill_in(&seat)?;
    // With an id there is a meeting point already, and checking in is what closes it.
    if seat.size == 1 && !matches!(meeting, Meeting::Id(_)) {
        let secret = handshake::random().map_err(Error::system("draw a secret"))?;
        let (members, doors) = (vec![guest.member], vec![(0, guest.token)]);
        let roster = Roster { nonce: Key::default(), peer_timeout: None, members, doors };
        return Ok(Job::new(Arc::new(Node::new(0, secret, roster, None))));
    }
    // The background thread is the one that looks for other ranks' markers. A rank without a marker
    // is watched as if it were on another host.
    let token = guest.token;
    let marker = background::run(async move { Marker::bind(&token).ok() })?;
    guest.member.namespace = marker.as_ref().map(|marker| marker.namespace);
    let point = if seat.rank == 0 { meeting.host(&seat, &guest.member)? } else { None };
    let waiting = check_in(&mut meeting, guest, deadline, &seat);
    let grace = if waiting.is_ok() { OVERTIME } else { Duration::ZERO };
    let founders = seat.founders.clone();
    let admit = |waiting: Waiting| waiting.admitted(deadline + OVERTIME, founders, marker);
    let job = waiting.and_then(|waiting| background::run(admit(waiting))?);
    if let Some(point) = point {
        point.close(grace)?;
    }
    // A rank that left before meeting its neighbours could not say goodbye to them.
    let job = job?;
    let time_left = background::remaining(deadline + OVERTIME);
    job.node().wait(time_left, |state| state.unmet_neighbours().is_empty());
    let unmet = job.node().state().unmet_neighbours();
    if unmet.is_empty() {
        return Ok(job);
    }
    Err(Error::Timeout(format!(
        "every rank checked in, but rank {} could not connect to {}; check that the hosts can \
         reach each other on all TCP ports, or those of OXCCL_PORT_RANGE",
        seat.rank,
        error::list(&unmet)
    )))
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
) -> Result<Waiting, Error> {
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
            match background::run(async move { timeout_at(deadline, attempt).await })? {
                Ok(Ok(keeper)) => {
                    oxccl_log::info!(BOOTSTRAP, guest.rank as usize, "checked in at {point}");
                    return Ok(Waiting { guest, listener, secret, point, keeper });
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
        marker: Option<Marker>,
    ) -> Result<Job, Error> {
        let Waiting { guest, listener, secret, point, keeper } = self;
        let identities = [
            Identity::of_rank(&secret, guest.rank, &guest.token),
            Identity::for_enquirers(&secret),
        ];
        let mut door = Door::new(listener, identities, roster::verdict_limit(guest.size))?;
        let mut early = Vec::new();
        let (call, verdict) = tokio::select! {
            biased;
            news = verdict(&mut door, &mut early, guest.size) => news,
            () = vanished(point, guest.size) => return Err(match keeper {
                Some((rank, member)) => {
                    let how = format!("its meeting point at {point} has closed");
                    Error::lost(rank, &member, &Gone::Died(how))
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
            node.start(door, early, marker);
        }
        let children = roster::children(guest.rank, guest.size);
        timeout_at(deadline, node.roster.spread(&secret, children)).await.ok();
        call.confirm().await;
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
            return Error::lost(place, &job.members()[rank as usize], why);
        }
    }
}
