//! Makes the connections of one link over a network, and makes them again when they fail.
//!
//! Either rank may start an attempt by sending an invitation; the other follows any attempt later
//! than its own. The side that connects proves, in its first message, that it knows the job's
//! secret, and the listener's word that it is ready shows that the right rank answered.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use oxccl_abi::ListenerBox;
use serde::{Deserialize, Serialize};

use super::{Context, Course, link_name};
use crate::{
    NetPart,
    link::{Bytes, Fault, Link, NetLink, Rail, Tried, Wires},
    mail::Letter,
};

/// How long connections may take once both ranks are at work on them.
const PATIENCE: Duration = Duration::from_secs(10);

/// How many attempts in a row may fail on one course before the next is tried.
const STRIKES: u32 = 3;

/// The most connections that may be waiting to prove themselves at one listener.
const CANDIDATES: usize = 16;

/// Which try at a link this is. Later attempts compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Attempt {
    /// The position of the course among those that the ranks have.
    course: usize,
    number: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Invitation {
    attempt: Attempt,
    /// Where the sender listens, if it does.
    addresses: Vec<Vec<u8>>,
    /// How many of the link's frames it has received.
    received: u64,
}

/// A connection whose first message, the proof, is on its way.
struct Greeting {
    /// First, so that it is dropped before the memory that it may be using.
    rail: Rail,
    proof: Bytes,
    /// The registration of the proof, once it is posted.
    posted: Option<u64>,
}

impl Greeting {
    fn new(rail: Rail) -> Self {
        Self { rail, proof: Bytes::new(blake3::OUT_LEN), posted: None }
    }

    /// Sends `proof`, or receives one and compares it; true once that is done.
    fn advance(&mut self, proof: blake3::Hash, sends: bool) -> Tried<bool> {
        let bytes = self.proof.at(0).cast::<[u8; blake3::OUT_LEN]>();
        let key = match self.posted {
            Some(key) => key,
            None if !self.rail.connection.ready().into_result()? => return Ok(false),
            // SAFETY: the bytes are large enough and outlive the rail, or else its use of them.
            None => unsafe {
                let buffer = self.rail.prepare(bytes.cast(), blake3::OUT_LEN)?;
                if sends {
                    bytes.write(proof.into());
                    self.rail.connection.post_send(buffer).into_result()?;
                } else {
                    self.rail.connection.post_receive(buffer).into_result()?;
                }
                *self.posted.insert(buffer.key)
            },
        };
        let done = match sends {
            true => self.rail.connection.poll_send().into_result()? > 0,
            false => self.rail.poll_receive()?.is_some(),
        };
        // SAFETY: the transfer has completed, so nothing else uses the bytes.
        if done && proof != unsafe { bytes.read() } {
            return Err("a connection did not know the job's secret".into());
        }
        if done { self.rail.release(key).map(|()| true) } else { Ok(false) }
    }
}

/// One of the connections of an attempt.
enum End {
    /// It is this rank's to make, once the peer says where.
    Unaddressed,
    Connecting(Greeting),
    Listening(ListenerBox, VecDeque<Greeting>),
    Made(Rail),
}

impl End {
    fn advance(&mut self, net: &NetPart, proof: impl Fn(bool) -> blake3::Hash) -> Tried<()> {
        *self = match std::mem::replace(self, Self::Unaddressed) {
            Self::Connecting(mut greeting) => match greeting.advance(proof(true), true)? {
                true => Self::Made(greeting.rail),
                false => Self::Connecting(greeting),
            },
            Self::Listening(mut listener, mut candidates) => {
                if let Some(connection) = listener.accept().into_result()?.into_option() {
                    candidates.truncate(CANDIDATES - 1);
                    let rail = Rail::new(connection, net.properties.needs_registration);
                    candidates.push_front(Greeting::new(rail));
                }
                let mut waiting = VecDeque::new();
                for mut candidate in candidates {
                    match candidate.advance(proof(false), false) {
                        Ok(true) => {
                            *self = Self::Made(candidate.rail);
                            return Ok(());
                        }
                        Ok(false) => waiting.push_back(candidate),
                        Err(reason) => {
                            oxccl_log::info!(NET, None, "dropped a connection: {reason}")
                        }
                    }
                }
                Self::Listening(listener, waiting)
            }
            other => other,
        };
        Ok(())
    }
}

/// An attempt that is under way.
#[derive(Default)]
struct Work {
    /// In the order of [`Wires`].
    ends: Vec<End>,
    /// From the peer's invitation: how many frames it has received.
    received: Option<u64>,
    deadline: Option<Instant>,
    said_ready: bool,
    heard_ready: bool,
    failure: Option<String>,
}

#[derive(Default)]
pub(super) struct Dial {
    attempt: Attempt,
    strikes: u32,
    /// None before the first attempt, and while the link is up.
    work: Option<Work>,
}

impl Dial {
    /// Starts the first attempt, unless that has been done.
    pub(super) fn open(
        &mut self,
        context: &mut Context<'_>,
        index: usize,
        courses: &[Course],
    ) -> Result<(), Fault> {
        let link = &mut context.links.routes[index].link;
        if !matches!(link, Link::Pending) {
            return Ok(());
        }
        *link = Link::Net(Box::new(NetLink::new()));
        self.begin(context, index, courses, "they share no memory and have no network in common")
    }

