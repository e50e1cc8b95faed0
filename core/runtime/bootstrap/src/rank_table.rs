//! The table of a job's ranks, the overlay that connects them, and the table's distribution.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use oxccl_ip::MAX_ADDRESSES;
use oxccl_os::lock;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};

use crate::{
    Error, background,
    endpoint::{Endpoint, KnownAddress},
    handshake::{Identity, Key, SERVER, Token},
    liveness_socket::Namespace,
    secure_stream::SecureStream,
    wire,
};

pub(crate) const MAX_RANKS: u32 = 1 << 16;
pub(crate) const MAX_PEER_INFO: usize = 1024;
pub(crate) const MAX_HOST_NAME: usize = 255;
/// The least time that a rank is given to receive the table, however short the peer timeout.
const MIN_DELIVERY_TIME: Duration = Duration::from_secs(5);

/// What every rank knows about one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankInfo {
    /// The name of the rank's host, for messages.
    pub host_name: String,
    /// The address at which the other ranks are most likely to reach this rank.
    pub address: IpAddr,
    /// The rank's other addresses, best first, for ranks that cannot reach `address`.
    pub(crate) other_addresses: Vec<IpAddr>,
    /// The opaque information that the rank gave about itself.
    pub peer_info: Vec<u8>,
    /// The network namespace of the rank's liveness socket, if it has such a socket.
    pub(crate) namespace: Option<Namespace>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Self")]
pub(crate) struct RankTable {
    /// Distinguishes this run from others with the same secret.
    pub(crate) nonce: Key,
    /// The shortest of the ranks' peer timeouts, which paces everyone's heartbeats.
    pub(crate) peer_timeout: Option<Duration>,
    /// The longest of the round trips between a rank and the rendezvous server.
    pub(crate) longest_round_trip: Duration,
    pub(crate) ranks: Vec<RankInfo>,
    /// Each rank's port and token.
    pub(crate) listeners: Vec<(u16, Token)>,
    /// Where this process has reached each rank.
    #[serde(skip)]
    pub(crate) known_addresses: Mutex<HashMap<u32, KnownAddress>>,
}

impl Serialize for RankTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RankTable::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for RankTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let rank_table = RankTable::deserialize(deserializer)?;
        let size = rank_table.ranks.len();
        let is_valid = size == rank_table.listeners.len() && size <= MAX_RANKS as usize;
        is_valid
            .then_some(rank_table)
            .ok_or_else(|| de::Error::custom("the lists of a rank table differ in length"))
    }
}

/// The result of a rendezvous.
pub(crate) type JoinResult = Result<RankTable, Error>;

/// The longest join result for a job of `size` ranks. An error may quote two join requests.
pub(crate) fn join_result_limit(size: u32) -> usize {
    2 * wire::MAX_FRAME + size as usize * (MAX_PEER_INFO + MAX_HOST_NAME + MAX_ADDRESSES * 17 + 80)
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

impl RankTable {
    pub(crate) fn size(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// The listener of `rank`.
    pub(crate) fn endpoint(&self, secret: &Key, rank: u32) -> Endpoint {
        let (port, token) = &self.listeners[rank as usize];
        let RankInfo { address, other_addresses, .. } = &self.ranks[rank as usize];
        let addresses = [address].into_iter().chain(other_addresses).map(|&ip| (ip, *port).into());
        let known = lock(&self.known_addresses).entry(rank).or_default().clone();
        Endpoint::of_rank(Identity::of_rank(secret, rank, token), addresses, known)
    }

    /// The token of `peer`, if `rank` can see its liveness socket. The addresses must match too,
    /// since machines restored from one snapshot have the same boot id and namespaces.
    pub(crate) fn liveness_socket(&self, rank: u32, peer: u32) -> Option<Token> {
        let [own, other] = [rank, peer].map(|rank| &self.ranks[rank as usize]);
        let is_near = own.namespace.is_some()
            && (own.namespace, own.address) == (other.namespace, other.address);
        is_near.then_some(self.listeners[peer as usize].1)
    }

    /// Sends the table to `ranks`, and waits until it has reached their subtrees.
    ///
    /// If a rank does not confirm, its children get the table directly, and its neighbours will
    /// report its death. The children of a slow rank get it directly too, before their own
    /// neighbours could declare them dead.
    pub(crate) async fn distribute(&self, secret: &Key, ranks: impl IntoIterator<Item = u32>) {
        let frame: Arc<[u8]> = wire::encode(&Ok::<_, Error>(self)).into();
        let time_limit = self.peer_timeout.map(|timeout| timeout.max(MIN_DELIVERY_TIME));
        let slow = self.peer_timeout.map(|timeout| timeout / 4);
        let mut unsent = Vec::from_iter(ranks);
        let mut sent = BTreeSet::new();
        let mut sends = JoinSet::new();
        let mut unconfirmed = BTreeMap::<u32, Instant>::new();
        loop {
            for rank in unsent.drain(..).filter(|rank| sent.insert(*rank)) {
                let send = send_join_result(self.endpoint(secret, rank), frame.clone(), time_limit);
                sends.spawn(async move { (rank, send.await) });
                unconfirmed.insert(rank, background::deadline(slow));
            }
            let oldest = unconfirmed.iter().map(|(rank, due)| (*due, *rank)).min();
            let (due, oldest) = oldest.unwrap_or((background::deadline(None), 0));
            let (rank, confirmed) = tokio::select! {
                send = sends.join_next() => match send {
                    Some(Ok(outcome)) => outcome,
                    Some(Err(_)) => continue,
                    None => return,
                },
                () = sleep_until(due) => (oldest, false),
            };
            unconfirmed.remove(&rank);
            unsent.extend(children(rank, self.size()).filter(|_| !confirmed));
        }
    }
}

/// Sends an encoded join result to one rank, and returns whether the rank confirmed it.
pub(crate) async fn send_join_result(
    endpoint: Endpoint,
    frame: Arc<[u8]>,
    time_limit: Option<Duration>,
) -> bool {
    let frame = &frame;
    let exchange = |mut stream: SecureStream| async move {
        stream.queue(frame);
        stream.flush().await?;
        stream.receive(0).await
    };
    let sending = endpoint.retry(SERVER, exchange);
    matches!(timeout_at(background::deadline(time_limit), sending).await, Ok(Some(_)))
}
