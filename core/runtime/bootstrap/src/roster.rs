//! Who is in the job, how they are joined up, and how that news reaches them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};

use crate::{
    Error, background,
    handshake::{Failure, Identity, Key, MEETING, Token, persist},
    marker::Namespace,
    wire,
};

pub(crate) const MAX_RANKS: u32 = 1 << 16;
pub(crate) const MAX_CARD: usize = 1024;
pub(crate) const MAX_HOST_NAME: usize = 255;
/// The least time that a rank is given to take the roster, however short the peer timeout.
const MIN_PATIENCE: Duration = Duration::from_secs(5);

/// What every rank knows about one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Its host's name, for messages.
    pub host_name: String,
    /// The address at which the other ranks reach it.
    pub address: IpAddr,
    /// The facts that it gave about itself.
    pub card: Vec<u8>,
    /// Where its marker is, if it has one.
    pub(crate) namespace: Option<Namespace>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Self")]
pub(crate) struct Roster {
    /// Sets this run apart from others with the same secret.
    pub(crate) nonce: Key,
    /// The shortest of the ranks' peer timeouts, which paces everyone's heartbeats.
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) members: Vec<Member>,
    /// Each rank's port and token.
    pub(crate) doors: Vec<(u16, Token)>,
}

impl Serialize for Roster {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Roster::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for Roster {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let roster = Roster::deserialize(deserializer)?;
        let size = roster.members.len();
        let is_whole = size == roster.doors.len() && size <= MAX_RANKS as usize;
        is_whole.then_some(roster).ok_or_else(|| de::Error::custom("a roster's lists differ"))
    }
}

/// How a meeting ended.
pub(crate) type Verdict = Result<Roster, Error>;

/// The longest verdict for a job of `size` ranks. An error may quote two check-ins.
pub(crate) fn verdict_limit(size: u32) -> usize {
    2 * wire::MAX_FRAME + size as usize * (MAX_CARD + MAX_HOST_NAME + 64)
}

/// The ranks at a distance of 2^k from `rank`, either way round the ring.
pub(crate) fn neighbours(rank: u32, size: u32) -> BTreeSet<u32> {
    steps(size).flat_map(|step| [(rank + step) % size, (rank + size - step) % size]).collect()
}

/// The children of `rank` in the binomial tree rooted at rank 0. Each is a neighbour.
pub(crate) fn children(rank: u32, size: u32) -> impl Iterator<Item = u32> {
    steps(size - rank).filter(move |step| *step > rank).map(move |step| rank + step)
}

pub(crate) fn steps(below: u32) -> impl Iterator<Item = u32> {
    (0..u32::BITS).map(|k| 1 << k).take_while(move |step| *step < below)
}

impl Roster {
    pub(crate) fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Who listens for `rank`, and where.
    pub(crate) fn door(&self, secret: &Key, rank: u32) -> (Identity, SocketAddr) {
        let (port, token) = &self.doors[rank as usize];
        (
            Identity::of_rank(secret, rank, token),
            (self.members[rank as usize].address, *port).into(),
        )
    }

    /// The token of `peer`, if `rank` can see its marker. The addresses must match too, since
    /// machines restored from one snapshot have the same kernel and namespaces.
    pub(crate) fn marker(&self, rank: u32, peer: u32) -> Option<Token> {
        let [own, other] = [rank, peer].map(|rank| &self.members[rank as usize]);
        let is_near = own.namespace.is_some()
            && (own.namespace, own.address) == (other.namespace, other.address);
        is_near.then_some(self.doors[peer as usize].1)
    }

    /// Hands the roster to `ranks`, and waits until it has reached their subtrees. The children of
    /// a rank that does not take it are served directly; its neighbours will report its death.
    /// So are those of a slow one, before their own neighbours could take them for dead.
    pub(crate) async fn spread(&self, secret: &Key, ranks: impl IntoIterator<Item = u32>) {
        let frame: Arc<[u8]> = wire::encode(&Ok::<_, Error>(self)).into();
        let patience = self.peer_timeout.map(|timeout| timeout.max(MIN_PATIENCE));
        let slow = self.peer_timeout.map(|timeout| timeout / 4);
        let (mut untold, mut told) = (Vec::from_iter(ranks), BTreeSet::new());
        let (mut calls, mut unconfirmed) = (JoinSet::new(), BTreeMap::<u32, Instant>::new());
        loop {
            for rank in untold.drain(..).filter(|rank| told.insert(*rank)) {
                let call = tell(self.door(secret, rank), frame.clone(), patience);
                calls.spawn(async move { (rank, call.await) });
                unconfirmed.insert(rank, background::deadline(slow));
            }
            let oldest = unconfirmed.iter().map(|(rank, due)| (*due, *rank)).min();
            let (due, oldest) = oldest.unwrap_or((background::deadline(None), 0));
            let (rank, confirmed) = tokio::select! {
                call = calls.join_next() => match call {
                    Some(Ok(outcome)) => outcome,
                    Some(Err(_)) => continue,
                    None => return,
                },
                () = sleep_until(due) => (oldest, false),
            };
            unconfirmed.remove(&rank);
            untold.extend(children(rank, self.size()).filter(|_| !confirmed));
        }
    }
}

/// Gives an encoded verdict to one rank, and returns whether it was confirmed.
pub(crate) async fn tell(
    (identity, address): (Identity, SocketAddr),
    frame: Arc<[u8]>,
    patience: Option<Duration>,
) -> bool {
    let attempt = || async {
        let mut stream = identity.dial(address, MEETING).await?;
        stream.write_all(&frame).await?;
        Ok::<_, Failure>(stream.read_u8().await?)
    };
    matches!(
        timeout_at(background::deadline(patience), persist(address, attempt)).await,
        Ok(Some(_))
    )
}