    /// Drops what the link has, listens, and invites the peer to the present attempt.
    fn begin(
        &mut self,
        context: &mut Context<'_>,
        index: usize,
        courses: &[Course],
        why: &str,
    ) -> Result<(), Fault> {
        let setup = context.setup;
        let course = courses.get(self.attempt.course).ok_or_else(|| Fault::new(why))?;
        let net = &setup.parts.nets[course.net];
        let route = &mut context.links.routes[index];
        let (peer, lane) = (route.peer, route.lane);
        let Some(link) = route.link.as_net() else { return Ok(()) };
        link.disconnect(&mut context.links.commons);
        let received = link.frames_received();

        let (connects, listens) = match net.properties.one_way {
            true => (true, true),
            false => (setup.rank > peer, setup.rank < peer),
        };
        let work = self.work.insert(Work::default());
        work.ends
            .extend(Wires::layout(&course.rails).filter(|_| connects).map(|_| End::Unaddressed));
        let listen = |rail: usize| {
            let listener = net.net.listen(net.rails[rail]).into_result()?;
            let address = listener.address().into_result()?.into_vec();
            work.ends.push(End::Listening(listener, VecDeque::new()));
            Ok(address)
        };
        match Wires::layout(&course.rails).filter(|_| listens).map(listen).collect::<Tried<_>>() {
            Ok(addresses) => {
                let invitation = Invitation { attempt: self.attempt, addresses, received };
                context.send(peer, &Letter::Invitation(lane, invitation));
            }
            Err(reason) => work.failure = Some(reason.into()),
        }
        Ok(())
    }

    pub(super) fn accept_invitation(
        &mut self,
        context: &mut Context<'_>,
        index: usize,
        courses: &[Course],
        invitation: Invitation,
    ) -> Result<(), Fault> {
        if invitation.attempt > self.attempt {
            if invitation.attempt.course > self.attempt.course {
                self.strikes = 0;
            }
            self.attempt = invitation.attempt;
            self.begin(context, index, courses, "a letter named a network that they do not share")?;
        }
        let Some(work) = self.work.as_mut().filter(|_| invitation.attempt == self.attempt) else {
            return Ok(());
        };
        let course = &courses[self.attempt.course];
        let net = &context.setup.parts.nets[course.net];
        work.received = Some(invitation.received);
        let unaddressed = work.ends.iter_mut().filter(|end| matches!(end, End::Unaddressed));
        let ways = Wires::layout(&course.rails).zip(&invitation.addresses);
        for (end, (rail, address)) in unaddressed.zip(ways) {
            match net.net.connect(net.rails[rail], address.as_slice().into()).into_result() {
                Ok(connection) => {
                    let rail = Rail::new(connection, net.properties.needs_registration);
                    *end = End::Connecting(Greeting::new(rail));
                }
                Err(reason) => work.failure = Some(reason.into()),
            }
        }
        Ok(())
    }

    pub(super) fn peer_is_ready(&mut self, attempt: Attempt) {
        if let Some(work) = self.work.as_mut().filter(|_| attempt == self.attempt) {
            work.heard_ready = true;
        }
    }

    /// Moves the attempt along, or starts one if the link is `broken`. True while one is under way.
    pub(super) fn tend(
        &mut self,
        context: &mut Context<'_>,
        index: usize,
        courses: &[Course],
        broken: Option<String>,
        now: Instant,
    ) -> Result<bool, Fault> {
        let Some(reason) = broken.or_else(|| self.advance(context, index, courses, now).err())
        else {
            return Ok(self.work.is_some());
        };
        let name = &context.setup.parts.nets[courses[self.attempt.course].net].name;
        let why = format!("network {name} failed between them: {reason}");
        let peer = context.links.routes[index].peer;
        oxccl_log::info!(INIT | NET, context.setup.rank, "redialling rank {peer}: {why}");
        self.attempt.number += 1;
        self.strikes += u32::from(self.work.is_some());
        if self.strikes == STRIKES {
            (self.attempt, self.strikes) =
                (Attempt { course: self.attempt.course + 1, number: 0 }, 0);
        }
        self.begin(context, index, courses, &why).map(|()| true)
    }

    fn advance(
        &mut self,
        context: &mut Context<'_>,
        index: usize,
        courses: &[Course],
        now: Instant,
    ) -> Result<(), String> {
        let (setup, attempt) = (context.setup, self.attempt);
        let Some(work) = &mut self.work else { return Ok(()) };
        if let Some(reason) = work.failure.take() {
            return Err(reason);
        }
        let course = &courses[attempt.course];
        let (net, each_way) = (&setup.parts.nets[course.net], Wires::layout(&course.rails).count());
        let (peer, lane) = (context.links.routes[index].peer, context.links.routes[index].lane);
        for (position, end) in work.ends.iter_mut().enumerate() {
            let proof = |connects| {
                let (from, to) = if connects { (setup.rank, peer) } else { (peer, setup.rank) };
                let place = [from, to, lane as usize, position % each_way, attempt.course];
                setup.proof(&[&place.map(|word| word as u64)[..], &[attempt.number]].concat())
            };
            end.advance(net, proof)?;
        }
        let Some(received) = work.received else { return Ok(()) };
        if !work.said_ready && work.ends.iter().all(|end| matches!(end, End::Made(_))) {
            work.said_ready = true;
            context.send(peer, &Letter::Ready(lane, attempt));
        }
        if !(work.said_ready && work.heard_ready) {
            let in_time = now < *work.deadline.get_or_insert(now + PATIENCE);
            return if in_time {
                Ok(())
            } else {
                Err(format!("no connection within {PATIENCE:?}"))
            };
        }
        let made = |end| if let End::Made(rail) = end { Some(rail) } else { None };
        let wires = Wires::new(work.ends.drain(..).filter_map(made), course.rails.len());
        (self.work, self.strikes) = (None, 0);
        let (link, commons) = context.links.get(index);
        if let Some(link) = link.as_net() {
            link.resume(commons, &net.name, wires, received);
            oxccl_log::info!(
                INIT | NET,
                setup.rank,
                "{} via NET/{}",
                link_name(setup, peer, lane),
                net.name
            );
        }
        Ok(())
    }
}
